"""Deleting threads and pruning their history. Neither needs the graph."""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from time import time

import orjson

from treadle.errors import ConfigError, ThreadBusyError
from treadle.flows import Flow
from treadle.storage.codec.trees import Tree
from treadle.storage.log.reader import HIDDEN, Entry, Log, base_of, data_base_of, is_checkpoint
from treadle.storage.log.saver import Record, Saver
from treadle.storage.log.thread_info import Lease
from treadle.storage.log.turns import PATIENCE_SECONDS, check_thread_id, holding


def delete(saver: Saver, thread_id: str) -> Flow[None]:
    def empty(lease: Lease) -> int:
        saver.rewrite(lease, [])
        saver._cache.forget(lease.thread_id)
        return 0

    yield from holding(saver, check_thread_id(thread_id), empty, PATIENCE_SECONDS)


def prune(
    saver: Saver, thread_id: str | None, keep_last: int | None, older_than: timedelta | None
) -> Flow[int]:
    if (keep_last is None and older_than is None) or (keep_last is not None and keep_last < 1):
        raise ConfigError("Say what to prune: keep_last=N (1 or more), older_than=timedelta(...), or both.")
    cutoff = float("inf") if older_than is None else (time() - older_than.total_seconds()) * 1e6
    work = partial(_prune, saver, keep_last or 1, cutoff)
    if thread_id is not None:
        return (yield from holding(saver, check_thread_id(thread_id), work, PATIENCE_SECONDS))
    dropped = 0
    for thread in (yield from saver._perform(saver.list_threads)):
        with suppress(ThreadBusyError):
            dropped += yield from holding(saver, thread.thread_id, work, 0)
    return dropped


def _prune(saver: Saver, keep_last: int, cutoff: float, lease: Lease) -> int:
    log = Log(saver, lease.thread_id, lease.salt)
    history = list(log.history(""))
    shown = {
        entry["seq"] for place, entry in enumerate(history) if place < keep_last or entry["at"] >= cutoff
    }
    if len(shown) == len(history):
        return 0
    with log.parsing():
        entries = list(log.scan(None))[::-1]
        kept = _needed(entries, shown)
        records = [_detach(log, entry, kept, shown) for entry in entries if entry["seq"] in kept]
    # The highest seq must never fall, or a later record would take an id that a cache still knows.
    saver.rewrite(lease, [*records, Record(lease.head + 1, "!pruned", b"{}")])
    return len(history) - len(shown)


def _needed(entries: list[Entry], shown: set[int]) -> set[int]:
    """The shown checkpoints, with their tasks' records and their subgraphs to any depth."""
    # A subgraph that keeps its state has no task id in its namespace.
    lasting = {
        e["scope"]: e["seq"] for e in entries if "up" in e and ":" not in e["scope"].rpartition("|")[2]
    }
    kept, oldest = shown | {*lasting.values()}, min(shown)
    for entry in entries:
        if entry["seq"] in shown:
            kept.update(
                task["of"][0] for task in entry.get("next", ()) if type(task) is dict and "of" in task
            )
    for entry in entries:
        scope = entry["scope"]
        if (
            ("up" in entry and entry["up"][0] in kept)
            or (scope.startswith("#") and int(scope[1:]) in kept)
            or (scope.startswith("!") and entry["seq"] > oldest)
        ):
            kept.add(entry["seq"])
    return kept


def _detach(log: Log, entry: Entry, kept: set[int], shown: set[int]) -> Record:
    """The entry as a record that depends on nothing that is about to go."""

    def inline(packed: Tree) -> Tree:
        if type(packed) is list:
            return [inline(item) for item in packed]
        if type(packed) is not dict:
            return packed
        if type(reference := packed.get("$")) is list and reference[0] not in kept:
            return log.entry(reference[0])["shared"][reference[1]]
        return {key: inline(item) for key, item in packed.items()}

    body = dict(entry)
    seq, scope = body.pop("seq"), body.pop("scope")
    if "data" in body:
        if data_base_of(entry) in kept:
            body["data"] = inline(body["data"])
        else:
            body["data"] = log.data(entry)
            del body["against"]
    if is_checkpoint(entry):
        if base_of(entry) and base_of(entry) not in kept:
            body = {key: item for key, item in body.items() if key not in ("delta", "drop", "base")}
            body["values"] = log.state(seq)
        elif "delta" in body:
            body["delta"] = inline(body["delta"])
        if body.get("parent") not in kept:
            body.pop("parent", None)
        if scope == "" and seq not in shown:
            scope = HIDDEN
    return Record(seq, scope, orjson.dumps(body))
