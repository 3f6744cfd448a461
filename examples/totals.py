"""A thread remembers: each turn adds to the same total, and another thread starts anew."""

import operator
from typing import Annotated, NotRequired, TypedDict

from treadle import START, InMemorySaver, StateGraph


class State(TypedDict):
    total: Annotated[int, operator.add]
    turn: NotRequired[str]


def add_one(state):
    return {"total": 1}


graph = StateGraph(State).add_node(add_one).add_edge(START, "add_one").compile(InMemorySaver())

if __name__ == "__main__":
    first, second = ({"configurable": {"thread_id": name}} for name in ("first", "second"))
    print(graph.invoke({"total": 1, "turn": "First Turn"}, first))  # 2
    print(graph.invoke({"turn": "Next Turn"}, first))  # 3
    print(graph.invoke({"total": 5}, first))  # 9
    print(graph.invoke({"total": 5}, second))  # 6
