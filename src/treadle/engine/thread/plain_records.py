"""The one record of a plain step: the next checkpoint, with the ending of the step's only job inside it.

The checkpoint's delta often is what the job wrote. The write is then neither encoded nor stored again.
"""

from collections.abc import Sequence
from operator import is_
from time import time_ns
from typing import Any

from treadle.engine.interface.control import START
from treadle.engine.program.outcomes import Outcome
from treadle.engine.program.state import Update, Values
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import PLANNED, Job
from treadle.engine.thread.journal import add_state, describe, notes_data, writes_data
from treadle.errors import StorageError
from treadle.storage.codec.trees import Encoder, Tree
from treadle.storage.log.appender import Appender
from treadle.storage.log.baseline import Baseline
from treadle.storage.log.delta import is_more_items


def write_plain_step(
    log: Appender,
    after: Checkpoint,
    before: Checkpoint,
    outer: Checkpoint | None,
    outcome: Outcome,
    marks: dict[str, Any],
    notes: Sequence[Any],
) -> bool:
    """Buffer a lone job's outcome and the checkpoint after it as one record, or else say False.

    That works only for a job's first ending, and only if no checkpoint has come since the one that planned
    the job, because a reader looks nowhere else.
    """
    job, base = before.jobs[0], before.baseline
    if job.status is not PLANNED or job.origin != log.newest.get(before.namespace):
        return False
    after.at = at = time_ns() // 1000
    body: Any = {"step": after.step, "at": at, "parent": before.seq, "ran": after.ran}
    if after.jobs:
        body["next"] = [describe(after.jobs[0])] if outcome.jumps else outcome.routes
    if before.had_context:
        after.had_context = body["context"] = True
    if marks:
        body |= marks
    try:
        if job.node == START:  # Its writes are in the input's checkpoint.
            body["source"] = "loop"
            chain = add_state(body, log, after, before, outer)
        else:
            after.baseline, chain = base.after(after.values, body, log.memo, base, before.grown), before.chain
            body["done"] = _ending(log, base, job, outcome, after.values, body.get("delta"), notes)
        after.seq, after.chain = log.add_checkpoint(before.namespace, body, after.baseline, chain)
    except StorageError:  # The general way tells whose fault it is.
        return False
    return True


def _ending(
    log: Appender,
    base: Baseline,
    job: Job,
    outcome: Outcome,
    values: Values,
    delta: dict[str, Tree] | None,
    notes: Sequence[Any],
) -> dict[str, Tree]:
    """The `done` of a plain step's record."""
    updates = outcome.updates
    is_one = type(updates) is list and len(updates) == 1
    data = _implied_write(updates[0], values, delta) if delta and is_one else None
    if data is None:
        data = writes_data(Encoder(base, log.memo), base, job, updates)
        if outcome.routes:
            data["routes"] = outcome.routes
    if outcome.jumps:
        data["jumps"] = outcome.jumps
    if notes:
        data["notes"] = notes_data(log.memo, base, notes)
    return data


def _implied_write(update: Update, values: Values, delta: dict[str, Tree]) -> dict[str, Tree] | None:
    """What `ending_in` needs to tell the update from the delta, or None if it could not.

    It puts the delta's keys in the update's order.
    """
    if len(update) != len(delta) or "$" in delta:
        return None
    added = []
    for key, write in update.items():
        if key not in delta:
            return None
        packed = delta[key] = delta.pop(key)
        if write is not (value := values[key]):
            is_added = type(write) is list and is_more_items(packed) and len(packed["v"]) == len(write)
            if not (is_added and all(map(is_, reversed(write), reversed(value)))):
                return None
            added.append(key)
    return {"added": added} if added else {}
