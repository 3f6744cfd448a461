"""The agents of a chat service: one on a graph with guarded tools, and one in the functional style."""

from typing import Annotated, Literal

from langchain.tools import InjectedState, InjectedStore, ToolRuntime
from langchain_core.callbacks import adispatch_custom_event
from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, InjectedToolCallId, tool
from langchain_openai import ChatOpenAI
from langgraph.func import entrypoint, task
from langgraph.graph import END, MessagesState, StateGraph
from langgraph.managed import RemainingSteps
from langgraph.prebuilt import ToolNode
from langgraph.store.base import BaseStore
from langgraph.types import Command, StreamWriter, interrupt


class State(MessagesState, total=False):
    is_safe: bool
    city: str
    remaining_steps: RemainingSteps


class Divide(BaseTool):
    name: str = "divide"
    description: str = "Divide two numbers."

    def _run(self, a: float, b: float) -> float:
        return a / b


@tool(response_format="content_and_artifact")
async def forecast(days: int, city: Annotated[str, InjectedState("city")], config: RunnableConfig):
    """The weather where the user is."""
    await adispatch_custom_event("looking", {"city": city}, config=config)
    return f"Sun in {city} for {config['configurable']['user_id']}", {"highs": [21] * days}


@tool
def move(
    city: str, call_id: Annotated[str, InjectedToolCallId], store: Annotated[BaseStore, InjectedStore()]
):
    """Note where the user is."""
    store.put(("places",), "last", {"city": city})
    return Command(update={"city": city, "messages": [ToolMessage("Moved.", tool_call_id=call_id)]})


@tool
def book(seats: int, runtime: ToolRuntime) -> str:
    """Book a table."""
    runtime.stream_writer({"booking": seats})
    return (
        f"{interrupt(f'Book {seats} in ' + runtime.state['city'] + '?')} ({len(runtime.state['messages'])})"
    )


TOOLS = [Divide(), forecast, move, book]
model = ChatOpenAI(model="gpt-4.1", streaming=True, use_responses_api=True)
guard = ChatOpenAI(model="gpt-4.1-mini").with_config(tags=["skip_stream"])


async def check(state: State, writer: StreamWriter) -> State:
    writer(ChatMessage(content=[{"task": "check"}], role="custom"))
    verdict = await guard.ainvoke(state["messages"][-1].text)
    return {"is_safe": verdict.content == "safe", "messages": []}


async def reply(state: State, config: RunnableConfig) -> State:
    prompt = RunnableLambda(lambda state: [SystemMessage("Help."), *state["messages"]], name="Prompt")
    response = await (prompt | model.bind_tools(TOOLS)).ainvoke(state, config)
    if state["remaining_steps"] < 2 and response.tool_calls:
        return {"messages": [AIMessage(id=response.id, content="I need more steps.")]}
    return {"messages": [response]}


def after_check(state: State) -> Literal["safe", "unsafe"]:
    return "safe" if state["is_safe"] else "unsafe"


builder = StateGraph(State)
builder.add_node("check", check)
builder.add_node(
    "refuse", RunnableLambda(lambda state: {"messages": [AIMessage("I cannot.")]}, name="Refusal")
)
builder.add_node("model", reply)
builder.add_node("tools", ToolNode(TOOLS, handle_tool_errors=True))
builder.set_entry_point("check")
builder.add_conditional_edges("check", after_check, {"unsafe": "refuse", "safe": "model"})
builder.add_conditional_edges("model", lambda state: "tools" if state["messages"][-1].tool_calls else END)
builder.add_edge("tools", "model")
assistant = builder.compile()


@task
async def ask(messages):
    return await model.ainvoke(messages)


@entrypoint()
async def chatbot(inputs: dict[str, list[BaseMessage]], *, previous: dict, config: RunnableConfig):
    messages = (previous["messages"] if previous else []) + inputs["messages"]
    response = await ask(messages)
    return entrypoint.final(value={"messages": [response]}, save={"messages": [*messages, response]})
