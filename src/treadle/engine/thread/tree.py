"""A thread's checkpoints as a tree, with what its tasks noted, read in one pass and with no state decoded."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from treadle.storage.codec.decoding import Decoder
from treadle.storage.log.entries import HIDDEN, CheckpointEntry, JobId, TaskEntry, task_id
from treadle.storage.log.reader import Log


class CheckpointInfo(NamedTuple):
    """A checkpoint's place in its thread, without its state."""

    id: str
    parent_id: str | None
    """That of a subgraph's fork may be in another namespace."""
    namespace: str
    source: str
    task_ids: tuple[str, ...]
    """The tasks that were to run next."""
    caller_id: str | None
    """In a subgraph, the task that called it."""
    is_steered: bool
    """It holds messages that were steered into the thread."""
    is_replaced: bool
    """Another checkpoint has taken its place in history."""


class ThreadTree(NamedTuple):
    """How all the checkpoints of a thread relate, and what its tasks have noted."""

    checkpoints: dict[str, CheckpointInfo]
    """Those of the graph and of all its subgraphs, by id, oldest first."""
    notes: Mapping[str, list[list[Any]]]
    """By a task's id, what it and the subgraphs that it called have noted, oldest first."""


def tree_of(log: Log) -> ThreadTree:
    entries = list(log.scan())
    checkpoints = {entry.seq: entry for entry in reversed(entries) if isinstance(entry, CheckpointEntry)}
    replaced = {entry.body.get("replaces") for entry in checkpoints.values()}
    shown = (entry for entry in checkpoints.values() if not entry.scope.startswith(HIDDEN))
    infos = [_info(log, entry, entry.seq in replaced) for entry in shown]
    notes, decoder = defaultdict[str, list[list[Any]]](list), Decoder(lenient=True)
    # They are decoded newest first, which is the order in which the log works out states cheaply.
    noting = (entry for entry in entries if isinstance(entry, TaskEntry) and "notes" in entry.body["data"])
    for job, noted in reversed([(entry.job, decoder.decode(log.data(entry)["notes"])) for entry in noting]):
        for each in _with_callers(job, checkpoints):
            notes[task_id(log.salt, each)] += noted
    return ThreadTree({info.id: info for info in infos}, dict(notes))


def _info(log: Log, entry: CheckpointEntry, is_replaced: bool) -> CheckpointInfo:
    caller = entry.caller
    return CheckpointInfo(
        log.checkpoint_id(entry.seq),
        log.checkpoint_id(entry.parent) if entry.parent else None,
        entry.namespace,
        entry.source,
        tuple(task_id(log.salt, job.id) for job in entry.jobs),
        task_id(log.salt, (caller.origin, caller.place)) if caller else None,
        "steered" in entry.body,
        is_replaced,
    )


def _with_callers(job: JobId, checkpoints: Mapping[int, CheckpointEntry]) -> Iterator[JobId]:
    yield job
    while (planner := checkpoints.get(job[0])) and (caller := planner.caller) and caller.origin < job[0]:
        job = caller.origin, caller.place
        yield job
