"""A thread as one JSON document, and back. None of it needs the graph."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any

import orjson

from treadle.errors import ConfigError, StorageError, did_you_mean
from treadle.storage.codec.plain import plain
from treadle.storage.log.backend import LogBackend, Record, ThreadInfo, bodies_in_span
from treadle.storage.log.entries import SHORTCUT, CheckpointEntry, Entry, TaskEntry
from treadle.storage.log.reader import Log
from treadle.storage.log.turns import check_thread_id

FORMAT = "treadle-thread"
VERSION = 2


def require_thread(saver: LogBackend, thread_id: str) -> ThreadInfo:
    thread = saver.get_thread(check_thread_id(thread_id))
    if thread is None:
        known = [each.thread_id for each in saver.list_threads(limit=200)]
        raise ConfigError(f"There is no thread {thread_id!r}. {did_you_mean(thread_id, known)}")
    return thread


class RecordList:
    """One thread's records in memory, read as a saver's are."""

    def __init__(self, oldest_first: Sequence[Record]) -> None:
        self._by_scope: dict[str | None, list[Record]] = defaultdict(list)
        self.extend(oldest_first)

    def extend(self, records: Sequence[Record]) -> None:
        everything = self._by_scope[None]
        for record in records:
            if everything and record.seq <= everything[-1].seq:
                raise ValueError(f"record {record.seq} is out of order")
            everything.append(record)
            self._by_scope[record.scope].append(record)

    def read(
        self, thread_id: str, *, scope: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[Record]:
        records = self._by_scope.get(scope, [])
        end = len(records) if before is None else bisect_left(records, before, key=attrgetter("seq"))
        return records[0 if limit is None else max(0, end - limit) : end][::-1]

    def read_some(self, thread_id: str, seqs: Sequence[int]) -> dict[int, bytes]:
        return bodies_in_span(partial(self.read, thread_id), seqs)


def frozen_log(saver: LogBackend, thread: ThreadInfo) -> Log:
    """The thread as it is at this moment, whatever a run or a prune does to it next."""
    return Log(RecordList(saver.read(thread.thread_id)[::-1]), thread.thread_id, thread.salt)


def _as_record(exported: Mapping[str, Any]) -> Record:
    body = dict(exported)
    return Record(body.pop("seq"), body.pop("scope"), orjson.dumps(body))


def _as_exported(entry: Entry) -> dict[str, Any]:
    return {"seq": entry.seq, "scope": entry.scope, **entry.body}


def describe_thread(thread: ThreadInfo) -> dict[str, Any]:
    return {
        "thread_id": thread.thread_id,
        "status": thread.status,
        "graph": thread.graph,
        "created_at": thread.created_at.isoformat(),
        "updated_at": thread.updated_at.isoformat(),
    }


def describe_checkpoint(log: Log, entry: CheckpointEntry) -> dict[str, Any]:
    with log.parsing():
        return {
            "checkpoint_id": log.checkpoint_id(entry.seq),
            "parent_checkpoint_id": log.checkpoint_id(entry.parent) if entry.parent else None,
            "at": datetime.fromtimestamp(entry.body["at"] / 1e6, UTC).isoformat(),
            "step": entry.body["step"],
            "source": entry.source,
            "ran": entry.body.get("ran", []),
            "next": [job.node for job in entry.jobs if "applied" not in job.marks],
        }


def describe_state(log: Log, entry: CheckpointEntry, *, present: bool = True) -> dict[str, Any]:
    """A checkpoint with its state, and with what has become of the jobs that it plans.

    As in `get_state`, the `present` state has the writes of the jobs that have finished.
    """
    with log.parsing():
        progress = log.progress(entry)
        tasks = [{"node": job.node, **_describe_job(log, progress[job.id])} for job in entry.jobs]
        waiting = {"next": [task["node"] for task in tasks if task["writes"] is None]} if present else {}
        return {
            **describe_checkpoint(log, entry),
            **waiting,
            "values": plain((present and log.present(entry, progress)) or log.state(entry.seq)),
            "tasks": tasks,
            "interrupts": [question for task in tasks for question in task["interrupts"]],
        }


def _describe_job(log: Log, entries: list[TaskEntry]) -> dict[str, Any]:
    writes = error = None
    questions: list[Any] = []
    for entry in entries:
        value = log.data(entry)[entry.move]
        if entry.move == "writes":
            writes, error, questions = plain(value), None, []
        elif entry.move == "paused":
            error, questions = None, [plain(question["v"]) for question in value]
        elif entry.move == "answers":
            questions = [question for question in questions if question["id"] not in value]
        elif entry.move == "error":
            writes, error = None, plain(value)
    return {"writes": writes, "error": error, "interrupts": questions}


def export_thread(saver: LogBackend, thread_id: str) -> dict[str, Any]:
    """All of a thread as JSON data: its present state, for reading, and every record of its log."""
    thread = require_thread(saver, thread_id)
    log = frozen_log(saver, thread)
    latest = log.latest("")
    return {
        "format": FORMAT,
        "version": VERSION,
        **describe_thread(thread),
        **(describe_state(log, latest) if latest else {}),
        "salt": thread.salt,
        "records": [_as_exported(entry) for entry in log.scan() if entry.scope != SHORTCUT][::-1],
    }


def dump_export(exported: Mapping[str, Any]) -> bytes:
    """Indented JSON, but for the records, which get a line each."""
    head = json.dumps({**exported, "records": []}, indent=2, ensure_ascii=False).encode()
    records = b",\n".join(b"    " + orjson.dumps(record) for record in exported["records"])
    return head.removesuffix(b"[]\n}") + b"[\n" + records + b"\n  ]\n}\n"


def read_export(source: str | PathLike[str] | Mapping[str, Any]) -> Log:
    """The log in an exported thread, given as data or as a file."""
    name, exported = "This", source
    if not isinstance(source, Mapping):
        name = str(source)
        try:
            exported = json.loads(Path(source).read_bytes())
        except OSError as error:
            raise ConfigError(f"Cannot read the exported thread {name}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{name} is not JSON, or is cut short ({error}). Export it again.") from None
    if not isinstance(exported, Mapping) or exported.get("format") != FORMAT:
        raise StorageError(f"{name} is not an exported thread. Make one with `treadle threads export`.")
    if exported.get("version") not in range(1, VERSION + 1):
        raise StorageError(
            f"{name} is in export version {exported.get('version')!r}, and this Treadle reads versions "
            f"up to {VERSION}. Upgrade Treadle to read a newer one."
        )
    try:
        records = RecordList([*map(_as_record, exported["records"])])
        return Log(records, exported["thread_id"], exported["salt"])
    except (LookupError, TypeError, ValueError) as error:
        raise StorageError(f"{name} is a damaged export ({error!r}). Export it again.") from None
