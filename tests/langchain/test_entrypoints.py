from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda

from treadle.langchain import InMemorySaver, add_messages, entrypoint, task

THREAD = {"configurable": {"thread_id": "1"}}


def test_a_ported_entrypoint_streams_tokens_keeps_its_chat_and_is_a_runnable():
    model = GenericFakeChatModel(messages=iter(["one two", "three"]))

    @task
    def call_model(messages):
        return model.invoke(messages)

    @entrypoint(checkpointer=InMemorySaver())
    def chat(given, *, previous):
        messages = add_messages(previous or [], given)
        reply = call_model(messages).result()
        kinds.append([*map(type, messages)])
        return entrypoint.final(value=reply, save=add_messages(messages, reply))

    kinds = []
    chunks = chat.stream([HumanMessage("a")], THREAD, stream_mode="messages")
    assert [token.content for token, _ in chunks] == ["one", " ", "two"]
    assert (chat | RunnableLambda(lambda reply: reply.content)).invoke([("user", "b")], THREAD) == "three"
    assert kinds[-1] == [HumanMessage, AIMessage, HumanMessage]
