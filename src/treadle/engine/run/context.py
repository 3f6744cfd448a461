"""Where code is running: a Run holds Frames, one for each graph that it enters, and these hold Tasks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import count
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from treadle.engine.interface import task as declared
from treadle.engine.interface.config import OF_ONE_CALL, Config, TaskAddress
from treadle.engine.interface.control import ABSENT, Command, RunControl
from treadle.engine.interface.current import running_task
from treadle.engine.interface.description import GraphInfo
from treadle.engine.interface.observer import Observer, Span
from treadle.engine.interface.task import Function, GraphCall, Memo, Progress, Runtime, Wrapper
from treadle.engine.program.nodes import Node, Program
from treadle.engine.program.policies import InMemoryCache
from treadle.engine.program.state import Update, isolated
from treadle.engine.thread import journal
from treadle.engine.thread.checkpoint import Checkpoint, Job
from treadle.engine.thread.late import keep_late
from treadle.engine.thread.memos import StoredMemo, read_memo
from treadle.errors import AnswerError, ConfigError
from treadle.flows import IO, Await, Call, Flow, Promise
from treadle.flows.scope import Scope
from treadle.storage.log.appender import Appender

if TYPE_CHECKING:
    from treadle.engine.interface.events import Event
    from treadle.engine.observe.listeners import Listener
    from treadle.engine.run.futures import TaskFuture

T = TypeVar("T")


class Run:
    """One call from outside, with everything beneath it."""

    def __init__(self) -> None:
        self.log: Appender | None = None
        self.lazy = False
        """Nothing is committed until the run ends."""
        self.control: RunControl | None = None
        self.answers: dict[str, Any] = {}
        self.refusals: list[AnswerError] = []
        self.undo_input: Callable[[], None] | None = None
        self.pauses: list[Callable[[], None]] = []
        """What listeners hear only once the thread is free, so that a question can be answered on sight."""
        self.lasting: dict[str, tuple[Scope | None, Promise[None]]] = {}
        """The running calls of subgraphs that keep their state, by namespace, and the end of each."""
        self.unstored_seqs = count(2**31)
        self.lock = Lock()
        self.memos: dict[str, Memo] = {}

    @cached_property
    def id(self) -> str:
        return os.urandom(8).hex()

    @cached_property
    def salt(self) -> str:
        return self.log.salt if self.log else os.urandom(10).hex()


def task_id(salt: str, origin: int, index: int) -> str:
    return f"{origin:08x}-{index >> 16:04x}-{index & 0xFFFF:04x}-{salt[:4]}-{salt[4:16]}"


class Frame(GraphCall):
    """One graph's part in a run."""

    checkpoint: Checkpoint
    namespace = ""
    path: tuple[str, ...] = ()
    agent: str | None = None

    def __init__(self, run: Run, program: Program, config: Config, parent: "Task | None" = None) -> None:
        self.run = run
        self.program = program
        self.config = config
        self.parent = parent
        self.log: Appender | None = None
        self.context: Any = None
        self.store: Any = None
        self.cache: InMemoryCache | None = None
        self.namespace = ""
        self.caller = parent
        self.up: tuple[int, int, str] | None = None
        self.input: Any = None
        self.middleware: tuple[Wrapper, ...] = ()
        self.inherited: tuple[Wrapper, ...] = ()
        self.watchers: tuple[Observer, ...] = ()
        self.stored_path: tuple[str, ...] = ()
        """The path under the nodes' names from before any renaming."""
        self.stream_path: tuple[str, ...] = ()
        self.listeners: tuple[Listener, ...] = ()
        self.paced = False
        """A stream's reader sets its pace, step by step."""
        self.live = False
        """That reader must get chunks while a node runs, so no node may run on the reader's thread."""
        self.handed: list[Update] | None = None
        """As a node: every write since its input."""
        self.upward: list[Command[Any]] | tuple[()] = ()
        self.agent = program.name or (parent.frame.agent if parent else None)
        self.interrupt_before = program.interrupt_before
        self.interrupt_after = program.interrupt_after
        self.scratch = self.locals = dict[Any, Any]()
        """For nodes to share things that last as long as this call of the graph, and are not stored."""
        self.announcements: list[Callable[[], None]] = []
        """What listeners hear once the buffered records are committed."""
        self._metadata: dict[str, Any] | None = None

    @property
    def run_id(self) -> str:
        return self.run.id

    @property
    def graph(self) -> GraphInfo:
        return self.program.info

    @property
    def values(self) -> Mapping[str, Any]:
        return self.checkpoint.values

    @property
    def runtime(self) -> Runtime[Any]:
        return Runtime(self.context, self.store)

    @property
    def is_stored(self) -> bool:
        return self.log is not None

    def memo(self, name: str, per: Literal["turn", "thread"]) -> Flow[Memo]:
        run, log, key = self.run, self.run.log, f"{per}:{name}"
        if key not in run.memos:
            value = None
            if log is not None:
                *_, root = self.outward()
                value = yield from log.saver._perform(read_memo, log, key, root.checkpoint)
            run.memos.setdefault(key, StoredMemo(log, key, value))
        return run.memos[key]

    @property
    def cache_scope(self) -> str:
        """A server's owners share no cached results, as those may come from one owner's memories."""
        return str(self.config["configurable"].get("owner", ""))

    def store_checkpoint(
        self,
        checkpoint: Checkpoint,
        base: Checkpoint | None,
        written: Iterable[str] = (),
        outer: Checkpoint | None = None,
        extra: Mapping[str, Any] | None = None,
        replaces: int = 0,
    ) -> None:
        """Make this the frame's checkpoint, and buffer its record as `journal.write_checkpoint` does."""
        checkpoint.namespace, checkpoint.caller = self.namespace, self.up
        if base is not None and not replaces:
            checkpoint.parent = base.seq
        if self.log is None:
            checkpoint.seq = next(self.run.unstored_seqs)
        else:
            if self._metadata is None:
                self._metadata = self._storable_metadata()
            checkpoint.metadata = self._metadata
            journal.write_checkpoint(self.log, checkpoint, base, written, outer, extra, replaces)
        for index, job in enumerate(checkpoint.jobs):
            if not job.origin:
                job.origin, job.index = checkpoint.seq, index
        self.checkpoint = checkpoint

    def _storable_metadata(self) -> dict[str, Any]:
        """Of `configurable`, only the model's name is stored: the rest may hold keys."""
        model = self.config["configurable"].get("model")
        given = {**self.config.get("metadata", {}), **({"model": model} if isinstance(model, str) else {})}
        return {key: value for key, value in given.items() if isinstance(value, str | int | float)}

    def commit(self, *, now: bool = False, sync: bool = False) -> Flow[None]:
        log = self.run.log
        if log is not None and log.stored < log.head and (now or sync or not self.run.lazy):
            if log.saver.blocking:
                yield IO(log.flush, sync)
            else:
                log.flush(sync)

    def announce(self, event: str, *args: Any) -> None:
        self.announcements += [partial(getattr(listener, event), self, *args) for listener in self.listeners]

    def deliver(self) -> None:
        announcements, self.announcements = self.announcements, []
        for announcement in announcements:
            announcement()

    def retract(self) -> None:
        """What was about to be announced was not stored."""
        self.announcements.clear()
        self.run.pauses.clear()

    def outward(self) -> "Iterator[Frame]":
        """This frame, then those of the graphs around it."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent.frame if frame.parent else None


class Task(declared.Task):
    """One attempt at a job, or a recorded call inside one."""

    def __init__(self, frame: Frame, job: Job, node: Node, key: str = "") -> None:
        self.frame = frame
        self.checkpoint = frame.checkpoint
        self.job = job
        self.node = node
        self.key = key
        """Which recorded call inside the job this is."""
        self.counters: dict[str, int] = {}
        self.ended = False
        self.notes: list[list[Any]] = []
        """For tools that read the log. Each is some short words and numbers, then one storable value."""
        self.spawned: list[TaskFuture[Any]] = []

    @property
    def id(self) -> str:
        return task_id(self.frame.run.salt, self.job.origin, self.job.index)

    @property
    def graph_call(self) -> GraphCall:
        return self.frame

    @property
    def node_name(self) -> str:
        return self.node.name

    @property
    def job_id(self) -> tuple[int, int]:
        return self.job.origin, self.job.index

    @property
    def step(self) -> int:
        return self.checkpoint.step + 1

    @property
    def values(self) -> Mapping[str, Any]:
        return self.checkpoint.values

    def state(self) -> Any:
        return self.node.view.build(self.checkpoint.values)

    def preview(self, result: Any) -> Mapping[str, Any]:
        from treadle.engine.run.outcomes import interpret

        program, name = self.frame.program, self.node.name
        writes = [(name, interpret(program, name, result, has_parent=True).updates)]
        values = program.channels.apply(self.checkpoint.values, writes, trial=True)
        program.channels.validate(values, writes)
        return values

    @property
    def progress(self) -> Progress:
        job = self.job
        return Progress(job.has_begun, bool(job.error), job.interrupts, job.open_questions, job.recorded)

    @property
    def is_gated(self) -> bool:
        return self.node.name in self.frame.interrupt_before

    @property
    def can_pause(self) -> bool:
        return self.frame.run.log is not None

    @property
    def middleware(self) -> tuple[Wrapper, ...]:
        return self.frame.middleware

    @property
    def is_watched(self) -> bool:
        return bool(self.frame.watchers)

    def observed(self, span: Span, work: Flow[T]) -> Flow[T]:
        return watched(self.frame.watchers, span, work) if self.frame.watchers else work

    def _full_key(self, key: str) -> str:
        return "/".join(filter(None, (self.key, key)))

    def recall(self, key: str, default: Any = None) -> Any:
        return isolated(self.job.recorded.get(self._full_key(key), default))

    def keep(self, key: str, value: Any) -> None:
        log, job, key = self.frame.log, self.job, self._full_key(key)
        if log is not None:
            where = f"the result of {key!r} in node {job.node!r}"
            journal.write_progress(log, self.checkpoint, job, "result", value, where, (), key)
            log.flush(True)
            if log._closed:
                keep_late(log, job, key, value, where)
        with self.frame.run.lock:
            job.recorded = {**job.recorded, key: isolated(value)}

    @property
    def config(self) -> Config:
        return self.frame.config

    @property
    def metadata(self) -> dict[str, Any]:
        frame, node = self.frame, self.node
        thread_id = frame.config["configurable"].get("thread_id")
        return {
            **frame.config.get("metadata", {}),
            **node.metadata,
            **({} if thread_id is None else {"thread_id": thread_id}),
            "langgraph_triggers": self.job.triggers,
            "langgraph_path": self.job.path,
            "langgraph_step": self.checkpoint.step + 1,
            "langgraph_node": node.name,
            "langgraph_checkpoint_ns": "|".join([*frame.stream_path, f"{node.name}:{self.id}"]),
        }

    def user_config(self) -> Config:
        config: dict[str, Any] = {**self.frame.config, **self.extra_config, "metadata": self.metadata}
        address = TaskAddress(config["metadata"]["langgraph_checkpoint_ns"])
        address.task, address.process = self, os.getpid()
        config["configurable"] = {k: v for k, v in config["configurable"].items() if k not in OF_ONE_CALL}
        config["configurable"]["checkpoint_ns"] = address
        return cast(Config, config)

    @property
    def runtime(self) -> Runtime[Any]:
        return Runtime(self.frame.context, self.frame.store, self.write)

    def effect(self, function: Function, state: Any) -> Call | Await:
        if not function.wants:
            return function.effect(function.fn, state)
        given = {name: _INJECTED[name](self) for name in function.wants}
        return function.effect(partial(function.fn, **given), state)

    @property
    def wants_tokens(self) -> bool:
        return any(listener.wants_tokens for listener in self.frame.listeners)

    def write(self, data: Any) -> None:
        for listener in self.frame.listeners:
            listener.custom(self, data)

    def emit_message(self, message: Any, metadata: Mapping[str, Any] | None = None) -> None:
        for listener in self.frame.listeners:
            listener.message(self, message, metadata)

    def emit(self, kind: "type[Event]", /, **fields: Any) -> None:
        for listener in self.frame.listeners:
            listener.event(self, kind, fields)

    def next_number(self, counter: str) -> int:
        with self.frame.run.lock:
            number = self.counters[counter] = self.counters.get(counter, -1) + 1
        return number

    def record(self, key: str, work: "Callable[[Any], Flow[T]]") -> Flow[T]:
        """Do some work once for this job: after a pause, crash or retry, its stored result is returned.

        The work gets a task of its own, with its own interrupts and subgraphs.
        """
        from treadle.engine.run.attempts import outlasting_spawned

        job, frame = self.job, self.frame
        inner = Task(frame, job, self.node, f"{self.key}/{key}" if self.key else key)
        result: T = job.recorded.get(inner.key, ABSENT)
        if result is not ABSENT:
            return cast(T, isolated(result))
        token = running_task.set(inner)
        try:
            result = yield from wrapped(inner, outlasting_spawned(inner, work(inner)))
        finally:
            inner.ended = True
            running_task.reset(token)
        if frame.log is not None:
            where = f"the result of {key!r} in node {job.node!r}"
            journal.write_progress(
                frame.log, self.checkpoint, job, "result", result, where, inner.notes, inner.key
            )
        with frame.run.lock:
            if type(job.recorded) is not dict:
                job.recorded = {}
            job.recorded[inner.key] = isolated(result)
        yield from frame.commit()
        return result


_INJECTED: Mapping[str, Callable[[Task], Any]] = {
    "config": Task.user_config,
    "runtime": lambda task: task.runtime,
    "writer": lambda task: task.write,
    "store": lambda task: task.frame.store,
}
INJECTABLE = tuple(_INJECTED)


def current_task() -> Task | None:
    return cast(Task | None, running_task.get())


around: "list[Callable[[Frame | Task, Flow[Any]], Flow[Any]]]" = []
"""Each wraps the flow of every graph call, attempt at a node and recorded call. Tracing adds one."""


def wrapped(place: Frame | Task, flow: Flow[T]) -> Flow[T]:
    if isinstance(place, Task):
        for wrapper in reversed(place.frame.middleware):
            flow = wrapper.wrap_task(place, flow)
        if place.frame.watchers and not place.key:
            flow = place.observed(Span("node", place.node.name, place, place.input), flow)
    elif place.watchers:
        flow = watched(place.watchers, Span("graph", place.program.name or "graph", place, place.input), flow)
    for wrap in around:
        flow = wrap(place, flow)
    return flow


def watched(watchers: tuple[Observer, ...], span: Span, work: Flow[T]) -> Flow[T]:
    failure = None
    with ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher.watch(span))
        try:
            result = span.output = yield from work
            return result
        except BaseException as error:
            failure = error
            raise
    assert failure is not None
    raise failure  # A watcher has tried to swallow it.


def require_task(what: str) -> Task:
    task = current_task()
    if task is None:
        raise ConfigError(f"{what} works only while a graph runs. Call it from a node or a tool.")
    return task
