"""Graphs for the inspector's tests, which hold still mid-run until a test lets them go on."""

import asyncio
import operator
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from threading import Event
from typing import Annotated, Literal, TypedDict

from langchain_core import messages as ported_messages
from langchain_core.tools import tool as ported_tool
from pydantic import BaseModel, Field

from tests.support.langchain import Scripted, calling, tool_loop
from treadle import (
    START,
    AIMessage,
    MessagesState,
    Plan,
    StateGraph,
    Workspace,
    create_agent,
    create_supervisor,
    interrupt,
    tool,
)
from treadle.flows import Sleep
from treadle.langchain import agents as ported_agents
from treadle.langchain.middleware import HumanInTheLoopMiddleware
from treadle.models import ChatModel
from treadle.testing import ScriptedModel

SMALL_USAGE = {"input_tokens": 10, "output_tokens": 5}
PRICED_MODEL = "openai:gpt-4o"


class Parrot(ChatModel):
    """Repeats the last message, or calls tools if asked to. At "slowly" it stops after its first words."""

    def __init__(self, name, gate):
        self.name, self.gate = name, gate

    def reply(self, request, tokens):
        said = request[-1].text
        if said in ("pay", "pay twice"):
            return AIMessage(tool_calls=[{"name": "pay", "args": {"amount": 5}, "id": "call_0"}])
        if said == "paid 5" and request[-3].text == "pay twice":
            return _calling(pay={"amount": 6})
        if said == "pay and look":
            return _calling(pay={"amount": 5}, look={}).replace(usage=SMALL_USAGE)
        if said == "wire":
            return _calling(wire={"account": Scene.NUMBERS[0], "ref": Scene.NUMBERS[1], "rate": 1.0})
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


class Address(BaseModel):
    town: str = Field(min_length=2)


class Order(BaseModel):
    count: int = Field(gt=2)
    size: Literal["small", "large"]
    due: date
    to: Address
    gift: str | None = None


class Shipping(BaseModel):
    urgent: bool
    note: str
    days: int = 2


class Line(TypedDict):
    count: int


class Bill(TypedDict):
    price: Decimal
    due: date
    to: Address
    lines: list[Line]
    total: str


def _billing():
    def add_up(state):
        count = sum(line["count"] * 2 for line in state["lines"])
        return {"total": f"{state['price'] * count} to {state['to'].town} in {state['due'].year}"}

    builder = StateGraph(Bill).add_node(add_up).add_edge(["pack", "weigh"], "add_up")
    for name in ("pack", "weigh"):
        builder.add_node(name, lambda state: None).add_edge(START, name)
    return builder.compile()


class Count(TypedDict):
    n: int


@dataclass
class Guest:
    name: str


class Scene:
    NUMBERS = 1234567890123456789, 10**25 + 1
    """JavaScript would round the first, and orjson the second."""

    def __init__(self, folder):
        self.folder = folder
        self.gate = Event()
        self.paid = []
        self.models = {"other": Parrot("other", self.gate)}

        @tool(needs_approval=True)
        def pay(amount: int) -> str:
            """Pay."""
            self.paid.append(amount)
            return f"paid {amount}"

        @tool(needs_approval=True)
        def wire(account: int, ref: int, rate: float) -> str:
            """Send money."""
            self.paid.append((account, ref, rate))
            return f"{rate:.2f}"

        def ship(order):
            self.paid.append(interrupt("How?\n\n" * 30, response_schema=Shipping).model_dump())

        parrot = Parrot("parrot", self.gate)
        clerk = create_agent(parrot, [pay, look, wire], name="clerk")
        self.graphs = {
            "clerk": clerk,
            "team": create_supervisor(ScriptedModel(_delegate), [clerk], name="boss"),
            "caller": create_agent(ScriptedModel(_delegate), [clerk.as_tool()]),
            "sums": self._sums(),
            "orders": _line(Order, ship).compile(),
            "billing": _billing(),
            "coder": self._coder(),
            **_small_graphs(parrot),
            **self._ported(),
        }

    def _coder(self):
        (self.folder / "notes.txt").write_text("-- old\n")
        plan = [{"text": "Read", "status": "done"}, {"text": "Edit", "status": "in_progress"}]
        replies = [
            _calling(update_plan={"steps": plan}, read_file={"path": "notes.txt"}),
            _calling(write_file={"path": "notes.txt", "text": "<b>new</b>\n"}),
            "Tidied.",
        ]
        return create_agent(ScriptedModel(replies), middleware=[Workspace(self.folder), Plan()])

    def _ported(self):
        @ported_tool
        def pay() -> str:
            """Pay, once a person agrees."""
            return interrupt("May I?")

        @ported_tool
        def refund(euros: int) -> str:
            """Pay back."""
            self.paid.append(euros)
            return "refunded"

        asking = ported_messages.AIMessage(
            "**Checking**", tool_calls=calling(("refund", {"euros": 5})).tool_calls
        )
        review = [HumanInTheLoopMiddleware({"refund": True})]
        return {
            "ported": tool_loop(
                Scripted(replies=[calling(("pay", {}), ("look", {}))]), [pay, ported_tool(look)]
            ),
            "reviewed": ported_agents.create_agent(
                Scripted(replies=[asking, "All done"]), [refund], middleware=review
            ),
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


def look() -> str:
    """Look around."""
    return "nothing here"


def _calling(**calls):
    return AIMessage(tool_calls=[{"name": name, "args": args} for name, args in calls.items()])


def _line(schema, *nodes, **options):
    return StateGraph(schema, **options).add_sequence(nodes).add_edge(START, nodes[0].__name__)


def _small_graphs(model):
    def rewrap(state):
        return {"messages": [("assistant", model.invoke(state["messages"]).text)]}

    async def linger(state):
        await asyncio.Event().wait()

    def mix(state):
        return {"messages": [model.invoke(state["messages"]), AIMessage("Mine.", usage=SMALL_USAGE)]}

    def add(state):
        return {"n": state["n"] + 1}

    def twice(state):
        return adder.invoke(adder.invoke(state))

    def greet(state, runtime):
        return {"log": [f"{interrupt('Which word?')}, {runtime.context.name}"]}

    def unless_unlucky(old, new):
        if new == 13:
            raise ValueError("unlucky")
        return new

    adder, lasting = _line(Count, add).compile(), _line(Count, add).compile(checkpointer=True)
    return {
        "rewrapping": _line(MessagesState, rewrap, linger).compile(),
        "mixed": _line(MessagesState, mix).compile(),
        "nesting": _line(Count, twice).add_node("lasting", lasting).add_edge("twice", "lasting").compile(),
        "greeter": _line(Sums, greet, context_schema=Guest).compile(),
        "endless": _line(Count, add).add_edge("add", "add").compile().with_config(recursion_limit=3),
        "picky": _line(TypedDict("Picky", {"n": Annotated[int, unless_unlucky]}), add).compile(),
    }


def _delegate(request):
    if request[-1].type == "tool":
        return f"The clerk says: {request[-1].text}"
    return AIMessage(tool_calls=[{"name": "clerk", "args": {"task": request[-1].text}}])
