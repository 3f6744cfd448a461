"""Turning what happens in a run into a stream's chunks. Nothing is built unless someone listens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields as dataclass_fields
from datetime import UTC, datetime
from typing import Any, get_args

from treadle.engine.interface.config import StreamMode, one_of
from treadle.engine.interface.control import ABSENT, INTERRUPT, START, Interrupt
from treadle.engine.interface.events import (
    CustomEvent,
    DoneEvent,
    Event,
    InterruptEvent,
    NodeEndEvent,
    NodeStartEvent,
)
from treadle.engine.interface.observer import Chunk, Observer
from treadle.engine.interface.task import Wrapper
from treadle.engine.program.messages import is_message
from treadle.engine.program.state import Values, isolated, lent
from treadle.engine.run.context import Frame, Task
from treadle.engine.thread.checkpoint import Checkpoint, Job
from treadle.engine.thread.snapshots import describe, shown_update, task_snapshot


class Listener:
    """News of a step is heard only once it is stored. News from a running node is heard at once."""

    hears_subgraphs = True
    wants_tokens = False
    is_live = True
    """It hears things while a node runs."""

    def checkpointed(self, frame: Frame, checkpoint: Checkpoint) -> None: ...
    def resumed(self, frame: Frame, checkpoint: Checkpoint) -> None: ...
    def step_started(self, frame: Frame) -> None: ...
    def job_ended(self, frame: Frame, checkpoint: Checkpoint, job: Job, cached: bool) -> None: ...
    def step_ended(self, frame: Frame, checkpoint: Checkpoint, written: Iterable[str]) -> None: ...
    def gated(self, frame: Frame) -> None: ...
    def ended(self, frame: Frame, values: Values, interrupts: tuple[Interrupt, ...]) -> None: ...
    def custom(self, task: Task, data: Any) -> None: ...
    def message(self, task: Task, chunk: Any, metadata: Any = None) -> None: ...
    def event(self, task: Task, kind: type[Event], fields: dict[str, Any]) -> None: ...


def _task(frame: Frame, checkpoint: Checkpoint, job: Job) -> Task:
    task = Task(frame, job, frame.program.nodes[job.node])
    task.checkpoint = checkpoint
    return task


class EventListener(Listener):
    wants_tokens = True

    def __init__(self, put: Callable[[Event], None], top: Frame) -> None:
        self._put = put
        self._top = top
        self._asked: set[str] = set()

    def event(self, task: Task, kind: type[Event], fields: dict[str, Any]) -> None:
        path = (*task.frame.path[len(self._top.path) :], task.node.name)
        self._put(kind(path=path, agent=task.frame.agent, task_id=task.id, **fields))

    def custom(self, task: Task, data: Any) -> None:
        self.event(task, CustomEvent, {"data": data})

    def step_started(self, frame: Frame) -> None:
        for job in frame.checkpoint.jobs:
            if job.node != START and job.outcome is None:
                self.event(
                    _task(frame, frame.checkpoint, job), NodeStartEvent, {"step": frame.checkpoint.step + 1}
                )

    def job_ended(self, frame: Frame, checkpoint: Checkpoint, job: Job, cached: bool) -> None:
        if job.node == START:
            return
        task = _task(frame, checkpoint, job)
        for question in () if job.error else job.open_questions:
            if question.id not in self._asked:  # The graphs above pause on the same question.
                self._asked.add(question.id)
                self.event(task, InterruptEvent, {"interrupt": question})
        update = shown_update(frame.program, job) if job.outcome else None
        self.event(task, NodeEndEvent, {"step": checkpoint.step + 1, "update": update, "error": job.error})

    def ended(self, frame: Frame, values: Values, interrupts: tuple[Interrupt, ...]) -> None:
        if frame is self._top:
            waiting = tuple(job.node for job in frame.checkpoint.jobs if job.outcome is None)
            output = frame.program.output.pick(values)
            self._put(
                DoneEvent(
                    path=(),
                    agent=frame.agent,
                    task_id=None,
                    values=output,
                    interrupts=interrupts,
                    next=waiting,
                )
            )


class ModeListener(Listener):
    """The chunks of `stream`, in LangGraph's shapes."""

    def __init__(self, put: Callable[[Any], None], modes: str | Sequence[str], subgraphs: bool) -> None:
        self._put = put
        self._is_tagged = not isinstance(modes, str)
        self._modes = {
            one_of("stream mode", m, get_args(StreamMode))
            for m in ([modes] if isinstance(modes, str) else modes)
        }
        self._streamed: set[Any] = set()
        self.hears_subgraphs = subgraphs
        self.wants_tokens = "messages" in self._modes
        self.is_live = subgraphs or not self._modes.isdisjoint(("messages", "custom"))

    def _send(self, frame: Frame, mode: str, build: Callable[[], Any]) -> None:
        if mode in self._modes:
            labels = (
                *([frame.stream_path] if self.hears_subgraphs else []),
                *([mode] if self._is_tagged else []),
            )
            self._put((*labels, build()) if labels else build())

    def _trace(self, frame: Frame, mode: str, kind: str, step: int, build: Callable[[], Any]) -> None:
        self._send(frame, mode, build)
        stamp = {"step": step, "timestamp": datetime.now(UTC).isoformat(), "type": kind}
        self._send(frame, "debug", lambda: {**stamp, "payload": build()})

    def custom(self, task: Task, data: Any) -> None:
        self._send(task.frame, "custom", lambda: data)

    def message(self, task: Task, chunk: Any, metadata: Any = None) -> None:
        if self.wants_tokens:
            self._streamed.add(chunk.id)
            self._send(task.frame, "messages", lambda: (chunk, {**task.metadata, **(metadata or {})}))

    def checkpointed(self, frame: Frame, checkpoint: Checkpoint) -> None:
        if frame.log is not None and not self._modes.isdisjoint(("checkpoints", "debug")):
            self._trace(
                frame, "checkpoints", "checkpoint", checkpoint.step, lambda: _payload(frame, checkpoint)
            )

    def resumed(self, frame: Frame, checkpoint: Checkpoint) -> None:
        self.step_ended(frame, checkpoint, checkpoint.values)

    def step_ended(self, frame: Frame, checkpoint: Checkpoint, written: Iterable[str]) -> None:
        if written:
            self._send(frame, "values", lambda: frame.program.channels.everything(checkpoint.values))
        self.checkpointed(frame, checkpoint)

    def step_started(self, frame: Frame) -> None:
        checkpoint = frame.checkpoint
        jobs = [job for job in checkpoint.jobs if job.node != START and not job.applied]
        if not self._modes.isdisjoint(("tasks", "debug")):
            for job in jobs:
                started = _started(_task(frame, checkpoint, job))
                self._trace(frame, "tasks", "task", checkpoint.step + 1, started.copy)
        for job in jobs:
            if job.outcome is not None:
                self._update(frame, job, cached=True)

    def job_ended(self, frame: Frame, checkpoint: Checkpoint, job: Job, cached: bool) -> None:
        if job.node == START:
            return
        if job.outcome is not None:
            if self.wants_tokens:
                self._whole_messages(_task(frame, checkpoint, job), job.outcome.updates)
            self._update(frame, job, cached)
        elif job.error is None:
            if not job.interrupts:  # Its subgraph stopped at a gate, which `gated` reports.
                return
            self._interrupted(frame, checkpoint.values, job.interrupts)
        if not self._modes.isdisjoint(("tasks", "debug")):
            ended = _ended(_task(frame, checkpoint, job))
            self._trace(frame, "tasks", "task_result", checkpoint.step + 1, ended.copy)

    def gated(self, frame: Frame) -> None:
        self._send(frame, "updates", lambda: {INTERRUPT: ()})

    def ended(self, frame: Frame, values: Values, interrupts: tuple[Interrupt, ...]) -> None:
        if any(job.outcome and job.outcome.updates for job in frame.checkpoint.jobs):
            self._send(frame, "values", lambda: frame.program.channels.everything(values))

    def _update(self, frame: Frame, job: Job, cached: bool) -> None:
        marks = {"__metadata__": {"cached": True}} if cached else {}
        self._send(frame, "updates", lambda: {job.node: shown_update(frame.program, job), **marks})

    def _interrupted(self, frame: Frame, values: Values, interrupts: tuple[Interrupt, ...]) -> None:
        self._send(frame, "updates", lambda: {INTERRUPT: interrupts})
        state = frame.program.channels.everything(values)
        self._send(frame, "values", lambda: {**(state if type(state) is dict else {}), INTERRUPT: interrupts})

    def _whole_messages(self, task: Task, updates: list[Values]) -> None:
        """Messages that a node returns are streamed too, unless they were as tokens or are old."""
        new = [
            message
            for update in updates
            for message in _messages_in(update)
            if message.id not in self._streamed
        ]
        old = {message.id for message in _messages_in(task.checkpoint.values)} if new else ()
        for message in new:
            if message.id is None or message.id not in old:
                self.message(task, isolated(message))
        self._streamed.discard(None)


def _messages_in(values: Values) -> Iterator[Any]:
    for value in values.values():
        for item in value if type(value) in (list, tuple) else (value,):
            if is_message(item.__class__):
                yield item


def _started(task: Task) -> dict[str, Any]:
    job, config = task.job, task.frame.config
    labels = {
        **config.get("metadata", {}),
        **task.node.metadata,
        **({"tags": config["tags"]} if "tags" in config else {}),
    }
    return {
        "id": task.id,
        "name": job.node,
        "input": task.node.view.build(task.checkpoint.values) if job.arg is ABSENT else lent(job.arg),
        "triggers": job.triggers,
        **({"metadata": labels} if labels else {}),
    }


def _ended(task: Task) -> dict[str, Any]:
    job = task.job
    result = shown_update(task.frame.program, job) if job.outcome else None
    return {
        "id": task.id,
        "name": job.node,
        "error": job.error,
        "result": {} if result is None else result,
        "interrupts": [_as_dict(question) for question in job.open_questions],
    }


def _as_dict(question: Interrupt) -> dict[str, Any]:
    return {field.name: getattr(question, field.name) for field in dataclass_fields(question)}


def _payload(frame: Frame, checkpoint: Checkpoint) -> dict[str, Any]:
    log = frame.log
    assert log is not None
    above = {
        inner.parent.frame.namespace: inner.parent.job.origin for inner in frame.outward() if inner.parent
    }
    config, parent_config, metadata = describe(log, checkpoint, dict(reversed(above.items())))
    jobs = sorted(checkpoint.jobs, key=lambda job: job.arg is ABSENT)
    tasks = []
    for job in jobs:
        task = task_snapshot(frame.program, log.thread_id, log.salt, checkpoint, job)
        result = {"result": task.result} if job.outcome and job.node != START else {}
        interrupts = tuple(map(_as_dict, job.interrupts))
        tasks.append(
            {"id": task.id, "name": task.name, **result, "interrupts": interrupts, "state": task.state}
        )
    return {
        "config": config,
        "parent_config": parent_config,
        "values": frame.program.channels.everything(checkpoint.values),
        "metadata": metadata,
        "next": [job.node for job in jobs],
        "tasks": tasks,
    }


def equip(
    frame: Frame, observers: Iterable[Observer], middleware: Iterable[Wrapper], *, of_run: bool = False
) -> None:
    for wrapper in reversed(list(middleware)):
        bound = wrapper.bind(frame)
        frame.middleware = (bound, *frame.middleware)
        if of_run or wrapper.nested:
            frame.inherited = (bound, *frame.inherited)
    for observer in observers:
        if type(observer).watch is not Observer.watch and observer not in frame.watchers:
            frame.watchers += (observer,)
        if observer.stream_modes:
            frame.listeners += (_chunks_for(observer),)
        if type(observer).on_event is not Observer.on_event:
            frame.listeners += (listener := EventListener(observer.on_event, frame),)
            listener.wants_tokens = observer.wants_tokens


def _chunks_for(observer: Observer) -> Listener:
    def put(chunk: Any) -> None:
        observer.on_chunk(Chunk(*chunk) if observer.subgraphs else Chunk((), *chunk))

    return ModeListener(put, list(observer.stream_modes), observer.subgraphs)
