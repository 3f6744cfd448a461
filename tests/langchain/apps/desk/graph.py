"""A trading desk: analysts with tools take turns, two sides debate, and a manager decides."""

import functools
from typing import Annotated

from langchain_core.messages import HumanMessage, RemoveMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from typing_extensions import TypedDict


class Debate(TypedDict):
    history: Annotated[str, "All that was said"]
    count: Annotated[int, "How many have spoken"]


class Desk(MessagesState):
    ticker: Annotated[str, "The company"]
    sender: Annotated[str, "Who spoke last"]
    price_report: str
    news_report: str
    debate: Annotated[Debate, "The debate so far"]
    decision: str


class Kit:
    @staticmethod
    @tool
    def prices(symbol: Annotated[str, "The ticker"], days: Annotated[int, "How far back"] = 3) -> list:
        """Closing prices."""
        return [10.5 + day for day in range(days)]

    @staticmethod
    @tool
    def news(symbol: str) -> str:
        """Today's headlines."""
        raise ConnectionError(f"No feed for {symbol}")


def analyst(llm, subject, tools):
    def analyse(state):
        prompt = ChatPromptTemplate.from_messages(
            [
                ("system", "Study the {subject} of {ticker} with {names}."),
                MessagesPlaceholder(variable_name="messages"),
            ]
        ).partial(subject=subject, ticker=state["ticker"], names=", ".join(each.name for each in tools))
        result = (prompt | llm.bind_tools(tools)).invoke(state["messages"])
        result.name = f"{subject}_analyst"
        return {"messages": [result], f"{subject}_report": "" if result.tool_calls else result.content}

    return analyse


def clear(state):
    return {
        "messages": [RemoveMessage(id=each.id) for each in state["messages"]]
        + [HumanMessage(content="Go on")]
    }


def argue(state, llm, name):
    debate = state["debate"]
    said = llm.invoke(
        f"As {name}, given {state['price_report']} and {state['news_report']}:{debate['history']}"
    )
    return {
        "debate": {"history": f"{debate['history']}\n{name}: {said.content}", "count": debate["count"] + 1},
        "sender": name,
    }


def apologise(state):
    calls = state["messages"][-1].tool_calls
    return {
        "messages": [
            {"role": "tool", "content": repr(state["error"]), "tool_call_id": c["id"]} for c in calls
        ]
    }


class Turns:
    def after_analyst(self, state: Desk):
        return "tools" if state["messages"][-1].tool_calls else "done"

    def after_speaker(self, state: Desk) -> str:
        if state["debate"]["count"] >= 3:
            return "Desk Manager"
        return "Bear Side" if state["sender"] == "bull" else "Bull Side"


def build(quick, deep):
    turns, workflow, before = Turns(), StateGraph(Desk), START
    for subject, tools in (("price", [Kit.prices]), ("news", [Kit.news])):
        name = f"{subject.title()} Analyst"
        workflow.add_node(name, analyst(quick, subject, tools))
        node = ToolNode(tools).with_fallbacks([RunnableLambda(apologise)], exception_key="error")
        workflow.add_node(f"tools_{subject}", node)
        workflow.add_node(f"Clear {subject}", clear)
        workflow.add_edge(before, name)
        workflow.add_conditional_edges(
            name, turns.after_analyst, {"tools": f"tools_{subject}", "done": f"Clear {subject}"}
        )
        workflow.add_edge(f"tools_{subject}", name)
        before = f"Clear {subject}"
    workflow.add_edge(before, "Bull Side")
    for side in ("bull", "bear"):
        workflow.add_node(f"{side.title()} Side", functools.partial(argue, llm=quick, name=side))
        workflow.add_conditional_edges(f"{side.title()} Side", RunnableLambda(turns.after_speaker))
    decide = ChatPromptTemplate.from_template("Decide on {ticker}: {debate}") | deep | StrOutputParser()
    workflow.add_node("Desk Manager", decide | (lambda text: {"decision": text}))
    workflow.add_edge("Desk Manager", END)
    return workflow.compile()
