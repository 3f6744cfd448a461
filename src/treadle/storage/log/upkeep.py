"""Deleting threads and pruning their history. Neither needs the graph.

Records depend on earlier ones: a state on the state before it, a write on the state that it was packed
against, a message on the record that first held it. Pruning first finds what the remaining checkpoints
need, and then rewrites each such record so that it depends on nothing that goes.
"""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from time import time
from typing import Any

import orjson

from treadle.errors import ConfigError, ThreadBusyError
from treadle.flows import Flow
from treadle.storage.codec.trees import Tree
from treadle.storage.log.backend import Lease, LogBackend, Record
from treadle.storage.log.entries import HIDDEN, PRUNED, CheckpointEntry, Entry, MarkEntry, TaskEntry
from treadle.storage.log.marks import after_pruning
from treadle.storage.log.reader import Log
from treadle.storage.log.turns import PATIENCE_SECONDS, check_thread_id, holding


def delete(saver: LogBackend, thread_id: str) -> Flow[None]:
    def empty(lease: Lease) -> int:
        saver.rewrite(lease, [])
        saver.thread_cache.forget(lease.thread_id)
        return 0

    yield from holding(saver, check_thread_id(thread_id), empty, PATIENCE_SECONDS)


def prune(
    saver: LogBackend, thread_id: str | None, keep_last: int | None, older_than: timedelta | None
) -> Flow[int]:
    if (keep_last is None and older_than is None) or (keep_last is not None and keep_last < 1):
        raise ConfigError("Say what to prune: keep_last=N (1 or more), older_than=timedelta(...), or both.")
    cutoff = float("inf") if older_than is None else (time() - older_than.total_seconds()) * 1e6
    work = partial(_prune, saver, keep_last or 1, cutoff)
    if thread_id is not None:
        return (yield from holding(saver, check_thread_id(thread_id), work, PATIENCE_SECONDS))
    dropped = 0
    for thread in (yield from saver.perform(saver.list_threads)):
        with suppress(ThreadBusyError):
            dropped += yield from holding(saver, thread.thread_id, work, 0)
    return dropped


def _prune(saver: LogBackend, keep_last: int, cutoff: float, lease: Lease) -> int:
    log = Log(saver, lease.thread_id, lease.salt)
    history = list(log.history(""))
    shown = {e.seq for place, e in enumerate(history) if place < keep_last or e.body["at"] >= cutoff}
    if len(shown) == len(history):
        return 0
    with log.parsing():
        entries = list(log.scan())[::-1]
        kept = _needed(entries, shown)
        records = [
            _detach(log, entry, kept, shown)
            for entry in entries
            if entry.seq in kept and not isinstance(entry, MarkEntry)
        ]
        records += (Record(m.seq, m.scope, orjson.dumps(m.body)) for m in after_pruning(entries))
    # The highest seq must never fall, or a later record would take the id of a pruned one.
    saver.rewrite(lease, [*sorted(records), Record(lease.head + 1, PRUNED, b"{}")])
    return len(history) - len(shown)


def _needed(entries: list[Entry], shown: set[int]) -> set[int]:
    """The shown checkpoints, with their jobs' records and their subgraphs to any depth."""
    checkpoints = [entry for entry in entries if isinstance(entry, CheckpointEntry)]
    # A subgraph that keeps its state has no task id in its namespace.
    lasting = {e.scope: e.seq for e in checkpoints if e.caller and ":" not in e.scope.rpartition("|")[2]}
    origins = {job.id[0] for entry in checkpoints if entry.seq in shown for job in entry.jobs}
    kept = shown | origins | {*lasting.values()}
    for entry in entries:
        if isinstance(entry, TaskEntry):
            owner = entry.job[0]
        else:
            owner = entry.caller.origin if isinstance(entry, CheckpointEntry) and entry.caller else 0
        if owner in kept:
            kept.add(entry.seq)
    return kept


def _detach(log: Log, entry: CheckpointEntry | TaskEntry, kept: set[int], shown: set[int]) -> Record:
    """The entry as a record that depends on nothing that is about to go."""
    body: dict[str, Any] = dict(entry.body)
    scope = entry.scope
    if "data" in body and entry.data_base not in kept:
        body["data"] = log.data(entry)
        del body["against"]
    if isinstance(entry, CheckpointEntry):
        if entry.base and entry.base not in kept:
            body = {key: item for key, item in body.items() if key not in ("delta", "drop", "base")}
            body["values"] = log.state(entry.seq)
        if entry.parent not in kept:
            body.pop("parent", None)
        if scope == "" and entry.seq not in shown:
            scope = HIDDEN
    for part in body.keys() & {"data", "delta"}:
        body[part] = _inlined(log, body[part], kept)
    return Record(entry.seq, scope, orjson.dumps(body))


def _inlined(log: Log, packed: Tree, kept: set[int]) -> Tree:
    if type(packed) is list:
        return [_inlined(log, item, kept) for item in packed]
    if type(packed) is not dict:
        return packed
    if type(reference := packed.get("$")) is list and reference[0] not in kept:
        return log.shared(*reference)
    return {key: _inlined(log, item, kept) for key, item in packed.items()}
