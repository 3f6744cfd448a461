"""Annotations may name what exists only for type checkers. From Python 3.14 they need no quotes or import."""

import runpy
import sys

PROGRAM = """
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

from treadle import END, AIMessage, Command, MessagesState, StateGraph, ToolNode, tool

if TYPE_CHECKING:
    from elsewhere import Absent


def join(old: Absent, new: list[Absent]) -> Absent:
    return old + new


class State(TypedDict):
    log: Annotated[list, join]


class Private(TypedDict):
    secret: str


def first(state: Absent, config: Absent) -> Command[Literal["second"]]:
    return Command(update={"log": [1], "secret": "s"}, goto="second")


class Second:
    def __call__(self, state: Private, runtime: Absent[int] | None = None) -> Absent.Update:
        return {"log": [state["secret"], runtime is not None]}


def route(state: dict[str, Absent]) -> Absent:
    return END


builder = StateGraph(State).add_node(first).add_node("second", Second()).add_entry("first")
graph = builder.add_conditional_edges("second", route).compile()


@tool
def divide(by: int) -> Absent:
    "Divide one."
    return 1 / by


def explain(error: ZeroDivisionError) -> Absent:
    return "not by zero"


tools = StateGraph(MessagesState).add_node("tools", ToolNode([divide], handle_tool_errors=explain))
asked = AIMessage(tool_calls=[{"name": "divide", "args": {"by": 0}, "id": "1"}])
answer = tools.add_entry("tools").compile().invoke({"messages": [asked]})["messages"][-1]
"""


def test_nodes_routers_reducers_and_tools_may_name_types_that_are_never_imported(tmp_path):
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    (tmp_path / "lazily_typed.py").write_text(future + PROGRAM)
    program = runpy.run_path(tmp_path / "lazily_typed.py")
    assert program["graph"].invoke({}) == {"log": [1, "s", True]}
    assert "first -.-> second" in program["graph"].get_graph().draw_mermaid()
    assert program["answer"].content == "not by zero"
