"""Where code is running: a Run is one call from outside, and holds a Frame for each graph that it enters."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import treadle
from treadle.engine.interface.config import Config
from treadle.engine.interface.control import RunControl
from treadle.engine.interface.observer import Observer
from treadle.engine.interface.task import GraphCall, Memo, Runtime, Task, Wrapper
from treadle.engine.observe.audience import NOBODY, Audience
from treadle.engine.program.nodes import Program
from treadle.engine.program.policies import InMemoryCache
from treadle.engine.program.state import Update, Values
from treadle.engine.thread import journal
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import Job, writes_of
from treadle.engine.thread.memos import StoredMemo
from treadle.engine.thread.places import ROOT, Place, Role
from treadle.errors import AnswerError
from treadle.flows import IO, Flow, Promise, Scope
from treadle.storage.log.appender import Appender
from treadle.storage.log.entries import CheckpointEntry, Move
from treadle.storage.log.marks import memo_scope

Labels: TypeAlias = tuple[dict[str, Any], dict[str, Any]]
"""The metadata of each of a frame's checkpoints, and the fields that all their records have."""


def forwarded(path: str) -> Any:
    """A read-only attribute that stands for another, such as "run.id". Reading it runs no Python code."""
    return property(attrgetter(path))


class Run:
    begins_turn = False
    follows_up = False
    """Its own turn is over, and it takes another for the messages that came too late for that."""
    has_context = False
    undo_input: Callable[[], None] | None = None
    """Takes back the update that came with an answer, if the answer is refused."""

    def __init__(self) -> None:
        self.log: Appender | None = None
        self.lazy = False
        """Nothing is committed until the run ends."""
        self.control: RunControl | None = None
        self.answers: dict[str, Any] = {}
        self.refusals: list[AnswerError] = []
        self.last_news: list[Callable[[], None]] = []
        """Listeners hear of a question only once the thread is free, so that it can be answered on sight."""
        self.lasting: dict[str, tuple[Scope | None, Promise[None]]] = {}
        """The running calls of subgraphs that keep their state, by namespace, and the end of each."""
        self.memos: dict[str, Memo] = {}
        self.unstored_seqs = count(2**31)

    @cached_property
    def id(self) -> str:
        return os.urandom(8).hex()

    @cached_property
    def salt(self) -> str:
        return self.log.salt if self.log else os.urandom(10).hex()


@dataclass(eq=False, repr=False, slots=True)
class Setup:
    """What one call of a graph runs with, from its options, its graph and the graphs around it."""

    context: Any
    store: Any
    cache: InMemoryCache | None
    agent: str | None
    interrupt_before: frozenset[str]
    interrupt_after: frozenset[str]
    middleware: tuple[Wrapper, ...] = ()
    inherited: tuple[Wrapper, ...] = ()
    """The part of the middleware that passes on to the graphs that this one's nodes call."""


class Frame(GraphCall):
    checkpoint: Checkpoint

    run_id: str = forwarded("run.id")
    salt: str = forwarded("run.salt")
    graph: "treadle.GraphInfo" = forwarded("program.info")
    path: tuple[str, ...] = forwarded("place.path")
    namespace: str = forwarded("place.namespace")
    agent: str | None = forwarded("setup.agent")
    values: Mapping[str, Any] = forwarded("checkpoint.values")

    def __init__(self, run: Run, program: Program, config: Config, setup: Setup, place: Place = ROOT) -> None:
        self.run = run
        self.program = program
        self.config = config
        self.setup = setup
        self.place = place
        self.scratch = {}
        self.log: Appender | None = None
        """The run's, unless this graph stores nothing."""
        self.audience: Audience = NOBODY
        self.caller: Task | None = None
        self.outer: Frame | None = None
        self.input: Any = None
        self.last_step = 0
        """The step at which the recursion limit stops it."""
        self.has_plain_steps = False
        self.labels: Labels | None = None
        self.journal: Any = journal
        """The module, or what stands in for it where the state has keys that are never stored."""
        self.handed: list[Update] = []
        """If the graph is a node: every write since its input, for its parent."""
        if program.channels.untracked:
            from treadle.engine.thread.untracked import UntrackingJournal

            self.journal = UntrackingJournal(program.channels.untracked)

    @classmethod
    def outermost(cls, run: Run, program: Program, config: Config, place: Place = ROOT) -> "Frame":
        gates = program.interrupt_before, program.interrupt_after
        return cls(
            run, program, config, Setup(None, program.store, program.cache, program.name, *gates), place
        )

    @property
    def runtime(self) -> Runtime[Any]:
        return Runtime(self.setup.context, self.setup.store)

    @property
    def is_stored(self) -> bool:
        return self.log is not None

    def memo(self, name: str, per: Literal["turn", "thread"]) -> Flow[Memo]:
        run, scope = self.run, memo_scope(per, name)
        if scope not in run.memos:
            is_new = run.log is None or not run.log.lease.head or (per == "turn" and run.begins_turn)
            read = partial(StoredMemo, run.log, scope, is_new=is_new)
            run.memos.setdefault(scope, read() if is_new else (yield from self.on_saver(read)))
        return run.memos[scope]

    def commit(self, *, sync: bool = False, now: bool = False) -> Flow[None]:
        if write := self.start_commit(sync, now):
            yield write

    def start_commit(self, sync: bool = False, now: bool = False) -> IO | None:
        """Commit, or give the effect that does if the saver blocks. It spares each step a generator."""
        log = self.run.log
        if log is not None and log.stored < log.head and (sync or now or not self.run.lazy):
            if log.saver.blocking:
                return IO(log.flush, sync)
            log.flush(sync)
        return None

    def on_saver(self, fn: Callable[..., Any], *args: Any) -> Flow[Any]:
        """Call something that reads the run's log, off the event loop if that blocks."""
        assert self.run.log is not None
        return self.run.log.saver.perform(fn, *args)

    def equip(self, observers: Sequence[Observer], middleware: Sequence[Wrapper], *, of_run: bool) -> None:
        """Add a graph's own observers and middleware, or those that its caller gave for the whole run."""
        setup = self.setup
        for wrapper in reversed(middleware):
            bound = wrapper.bind(self)
            setup.middleware = (bound, *setup.middleware)
            if of_run or wrapper.nested:
                setup.inherited = (bound, *setup.inherited)
        if observers:
            self.audience = self.audience.joined(observers, self)

    def as_input(self, values: Values, update: Update) -> list[Update]:
        """An input as writes. What the graph above has validated need not be validated again."""
        channels, outer = self.program.channels, self.outer
        if channels.model is None or outer is None:
            return [update]
        return channels.vouch(values, [update], outer.program.channels, outer.checkpoint.values)

    def store_checkpoint(
        self,
        checkpoint: Checkpoint,
        base: Checkpoint | None,
        *,
        outer: Checkpoint | None = None,
        extra: Mapping[str, Any] | None = None,
        **marks: Any,
    ) -> None:
        """Make this the frame's checkpoint, and buffer its record as `journal.write_checkpoint` does."""
        place = self.place
        if place is not ROOT:
            checkpoint.namespace, checkpoint.caller = place.namespace, place.caller
        if base is not None and "replaces" not in marks:
            checkpoint.parent = base.seq
        if self.log is None:
            checkpoint.seq = next(self.run.unstored_seqs)
        else:
            checkpoint.metadata, own_marks = self.labels or self.work_out_labels()
            if self.program.context_schema is not None and place is ROOT:
                goes_on = base is not None and base.had_context and checkpoint.source != "input"
                if self.setup.context is not None or goes_on:
                    checkpoint.had_context = marks["context"] = True
            self.journal.write_checkpoint(self.log, checkpoint, base, outer, own_marks | marks, extra)
        for index, job in enumerate(checkpoint.jobs):
            if not job.origin:
                job.origin, job.index = checkpoint.seq, index
        self.checkpoint = checkpoint

    def work_out_labels(self, marks: dict[str, Any] | None = None) -> Labels:
        """`marks` say which graph wrote the checkpoints. By default it is the frame's own."""
        if marks is None:
            marks = self.program.marks.copy()
            if self.place.role is Role.CALLED:
                marks["graph"] = self.program.signature
        # Of `configurable`, only the model's name is stored: the rest may hold keys.
        model = self.config["configurable"].get("model")
        metadata: dict[str, Any] = {"model": model} if isinstance(model, str) else {}
        if given := self.config.get("metadata"):
            metadata = {
                key: value for key, value in given.items() if isinstance(value, str | int | float)
            } | metadata
        if metadata:
            marks["data"] = journal.metadata_data(metadata)
        if self.place.caller is not None:
            marks["up"] = [*self.place.caller]
        self.labels = metadata, marks
        return self.labels

    def keep_marks_of(self, entry: CheckpointEntry) -> None:
        """Have its checkpoints say that they are by the same graph as this one."""
        body: Mapping[str, Any] = entry.body
        self.work_out_labels(
            {name: body[name] for name in ("graph", "migrations", "validated") if name in body}
        )

    def report(
        self,
        checkpoint: Checkpoint,
        job: Job,
        move: Move,
        value: Any,
        key: str = "",
        notes: Sequence[Any] = (),
    ) -> None:
        """Buffer a job's move, and make it. One that cannot be stored is not made."""
        if self.log is not None:
            self.journal.write_move(self.log, checkpoint, job, move, value, key, notes)
        job.advance(move, value, key)

    def announce(self, happening: str, *args: Any) -> None:
        self.audience.announce(happening, self, *args)

    def announce_step(self, jobs: list[Job]) -> None:
        """The step of these jobs has led to the present checkpoint."""
        self.announce("step_ended", self.checkpoint, any(any(updates) for _, updates in writes_of(jobs)))

    def retract(self) -> None:
        """What was about to be announced was not stored."""
        self.audience.news.clear()
        self.run.last_news.clear()
