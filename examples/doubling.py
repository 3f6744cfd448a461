"""A loop with a router, streamed step by step."""

import operator
from typing import Annotated, Literal, TypedDict

from treadle import END, START, StateGraph


class State(TypedDict):
    total: Annotated[int, operator.add]


def add_one(state):
    return {"total": 1}


def double(state):
    return {"total": state["total"]}


def route(state) -> Literal["double", "__end__"]:
    return "double" if state["total"] < 6 else END


builder = StateGraph(State).add_node(add_one).add_node(double)
builder.add_edge(START, "add_one").add_conditional_edges("add_one", route).add_edge("double", "add_one")
graph = builder.compile()

if __name__ == "__main__":
    print([state["total"] for state in graph.stream({"total": 1}, stream_mode="values")])  # 1 2 4 5 10 11
    print(graph.get_graph().draw_mermaid())
