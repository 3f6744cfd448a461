"""The main table: each program at its usual size against LangGraph, and at ten times that size."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import programs, timing
from benchmarks.figures import Row, duration, faster, number
from benchmarks.libraries import LANGGRAPH, TREADLE

MAX_GROWTH = 1.5


@dataclass(frozen=True)
class Rival:
    """A third way to run a workload."""

    name: str
    program: Callable
    title: str
    target: int | None = None


@dataclass(frozen=True)
class Workload:
    program: Callable
    size: int
    unit: str
    """What `size` counts."""
    target: int
    label: str
    title: str
    per_unit: bool = True
    """Whether the main table gives the time of one unit, or of the whole trial."""
    rival: Rival | None = None

    def measure(self, plan):
        sides = {lib.name: self.program(lib, self.size, plan.folder()) for lib in plan.libraries}
        if rival := LANGGRAPH in plan.libraries and self.rival:
            sides[rival.name] = rival.program(self.size, plan.folder())
        seconds = timing.race(sides, plan, programs.outcome)
        if self.per_unit:
            seconds = {name: total / self.size for name, total in seconds.items()}
        yield faster("speed", self.title, seconds, self.target, label=self.label)
        if rival:
            yield faster("speed", rival.title, seconds, rival.target, rival=rival.name)

    def measure_growth(self, plan):
        sides = {size: self.program(TREADLE, size, plan.folder()) for size in (self.size, 10 * self.size)}
        small, large = (total / size for size, total in timing.race(sides, plan).items())
        cells = {
            "Workload": self.label,
            "Cost of one": self.unit,
            "At its size": duration(small),
            "At ten times": duration(large),
            "Growth": number(large / small),
            "At most": str(MAX_GROWTH),
        }
        yield Row("growth", cells, large / small <= MAX_GROWTH)

    def profile(self, plan, scale=1):
        return timing.profile(self.program(TREADLE, scale * self.size, plan.folder()))


WORKLOADS = {
    "counter": Workload(
        programs.counter,
        size=1000,
        unit="step",
        target=20,
        label="Counter loop",
        title="A step of a counter loop with a router: 1,000 steps, no saver",
        rival=Rival("Burr", programs.counter_on_burr, "The same step, against Apache Burr", target=1),
    ),
    "counter-sqlite": Workload(
        programs.counter_on_sqlite,
        size=300,
        unit="step",
        target=13,
        label="Counter loop on SQLite",
        title="A step of the counter loop on a SQLite file: 300 steps",
    ),
    "sends": Workload(
        programs.sends,
        size=1000,
        unit="task",
        target=20,
        label="1,000 Sends",
        title="A task among 1,000 Sends to an async node",
    ),
    "subgraphs": Workload(
        programs.subgraphs,
        size=50,
        unit="subgraph",
        target=13,
        label="50 subgraphs",
        title="50 Sends into a 10-step async subgraph, in-memory saver",
        per_unit=False,
    ),
    "agent": Workload(
        programs.agent,
        size=40,
        unit="round trip",
        target=15,
        label="Agent with tools",
        title="A tool round trip of `create_agent`: 40 of them, in-memory saver",
    ),
    "chat": Workload(
        programs.chat,
        size=20,
        unit="message held",
        target=9,
        label="Chat, 20 messages",
        title="A chat turn on SQLite, 20 messages of 500 bytes in the history",
        per_unit=False,
    ),
    "long-chat": Workload(
        programs.chat,
        size=2000,
        unit="message held",
        target=100,
        label="Chat, 2,000 messages",
        title="A chat turn on SQLite, 2,000 in the history",
        rival=Rival("DeltaChannel", programs.chat_on_delta_channel, "The same turn, against `DeltaChannel`"),
        per_unit=False,
    ),
    "ported-chat": Workload(
        programs.langchain_chat,
        size=20,
        unit="message held",
        target=5,
        label="Ported chat, 20 messages",
        title="A ported chat's turn on SQLite, with a LangChain model and 20 LangChain messages",
        per_unit=False,
    ),
    "long-ported-chat": Workload(
        programs.langchain_chat,
        size=2000,
        unit="message held",
        target=5,
        label="Ported chat, 2,000 messages",
        title="A ported chat's turn on SQLite, with a LangChain model and 2,000 LangChain messages",
        per_unit=False,
    ),
}
