from typing import Any, assert_type

from pydantic import BaseModel

from treadle import (
    AIMessage,
    BaseStore,
    ChatModel,
    MessagesState,
    Middleware,
    ModelCallRequest,
    ModelRequest,
    Runtime,
    StateGraph,
    TokenSink,
    Tool,
    ToolNode,
    ToolRuntime,
    create_agent,
    init_chat_model,
    tool,
)


@tool
def add(a: int, b: int = 1) -> int:
    return a + b


@tool("later", needs_approval=True)
async def postpone(what: str, runtime: ToolRuntime[int]) -> str:
    assert_type(runtime.store, BaseStore | None)
    assert_type(runtime.context, int)
    return what


class Shop:
    @tool
    def price(self, item: int) -> str:
        return ""


class Count(BaseModel):
    n: int


class Quiet(Middleware):
    tools = (add,)

    def before_model(self, state: MessagesState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return None

    async def wrap_model_call(self, request: ModelCallRequest, handler: Any) -> AIMessage:
        reply: AIMessage = await handler(request)
        return reply


class Silent(ChatModel):
    async def reply(self, request: ModelRequest, tokens: TokenSink | None) -> str:
        return ""


model = init_chat_model("openai:any")
tools: list[Tool] = [add, postpone]
assert_type(add(1), int)
assert_type(Shop().price(1), str)
assert_type(model.with_structured_output(Count).invoke("How many?"), Count)
assert_type(model.with_structured_output(Count, include_raw=True).invoke("How many?")["parsed"], Count | None)
agent = create_agent(Silent(), [add, postpone, Shop().price], middleware=[Quiet()])
print(agent.invoke({"messages": "Hi"})["messages"][-1].text)
graph = StateGraph(MessagesState).add_node("agent", agent).add_node("tools", ToolNode(tools)).compile()
print(graph.invoke({"messages": "Hi"})["messages"][-1].text)

add("1")  # wrong
add(1, c=2)  # wrong
Shop().price("1")  # wrong
create_agent(Silent(), tools, store="memories.db")  # wrong
