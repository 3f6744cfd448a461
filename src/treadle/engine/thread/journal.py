"""Writing checkpoints and jobs' moves to a thread's log. `loading` reads them back."""

from collections.abc import Mapping, Sequence
from time import time_ns
from typing import Any

from treadle.engine.interface.control import ABSENT, START
from treadle.engine.program.outcomes import Outcome
from treadle.engine.program.state import Update, vouched_keys
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import APPLIED, PLANNED, Job
from treadle.errors import StorageError
from treadle.storage.codec.trees import Encoder, FrozenTree, Tree
from treadle.storage.log.appender import NEW_CHAIN, Appender
from treadle.storage.log.baseline import EMPTY, Baseline
from treadle.storage.log.delta import Packer
from treadle.storage.log.entries import CheckpointBody, JobBody, Move, TaskBody, task_scope

_WHAT_MOVED = {
    "result": "the result of {1!r} in node {0!r}",
    "paused": "the question that node {0!r} asked",
    "answers": "the answer",
}


def write_checkpoint(
    log: Appender,
    checkpoint: Checkpoint,
    base: Checkpoint | None,
    outer: Checkpoint | None,
    marks: Mapping[str, Any],
    extra: Mapping[str, Any] | None,
) -> None:
    """Buffer a checkpoint as its difference from `base`, and give it its seq.

    A subgraph's first checkpoints give the calling graph's as `outer`, so as not to copy its history.
    `marks` are more fields for its body, and `extra` more values for its data.
    """
    checkpoint.at = time_ns() // 1000
    body, has_args = _body_of(checkpoint)
    stored, chain = (EMPTY, NEW_CHAIN) if base is None else (base.baseline, base.chain)
    if base is not None:
        if base.ending is not None:
            body["done"] = base.ending
        if outer is not None and base.step < 0 and checkpoint.source != "input":
            stored, chain, body["base"] = outer.baseline, NEW_CHAIN, outer.seq
        elif base.seq != checkpoint.parent:
            body["base"] = base.seq
    known = stored if outer is None else outer.baseline
    baseline, delta = stored.after(checkpoint.values, log.memo, known, (base or checkpoint).grown)
    if delta:
        body["delta"] = delta
    if not stored.trees.keys() <= baseline.trees.keys():
        body["drop"] = [key for key in stored.trees if key not in baseline.trees]
    if marks:
        body.update(marks)  # type: ignore[typeddict-item]
    if has_args or extra or checkpoint.metadata or checkpoint.upward:
        against = outer if checkpoint.source == "input" else None
        _add_data(body, log, checkpoint, against, baseline, extra)
    checkpoint.baseline = baseline
    checkpoint.seq, checkpoint.chain = log.add_checkpoint(checkpoint.namespace, body, baseline, chain)


def _body_of(checkpoint: Checkpoint) -> tuple[CheckpointBody, bool]:
    """The fields that need no encoding, and whether any job has more than its node's name."""
    body: CheckpointBody = {"step": checkpoint.step, "source": checkpoint.source, "at": checkpoint.at}
    has_more = False
    if checkpoint.parent:
        body["parent"] = checkpoint.parent
    if checkpoint.jobs:
        body["next"] = described = []
        for job in checkpoint.jobs:
            is_plain = job.arg is ABSENT and not job.origin and not job.jumped
            described.append(job.planned_as if is_plain else _describe(job))
            has_more = has_more or not is_plain
    if checkpoint.ran:
        body["ran"] = checkpoint.ran
    if checkpoint.joins:
        body["joins"] = {key: sorted(seen) for key, seen in checkpoint.joins.items()}
    if checkpoint.deferred:
        body["deferred"] = sorted(checkpoint.deferred)
    if checkpoint.caller:
        body["up"] = [*checkpoint.caller]
    if checkpoint.had_context:
        body["context"] = True
    return body, has_more


def _describe(job: Job) -> JobBody:
    described: JobBody = {"node": job.planned_as}
    if job.arg is not ABSENT:
        described["arg"] = True
    if job.jumped:
        described["jumped"] = True
    if job.origin:
        described["of"] = job.id
        if job.status is APPLIED:
            described["applied"] = True
        if job.edited:
            described["edited"] = sorted(job.edited)
        if job.doubts:
            described["doubts"] = True
    return described


def _add_data(
    body: CheckpointBody,
    log: Appender,
    checkpoint: Checkpoint,
    against: Checkpoint | None,
    own: Baseline,
    extra: Mapping[str, Any] | None,
) -> None:
    """Add what the checkpoint holds beside the state, as a difference from `against` or its `own` state."""
    base, data = own if against is None else against.baseline, {}
    encoder = base.encoder(log.memo)
    if given := [job for job in checkpoint.jobs if job.arg is not ABSENT]:
        brief = encoder.brief(given[0].arg) if given[0].node == START and len(given) == 1 else None
        data["args"] = [brief] if brief else _packed(base, [_encode_arg(encoder, job) for job in given])
    parts = ("metadata", checkpoint.metadata), ("upward", checkpoint.upward), ("jumps", checkpoint.jumps)
    for name, value in (*parts, *extra.items()) if extra else parts:
        if value:
            data[name] = _packed(base, encoder.encode(value, "a checkpoint's {}", name))
    if against is not None:
        body["against"] = against.seq
    if data:
        body["data"] = data


def _encode_arg(encoder: Encoder, job: Job) -> Tree:
    if job.node == START:
        return _encode_updates(encoder, [job.arg], START)[0]
    return encoder.encode(job.arg, "the argument of Send({!r}, ...)", job.node)


def _encode_updates(encoder: Encoder, updates: list[Update], writer: str) -> Tree:
    try:
        return encoder.encode(updates, "an update")
    except StorageError:
        source = "in the input" if writer == START else f"which node {writer!r} wrote"
        for update in updates:  # Only now is it worth finding out which key is at fault.
            for key, value in update.items():
                encoder.encode(value, f"{key!r}, {source}")
        raise


def write_move(
    log: Appender,
    checkpoint: Checkpoint,
    job: Job,
    move: Move,
    value: Any,
    key: str = "",
    notes: Sequence[Any] = (),
    ends_step: bool = False,
) -> None:
    """Buffer a job's move. The arguments are those of `Job.advance`, and what the task has noted.

    With `ends_step`, the caller goes straight on to `write_checkpoint`, or else to `write_ending`. The move
    then waits to share the next checkpoint's record. That is done only for a job's first ending, and only if
    no checkpoint has come since the one that planned the job, because a reader looks nowhere else.
    """
    base = checkpoint.baseline
    encoder = base.encoder(log.memo)
    if move == "writes":
        data = _outcome_data(encoder, base, job, value)
    else:
        value = f"{value!r:.2000}" if move == "error" else value
        data = {move: _packed(base, encoder.encode(value, _WHAT_MOVED.get(move, move), job.node, key))}
    if notes:
        data["notes"] = noted = []
        for note in notes:
            noted.append([*note[:-1], _packed(base, encoder.encode(note[-1], "a note"))])
    if ends_step and job.status is PLANNED and job.origin == log.newest.get(checkpoint.namespace):
        checkpoint.ending = data
        return
    body: TaskBody = {"task": job.index, "data": data}
    if key:
        body["key"] = key
    if job.origin != checkpoint.seq:
        body["against"] = checkpoint.seq
    log.add(task_scope(job.origin), body)


def write_ending(log: Appender, checkpoint: Checkpoint) -> None:
    """Give a lone job's ending a record of its own after all, as no checkpoint has come of it."""
    data, checkpoint.ending = checkpoint.ending, None
    if data:
        log.add(task_scope(checkpoint.seq), {"task": 0, "data": data})


def _outcome_data(encoder: Encoder, base: Baseline, job: Job, outcome: Outcome) -> dict[str, Tree]:
    updates, routes = outcome.updates, outcome.routes
    brief = encoder.brief(updates[0]) if len(updates) == 1 else None
    data = {"writes": [brief] if brief else _packed(base, _encode_updates(encoder, [*updates], job.node))}
    if type(updates) is not list:
        data["vouched"] = sorted(vouched_keys(updates))
    if routes:
        is_name = len(routes) == 1 and type(routes[0]) is str
        data["routes"] = routes if is_name else _packed(base, encoder.encode(routes, "a Send's argument"))
    if outcome.jumps:
        data["jumps"] = _packed(base, encoder.encode(outcome.jumps, "a Send's argument"))
    if outcome.upward:
        data["upward"] = _packed(base, encoder.encode(outcome.upward, "a Command for the parent"))
    return data


def _packed(base: Baseline, tree: Tree) -> Tree:
    return tree if type(tree) is FrozenTree else Packer(base.trees, True).data(tree)
