"""An assistant that keeps notes about its user, with a tool that it runs by hand."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from langchain.chat_models import init_chat_model
from langchain_core.messages import AnyMessage, merge_message_runs
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import InjectedToolArg
from langgraph.graph import END, StateGraph
from langgraph.graph.message import add_messages
from langgraph.store.base import BaseStore


@dataclass(kw_only=True)
class State:
    messages: Annotated[list[AnyMessage], add_messages]


@dataclass
class Settings:
    user_id: str = "nobody"


async def note_down(
    topic: str,
    fact: str,
    *,
    user_id: Annotated[str, InjectedToolArg],
    store: Annotated[BaseStore, InjectedToolArg],
):
    """Keep a fact about the user.

    Args:
        topic: One word to file it under.
        fact: What to remember.
    """
    await store.aput(("notes", user_id), key=topic, value={"fact": fact})
    return f"Noted {topic}"


async def answer(state: State, config: RunnableConfig, *, store: BaseStore) -> dict:
    query = str([message.content for message in state.messages[-3:]])
    notes = await store.asearch(("notes", config["configurable"]["user_id"]), query=query, limit=10)
    known = "\n".join(sorted(f"[{note.key}]: {note.value}" for note in notes))
    model = init_chat_model(temperature=0).bind_tools([note_down])
    history = [{"role": "system", "content": f"You know:\n{known}"}, *merge_message_runs(state.messages)]
    return {"messages": [await model.ainvoke(history, {"configurable": {"model": "openai:gpt-4.1"}})]}


async def keep(state: State, *, store: BaseStore):
    calls, user_id = state.messages[-1].tool_calls, ensure_config()["configurable"]["user_id"]
    kept = await asyncio.gather(*(note_down(**call["args"], user_id=user_id, store=store) for call in calls))
    pairs = zip(calls, kept, strict=True)
    return {
        "messages": [{"role": "tool", "content": text, "tool_call_id": call["id"]} for call, text in pairs]
    }


builder = StateGraph(State, config_schema=Settings)
builder.add_node(answer)
builder.add_node(keep)
builder.add_edge("__start__", "answer")
builder.add_conditional_edges(
    "answer", lambda state: "keep" if state.messages[-1].tool_calls else END, ["keep", END]
)
builder.add_edge("keep", "answer")
