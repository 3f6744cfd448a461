"""Running one job to its end: its attempts, under its node's policies, and the move that it ends with."""

from contextlib import suppress
from functools import partial
from time import time
from typing import Any

from treadle.engine.interface.control import ABSENT, ParentCommand, Pause
from treadle.engine.interface.current import running_task
from treadle.engine.interface.observer import Span
from treadle.engine.interface.task import FlowNode, Function
from treadle.engine.program.outcomes import Outcome, interpret
from treadle.engine.program.policies import retry_delay
from treadle.engine.program.state import Values, lent
from treadle.engine.run import handlers
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.frame import Frame
from treadle.engine.run.plain_steps import close_plain_step
from treadle.engine.run.retries import before_retry, within
from treadle.engine.run.routing import route, with_own_writes
from treadle.engine.thread.jobs import PAUSED, Job
from treadle.engine.thread.places import ROOT
from treadle.errors import StorageError
from treadle.flows import Flow


def execute(frame: Frame, job: Job, alone: bool) -> Flow[None]:
    """Run a job and buffer how it ended. A lone job's record is committed with the checkpoint after it.

    A node and its routers succeed or fail together.
    """
    task = Attempt(frame, job)
    if task.node.retry or task.node.handler:
        task.first_tried_at = time()
        task = handlers.first_attempt(task)
    while True:
        try:
            token = running_task.set(task)
            try:
                result = None if (action := task.node.action) is None else (yield from _work(task, action))
                outcome, values = _outcome_of(task, result, alone)
                node = task.node  # The work may have skipped an edge.
                asks_routers = node.routers and values is not None and not outcome.upward
                outcome.routes = (yield from route(task, values or {})) if asks_routers else node.edges
                if not (alone and frame.has_plain_steps and close_plain_step(task, outcome, values or {})):
                    _finish(task, outcome, values if alone else None)
            except Pause as pause:
                frame.report(task.checkpoint, job, "paused", list(pause.interrupts), notes=task.notes)
            finally:
                task.ended, task.lent_input = True, None  # Or its copies could not be lent again.
                running_task.reset(token)
        except Exception as error:
            if following := (yield from _after_failure(task, error)):
                task = following
                continue
        break
    if frame.log is not None and not alone:
        yield from frame.commit()
    if frame.audience.listeners:
        _tell_of_ending(task, alone)


def _work(task: Attempt, action: Function | FlowNode) -> Flow[Any]:
    frame, node, arg = task.frame, task.node, task.job.arg
    state = node.view.build(task.checkpoint.values, action) if arg is ABSENT else lent(arg, action)
    task.lent_input = state
    work = _act(task, action, state)
    if node.cache or node.timeout or frame.setup.middleware or frame.audience.watchers:
        return _under_policies(task, work)
    return work


def _outcome_of(task: Attempt, result: Any, alone: bool) -> tuple[Outcome, Values | None]:
    """The job's outcome but for its routes, and the state after its writes if anything needs that yet."""
    node, checkpoint, program = task.node, task.checkpoint, task.frame.program
    if node.action is None:
        outcome = Outcome([task.job.arg] if task.job.arg else [], (), checkpoint.jumps)
        if checkpoint.preview is not None:
            return outcome, checkpoint.preview
    elif type(result) is dict and result and not task.validated:
        outcome = Outcome([update := program.channels.as_update(result, node.name)])
        if alone and (values := program.channels.apply_simply(checkpoint.values, update, checkpoint.grown)):
            return outcome, values
    else:
        outcome = interpret(program, node.name, result, has_parent=task.frame.place is not ROOT)
        for channels, theirs in task.validated:
            outcome.updates = program.channels.vouch(checkpoint.values, outcome.updates, channels, theirs)
    if alone or node.routers or (program.channels.model and not task.job.is_sent):
        return outcome, with_own_writes(task, outcome, checkpoint.values, alone=alone)
    return outcome, None


def _finish(task: Attempt, outcome: Outcome, preview: Values | None) -> None:
    """`preview` is the state after the step, if the job is alone in it."""
    frame, job, checkpoint = task.frame, task.job, task.checkpoint
    # The job that applies the input needs no record, as the input's checkpoint holds its writes.
    if frame.log is not None and (preview is None or task.node.action is not None):
        frame.journal.write_move(frame.log, checkpoint, job, "writes", outcome, "", task.notes)
    job.advance("writes", outcome)
    checkpoint.preview = preview


def _after_failure(task: Attempt, error: Exception) -> Flow[Attempt | None]:
    """The job's next attempt, by its retry policy or by its error handler. With none, the job has failed."""
    frame, job, node = task.frame, task.job, task.node
    if node.retry and (delay := retry_delay(node.retry, error, task.number)) is not None:
        yield from before_retry(error, delay)
        retry = Attempt(frame, job)
        retry.redoes = all(failure is not error for failure in task.inner_failures)
        retry.number, retry.first_tried_at = task.number + 1, task.first_tried_at
        return retry
    if node.handler and (handler := handlers.after_failure(task, error)):
        return handler
    error.add_note(f"In node {job.node!r}, at step {task.checkpoint.step + 1}.")
    fail(frame, job, error, task.notes)
    return None


def fail(frame: Frame, job: Job, error: Exception, notes: list[Any] | None = None) -> None:
    with suppress(StorageError):  # The error itself matters more than its record.
        frame.report(frame.checkpoint, job, "error", error, notes=notes or ())
    job.advance("error", error)


def _tell_of_ending(task: Attempt, alone: bool) -> None:
    frame, job = task.frame, task.job
    for listener in frame.audience.listeners:
        tell = partial(listener.job_ended, frame, task.checkpoint, job, task.was_cached)
        if job.status is PAUSED:
            frame.run.last_news.append(tell)
        elif alone:
            frame.audience.news.append(tell)
        else:
            tell()
    if frame.checkpoint is not task.checkpoint:
        frame.announce_step([job])


def _under_policies(task: Attempt, work: Flow[Any]) -> Flow[Any]:
    node, work = task.node, task.wrapped(work)
    if task.frame.audience.watchers:
        work = task.observed(Span("node", node.name, task, task.input), work)
    if node.timeout is not None:
        work = within(node.timeout, f"Node {node.name!r}", work)
    if node.cache is not None:
        from treadle.engine.run.caching import caching

        work = caching(task, node.cache, node.code or node.action, ((task.input,), {}), work)
    return work


def _act(task: Attempt, action: Function | FlowNode, state: Any) -> Flow[Any]:
    try:
        if isinstance(action, Function):
            result = yield task.effect(action, state) if action.wants else action.effect(action.fn, state)
        else:
            result = yield from action.flow(state, task)
    except ParentCommand as signal:
        result = signal.commands
    except BaseException as failure:
        if task.spawned or task.running_calls:
            yield from task.settle_spawned(failure)
        raise
    if task.spawned:
        yield from task.settle_spawned(None)
    return result
