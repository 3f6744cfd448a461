"""A tool loop with dataclass state, a typed context and a model that is chosen by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from langchain.chat_models import init_chat_model
from langchain_core.messages import AIMessage, AnyMessage
from langgraph.graph import StateGraph, add_messages
from langgraph.managed import IsLastStep
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime, get_runtime


@dataclass(kw_only=True)
class Context:
    model: str = "anthropic/claude-haiku-4-5"
    prompt: str = "You answer questions about {place}."
    most_results: int = 2


@dataclass
class Asked:
    messages: Annotated[Sequence[AnyMessage], add_messages] = field(default_factory=list)


@dataclass
class State(Asked):
    is_last_step: IsLastStep = field(default=False)


async def look_up(query: str) -> dict | None:
    """Search the timetable."""
    return {"query": query, "hits": ["9:05", "9:35", "10:05"][: get_runtime(Context).context.most_results]}


async def think(state: State, runtime: Runtime[Context]) -> dict[str, list[AIMessage]]:
    provider, name = runtime.context.model.split("/", maxsplit=1)
    model = init_chat_model(name, model_provider=provider).bind_tools([look_up])
    system = {"role": "system", "content": runtime.context.prompt.format(place="ferries")}
    reply = await model.ainvoke([system, *state.messages])
    if state.is_last_step and reply.tool_calls:
        return {"messages": [AIMessage(id=reply.id, content="I ran out of steps.")]}
    return {"messages": [reply]}


def after_thinking(state: State) -> Literal["__end__", "tools"]:
    last = state.messages[-1]
    if not isinstance(last, AIMessage):
        raise ValueError(f"Expected a reply, got {type(last).__name__}")
    return "tools" if last.tool_calls else "__end__"


builder = StateGraph(State, input_schema=Asked, context_schema=Context)
builder.add_node(think)
builder.add_node("tools", ToolNode([look_up]))
builder.add_edge("__start__", "think")
builder.add_conditional_edges("think", after_thinking)
builder.add_edge("tools", "think")
graph = builder.compile(name="Ferries")
