"""The superstep loop: run the planned jobs, apply their writes, plan again. It exists once, as a flow."""

from contextlib import suppress
from functools import partial
from inspect import isroutine
from typing import Any

from treadle.engine.interface.config import RECURSION_LIMIT
from treadle.engine.interface.control import ABSENT, START, ParentCommand, Pause
from treadle.engine.interface.current import running_task
from treadle.engine.interface.task import FlowNode, Function
from treadle.engine.program.nodes import Node
from treadle.engine.program.state import blamed_keys, lent
from treadle.engine.run.attempts import caching, outlasting_spawned, retrying, within
from treadle.engine.run.context import Frame, Task, wrapped
from treadle.engine.run.outcomes import conclude, interpret
from treadle.engine.thread import journal
from treadle.engine.thread.checkpoint import Checkpoint, Job, Outcome, plan, writes_of
from treadle.errors import (
    GraphDefinitionError,
    GraphRecursionError,
    RunDrainedError,
    StorageError,
    did_you_mean,
)
from treadle.flows import FLUSH, Flow, Parallel


def advance(frame: Frame, *, resumed: bool) -> Flow[None]:
    work = _advance(frame, resumed=resumed)
    for wrapper in reversed(frame.middleware):
        work = wrapper.wrap_graph(frame, work)
    return work


def _advance(frame: Frame, *, resumed: bool) -> Flow[None]:
    """Run steps until no job is left. Raises Pause if the graph must wait.

    The last checkpoint is left in the buffer, so that the caller commits it together with its own ending.
    """
    limit = frame.config.get("recursion_limit", RECURSION_LIMIT)
    last_step = frame.checkpoint.step + limit + (2 if resumed else 1)
    control, gate_is_open = frame.run.control, resumed
    has_gates = bool(frame.interrupt_before or frame.interrupt_after)
    while True:
        checkpoint = frame.checkpoint
        jobs = checkpoint.jobs
        if checkpoint.step >= last_step:
            raise GraphRecursionError(
                f"The graph reached its recursion_limit of {limit} steps at node {checkpoint.ran[-1]!r}. "
                "Raise recursion_limit in the config, or look for a loop with no way to END."
            )
        if has_gates and not gate_is_open and is_gated(frame):
            raise Pause
        if not jobs:
            return
        gate_is_open = False
        if jobs[0].node != START or frame.program.nodes[START].routers:
            if control is not None and control.draining:
                raise RunDrainedError(
                    f"The run was drained before node {jobs[0].node!r}. Input None continues it."
                )
            if frame.log is not None:
                yield from frame.commit()
            if frame.listeners:
                frame.announce("step_started")
                frame.deliver()
                if frame.paced:
                    yield FLUSH

        if len(jobs) == 1 and not frame.live and jobs[0].outcome is None:
            yield from _execute(frame, jobs[0], True)
        else:
            work = [_execute(frame, job, len(jobs) == 1) for job in jobs if job.outcome is None]
            yield Parallel(work, frame.config.get("max_concurrency"))
        for job in jobs:
            if job.outcome is None:
                raise _why_unfinished(frame)
        _cross_barrier(frame)
        if frame.upward:
            return


def is_gated(frame: Frame) -> bool:
    """Whether a run stops at this checkpoint for `interrupt_before` or `interrupt_after`."""
    checkpoint = frame.checkpoint
    return not frame.interrupt_after.isdisjoint(checkpoint.ran) or any(
        job.node in frame.interrupt_before for job in checkpoint.jobs
    )


def check_nodes_exist(frame: Frame) -> None:
    checkpoint, nodes = frame.checkpoint, frame.program.nodes
    needed = [*(job.node for job in checkpoint.jobs), *checkpoint.deferred]
    for outcome in filter(None, (job.outcome for job in checkpoint.jobs)):
        needed += [to if isinstance(to, str) else to.node for to in (*outcome.routes, *outcome.jumps)]
    for name in needed:
        if name not in nodes:
            raise GraphDefinitionError(
                f"The thread waits at node {name!r}, which this graph does not have. If it was renamed, "
                f"use compile(renamed={{{name!r}: 'new name'}}). {did_you_mean(name, list(nodes)[1:])}"
            )


def _why_unfinished(frame: Frame) -> BaseException:
    checkpoint = frame.checkpoint
    unfinished = [job for job in checkpoint.jobs if job.outcome is None]
    for job in unfinished:
        if isinstance(job.error, BaseException):
            return job.error
    try:  # Nobody should be asked a question in a step that is bound to fail.
        channels, writes = frame.program.channels, writes_of(checkpoint.jobs)
        channels.validate(channels.apply(checkpoint.values, writes, trial=True), writes, fields_only=True)
    except Exception as error:
        _void_writes(frame, error)
        return error
    return Pause([question for job in unfinished for question in job.interrupts])


def _void_writes(frame: Frame, error: Exception) -> None:
    """Drop writes that can never be applied, so that their jobs run again when the thread continues."""
    refused = blamed_keys(error)
    for job in frame.checkpoint.jobs:
        keys = [key for update in job.outcome.updates for key in update] if job.outcome else []
        if not job.applied and any(key in refused or not refused for key in keys):
            _fail(frame, job, error)
    frame.announcements.clear()


def _execute(frame: Frame, job: Job, alone: bool) -> Flow[None]:
    """Run a job and store how it ended. A lone job's record is committed with the checkpoint after it."""
    node, checkpoint, log = frame.program.nodes[job.node], frame.checkpoint, frame.log
    job.error = None
    cached = False
    try:
        try:
            if node.retry:
                outcome, cached = yield from retrying(node.retry, partial(_attempt, frame, job, node, alone))
            else:
                outcome, cached = yield from _attempt(frame, job, node, alone)
            if log is not None and (job.node != START or not alone):
                journal.write_outcome(log, checkpoint, job, outcome)
            job.outcome = outcome
        except Pause as pause:
            if log is not None:
                where = f"the question that node {job.node!r} asked"
                journal.write_progress(
                    log, checkpoint, job, "paused", list(pause.interrupts), where, job.notes
                )
            asked = {question.id for question in pause.interrupts}
            job.interrupts, job.paused = pause.interrupts, True
            job.answers = {key: answer for key, answer in job.answers.items() if key not in asked}
    except Exception as error:
        error.add_note(f"In node {job.node!r}, at step {checkpoint.step + 1}.")
        _fail(frame, job, error)
    if log is not None and not alone:
        yield from frame.commit()
    for listener in frame.listeners:
        report = partial(listener.job_ended, frame, checkpoint, job, cached)
        if job.outcome is None and job.error is None:
            frame.run.pauses.append(report)
        elif alone:
            frame.announcements.append(report)
        else:
            report()


def _fail(frame: Frame, job: Job, error: Exception) -> None:
    job.outcome, job.preview, job.error = None, None, error
    if frame.log is not None:
        with suppress(StorageError):
            journal.write_progress(
                frame.log, frame.checkpoint, job, "error", f"{error!r:.2000}", "an error", job.notes
            )


def _attempt(frame: Frame, job: Job, node: Node, alone: bool) -> Flow[tuple[Outcome, bool]]:
    task = Task(frame, job, node)
    job.notes = task.notes
    values = task.checkpoint.values
    cached = False
    token = running_task.set(task)
    try:
        if node.action is None:
            outcome = Outcome([job.arg] if job.arg else [])
        else:
            state = node.view.build(values) if job.arg is ABSENT else lent(job.arg)
            task.input = state
            work = wrapped(task, outlasting_spawned(task, _act(task, node.action, state)))
            if node.timeout is not None:
                work = within(node.timeout, f"Node {node.name!r}", work)
            if node.cache is None or frame.cache is None:
                result = yield from work
            else:
                fn = getattr(node.action, "fn", None)
                owner: Any = node.name, fn if isroutine(fn) else id(node.action), frame.cache_scope
                result, cached = yield from caching(frame.cache, node.cache, owner, ((state,), {}), work)
            outcome = interpret(frame.program, node.name, result, has_parent=frame.parent is not None)
        routing = conclude(task, outcome, values, alone=alone)
        for wrapper in reversed(frame.middleware) if node.routers else ():
            routing = wrapper.wrap_router(task, routing)
        return (yield from routing), cached
    except Exception as error:
        job.redo = not getattr(error, "_from_subgraph", False)
        raise
    finally:
        task.ended = True
        running_task.reset(token)


def _act(task: Task, action: Function | FlowNode, state: Any) -> Flow[Any]:
    try:
        if isinstance(action, Function):
            return (yield task.effect(action, state))
        return (yield from action.flow(state, task))
    except ParentCommand as signal:
        return signal.commands


def _cross_barrier(frame: Frame) -> None:
    before, channels = frame.checkpoint, frame.program.channels
    jobs = before.jobs
    written: dict[str, Any] = {}
    for job in jobs:
        if job.outcome is not None and not job.applied:
            for update in job.outcome.updates:
                written |= update
    try:
        values = jobs[0].preview if len(jobs) == 1 else None
        if values is None:
            writes = writes_of(jobs)
            values = channels.apply(before.values, writes)
            channels.validate(values, writes)
        after = Checkpoint(before.step + 1, "loop", values, [])
        after.ran = [jobs[0].node] if len(jobs) == 1 else list(dict.fromkeys(job.node for job in jobs))
        if frame.parent is None:
            plan(frame.program, before, jobs, after)
            frame.store_checkpoint(after, before, written)
        else:
            _store_nested(frame, after, written)
    except Exception as error:
        _void_writes(frame, error)
        raise
    if frame.listeners:
        frame.announce("step_ended", after, written)


def _store_nested(frame: Frame, after: Checkpoint, written: dict[str, Any]) -> None:
    """A subgraph's step may leave writes and Commands for the parent."""
    before, extra = frame.checkpoint, {}
    assert frame.parent is not None
    for job in before.jobs:
        assert job.outcome is not None
        if job.outcome.upward:
            extra["upward"] = frame.upward = [*frame.upward, *job.outcome.upward]
        if frame.handed is not None and job.node != START and not job.applied:
            frame.handed += job.outcome.updates
    if not frame.upward:
        plan(frame.program, before, before.jobs, after)
    outer = frame.parent.checkpoint if before.source == "input" else None
    frame.store_checkpoint(after, before, written, outer, extra)
