"""The superstep loop: run the planned jobs, apply their writes, plan again. It exists once, as a flow.

A step's jobs all see the state as the step began. Their writes are applied together when the last has
finished, which gives the next checkpoint. If any job pauses or fails, the step stays open: its finished
jobs keep their outcomes, and a later run does only the rest.
"""

from contextlib import suppress

from treadle.engine.interface.config import RECURSION_LIMIT
from treadle.engine.interface.control import START, Pause
from treadle.engine.program.outcomes import for_parent
from treadle.engine.program.state import Values, blamed_keys
from treadle.engine.run.frame import Frame
from treadle.engine.run.jobs import execute, fail
from treadle.engine.run.plain_steps import allows_plain_steps
from treadle.engine.run.steering import has_letters, holds_the_conversation, steer_step
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import FINISHED, writes_of
from treadle.engine.thread.places import NODE
from treadle.engine.thread.planning import plan
from treadle.errors import (
    GraphDefinitionError,
    GraphRecursionError,
    RunDrainedError,
    StorageError,
    did_you_mean,
)
from treadle.flows import FLUSH, Flow, Parallel
from treadle.storage.log.entries import PRESENT


def advance(frame: Frame, *, resumed: bool) -> Flow[None]:
    """Run steps until no job is left. Raises Pause if the graph must wait.

    The last checkpoint is left in the buffer, so that the caller commits it together with its own ending.
    """
    limit = frame.config.get("recursion_limit", RECURSION_LIMIT)
    frame.last_step = frame.checkpoint.step + limit + (2 if resumed else 1)
    work = _steps(frame, gate_is_open=resumed and not _is_barred(frame))
    for wrapper in reversed(frame.setup.middleware):
        work = wrapper.wrap_graph(frame, work)
    return work


def _steps(frame: Frame, *, gate_is_open: bool) -> Flow[None]:
    has_gates = bool(frame.setup.interrupt_before or frame.setup.interrupt_after)
    is_steerable = frame.log is not None and holds_the_conversation(frame)
    is_followed = bool(frame.audience.listeners) or frame.run.control is not None
    needs_opening, is_live = is_followed or frame.log is not None, frame.audience.live
    frame.has_plain_steps = allows_plain_steps(frame)
    while not (checkpoint := frame.checkpoint).upward:
        jobs = checkpoint.jobs
        is_at_limit = checkpoint.step >= frame.last_step
        if is_at_limit or (has_gates and not gate_is_open and is_gated(frame)):
            raise _too_many_steps(frame) if is_at_limit else Pause
        if not jobs:
            return
        gate_is_open = False
        # Applying the input runs no user code unless it has routers, so it needs no commit of its own.
        # Steered messages must reach the state in the commit that says that they were taken.
        if needs_opening and (
            jobs[0].node != START or (frame.program.nodes[START].routers and not frame.run.follows_up)
        ):
            if is_followed:
                yield from _open_step(frame)
            elif write := frame.start_commit():
                yield write
            # The commit has shown whether there are letters, unless it was put off or a reader came after it.
            if is_steerable and (frame.run.lazy or frame.audience.paced or has_letters(frame)):
                yield from steer_step(frame)
        checkpoint = frame.checkpoint  # Steering may have added one, with the same jobs.
        if len(jobs) == 1 and not is_live and jobs[0].outcome is None:
            yield from execute(frame, jobs[0], True)
        else:
            work = [execute(frame, job, len(jobs) == 1) for job in jobs if job.outcome is None]
            yield Parallel(work, frame.config.get("max_concurrency"))
        if frame.checkpoint is checkpoint:  # A plain step has been closed by its job.
            _close_step(frame)


def is_gated(frame: Frame) -> bool:
    """Whether a run stops at this checkpoint for `interrupt_before` or `interrupt_after`."""
    checkpoint, setup = frame.checkpoint, frame.setup
    return not setup.interrupt_after.isdisjoint(checkpoint.ran) or any(
        job.node in setup.interrupt_before for job in checkpoint.jobs
    )


def _is_barred(frame: Frame) -> bool:
    """Whether it stands at one of its graph's own gates, which this run may not open and none has."""
    control, program, jobs = frame.run.control, frame.program, frame.checkpoint.jobs
    if control is None or control.opens_gates or not jobs:
        return False
    if any(job.node in program.interrupt_before and not job.has_begun for job in jobs):
        return True
    is_after_gate = not program.interrupt_after.isdisjoint(frame.checkpoint.ran)
    return is_after_gate and not any(job.has_begun for job in jobs)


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
            ).for_lack_of(name)


def _too_many_steps(frame: Frame) -> GraphRecursionError:
    return GraphRecursionError(
        f"The graph reached its recursion_limit of {frame.config.get('recursion_limit', RECURSION_LIMIT)} "
        f"steps at node {frame.checkpoint.ran[-1]!r}. "
        "Raise recursion_limit in the config, or look for a loop with no way to END."
    )


def _open_step(frame: Frame) -> Flow[None]:
    control = frame.run.control
    if control is not None and control.draining:
        raise RunDrainedError(
            f"The run was drained before node {frame.checkpoint.jobs[0].node!r}. Input None continues it."
        )
    if frame.log is not None:
        yield from frame.commit()
    if frame.audience.listeners:
        frame.announce("step_started")
        frame.audience.deliver()
        if frame.audience.paced:
            yield FLUSH


def _close_step(frame: Frame) -> None:
    """Apply the step's writes and store the next checkpoint, or raise why the step stays open."""
    before = frame.checkpoint
    jobs = before.jobs
    for job in jobs:
        if job.outcome is None:
            raise _why_open(frame)
    try:
        values = before.preview
        if values is None:
            channels, writes = frame.program.channels, writes_of(jobs)
            values = channels.apply(before.values, writes, before.grown)
            channels.validate(values, writes)
        after = Checkpoint(before.step + 1, "loop", values, [])
        after.ran = [*{job.node: None for job in jobs}]
        if frame.outer is None:
            plan(frame.program, before, jobs, after)
            frame.store_checkpoint(after, before)
        else:
            _store_nested(frame, after, frame.outer.checkpoint)
    except Exception as error:
        _void_writes(frame, error)
        raise
    if frame.audience.listeners:
        frame.announce_step(jobs)


def _store_nested(frame: Frame, after: Checkpoint, outer: Checkpoint) -> None:
    """A subgraph's step may leave writes and Commands for the parent."""
    before, is_node = frame.checkpoint, frame.place.role is NODE
    for job in before.jobs:
        assert job.outcome is not None
        if job.outcome.upward and frame.outer is not None:
            parent = frame.outer.program
            after.upward = [
                *after.upward,
                *(for_parent(each, frame.program, parent) for each in job.outcome.upward),
            ]
        if is_node and job.node != START and job.status is FINISHED:
            frame.handed += job.outcome.updates
    if not after.upward:
        plan(frame.program, before, before.jobs, after)
    frame.store_checkpoint(after, before, outer=outer if before.source == "input" else None)


def _why_open(frame: Frame) -> BaseException:
    checkpoint, channels = frame.checkpoint, frame.program.channels
    waiting, writes = checkpoint.waiting, writes_of(checkpoint.jobs)
    failure = next((job.error for job in waiting if isinstance(job.error, BaseException)), None)
    try:
        values = channels.apply(checkpoint.values, writes)
        channels.validate(values, writes, fields_only=True)
    except Exception as error:
        if failure is None:  # Nobody should be asked a question in a step that is bound to fail.
            _void_writes(frame, error)
        return failure or error
    if writes:
        _store_present(frame, values)
    return failure or Pause([question for job in waiting for question in job.questions])


def _store_present(frame: Frame, values: Values) -> None:
    """Those who read the thread without its graph, or with a later one, cannot apply the waiting writes."""
    checkpoint = frame.checkpoint
    changed = {key: value for key, value in values.items() if value is not checkpoint.values.get(key, values)}
    if frame.log is not None:
        with suppress(StorageError):  # The step's end will say what cannot be stored.
            frame.journal.write_move(frame.log, checkpoint, checkpoint.waiting[0], "result", changed, PRESENT)


def _void_writes(frame: Frame, error: Exception) -> None:
    """Drop writes that can never be applied, so that their jobs run again when the thread continues."""
    refused = blamed_keys(error)
    for job in frame.checkpoint.jobs:
        keys = [key for _, updates in writes_of([job]) for update in updates for key in update]
        if any(key in refused or not refused for key in keys):
            fail(frame, job, error)
    frame.checkpoint.preview = None
    frame.audience.news.clear()
