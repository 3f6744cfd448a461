"""A checkpoint: the state between two steps, and the jobs that come next."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from treadle.engine.interface.control import Command, Interrupt, Send
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import Values
from treadle.engine.thread.jobs import Job, writes_of
from treadle.storage.log.appender import NEW_CHAIN
from treadle.storage.log.baseline import EMPTY, Grown
from treadle.storage.log.entries import Caller, Source

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_NO_NODES = frozenset[str]()


class Checkpoint:
    __slots__ = (
        *("at", "baseline", "caller", "chain", "deferred", "grown", "had_context", "is_migrated"),
        *("jobs", "joins", "jumps", "metadata", "namespace", "parent", "preview", "ran", "seq", "source"),
        *("step", "upward", "values"),
    )

    def __init__(self, step: int, source: Source, values: Values, jobs: list[Job]) -> None:
        self.step = step
        self.source = source
        self.values = values
        self.jobs = jobs

        # What the step before it left. Most checkpoints have none of this.
        self.ran: Sequence[str] = ()
        self.joins: Mapping[str, frozenset[str]] = _NOTHING
        """The sources that have reached each join."""
        self.deferred = _NO_NODES
        self.upward: Sequence[Command[Any]] = ()
        """Commands for the parent graph. A checkpoint that has some is its graph's last."""
        self.jumps: Sequence[str | Send] = ()
        """The `goto` of a Command that began the thread."""

        # What its own step has come to.
        self.preview: Values | None = None
        """The state with its jobs' writes, if that was worked out before the step's end."""
        self.grown: Grown = {}
        """The lists that its jobs' writes only lengthen, which storage then need not compare."""

        # Where and how it is stored.
        self.seq = self.parent = 0
        self.at = 0
        """Microseconds since the epoch."""
        self.namespace = ""
        self.caller: Caller | None = None
        self.metadata = _NOTHING
        self.had_context = False
        self.is_migrated = False
        """Its values have had migrations that are not stored yet."""
        self.baseline = EMPTY
        self.chain = NEW_CHAIN

    @property
    def open_questions(self) -> list[Interrupt]:
        return [question for job in self.jobs for question in job.open_questions]

    @property
    def waiting(self) -> list[Job]:
        return [job for job in self.jobs if job.outcome is None]

    def present_values(self, program: Program) -> Values:
        """The state with the writes of the jobs that have finished. If they clash, the step will say so."""
        if self.is_migrated and self.preview is not None:
            return self.preview
        with suppress(Exception):
            return program.channels.apply(self.values, writes_of(self.jobs))
        return self.values

    def next(self, source: Source, jobs: list[Job]) -> "Checkpoint":
        """A checkpoint that follows this one without a step having run."""
        after = Checkpoint(self.step + 1, source, self.values, jobs)
        after.ran, after.joins, after.deferred = self.ran, self.joins, self.deferred
        after.upward, after.jumps = self.upward, self.jumps
        return after

    def replacement(self, jobs: list[Job]) -> "Checkpoint":
        """A checkpoint to take this one's place in history."""
        after = self.next(self.source, jobs)
        after.step, after.parent = self.step, self.parent
        return after
