"""Graphs for the inspector's tests, which hold still mid-run until a test lets them go on."""

import operator
from threading import Event
from typing import Annotated, TypedDict

from treadle import START, AIMessage, StateGraph, create_agent, create_supervisor, interrupt, tool
from treadle.flows import Sleep
from treadle.models import ChatModel
from treadle.testing import ScriptedModel

PRICED_MODEL = "openai:gpt-4o"


class Parrot(ChatModel):
    """Repeats the last message, or calls `pay` if asked to. At "slowly" it stops after its first words."""

    def __init__(self, name, gate):
        self.name, self.gate = name, gate

    def reply(self, request, tokens):
        said = request[-1].text
        if said == "pay":
            return AIMessage(tool_calls=[{"name": "pay", "args": {"amount": 5}, "id": "call_0"}])
        if said == "slowly":
            tokens.put("**First** words")
            while not self.gate.is_set():
                yield Sleep(0.01)
            tokens.put(", then the rest")
            return AIMessage("**First** words, then the rest")
        usage = {"input_tokens": 1000, "output_tokens": 200}
        return AIMessage(f"{self.name} heard:\n\n{said}", usage=usage, model=PRICED_MODEL)


class Sums(TypedDict):
    n: int
    log: Annotated[list[str], operator.add]


class Scene:
    def __init__(self):
        self.gate = Event()
        self.paid = []
        self.models = {"other": Parrot("other", self.gate)}

        @tool(needs_approval=True)
        def pay(amount: int) -> str:
            """Pay."""
            self.paid.append(amount)
            return f"paid {amount}"

        clerk = create_agent(Parrot("parrot", self.gate), [pay], name="clerk")
        self.graphs = {
            "clerk": clerk,
            "team": create_supervisor(ScriptedModel(_delegate), [clerk], name="boss"),
            "caller": create_agent(ScriptedModel(_delegate), [clerk.as_tool()]),
            "sums": self._sums(),
        }

    def _sums(self):
        def check(state):
            if state["n"] < 0 and not self.gate.is_set():
                raise ValueError("<b>n</b> is negative")
            n = state["n"] or interrupt("Which number?", response_schema=int)
            return {"n": n, "log": ["checked"]}

        builder = StateGraph(Sums).add_node(check).add_edge(START, "check")
        for name, factor in {"double": 2, "triple": 3}.items():
            builder.add_node(name, lambda state, factor=factor: {"log": [f"got {state['n'] * factor}"]})
            builder.add_edge("check", name)
        builder.add_node("report", lambda state: {"log": [f"report on {state['n']}"]})
        return builder.add_edge(["double", "triple"], "report").compile()


def _delegate(request):
    if request[-1].type == "tool":
        return f"The clerk says: {request[-1].text}"
    return AIMessage(tool_calls=[{"name": "clerk", "args": {"task": request[-1].text}}])
