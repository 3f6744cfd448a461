"""A lead that farms topics out to researchers, each a subgraph, and then writes a report."""

import asyncio
import operator
from typing import Annotated, Literal

from langchain.chat_models import init_chat_model
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    MessageLikeRepresentation,
    SystemMessage,
    ToolMessage,
    filter_messages,
    get_buffer_string,
)
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolArg, tool
from langgraph.config import get_store
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

any_model = init_chat_model(configurable_fields=("model", "max_tokens"))


def add_or_replace(old, new):
    return new["value"] if isinstance(new, dict) and new.get("type") == "replace" else operator.add(old, new)


class Settings(BaseModel):
    writer: str = "anthropic:claude-haiku-4-5"


class Brief(BaseModel):
    """What to research."""

    is_clear: bool = Field(description="Whether the request needs no question back")
    text: str


class Delegate(BaseModel):
    """Have one topic researched."""

    topic: str


class Request(MessagesState):
    """Only the conversation."""


class Project(MessagesState):
    lead_messages: Annotated[list[MessageLikeRepresentation], add_or_replace]
    brief: str | None
    notes: Annotated[list[str], add_or_replace] = []  # noqa: RUF012
    report: str


class Lead(TypedDict):
    lead_messages: Annotated[list[MessageLikeRepresentation], add_or_replace]
    brief: str
    notes: Annotated[list[str], add_or_replace]


class Work(TypedDict):
    work_messages: Annotated[list[MessageLikeRepresentation], operator.add]
    rounds: int
    finding: str


class Finding(BaseModel):
    finding: str


@tool(description="Search the archive.")
async def search(
    queries: list[str], most: Annotated[int, InjectedToolArg] = 2, config: RunnableConfig = None
):
    return f"{most} pages on {queries} for {config['metadata']['owner']}; store {get_store()}"


def model_for(name):
    return {"model": name, "max_tokens": 500, "tags": ["langsmith:nostream"]}


async def scope(state: Project, config: RunnableConfig) -> Command[Literal["lead", "__end__"]]:
    model = any_model.with_structured_output(Brief).with_retry(stop_after_attempt=2)
    asked = [HumanMessage(content=get_buffer_string(state["messages"]))]
    brief = await model.with_config(model_for("openai:gpt-4.1")).ainvoke(asked)
    if not brief.is_clear:
        return Command(goto=END, update={"messages": [AIMessage(content=brief.text)]})
    opening = [SystemMessage(content="You lead."), HumanMessage(content=brief.text)]
    return Command(
        goto="lead", update={"brief": brief.text, "lead_messages": {"type": "replace", "value": opening}}
    )


async def plan(state: Lead) -> Command[Literal["delegate"]]:
    model = any_model.bind_tools([Delegate]).with_config(model_for("openai:gpt-4.1"))
    return Command(goto="delegate", update={"lead_messages": [await model.ainvoke(state["lead_messages"])]})


async def delegate(state: Lead, config: RunnableConfig) -> Command[Literal["plan", "__end__"]]:
    calls = state["lead_messages"][-1].tool_calls
    if not calls:
        results = filter_messages(state["lead_messages"], include_types="tool")
        return Command(
            goto=END, update={"notes": [each.content for each in results], "brief": state["brief"]}
        )
    jobs = [
        researcher.ainvoke({"work_messages": [HumanMessage(call["args"]["topic"])]}, config) for call in calls
    ]
    answers = [
        ToolMessage(content=found["finding"], name=call["name"], tool_call_id=call["id"])
        for found, call in zip(await asyncio.gather(*jobs), calls, strict=True)
    ]
    return Command(goto="plan", update={"lead_messages": answers})


async def dig(state: Work, config: RunnableConfig) -> Command[Literal["dig", "sum_up"]]:
    model = any_model.bind_tools([search]).with_config(model_for("anthropic:claude-haiku-4-5"))
    reply = await model.ainvoke([SystemMessage("You research.")] + state["work_messages"])
    results = [
        ToolMessage(await search.ainvoke(c["args"], config), tool_call_id=c["id"]) for c in reply.tool_calls
    ]
    update = {"work_messages": [reply, *results], "rounds": state.get("rounds", 0) + 1}
    return Command(goto="dig" if results else "sum_up", update=update)


async def sum_up(state: Work):
    messages = state.get("work_messages", [])
    messages.append(HumanMessage(content="Sum up."))
    reply = await any_model.with_config(model_for("openai:gpt-4.1")).ainvoke(messages)
    return {"finding": f"{reply.content} ({state['rounds']} rounds)"}


async def write(state: Project, config: RunnableConfig):
    name = Settings(**config["configurable"]).writer
    prompt = "\n".join([state["brief"], *state["notes"]])
    report = await any_model.with_config({"model": name}).ainvoke([HumanMessage(content=prompt)])
    return {"report": report.text, "messages": [report], "notes": {"type": "replace", "value": []}}


researcher = StateGraph(Work, output=Finding, config_schema=Settings).add_node(dig).add_node(sum_up)
researcher = researcher.add_edge(START, "dig").add_edge("sum_up", END).compile()

lead = StateGraph(Lead, config_schema=Settings).add_node(plan).add_node(delegate).add_edge(START, "plan")

builder = StateGraph(Project, input=Request, config_schema=Settings)
builder.add_node("scope", scope)
builder.add_node("lead", lead.compile())
builder.add_node("write", write)
builder.add_edge(START, "scope")
builder.add_edge("lead", "write")
