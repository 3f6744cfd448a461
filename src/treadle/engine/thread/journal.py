"""Writing checkpoints and jobs' moves to a thread's log. `loading` reads them back."""

from collections.abc import Mapping, Sequence
from time import time_ns
from typing import Any

from treadle.engine.interface.control import ABSENT, START
from treadle.engine.program.state import Update, vouched_keys
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import APPLIED, Job
from treadle.errors import StorageError
from treadle.storage.codec.trees import Encoder, FrozenTree, Memo, Tree, encode
from treadle.storage.log.appender import NEW_CHAIN, Appender
from treadle.storage.log.baseline import EMPTY, Baseline
from treadle.storage.log.delta import Packer
from treadle.storage.log.entries import CheckpointBody, JobBody, Move, TaskBody, task_scope

_WHERE_TO = {
    "routes": "a Send's argument",
    "jumps": "a Send's argument",
    "upward": "a Command for the parent",
}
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
    body: Any = {"step": checkpoint.step, "source": checkpoint.source, "at": checkpoint.at, **marks}
    chain = add_state(body, log, checkpoint, base, outer)
    if _add_plan(body, checkpoint) or extra or checkpoint.upward:
        against = outer if checkpoint.source == "input" else None
        _add_data(body, log, checkpoint, against, extra)
    checkpoint.seq, checkpoint.chain = log.add_checkpoint(
        checkpoint.namespace, body, checkpoint.baseline, chain
    )


def metadata_data(metadata: Mapping[str, Any]) -> dict[str, Tree]:
    """A checkpoint's `data` with only its metadata. It holds for any state, so a run makes it once."""
    return {"metadata": _packed(EMPTY, encode(metadata, "a checkpoint's metadata"))}


def add_state(
    body: CheckpointBody,
    log: Appender,
    checkpoint: Checkpoint,
    base: Checkpoint | None,
    outer: Checkpoint | None,
) -> tuple[int, int]:
    """Add the fields that give a checkpoint's state, and set its baseline. Gives the chain that it joins."""
    if base is None:
        stored, chain, seq = EMPTY, NEW_CHAIN, checkpoint.parent
    elif outer is not None and base.step < 0 and checkpoint.source != "input":
        stored, chain, seq = outer.baseline, NEW_CHAIN, outer.seq
    else:
        stored, chain, seq = base.baseline, base.chain, base.seq
    known = stored if outer is None else outer.baseline
    checkpoint.baseline = stored.after(checkpoint.values, body, log.memo, known, (base or checkpoint).grown)
    if seq != checkpoint.parent:
        body["base"] = seq
    return chain


def _add_plan(body: CheckpointBody, checkpoint: Checkpoint) -> bool:
    """Add what came before it and what comes next. Says whether any job has more than its node's name."""
    has_more = False
    if checkpoint.parent:
        body["parent"] = checkpoint.parent
    if checkpoint.ran:
        body["ran"] = checkpoint.ran
    if checkpoint.jobs:
        described: list[str | JobBody] = []
        body["next"] = described
        for job in checkpoint.jobs:
            if job.arg is ABSENT and not job.origin and not job.jumped:
                described.append(job.planned_as)
            else:
                described.append(describe(job))
                has_more = True
    if checkpoint.joins:
        body["joins"] = {key: sorted(seen) for key, seen in checkpoint.joins.items()}
    if checkpoint.deferred:
        body["deferred"] = sorted(checkpoint.deferred)
    return has_more


def describe(job: Job) -> JobBody:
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
    extra: Mapping[str, Any] | None,
) -> None:
    """Add what the checkpoint holds beside the state, as a difference from `against` or its own state."""
    base, data = (against or checkpoint).baseline, {**body.get("data", {})}
    encoder = Encoder(base, log.memo)
    if given := [job for job in checkpoint.jobs if job.arg is not ABSENT]:
        brief = encoder.brief(given[0].arg) if given[0].node == START and len(given) == 1 else None
        data["args"] = [brief] if brief else _packed(base, [_encode_arg(encoder, job) for job in given])
    parts = ("upward", checkpoint.upward), ("jumps", checkpoint.jumps)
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
) -> None:
    """Buffer a job's move. The arguments are those of `Job.advance`, and what the task has noted."""
    base = checkpoint.baseline
    encoder = Encoder(base, log.memo)
    if move == "writes":
        data = writes_data(encoder, base, job, value.updates)
        for name, what in _WHERE_TO.items():
            if targets := getattr(value, name):
                data[name] = _packed(base, encoder.encode(targets, what))
    else:
        value = f"{value!r:.2000}" if move == "error" else value
        data = {move: _packed(base, encoder.encode(value, _WHAT_MOVED.get(move, move), job.node, key))}
    if notes:
        data["notes"] = notes_data(log.memo, base, notes)
    body: TaskBody = {"task": job.index, "data": data}
    if key:
        body["key"] = key
    if job.origin != checkpoint.seq:
        body["against"] = checkpoint.seq
    log.add(task_scope(job.origin), body)


def writes_data(encoder: Encoder, base: Baseline, job: Job, updates: list[Update]) -> dict[str, Tree]:
    brief = encoder.brief(updates[0]) if len(updates) == 1 else None
    data = {"writes": [brief] if brief else _packed(base, _encode_updates(encoder, [*updates], job.node))}
    if type(updates) is not list:
        data["vouched"] = sorted(vouched_keys(updates))
    return data


def notes_data(memo: Memo, base: Baseline, notes: Sequence[Any]) -> list[Tree]:
    """A note's value most often is a message that has just been encoded, or a list of that message alone.

    To take its tree from the memo, with no encoder or packer, saves a tool round trip 4%.
    """
    data = []
    for *words, value in notes:
        only = value[0] if type(value) is list and len(value) == 1 else value
        if known := memo.get(id(only)):
            words.append(known[1] if only is value else [known[1]])
        else:
            words.append(_packed(base, Encoder(base, memo).encode(value, "a note")))
        data.append(words)
    return data


def _packed(base: Baseline, tree: Tree) -> Tree:
    return tree if type(tree) is FrozenTree else Packer(base.trees, True).data(tree)
