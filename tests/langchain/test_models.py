import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessageChunk
from pydantic import BaseModel

import treadle
from tests.support.fake_provider import FakeProvider, Reply
from tests.support.langchain import THREAD, Scripted, calling, one_node, tool_loop
from treadle import Budget, BudgetExceededError, InMemorySaver, Observer, TokenEvent, UsageEvent, create_agent
from treadle.langchain import InMemoryStore, init_chat_model, init_embeddings, model_calls


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def on_a_thread(model, state, config):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(model.invoke, state["messages"], config).result()


async def streamed(model, state, config):
    chunks = [chunk async for chunk in model.astream(state["messages"])]
    return chunks[0] + chunks[1:]


WAYS = {
    "invoke": lambda model, state, config: model.invoke(state["messages"]),
    "ainvoke": lambda model, state, config: model.ainvoke(state["messages"], config),
    "callbacks": lambda model, state, config: model.invoke(state["messages"], {"callbacks": []}),
    "thread": on_a_thread,
    "astream": streamed,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_model_in_a_node_streams_its_tokens_once_and_counts_once(way, drive):
    model = Scripted(replies=["one two"]).with_config(tags=["mine"])

    async def node(state, config):
        reply = WAYS[way](model, state, config)
        return {"messages": await reply if asyncio.iscoroutine(reply) else reply}

    graph = drive(one_node(node))
    chunks = graph.stream({"messages": "hi"}, stream_mode="messages")
    assert [(type(chunk), chunk.text) for chunk, _ in chunks] == [
        (AIMessageChunk, t) for t in ("one", " two", "")
    ]
    assert {(about["langgraph_node"], *about["tags"]) for _, about in chunks} == {("node", "mine")}
    events = graph.events({"messages": "hi"})
    assert [event.text for event in events if isinstance(event, TokenEvent)] == ["one", " two"]
    assert [event.usage.total_tokens for event in events if isinstance(event, UsageEvent)] == [15]


def test_nostream_keeps_tokens_out_and_a_model_does_not_stream_unasked():
    model = Scripted(replies=["a secret"])
    graph = one_node(lambda state: model.invoke("x", {"tags": ["nostream"]}) and None)
    assert list(graph.stream({"messages": "hi"}, stream_mode="messages")) == []
    model = Scripted(replies=["two  spaces"])  # Streaming would lose one.
    assert (
        one_node(lambda state: {"messages": model.invoke("x")}).invoke({"messages": []})["messages"][0].text
        == "two  spaces"
    )


def test_the_tokens_of_a_failed_attempt_are_taken_back():
    class Flaky(Scripted):
        def _stream(self, *args, **options):
            yield next(super()._stream(*args, **options))
            raise ConnectionError

    model = Flaky(replies=["lost words"]).with_fallbacks([Scripted(replies=["kept"])])
    events = list(one_node(lambda state: {"messages": model.invoke("x")}).events({"messages": []}))
    lost, restart, kept = (
        each for each in events if isinstance(each, TokenEvent | treadle.StreamRestartEvent)
    )
    assert (lost.text, restart.message_id, kept.text) == ("lost", lost.message_id, "kept")


def test_a_store_takes_its_embeddings_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain.embeddings", None)
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    store = InMemoryStore(index={"embed": "openai:text-embedding-3-small", "dims": 1536})
    assert store._index.embedder.model == "text-embedding-3-small"


@pytest.mark.parametrize(
    "name", ["amazon_bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0", "groq:llama-3.3-70b-versatile"]
)
def test_other_providers_models_have_prices(name):
    assert treadle.price_of(name, treadle.Usage(1000, 1000)) > 0


def test_a_model_streams_from_a_graph_that_was_not_ported_too():
    model = Scripted(replies=["one two"])
    builder = treadle.StateGraph(treadle.MessagesState).add_node(
        "n", lambda state: {"messages": model.invoke("x")}
    )
    chunks = builder.add_entry("n").compile().stream({"messages": "hi"}, stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in chunks) == "one two"


def test_a_budget_stops_a_ported_loop_before_the_call(drive):
    model = Scripted(replies=[calling(("add", {"a": 1, "b": 2}))])
    with pytest.raises(BudgetExceededError):
        drive(tool_loop(model, [add])).invoke({"messages": "hi"}, middleware=[Budget(model_calls=2)])
    assert len(model.asked) == 2


class Spans(Observer):
    def __init__(self):
        self.seen = []

    def watch(self, span):
        self.seen.append(span)
        return super().watch(span)


def test_models_and_tools_have_spans(drive):
    spans, model = Spans(), Scripted(replies=[calling(("add", {"a": 1, "b": 2})), "It is 3."])
    drive(tool_loop(model, [add])).invoke({"messages": "hi"}, observers=[spans])
    first, tool, last = (span for span in spans.seen if span.kind in ("model", "tool"))
    assert (first.name, first.input.system_prompt, first.input.tools[0].name) == (
        "scripted:scripted",
        "Help.",
        "add",
    )
    assert (tool.name, last.output.text, last.output.usage.input_tokens) == ("add", "It is 3.", 10)


def test_a_cancelled_call_is_forgotten():
    started = asyncio.Event()

    class Stuck(Scripted):
        async def _agenerate(self, *args, **options):
            started.set()
            await asyncio.Event().wait()

    async def node(state):
        await Stuck(replies=[]).ainvoke("hi")

    async def main():
        run = asyncio.create_task(one_node(node).ainvoke({"messages": "hi"}, observers=[Spans()]))
        await started.wait()
        assert model_calls._reports
        run.cancel()
        await asyncio.wait([run])

    asyncio.run(main())
    assert not model_calls._reports


class Sum(BaseModel):
    total: int


def test_treadles_agent_takes_a_langchain_model(drive):
    model = Scripted(replies=[calling(("add", {"a": 1, "b": 2})), "It is 3."])
    events = drive(create_agent(model, [add], system_prompt="Help.")).events({"messages": "1+2?"})
    assert "".join(event.text for event in events if isinstance(event, TokenEvent)) == "It is 3."
    assert sum(isinstance(event, UsageEvent) for event in events) == 2
    messages, options = model.asked[-1]
    assert [(m.type, m.text) for m in messages] == [
        ("system", "Help."),
        ("human", "1+2?"),
        ("ai", ""),
        ("tool", "3"),
    ]
    assert options["tools"][0]["function"]["name"] == "add"


def test_treadles_agent_gets_a_typed_answer_from_a_langchain_model():
    model = Scripted(replies=[calling(("add", {"a": 1, "b": 2})), calling(("Sum", {"total": 3}))])
    assert create_agent(model, [add], response_format=Sum).invoke({"messages": "1+2?"})[
        "structured_response"
    ] == Sum(total=3)


def test_signed_thinking_goes_back_to_a_wrapped_model_after_storage():
    from langchain_anthropic import ChatAnthropic

    with FakeProvider(Reply(reasoning="Hm.", calls=[("add", {"a": 1, "b": 2})]), "3").serve() as provider:
        thinking = {"type": "enabled", "budget_tokens": 1024}
        model = ChatAnthropic(model="claude-haiku-4-5", base_url=provider.url, api_key="k", thinking=thinking)
        agent = create_agent(model, [add], checkpointer=InMemorySaver())
        reply = list(agent.events({"messages": "1+2?"}, THREAD))[-1].values["messages"][1]
    assert (reply.reasoning, reply.model, provider.refusals) == ("Hm.", "anthropic:claude-haiku-4-5", [])
    assert [block["type"] for block in provider.requests[1].body["messages"][1]["content"]] == [
        "thinking",
        "tool_use",
    ]


def test_without_the_langchain_package_an_unknown_provider_is_explained(monkeypatch):
    for name in ("langchain.chat_models", "langchain.embeddings", "langchain_groq"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(treadle.ConfigError, match="Did you mean 'openai'"):
        init_embeddings("openia:small")
    with pytest.raises(treadle.MissingExtraError, match="pip install langchain-groq"):
        init_chat_model("groq:llama")


def test_the_tables_of_providers_agree_with_langchains():
    from langchain.chat_models.base import _BUILTIN_PROVIDERS as chat
    from langchain.embeddings.base import _BUILTIN_PROVIDERS as embeddings

    from treadle.langchain.providers import _PROVIDERS

    for name, ours in _PROVIDERS.items():
        assert chat[name][:2] == (f"langchain_{ours.package}", ours.chat)
        assert embeddings.get(name, ("", ""))[1] == ours.embeddings
