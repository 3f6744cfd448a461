"""Replaying from a checkpoint. A fork has new jobs, so it inherits no result and no answer."""

from treadle.engine.run.context import Frame, task_id
from treadle.engine.thread.addresses import (
    callers,
    handed_so_far,
    is_latest,
    namespace_of,
    reader_at,
    waiting_callers,
)
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.errors import ConfigError
from treadle.storage.log.reader import Entry, Log


def settle_on(frame: Frame, named: Checkpoint, *, answering: bool) -> None:
    """Put a root frame where a run must go on from, given the checkpoint that its config names. It blocks."""
    log = frame.log
    assert log is not None
    replays = not answering and bool(frame.config["configurable"].get("checkpoint_id"))
    is_edit = named.source in ("update", "fork")
    if not named.namespace:
        if replays and not (is_edit and is_latest(log, named)):
            fork(frame, named)
        elif answering and not named.open_questions and (latest := _paused_since(log, named)):
            frame.checkpoint = reader_at(log, frame.program, "").checkpoint(latest)
        else:
            frame.checkpoint = named
        return
    entry = log.entry(named.seq)
    waiting = waiting_callers(log, frame.program, entry)
    if waiting and is_latest(log, named) and (is_edit or not replays):
        frame.checkpoint = waiting[-1][0]
        return
    chain = [entry, *callers(log, entry)][::-1]
    if namespace_of(chain[0]):
        raise ConfigError(
            f"The step that called subgraph {named.namespace!r} was pruned, so it cannot be replayed."
        )
    if answering:
        frame.checkpoint = reader_at(log, frame.program, "").checkpoint(chain[0])
        return
    # Fork every graph from the root down. Each new job then finds its subgraph waiting where it was.
    above, old_above, new_ids = frame, named, {}
    for entry in chain:
        namespace = namespace_of(entry)
        reader = reader_at(log, frame.program, namespace)
        old, level = reader.checkpoint(entry), frame
        if old.caller is not None:
            origin, index, call = old.caller
            place = [(job.origin, job.index) for job in old_above.jobs].index((origin, index))
            new_ids[task_id(log.salt, origin, index)] = task_id(log.salt, above.checkpoint.seq, place)
            for old_id, new_id in new_ids.items():
                namespace = namespace.replace(old_id, new_id)
            level = Frame(frame.run, frame.program, frame.config)
            level.log, level.namespace, level.up = log, namespace, (above.checkpoint.seq, place, call)
            level.handed = handed_so_far(reader, entry)
        fork(level, old)
        above, old_above = level, old


def _paused_since(log: Log, named: Checkpoint) -> Entry | None:
    """The latest checkpoint, if a run from this one has led there and has used no answer on its way."""
    latest = entry = log.latest("")
    while entry is not None and entry["seq"] >= named.seq:
        if any("answers" in progress["data"] for progress in log.task_entries(entry["seq"])):
            return None
        if entry["seq"] == named.seq or (entry["source"] == "fork" and entry.get("parent") == named.seq):
            return latest
        entry = log.get(entry.get("parent", 0)) if entry["source"] == "loop" else None
    return None


def fork(frame: Frame, old: Checkpoint) -> None:
    new = old.copy("fork", [job.afresh() for job in old.jobs if not job.applied])
    frame.store_checkpoint(new, old, extra={"handed": frame.handed} if frame.handed else None)
