"""Closing the commonest kind of step: its one job leads to one node, or to none.

Such a step has no writes to merge and nothing to plan, and the job's ending can share one record with the
next checkpoint. Going straight there makes a stored step a third quicker. The loop's general way serves
every other step, and would give this one the same history.
"""

from treadle.engine.interface.control import START
from treadle.engine.program.outcomes import Outcome
from treadle.engine.program.state import Values
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.frame import Frame
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import Job
from treadle.engine.thread.places import NODE
from treadle.engine.thread.plain_records import write_plain_step


def allows_plain_steps(frame: Frame) -> bool:
    """A live stream may end between a job and its step's end, and durability="exit" hides checkpoints."""
    program = frame.program
    waits = program.joins or program.deferred or frame.checkpoint.deferred
    return not (waits or program.channels.untracked or frame.audience.live or frame.run.lazy)


def close_plain_step(task: Attempt, outcome: Outcome, values: Values) -> bool:
    """Finish a lone job and move its frame on to `values`. If the step is not plain, change nothing."""
    targets = [*outcome.routes, *outcome.jumps] if outcome.jumps else outcome.routes
    if outcome.upward or (targets and (len(targets) > 1 or type(targets[0]) is not str)):
        return False
    frame, job, before = task.frame, task.job, task.checkpoint
    jobs = [Job(targets[0])] if targets else []  # type: ignore[arg-type]
    after = Checkpoint(before.step + 1, "loop", values, jobs)
    after.parent, after.ran = before.seq, [job.node]
    if outcome.jumps:
        jobs[0].jumped = True
    if frame.log is None:
        after.seq = next(frame.run.unstored_seqs)
    else:
        after.metadata, marks = frame.labels or frame.work_out_labels()
        outer = None if frame.outer is None else frame.outer.checkpoint
        if not write_plain_step(frame.log, after, before, outer, outcome, marks, task.notes):
            return False
    if jobs:
        jobs[0].origin = after.seq
    job.advance("writes", outcome)
    if frame.outer is not None:
        after.namespace, after.caller = before.namespace, before.caller
        if frame.place.role is NODE and job.node != START:
            frame.handed += outcome.updates
    frame.checkpoint = after
    return True
