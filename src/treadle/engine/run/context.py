"""Where code is running: a Run holds Frames, one for each graph that it enters, and these hold Tasks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from threading import Lock
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, cast

from treadle.engine.program.config import OF_ONE_CALL, Config
from treadle.engine.program.control import ABSENT, Command, RunControl
from treadle.engine.program.nodes import Function, Node, Program
from treadle.engine.program.policies import InMemoryCache
from treadle.engine.program.state import Update, isolated
from treadle.engine.thread import journal
from treadle.engine.thread.checkpoint import Checkpoint, Job
from treadle.errors import AnswerError, ConfigError
from treadle.flows import IO, Await, Call, Flow, Promise
from treadle.flows.scope import Scope
from treadle.storage.log.appender import Appender

if TYPE_CHECKING:
    from treadle.engine.observe.events import Event
    from treadle.engine.observe.listeners import Listener
    from treadle.engine.run.futures import TaskFuture

C = TypeVar("C")
T = TypeVar("T")
StreamWriter: TypeAlias = Callable[[Any], None]


@dataclass(frozen=True)
class Runtime(Generic[C]):
    """What a run offers its nodes beside the state."""

    context: C = None  # type: ignore[assignment]
    store: Any = None
    stream_writer: StreamWriter = lambda data: None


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

    @cached_property
    def salt(self) -> str:
        return self.log.salt if self.log else os.urandom(10).hex()


def task_id(salt: str, origin: int, index: int) -> str:
    return f"{origin:08x}-{index >> 16:04x}-{index & 0xFFFF:04x}-{salt[:4]}-{salt[4:16]}"


class Frame:
    """One graph's part in a run."""

    checkpoint: Checkpoint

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
        self.caller: tuple[int, int, str] | None = None
        self.path: tuple[str, ...] = ()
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
        self.agent: str | None = program.name or (parent.frame.agent if parent else None)
        self.interrupt_before = program.interrupt_before
        self.interrupt_after = program.interrupt_after
        self.locals: dict[Any, Any] = {}
        """For nodes to share things that last as long as this call of the graph, and are not stored."""
        self.announcements: list[Callable[[], None]] = []
        """What listeners hear once the buffered records are committed."""
        self._metadata: dict[str, Any] | None = None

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
        checkpoint.namespace, checkpoint.caller = self.namespace, self.caller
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
        log = self.log
        if log is not None and log.stored < log.head and (now or not self.run.lazy):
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


class TaskConfig(dict[str, Any]):
    """The config that a node gets. Passed on to a graph, even on another thread, it makes that a subgraph."""

    task: "Task"


class Task:
    """One attempt at a job, or a recorded call inside one."""

    def __init__(self, frame: Frame, job: Job, node: Node, key: str = "") -> None:
        self.frame = frame
        self.checkpoint = frame.checkpoint
        self.job = job
        self.node = node
        self.key = key
        """Which recorded call inside the job this is."""
        self.questions = self.calls = self.graphs = 0
        self.ended = False
        self.notes: list[list[Any]] = []
        """For tools that read the log. Each is some short words and numbers, then one storable value."""
        self.spawned: list[TaskFuture[Any]] = []

    @property
    def id(self) -> str:
        return task_id(self.frame.run.salt, self.job.origin, self.job.index)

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
        config = TaskConfig(self.frame.config, metadata=self.metadata)
        config["configurable"] = {k: v for k, v in config["configurable"].items() if k not in OF_ONE_CALL}
        config.task = self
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

    def emit_message(self, chunk: Any) -> None:
        for listener in self.frame.listeners:
            listener.message(self, chunk)

    def emit(self, kind: "type[Event]", /, **fields: Any) -> None:
        for listener in self.frame.listeners:
            listener.event(self, kind, fields)

    def next_number(self, counter: str) -> int:
        with self.frame.run.lock:
            number: int = getattr(self, counter)
            setattr(self, counter, number + 1)
        return number

    def record(self, key: str, work: "Callable[[Task], Flow[T]]") -> Flow[T]:
        """Do some work once for this job: after a pause, crash or retry, its stored result is returned.

        The work gets a task of its own, with its own interrupts and subgraphs.
        """
        job, frame = self.job, self.frame
        inner = Task(frame, job, self.node, f"{self.key}/{key}" if self.key else key)
        result: T = job.recorded.get(inner.key, ABSENT)
        if result is not ABSENT:
            return cast(T, isolated(result))
        token = running_task.set(inner)
        try:
            result = yield from wrapped(inner, work(inner))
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

running_task: ContextVar[Task | None] = ContextVar("treadle_task", default=None)
current_task = running_task.get

around: "list[Callable[[Frame | Task, Flow[Any]], Flow[Any]]]" = []
"""Each wraps the flow of every graph call, attempt at a node and recorded call. Tracing adds one."""


def wrapped(place: Frame | Task, flow: Flow[T]) -> Flow[T]:
    for wrap in around:
        flow = wrap(place, flow)
    return flow


def require_task(what: str) -> Task:
    task = current_task()
    if task is None:
        raise ConfigError(f"{what} works only while a graph runs. Call it from a node or a tool.")
    return task


def get_config() -> Config:
    """The config of the node that is running."""
    return require_task("get_config()").user_config()


def get_store() -> Any:
    """The store that the running graph was compiled with, or None."""
    return require_task("get_store()").frame.store


def get_stream_writer() -> StreamWriter:
    """A function that sends a value to the `custom` stream. Outside a graph it does nothing."""
    task = current_task()
    return task.write if task else lambda data: None


def get_runtime(context_schema: type[C] | None = None) -> Runtime[C]:
    """The Runtime of the node that is running. The argument only informs type checkers."""
    return require_task("get_runtime()").runtime
