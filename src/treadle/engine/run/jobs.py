"""Running one job to its end: its attempts, under its node's policies, and the move that it ends with."""

from contextlib import suppress
from functools import partial
from typing import Any

from treadle.engine.interface.control import START, ParentCommand, Pause
from treadle.engine.interface.current import running_task
from treadle.engine.interface.observer import Span
from treadle.engine.interface.task import FlowNode, Function
from treadle.engine.program.outcomes import Outcome, interpret
from treadle.engine.program.policies import retry_delay
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.frame import Frame
from treadle.engine.run.retries import within
from treadle.engine.run.routing import route, with_own_writes
from treadle.engine.thread.jobs import PAUSED, Job
from treadle.engine.thread.places import ROOT
from treadle.errors import StorageError
from treadle.flows import Flow, Sleep


def execute(frame: Frame, job: Job, alone: bool) -> Flow[None]:
    """Run a job and buffer how it ended. A lone job's record is committed with the checkpoint after it."""
    task, checkpoint, cached = Attempt(frame, job), frame.checkpoint, False
    for number in range(1, 2**31):
        try:
            cached = yield from _attempt(task, alone)
        except Exception as error:
            delay = retry_delay(task.node.retry, error, number) if task.node.retry else None
            if delay is not None:
                yield Sleep(delay)
                last, task = task, Attempt(frame, job)
                task.redoes = all(failure is not error for failure in last.inner_failures)
                continue
            error.add_note(f"In node {job.node!r}, at step {checkpoint.step + 1}.")
            fail(frame, job, error, task.notes)
        break
    if frame.log is not None and not alone:
        yield from frame.commit()
    if frame.audience.listeners:
        _tell_of_ending(task, cached, alone)


def fail(frame: Frame, job: Job, error: Exception, notes: list[Any] | None = None) -> None:
    with suppress(StorageError):  # The error itself matters more than its record.
        frame.report(frame.checkpoint, job, "error", error, notes=notes or ())
    job.advance("error", error)


def _tell_of_ending(task: Attempt, cached: bool, alone: bool) -> None:
    frame, job = task.frame, task.job
    for listener in frame.audience.listeners:
        tell = partial(listener.job_ended, frame, task.checkpoint, job, cached)
        if job.status is PAUSED:
            frame.run.last_news.append(tell)
        elif alone:
            frame.audience.news.append(tell)
        else:
            tell()


def _attempt(task: Attempt, alone: bool) -> Flow[bool]:
    """A node and its routers succeed or fail together. Says whether the result came from the cache."""
    frame, job, node, checkpoint = task.frame, task.job, task.node, task.checkpoint
    cached, token = False, running_task.set(task)
    try:
        if node.action is None:
            outcome = Outcome([job.arg] if job.arg else [], (), checkpoint.jumps)
            values = checkpoint.preview
        else:
            result, cached = yield from _perform(task, node.action)
            outcome, values = (
                interpret(frame.program, node.name, result, has_parent=frame.place is not ROOT),
                None,
            )
        if values is None and (alone or node.routers or (frame.program.channels.model and not job.is_sent)):
            values = with_own_writes(task, outcome, checkpoint.values, alone=alone)
        asks_routers = node.routers and values is not None and not outcome.upward
        outcome.routes = (yield from route(task, values or {})) if asks_routers else node.edges
        if job.node == START and alone:  # The input checkpoint has said all that its record would.
            job.advance("writes", outcome)
        else:
            frame.report(checkpoint, job, "writes", outcome, notes=task.notes)
        checkpoint.preview = values if alone else None
    except Pause as pause:
        frame.report(checkpoint, job, "paused", list(pause.interrupts), notes=task.notes)
    finally:
        task.ended = True
        running_task.reset(token)
    return cached


def _perform(task: Attempt, action: Function | FlowNode) -> Flow[tuple[Any, bool]]:
    node = task.node
    state = task.input = task.given()
    work = task.wrapped(_act(task, action, state))
    if task.frame.audience.watchers:
        work = task.observed(Span("node", node.name, task, state), work)
    if node.timeout is not None:
        work = within(node.timeout, f"Node {node.name!r}", work)
    if node.cache is None:
        return (yield from work), False
    from treadle.engine.run.caching import caching

    return (yield from caching(task, node.cache, node.code or action, ((state,), {}), work))


def _act(task: Attempt, action: Function | FlowNode, state: Any) -> Flow[Any]:
    try:
        if isinstance(action, Function):
            return (yield task.effect(action, state))
        return (yield from action.flow(state, task))
    except ParentCommand as signal:
        return signal.commands
