"""The state between two steps, the jobs that come next, and how one step's routes plan the next."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from treadle.engine.interface.control import ABSENT, START, Command, Interrupt, Send
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import Update, Values
from treadle.storage.log.appender import NEW_CHAIN
from treadle.storage.log.baseline import EMPTY

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_NO_NODES: frozenset[str] = frozenset()


@dataclass(eq=False, repr=False, slots=True)
class Outcome:
    """What a finished job wrote, and where it leads."""

    updates: list[Update]
    routes: Sequence[str | Send] = ()
    """From its node's edges and routers."""
    jumps: Sequence[str | Send] = ()
    """From its Commands."""
    upward: Sequence[Command[Any]] = ()
    """Its Commands for the parent graph."""


class Job:
    """One planned run of a node. `origin` and `index` identify it for as long as it is unfinished."""

    def __init__(self, node: str, arg: Any = ABSENT) -> None:
        self.node = self.planned_as = node  # They differ if the node has been renamed since.
        self.arg = arg
        self.origin = 0
        """The checkpoint that planned it. An edit carries it into a later one, with its progress."""
        self.index = 0
        self.jumped = False
        """A Command chose it."""
        self.applied = False
        """An edit has already put its writes in the state."""
        self.outcome: Outcome | None = None
        self.error: BaseException | str | None = None
        self.interrupts: tuple[Interrupt, ...] = ()
        self.paused = False
        self.recorded = _NOTHING
        self.answers = _NOTHING
        self.called: Sequence[str] = ()
        """Its calls of graphs, but for a node's own first one."""
        self.notes: Sequence[Any] = ()
        """Its last attempt's."""
        self.redo = False
        """Its own code failed and is being retried, so the graphs that it called to their end run again."""
        self.preview: Values | None = None
        """The state after its own writes alone."""

    @property
    def open_questions(self) -> tuple[Interrupt, ...]:
        if self.outcome is not None:
            return ()
        return tuple(question for question in self.interrupts if question.id not in self.answers)

    @property
    def is_sent(self) -> bool:
        return self.arg is not ABSENT and self.node != START

    @property
    def path(self) -> tuple[Any, ...]:
        return ("__pregel_push", self.index) if self.is_sent else ("__pregel_pull", self.node)

    @property
    def triggers(self) -> tuple[str]:
        return ("__pregel_push" if self.is_sent else f"branch:to:{self.node}",)

    @property
    def has_begun(self) -> bool:
        return bool(self.outcome or self.paused or self.recorded or self.error)

    def afresh(self) -> "Job":
        job = Job(self.node, self.arg)
        job.jumped, job.planned_as = self.jumped, self.planned_as
        return job


class Checkpoint:
    def __init__(self, step: int, source: str, values: Values, jobs: list[Job]) -> None:
        self.step = step
        self.source = source
        self.values = values
        self.jobs = jobs
        self.seq = 0
        self.parent = 0
        self.at = 0
        """Microseconds since the epoch."""
        self.joins: Mapping[str, frozenset[str]] = _NOTHING
        """The sources that have reached each join."""
        self.deferred = _NO_NODES
        self.ran: Sequence[str] = ()
        self.metadata = _NOTHING
        self.namespace = ""
        self.caller: tuple[int, int, str] | None = None
        """In a subgraph: the origin and index of the job that called it, and which of its calls this is."""
        self.baseline = EMPTY
        self.chain = NEW_CHAIN

    @property
    def open_questions(self) -> list[Interrupt]:
        return [question for job in self.jobs for question in job.open_questions]

    def holding(self, values: Values) -> "Checkpoint":
        """This checkpoint, which has no jobs, with other objects for its values."""
        twin = object.__new__(Checkpoint)
        twin.__dict__ = {**self.__dict__, "values": values, "jobs": []}
        return twin

    def copy(self, source: str, jobs: list[Job]) -> "Checkpoint":
        after = Checkpoint(self.step + 1, source, self.values, jobs)
        after.joins, after.deferred, after.ran = self.joins, self.deferred, self.ran
        return after


def writes_of(jobs: Iterable[Job]) -> list[tuple[str, list[Update]]]:
    return [(job.node, job.outcome.updates) for job in jobs if job.outcome is not None and not job.applied]


def plan(program: Program, before: Checkpoint, finished: Sequence[Job], after: Checkpoint) -> None:
    """Give `after` the jobs, join arrivals and deferred nodes that follow from the finished jobs."""
    wanted: dict[str, Job] = {}
    sent: list[Job] = []
    for job in finished:
        assert job.outcome is not None
        for target in job.outcome.jumps:
            _add_job(target, wanted, sent).jumped = True
        for target in job.outcome.routes:
            _add_job(target, wanted, sent)
    if program.joins or program.deferred or before.deferred:
        wanted = _after_waiting(program, before, finished, after, wanted, bool(sent))
    after.jobs = [*(wanted.values() if len(wanted) < 2 else map(wanted.__getitem__, sorted(wanted))), *sent]


def _add_job(target: str | Send, wanted: dict[str, Job], sent: list[Job]) -> Job:
    if isinstance(target, str):
        return wanted.get(target) or wanted.setdefault(target, Job(target))
    sent.append(job := Job(target.node, target.arg))
    return job


def _after_waiting(
    program: Program,
    before: Checkpoint,
    finished: Sequence[Job],
    after: Checkpoint,
    wanted: dict[str, Job],
    has_sends: bool,
) -> dict[str, Job]:
    """Add the targets of full joins, and hold deferred nodes back until nothing else is left."""
    # A full join and a deferred node are used up by running, and an edit runs nothing.
    ran = {job.node for job in finished if job.arg is ABSENT and job.origin}
    joins = {key: seen for key, seen in before.joins.items() if not _used(program, key, seen, ran)}
    for job in finished:
        for join in program.nodes[job.node].joins:
            joins[join.key] = joins.get(join.key, frozenset()) | {job.node}
    after.joins, after.deferred = joins, (before.deferred - ran) | program.deferred.intersection(wanted)
    joined = {program.joins[key].target for key, seen in joins.items() if seen == program.joins[key].sources}
    waiting = after.deferred | (joined & program.deferred)
    ready = {name: wanted.get(name) or Job(name) for name in (wanted.keys() | joined) - waiting}
    return ready if ready or has_sends else {name: Job(name) for name in waiting}


def _used(program: Program, key: str, seen: frozenset[str], ran: set[str]) -> bool:
    join = program.joins[key]
    return join.target in ran and seen == join.sources
