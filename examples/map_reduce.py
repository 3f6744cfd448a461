"""Send runs a node once for each item, in parallel, and a reducer gathers the results."""

import operator
from collections import Counter
from typing import Annotated, TypedDict

from treadle import START, Send, StateGraph


class State(TypedDict):
    documents: list[str]
    counts: Annotated[Counter, operator.add]
    commonest: str


def count(document: str):
    return {"counts": Counter(document.lower().split())}


def choose(state):
    return {"commonest": state["counts"].most_common(1)[0][0]}


builder = StateGraph(State).add_sequence([count, choose])
builder.add_conditional_edges(
    START, lambda state: [Send("count", text) for text in state["documents"]], ["count"]
)
graph = builder.compile()

if __name__ == "__main__":
    print(graph.invoke({"documents": ["warp and weft", "the weft crosses", "weft"]})["commonest"])
