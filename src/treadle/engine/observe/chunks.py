"""The chunks of `Observer.on_chunk` and `graph.stream()`, in LangGraph's shapes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any, get_args

from treadle.engine.interface.config import StreamMode, one_of
from treadle.engine.interface.control import ABSENT, END, INTERRUPT, START, Interrupt
from treadle.engine.interface.observer import Chunk, Observer
from treadle.engine.observe.listener import CallNews, Listener, Stage, metadata_of
from treadle.engine.program.marked import MarkedView
from treadle.engine.program.messages import is_message
from treadle.engine.program.outcomes import Outcome
from treadle.engine.program.state import WHOLE, Values, View, isolated, lent
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import APPLIED, HANDLED, Job, writes_of
from treadle.engine.thread.snapshots import describe, shown_update, task_snapshot
from treadle.storage.log.entries import task_id

_MODES = get_args(StreamMode)


class ChunkListener(Listener):
    def __init__(self, observer: Observer) -> None:
        self._put = observer.on_chunk
        self._modes = {one_of("stream mode", mode, _MODES) for mode in observer.stream_modes}
        self._traces_tasks = not self._modes.isdisjoint(("tasks", "debug"))
        self._streamed: set[Any] = set()
        """The ids of the messages that were sent."""
        self.hears_subgraphs, self.hears_calls = observer.subgraphs, observer.wants_calls
        self.wants_tokens = "messages" in self._modes
        self.is_live = observer.subgraphs or not self._modes.isdisjoint(("messages", "custom"))

    def custom(self, stage: Stage, job: Job, data: Any) -> None:
        self._send(stage, "custom", lambda: data)

    def message(self, stage: Stage, message: Any, metadata: dict[str, Any]) -> None:
        if self.wants_tokens:
            self._streamed.add(message.id)
            self._put(Chunk(stage.place.stream_path, "messages", (message, metadata)))

    def checkpointed(self, stage: Stage, checkpoint: Checkpoint) -> None:
        if stage.log is not None and not self._modes.isdisjoint(("checkpoints", "debug")):
            self._trace(
                stage, "checkpoints", "checkpoint", checkpoint.step, lambda: _payload(stage, checkpoint)
            )

    def resumed(self, stage: Stage, checkpoint: Checkpoint) -> None:
        if self.wants_tokens and checkpoint.namespace:
            # An earlier run has streamed these, and the subgraph will hand them to its parent again.
            waiting = (update for _, updates in writes_of(checkpoint.jobs) for update in updates)
            self._count_as_streamed(checkpoint.values, *waiting)
        if checkpoint.values:
            self._send(stage, "values", lambda: stage.program.channels.everything(checkpoint.values))
        self.checkpointed(stage, checkpoint)

    def step_ended(self, stage: Stage, checkpoint: Checkpoint, wrote: bool) -> None:
        if wrote and not (stage.program.is_function and checkpoint.jobs):
            self._send(stage, "values", lambda: stage.program.channels.everything(checkpoint.values))
        self.checkpointed(stage, checkpoint)

    def step_started(self, stage: Stage) -> None:
        checkpoint = stage.checkpoint
        jobs = [job for job in checkpoint.jobs if job.node != START and job.status is not APPLIED]
        for job in jobs if self._traces_tasks else ():
            self._trace(stage, "tasks", "task", checkpoint.step + 1, _started(stage, checkpoint, job).copy)
        for job in jobs:
            if job.outcome is not None:
                self._update(stage, job, cached=True)

    def job_ended(self, stage: Stage, checkpoint: Checkpoint, job: Job, cached: bool) -> None:
        if job.node == START:
            return
        if job.outcome is not None:
            if self.wants_tokens:
                self._whole_messages(stage, checkpoint, job, job.outcome.updates)
            if not _only_hands_off(stage, job.outcome):
                self._update(stage, job, cached)
        elif job.error is None:
            if not job.questions:  # Its subgraph stopped at a gate, which `gated` reports.
                return
            self._interrupted(stage, checkpoint.values, job.questions)
        if self._traces_tasks:
            self._trace(stage, "tasks", "task_result", checkpoint.step + 1, _ended(stage, job).copy)

    def call_started(self, stage: Stage, call: CallNews, given: Any) -> None:
        if self._traces_tasks:
            started = {"id": call.id, "name": call.name, "input": given, "triggers": ("__pregel_push",)}
            self._trace(stage, "tasks", "task", call.checkpoint.step + 1, started.copy)

    def call_ended(
        self, stage: Stage, job: Job, call: CallNews, result: Any, error: Exception | None
    ) -> None:
        if error is None:
            if self.wants_tokens:
                self._whole_messages(stage, call.checkpoint, job, [{WHOLE: result}])
            self._send(stage, "updates", lambda: {call.name: isolated(result)})
        if self._traces_tasks:
            returned = {} if error else {"__return__": isolated(result)}
            ended: dict[str, Any] = {
                "id": call.id,
                "name": call.name,
                "error": error,
                "result": returned,
                "interrupts": [],
            }
            self._trace(stage, "tasks", "task_result", call.checkpoint.step + 1, ended.copy)

    def call_recalled(self, result: Any) -> None:
        if self.wants_tokens:
            self._count_as_streamed({WHOLE: result})

    def gated(self, stage: Stage) -> None:
        self._send(stage, "updates", lambda: {INTERRUPT: ()})

    def ended(self, stage: Stage, values: Values, interrupts: tuple[Interrupt, ...]) -> None:
        if any(job.outcome and job.outcome.updates for job in stage.checkpoint.jobs):
            self._send(stage, "values", lambda: stage.program.channels.everything(values))

    def _count_as_streamed(self, *values: Values) -> None:
        self._streamed |= {message.id for each in values for message in _messages_in(each)} - {None}

    def _send(self, stage: Stage, mode: StreamMode, build: Callable[[], Any]) -> None:
        if mode in self._modes:
            self._put(Chunk(stage.place.stream_path, mode, build()))

    def _trace(self, stage: Stage, mode: StreamMode, kind: str, step: int, build: Callable[[], Any]) -> None:
        self._send(stage, mode, build)
        stamp = {"step": step, "timestamp": datetime.now(UTC).isoformat(), "type": kind}
        self._send(stage, "debug", lambda: {**stamp, "payload": build()})

    def _update(self, stage: Stage, job: Job, cached: bool) -> None:
        name = f"__error_handler__{job.node}" if job.recorded.get(HANDLED) else job.node
        marks = {"__metadata__": {"cached": True}} if cached else {}
        self._send(stage, "updates", lambda: {name: shown_update(stage.program, job), **marks})

    def _interrupted(self, stage: Stage, values: Values, interrupts: tuple[Interrupt, ...]) -> None:
        def with_questions() -> dict[str, Any]:
            state = None if stage.program.is_function else stage.program.channels.everything(values)
            return {**(state if type(state) is dict else {}), INTERRUPT: interrupts}

        self._send(stage, "updates", lambda: {INTERRUPT: interrupts})
        self._send(stage, "values", with_questions)

    def _whole_messages(self, stage: Stage, checkpoint: Checkpoint, job: Job, updates: list[Values]) -> None:
        """Messages that a node returns are streamed too, unless they were as tokens or are old."""
        if stage.program.is_function:  # What it saves is not news.
            updates = [{WHOLE: update.get(WHOLE)} for update in updates]
        new = [each for update in updates for each in _messages_in(update) if each.id not in self._streamed]
        old = {message.id for message in _messages_in(checkpoint.values)} if new else ()
        for message in new:
            if message.id is None or message.id not in old:
                self.message(stage, isolated(message), metadata_of(stage, checkpoint, job))
        self._streamed.discard(None)


def _only_hands_off(stage: Stage, outcome: Outcome) -> bool:
    """Ported readers expect such a node's update from the parent alone, and fail on a None."""
    is_handoff = bool(outcome.upward) and not outcome.updates
    return is_handoff and any(wrapper.takes_subgraph_output for wrapper in stage.program.middleware)


def _messages_in(values: Mapping[str, Any]) -> Iterator[Any]:
    for value in values.values():
        for item in value if type(value) in (list, tuple) else (value,):
            kind: type = type(item)
            if is_message(kind):
                yield item


def _started(stage: Stage, checkpoint: Checkpoint, job: Job) -> dict[str, Any]:
    node, config = stage.program.nodes[job.node], stage.config
    labels = {
        **config.get("metadata", {}),
        **node.metadata,
        **({"tags": config["tags"]} if "tags" in config else {}),
    }
    return {
        "id": task_id(stage.salt, job.id),
        "name": job.node,
        "input": _given(stage, checkpoint, node.view) if job.arg is ABSENT else lent(job.arg),
        "triggers": (START,) if stage.program.is_function else job.triggers,
        **({"metadata": labels} if labels else {}),
    }


def _given(stage: Stage, checkpoint: Checkpoint, view: View) -> Any:
    if isinstance(view, MarkedView):
        return view.build_at(checkpoint.values, stage.last_step - checkpoint.step - 1)
    return view.build(checkpoint.values)


def _ended(stage: Stage, job: Job) -> dict[str, Any]:
    result = shown_update(stage.program, job) if job.outcome else None
    if job.outcome and job.outcome.updates and WHOLE in stage.program.channels.keys:
        result = {END if stage.program.is_function else WHOLE: result}
    return {
        "id": task_id(stage.salt, job.id),
        "name": job.node,
        "error": job.error,
        "result": {} if result is None else result,
        "interrupts": [*map(_as_dict, job.open_questions)],
    }


def _as_dict(question: Interrupt) -> dict[str, Any]:
    return {field.name: getattr(question, field.name) for field in fields(question)}


def _payload(stage: Stage, checkpoint: Checkpoint) -> dict[str, Any]:
    log = stage.log
    assert log is not None
    config, parent_config, metadata = describe(log, checkpoint, stage.place.checkpoints_above())
    jobs = sorted(checkpoint.jobs, key=lambda job: job.arg is ABSENT)
    tasks = []
    for job in jobs:
        task = task_snapshot(log, stage.program, checkpoint, job, reads=False)
        result = {"result": task.result} if job.outcome and job.node != START else {}
        interrupts = tuple(map(_as_dict, job.questions))
        tasks.append(
            {"id": task.id, "name": task.name, **result, "interrupts": interrupts, "state": task.state}
        )
    return {
        "config": config,
        "parent_config": parent_config,
        "values": stage.program.channels.everything(checkpoint.values),
        "metadata": metadata,
        "next": [job.node for job in jobs],
        "tasks": tasks,
    }
