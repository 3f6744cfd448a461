"""An Attempt is the engine's Task: one try at a job, or a recorded call inside one."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from time import monotonic, time
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from treadle.engine.interface.config import OF_ONE_CALL, RECURSION_LIMIT, Config, TaskAddress
from treadle.engine.interface.control import ABSENT, Pause, RunControl
from treadle.engine.interface.current import as_task
from treadle.engine.interface.observer import Event, Span
from treadle.engine.interface.task import (
    PREVIOUS,
    ExecutionInfo,
    Function,
    Progress,
    Runtime,
    Task,
    Wrapper,
)
from treadle.engine.observe.listener import metadata_of
from treadle.engine.program.outcomes import interpret
from treadle.engine.program.state import Channels, Values, isolated, lent, owned, without_loans
from treadle.engine.run.frame import Frame, forwarded
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import Job
from treadle.flows import Await, Call, Flow, Promise, Wait
from treadle.storage.log.entries import task_id

T = TypeVar("T")
WatchConfig: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]

_SIBLING_SECONDS = 30.0
"""How long a pause waits for the node's other graphs. One may be waiting for the graph that has paused."""


class Spawned(Protocol):
    """A @task that an attempt has started."""

    promise: Promise[Any]
    collected: bool

    def stop(self) -> None: ...


class Attempt(Task):
    key = ""
    ended = False
    above: "Attempt | None" = None
    """The attempt whose recorded call this is."""
    lent_input: Any = None
    """What the node was given. Only the node's own function may see it as it is."""
    was_cached = False
    validated: tuple[tuple[Channels, Values], ...] = ()
    """The last states of the pydantic graphs that it ran, whose values it may write as they are."""
    number = 1
    """Which try at the job this is, in this run."""
    first_tried_at: float | None = None
    handles: Exception | None = None
    """The node's failure, if this is an attempt of its error handler."""
    redoes = False
    """The last attempt failed in the node's own code, so the graphs that it called to their end run again."""
    inner_failures: Sequence[BaseException] = ()
    """The errors that came out of its subgraphs."""
    running_calls: Sequence[Promise[None]] = ()
    """The end of each graph that its code has invoked, and that still runs."""
    watch_config: WatchConfig | None = None
    """Set if its result may be cached, to learn which parts of the config its code reads."""

    config: Config = forwarded("frame.config")
    control: RunControl | None = forwarded("frame.run.control")
    middleware: tuple[Wrapper, ...] = forwarded("frame.setup.middleware")
    is_watched: bool = forwarded("frame.audience.is_watched")
    wants_tokens: bool = forwarded("frame.audience.wants_tokens")
    node_name: str = forwarded("node.name")
    job_id: tuple[int, int] = forwarded("job.id")
    progress: Progress = forwarded("job")
    values: Mapping[str, Any] = forwarded("checkpoint.values")

    def __init__(self, frame: Frame, job: Job, checkpoint: Checkpoint | None = None) -> None:
        self.frame = self.graph_call = frame
        self.checkpoint = checkpoint or frame.checkpoint
        self.job = job
        self.node = frame.program.nodes[job.node]
        self.notes = []
        self.spawned: list[Spawned] = []
        self.counters: dict[str, Iterator[int]] = {}

    def inner(self, key: str) -> "Attempt":
        """The attempt for one of its recorded calls."""
        inner = Attempt(self.frame, self.job, self.checkpoint)
        inner.key, inner.above, inner.redoes = self._full(key), self, self.redoes
        inner.extra_config, inner.watch_config = self.extra_config, self.watch_config
        return inner

    @property
    def input(self) -> Any:
        return without_loans(self.lent_input)

    @input.setter
    def input(self, given: Any) -> None:
        self.lent_input = given

    @property
    def id(self) -> str:
        return task_id(self.frame.run.salt, self.job.id)

    @property
    def step(self) -> int:
        return self.checkpoint.step + 1

    @property
    def remaining_steps(self) -> int:
        limit = self.config.get("recursion_limit", RECURSION_LIMIT)
        return self.frame.last_step - self.step if self.frame.last_step else limit

    def user_config(self) -> Config:
        metadata = self.metadata
        address = TaskAddress(metadata["langgraph_checkpoint_ns"])
        address.task, address.process = self, os.getpid()
        own = {key: value for key, value in self.config["configurable"].items() if key not in OF_ONE_CALL}
        seqs = {**self.frame.place.checkpoints_above(), self.frame.namespace: self.checkpoint.seq}
        own["checkpoint_map"] = {namespace: self._checkpoint_id(seq) for namespace, seq in seqs.items()}
        configurable = {**own, "checkpoint_id": None, "checkpoint_ns": address}
        if self.frame.setup.cache is not None and (watch := self.config_watcher()):
            configurable, metadata = watch(configurable), watch(metadata)
        return cast(
            Config, {**self.config, **self.extra_config, "metadata": metadata, "configurable": configurable}
        )

    def config_watcher(self) -> WatchConfig | None:
        """Its own watch, or that of the nearest task that it runs inside."""
        caller = self.frame.caller
        return self.watch_config or (caller.config_watcher() if isinstance(caller, Attempt) else None)

    @property
    def metadata(self) -> dict[str, Any]:
        return metadata_of(self.frame, self.checkpoint, self.job)

    @property
    def runtime(self) -> Runtime[Any]:
        return Runtime(self.frame.setup.context, self.frame.setup.store, self.write, self)

    @property
    def execution_info(self) -> ExecutionInfo:
        if self.above is not None:
            return self.above.execution_info
        self.first_tried_at = self.first_tried_at or time()
        thread_id, run_id = self.config["configurable"].get("thread_id"), self.config.get("run_id")
        return ExecutionInfo(
            self._checkpoint_id(self.checkpoint.seq),
            self.metadata["langgraph_checkpoint_ns"],
            self.id,
            None if thread_id is None else str(thread_id),
            None if run_id is None else str(run_id),
            self.number,
            self.first_tried_at,
        )

    def _checkpoint_id(self, seq: int) -> str:
        log = self.frame.run.log
        return log.checkpoint_id(seq) if log else task_id(self.frame.salt, (seq, 0))

    @property
    def previous(self) -> Any:
        return lent(self.values.get(PREVIOUS))

    def state(self) -> Any:
        return self.node.view.build(self.checkpoint.values)

    def given(self) -> Any:
        """What the node is called with."""
        return self.node.view.build(self.checkpoint.values) if self.job.arg is ABSENT else lent(self.job.arg)

    def preview(self, result: Any) -> Mapping[str, Any]:
        program, name = self.frame.program, self.node.name
        writes = [(name, interpret(program, name, result, has_parent=True).updates)]
        values = program.channels.apply(self.checkpoint.values, writes)
        program.channels.validate(values, writes)
        return values

    @property
    def is_gated(self) -> bool:
        return self.node.name in self.frame.setup.interrupt_before

    @property
    def can_pause(self) -> bool:
        return self.frame.run.log is not None

    def write(self, data: Any) -> None:
        for listener in self.frame.audience.listeners:
            listener.custom(self.frame, self.job, data)

    def emit(self, kind: type[Event], /, **fields: Any) -> None:
        for listener in self.frame.audience.listeners:
            listener.event(self.frame, self.job, kind, fields)

    def emit_message(self, message: Any, metadata: Mapping[str, Any] | None = None) -> None:
        for listener in self.frame.audience.listeners:
            if listener.wants_tokens:
                listener.message(
                    self.frame, message, {**self.metadata, **metadata} if metadata else self.metadata
                )

    def observed(self, span: Span, work: Flow[T]) -> Flow[T]:
        audience = self.frame.audience
        return audience.watching(span, work) if audience.watchers else work

    def effect(self, function: Function, state: Any) -> Call | Await:
        if not function.wants:
            return function.effect(function.fn, state)
        given = {name: _INJECTED[name](self) for name in function.wants}
        return function.effect(partial(function.fn, **given), state)

    def skip_edge(self, target: str) -> None:
        if self.above is not None:
            self.above.skip_edge(target)
        else:
            self.node = replace(self.node, edges=[each for each in self.node.edges if each != target])

    def next_number(self, counter: str) -> int:
        return next(self.counters.setdefault(counter, count()))  # Both calls are atomic.

    def record(self, key: str, work: Callable[[Task], Flow[T]]) -> Flow[T]:
        inner = self.inner(key)
        result: T = self.job.recorded.get(inner.key, ABSENT)
        if result is not ABSENT:
            return cast(T, isolated(result))
        try:
            result = yield from as_task(inner, inner.wrapped(inner.outlasting_spawned(work)))
        finally:
            inner.ended = True
        self.frame.report(self.checkpoint, self.job, "result", owned(result), inner.key, inner.notes)
        if write := self.frame.start_commit():
            yield write
        return result

    def keep(self, key: str, value: Any) -> None:
        log, key = self.frame.log, self._full(key)
        self.frame.report(self.checkpoint, self.job, "result", owned(value), key)
        if log is not None:
            log.flush(True)
            if log.is_closed:
                from treadle.engine.thread.late import keep_late

                keep_late(log, self.job, key, value)

    def recall(self, key: str, default: Any = None) -> Any:
        value = self.job.recorded.get(self._full(key), ABSENT)
        return default if value is ABSENT else isolated(value)

    def wrapped(self, work: Flow[T]) -> Flow[T]:
        """The work inside the graph's middleware."""
        for wrapper in reversed(self.frame.setup.middleware):
            work = wrapper.wrap_task(self, work)
        return work

    def outlasting_spawned(self, work: Callable[[Task], Flow[T]]) -> Flow[T]:
        """Do some work, and then wait for the @tasks that it started."""
        try:
            result = yield from work(self)
        except BaseException as failure:
            yield from self.settle_spawned(failure)
            raise
        if self.spawned:
            yield from self.settle_spawned(None)
        return result

    def settle_spawned(self, failure: BaseException | None) -> Flow[None]:
        """Let its @tasks finish and be recorded, unless the attempt itself was cancelled.

        A pause also waits for the graphs that it invoked side by side, whose steps would otherwise run again.
        """
        try:
            if isinstance(failure, Pause):
                yield from self._outwait_calls()
            for call in self.spawned if isinstance(failure, Exception | Pause | None) else ():
                yield Wait(call.promise)
        finally:
            for call in self.spawned:
                if not call.promise.done:
                    call.stop()
        if not isinstance(failure, Pause | None):
            return
        # An error that nobody collected must not vanish, and every question is asked at once.
        missed = [call.promise.error for call in self.spawned if call.promise.error and not call.collected]
        for error in missed:
            if not isinstance(error, Pause):
                raise error
        if pauses := [pause for pause in (failure, *missed) if isinstance(pause, Pause)]:
            raise Pause(
                [*{question.id: question for pause in pauses for question in pause.interrupts}.values()]
            )

    def _outwait_calls(self) -> Flow[None]:
        deadline = monotonic() + _SIBLING_SECONDS
        while (running := self.running_calls[:1]) and (left := deadline - monotonic()) > 0:
            yield Wait(running[0], left)

    def _full(self, key: str) -> str:
        return f"{self.key}/{key}" if self.key and key else self.key or key


_INJECTED: Mapping[str, Callable[[Attempt], Any]] = {
    "config": Attempt.user_config,
    "runtime": lambda task: task.runtime,
    "writer": lambda task: task.write,
    "store": lambda task: task.frame.setup.store,
}
INJECTABLE = tuple(_INJECTED)
