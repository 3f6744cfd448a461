"""Two releases of the same graphs. The new one has a node `review`, and one migration."""

import operator
from typing import Annotated, TypedDict

from treadle import END, START, AIMessage, MessagesState, StateGraph, create_agent, interrupt
from treadle.testing import ScriptedModel


class Case(TypedDict, total=False):
    then: str
    log: Annotated[list[str], operator.add]


def graphs(release):
    def first(state):
        return {"log": [f"first by {release}"]}

    def review(state):
        return {"log": [f"review said {interrupt('Is it fine?')}"]}

    def second_look(state):
        return {"messages": AIMessage(f"review said {interrupt('Is it fine?')}")}

    case = StateGraph(Case).add_node(first).add_edge(START, "first")
    case.add_conditional_edges("first", lambda state: state.get("then", END))
    helper = StateGraph(MessagesState).add_node("begin", lambda state: None).add_edge(START, "begin")
    if release == "new":
        case.add_node(review)
        helper.add_node("review", second_look).add_edge("begin", "review")
    inner = case.compile()
    migrated = case.compile(migrations=[lambda values: values] if release == "new" else [])

    def reply(request):
        last = request.messages[-1]
        if last.type == "tool":
            return last.text
        return AIMessage("", tool_calls=[{"name": "helper", "args": {"task": "Look."}}])

    return {
        "case": inner,
        "migrated": migrated,
        "nested": StateGraph(Case)
        .add_node("call", lambda state: inner.invoke(state))
        .add_edge(START, "call")
        .compile(),
        "team": create_agent(
            ScriptedModel(reply), [helper.compile().as_tool("helper", description="Looks.")]
        ),
    }


GRAPHS, MODELS = graphs("old"), {}
