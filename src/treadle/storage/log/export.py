"""A thread as one JSON document, and back. None of it needs the graph."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any

import orjson

from treadle.errors import ConfigError, StorageError, did_you_mean
from treadle.storage.codec.plain import plain
from treadle.storage.log.reader import Entry, Log
from treadle.storage.log.saver import Record, Saver
from treadle.storage.log.thread_info import ThreadInfo
from treadle.storage.log.turns import check_thread_id
from treadle.storage.savers import InMemorySaver

FORMAT = "treadle-thread"
VERSION = 1


def require_thread(saver: Saver, thread_id: str) -> ThreadInfo:
    thread = saver.get_thread(check_thread_id(thread_id))
    if thread is None:
        known = [each.thread_id for each in saver.list_threads(limit=200)]
        raise ConfigError(f"There is no thread {thread_id!r}. {did_you_mean(thread_id, known)}")
    return thread


def frozen_log(saver: Saver, thread: ThreadInfo) -> Log:
    """The thread as it is at this moment, whatever a run or a prune does to it next."""
    return _log_of(thread.thread_id, thread.salt, saver.read(thread.thread_id)[::-1])


def _log_of(thread_id: str, salt: str, records: list[Record]) -> Log:
    saver = InMemorySaver()
    lease = saver.acquire(thread_id)
    assert lease is not None
    saver.release(lease, None, records)
    return Log(saver, thread_id, salt)


def as_record(entry: Mapping[str, Any]) -> Record:
    body = dict(entry)
    return Record(body.pop("seq"), body.pop("scope"), orjson.dumps(body))


def describe_thread(thread: ThreadInfo) -> dict[str, Any]:
    return {
        "thread_id": thread.thread_id,
        "status": thread.status,
        "graph": thread.graph,
        "created_at": thread.created_at.isoformat(),
        "updated_at": thread.updated_at.isoformat(),
    }


def describe_checkpoint(log: Log, entry: Entry) -> dict[str, Any]:
    with log.parsing():
        return {
            "checkpoint_id": log.checkpoint_id(entry["seq"]),
            "parent_checkpoint_id": log.checkpoint_id(entry["parent"]) if "parent" in entry else None,
            "at": datetime.fromtimestamp(entry["at"] / 1e6, UTC).isoformat(),
            "step": entry["step"],
            "source": entry["source"],
            "ran": entry.get("ran", []),
            "next": [node for node, _ in jobs_of(entry)],
        }


def jobs_of(entry: Entry) -> Iterable[tuple[str, tuple[int, int]]]:
    """The node of each job that a checkpoint plans, and the job's origin and index."""
    for index, job in enumerate(entry.get("next", ())):
        marks: dict[str, Any] = {"node": job} if isinstance(job, str) else job
        origin, index = marks.get("of", (entry["seq"], index))
        yield marks["node"], (origin, index)


def progress_of(log: Log, job: tuple[int, int]) -> list[Entry]:
    """The records of one job, oldest first."""
    return [entry for entry in log.task_entries(job[0]) if entry["task"] == job[1]]


def describe_state(log: Log, entry: Entry) -> dict[str, Any]:
    """A checkpoint with its state, and with what has become of the jobs that it plans."""
    with log.parsing():
        tasks = [{"node": node, **_describe_job(log, job)} for node, job in jobs_of(entry)]
        return {
            **describe_checkpoint(log, entry),
            "values": plain(log.state(entry["seq"])),
            "tasks": tasks,
            "interrupts": [question for task in tasks for question in task["interrupts"]],
        }


def _describe_job(log: Log, job: tuple[int, int]) -> dict[str, Any]:
    writes = error = None
    questions: list[Any] = []
    for entry in progress_of(log, job):
        data = log.data(entry)
        if "writes" in data:
            writes, error, questions = plain(data["writes"]), None, []
        elif "paused" in data:
            error, questions = None, [plain(question["v"]) for question in data["paused"]]
        elif "answers" in data:
            questions = [question for question in questions if question["id"] not in data["answers"]]
        elif "error" in data:
            writes, error = None, plain(data["error"])
    return {"writes": writes, "error": error, "interrupts": questions}


def export_thread(saver: Saver, thread_id: str) -> dict[str, Any]:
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
        "records": [{"seq": entry["seq"], "scope": entry["scope"], **entry} for entry in log.scan(None)][
            ::-1
        ],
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
    if exported.get("version") != VERSION:
        raise StorageError(
            f"{name} is in export version {exported.get('version')!r}, and this Treadle reads version "
            f"{VERSION}. Upgrade Treadle to read a newer one."
        )
    try:
        return _log_of(exported["thread_id"], exported["salt"], [*map(as_record, exported["records"])])
    except (LookupError, TypeError, ValueError) as error:
        raise StorageError(f"{name} is a damaged export ({error!r}). Export it again.") from None
