"""The typed events of `Observer.on_event` and `graph.events()`."""

from typing import Any

from treadle.engine.interface.control import START, Interrupt
from treadle.engine.interface.events import (
    CustomEvent,
    DoneEvent,
    InterruptEvent,
    NodeEndEvent,
    NodeStartEvent,
)
from treadle.engine.interface.observer import Event, Observer
from treadle.engine.observe.listener import Listener, Stage
from treadle.engine.program.state import Values
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import Job
from treadle.engine.thread.snapshots import shown_update
from treadle.storage.log.entries import task_id


class EventListener(Listener):
    def __init__(self, observer: Observer, top: Stage) -> None:
        self.wants_tokens = observer.wants_tokens
        self._put = observer.on_event
        self._top = top.place
        self._asked: set[str] = set()

    def event(self, stage: Stage, job: Job, kind: type[Event], fields: dict[str, Any]) -> None:
        path = (*stage.place.path[len(self._top.path) :], job.node)
        self._put(kind(path=path, agent=stage.agent, task_id=task_id(stage.salt, job.id), **fields))

    def custom(self, stage: Stage, job: Job, data: Any) -> None:
        self.event(stage, job, CustomEvent, {"data": data})

    def step_started(self, stage: Stage) -> None:
        for job in stage.checkpoint.waiting:
            if job.node != START:
                self.event(stage, job, NodeStartEvent, {"step": stage.checkpoint.step + 1})

    def job_ended(self, stage: Stage, checkpoint: Checkpoint, job: Job, cached: bool) -> None:
        if job.node == START:
            return
        for question in () if job.error else job.open_questions:
            if question.id not in self._asked:  # The graphs above pause on the same question.
                self._asked.add(question.id)
                self.event(stage, job, InterruptEvent, {"interrupt": question})
        update = shown_update(stage.program, job) if job.outcome else None
        self.event(
            stage, job, NodeEndEvent, {"step": checkpoint.step + 1, "update": update, "error": job.error}
        )

    def ended(self, stage: Stage, values: Values, interrupts: tuple[Interrupt, ...]) -> None:
        if stage.place is self._top:
            done = DoneEvent(
                path=(),
                agent=stage.agent,
                task_id=None,
                values=stage.program.output.pick(values),
                interrupts=interrupts,
                next=tuple(job.node for job in stage.checkpoint.waiting),
            )
            self._put(done)
