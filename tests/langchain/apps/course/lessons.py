"""A course's lessons: summaries, trimming, breakpoints, edits, time travel, map and reduce."""

import operator
from typing import Annotated

from langchain_core.messages import AnyMessage, HumanMessage, RemoveMessage, SystemMessage, trim_messages
from langchain_openai import ChatOpenAI
from langgraph.constants import END, START
from langgraph.errors import NodeInterrupt
from langgraph.graph import MessagesState, StateGraph
from langgraph.graph.message import add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import RetryPolicy, Send
from pydantic import BaseModel
from typing_extensions import TypedDict

llm = ChatOpenAI(model="gpt-4.1", temperature=0)


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def calculator():
    def assistant(state: MessagesState):
        return {
            "messages": [llm.bind_tools([multiply]).invoke([SystemMessage("Do sums."), *state["messages"]])]
        }

    builder = StateGraph(MessagesState)
    builder.add_node("assistant", assistant, retry=RetryPolicy(max_attempts=2))
    builder.add_node("tools", ToolNode([multiply]))
    builder.add_edge(START, "assistant")
    builder.add_conditional_edges("assistant", tools_condition)
    builder.add_edge("tools", "assistant")
    return builder


class Chat(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages] = []
    summary: str = ""


def summariser():
    def talk(state: Chat):
        if len(state.messages[-1].content) > 40:
            raise NodeInterrupt("That is too long.")
        recent = trim_messages(state.messages, max_tokens=3, token_counter=len, start_on="human")
        return {"messages": llm.invoke([SystemMessage(f"So far: {state.summary}"), *recent])}

    def sum_up(state: Chat):
        summary = llm.invoke([*state.messages, HumanMessage("Sum it up.")]).content
        last = state.messages[-1]
        last.content = last.content.upper()
        return {
            "summary": summary,
            "messages": [*(RemoveMessage(id=m.id) for m in state.messages[:-2]), last],
        }

    builder = StateGraph(Chat).add_node(talk).add_node(sum_up).add_edge(START, "talk")
    return builder.add_conditional_edges("talk", lambda state: "sum_up" if len(state.messages) > 4 else END)


class Topics(BaseModel):
    topics: list[str]


class Essay(TypedDict):
    subject: str
    plan: Topics
    sections: Annotated[list, operator.add]


class Interview(MessagesState):
    topic: str
    sections: list


def essayist():
    def interview(state: Interview):
        answer = llm.invoke(state["messages"])
        answer.name = "expert"
        return {"messages": [answer], "sections": [f"{state['topic']}: {answer.text}"]}

    def spread(state: Essay):
        return [
            Send("interview", {"topic": t, "messages": [HumanMessage(f"On {t}?")]})
            for t in state["plan"].topics
        ]

    builder = StateGraph(Essay)
    builder.add_node(
        "outline", lambda state: {"plan": llm.with_structured_output(Topics).invoke(state["subject"])}
    )
    builder.add_node(
        "interview", StateGraph(Interview).add_node(interview).add_edge(START, "interview").compile()
    )
    return builder.add_edge(START, "outline").add_conditional_edges("outline", spread, ["interview"])
