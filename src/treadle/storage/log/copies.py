"""Copying a thread, up to a checkpoint, to a new thread id.

Records keep their numbers, so all that ties them together holds. The ids of tasks and of questions end in
the thread's salt, and get the copy's instead.
"""

from typing import Any

import orjson

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.storage.codec.trees import Tree
from treadle.storage.log.backend import Lease, LogBackend, Record
from treadle.storage.log.entries import CheckpointEntry, Entry, JobId, MarkEntry, TaskEntry
from treadle.storage.log.export import frozen_log, require_thread
from treadle.storage.log.reader import Log
from treadle.storage.log.turns import Turn, check_thread_id


def fork_thread(
    saver: LogBackend, thread_id: str, new_id: str, checkpoint_id: str | None = None
) -> Flow[str]:
    """Returns the id of the copy's latest checkpoint."""
    thread = yield from saver.perform(require_thread, saver, thread_id)
    log = yield from saver.perform(frozen_log, saver, thread)
    last = find_checkpoint(log, checkpoint_id)
    with log.parsing():
        entries = _up_to(log, last)
    if (yield from saver.perform(saver.get_thread, check_thread_id(new_id))):
        raise _taken(new_id)
    with Turn(saver, new_id) as turn:
        lease: Lease = yield from turn.acquire(thread.graph, patience=0)
        try:
            if lease.head:
                raise _taken(new_id)
            with log.parsing():
                records = [_resalted(log, entry, lease.salt) for entry in entries]
        except BaseException:
            turn.end()
            raise
        yield from saver.perform(turn.release, "interrupted" if last.jobs else "idle", records)
    return Log(saver, new_id, lease.salt).checkpoint_id(last.seq)


def _taken(thread_id: str) -> ConfigError:
    return ConfigError(f"Thread {thread_id!r} already exists, and was left as it is. Choose another id.")


def find_checkpoint(log: Log, checkpoint_id: str | None) -> CheckpointEntry:
    """One of the outermost graph's checkpoints: the one with this id, or else the latest."""
    entry = log.find(checkpoint_id) if checkpoint_id else log.latest("")
    if entry is None and not checkpoint_id:
        raise ConfigError(f"Thread {log.thread_id!r} has stored nothing yet.")
    if entry is None or entry.scope:
        raise ConfigError(
            f"The history of thread {log.thread_id!r} has no checkpoint {checkpoint_id!r}. "
            "List them with `treadle threads show --history`."
        )
    return entry


def _up_to(log: Log, last: CheckpointEntry) -> list[Entry]:
    """The records as far as a checkpoint, and its step's progress if the step is unfinished or paused."""
    # The copy keeps memos, such as what was spent. Idempotency keys name calls to the other thread.
    entries = [entry for entry in log.scan() if not isinstance(entry, MarkEntry) or "memo" in entry.body][
        ::-1
    ]
    outermost = {entry.seq for entry in entries if isinstance(entry, CheckpointEntry) and not entry.namespace}
    later = min((seq for seq in outermost if seq > last.seq), default=None)
    progress = [entry for own in log.progress(last).values() for entry in own]
    if later is None:
        end = entries[-1].seq + 1
    else:
        end = (
            later if any(entry.move == "paused" and entry.seq < later for entry in progress) else last.seq + 1
        )
    # The copy stops short of an answer that it could act on, and so stands at the open question.
    live = _questions_of_unfinished(log, entries) if later is None else None
    for entry in progress:
        if entry.move == "answers" and (live is None or not live.isdisjoint(entry.body["data"]["answers"])):
            end = min(end, entry.seq)
    return [
        entry for entry in entries if entry.seq < end or (entry.seq <= last.seq and entry.seq in outermost)
    ]


def _questions_of_unfinished(log: Log, entries: list[Entry]) -> set[str]:
    """The questions whose node is yet to finish. Those of a subgraph's finished nodes are history."""
    asker: dict[str, JobId] = {}
    finished = set()
    for entry in entries:
        if isinstance(entry, TaskEntry) and entry.move == "writes":
            finished.add(entry.job)
        elif isinstance(entry, TaskEntry) and entry.move == "paused":
            for question in log.data(entry)["paused"]:
                asker.setdefault(question["v"]["id"], entry.job)  # The graphs above repeat it later.
    return {question for question, job in asker.items() if job not in finished}


def _resalted(log: Log, entry: Entry, salt: str) -> Record:
    def question_id(old: str) -> str:
        return old[:16] + salt[:16]

    def question(tree: Tree) -> Tree:
        return {**tree, "v": {**tree["v"], "id": question_id(tree["v"]["id"])}}

    scope = entry.scope.replace(f"{log.salt[:4]}-{log.salt[4:16]}", f"{salt[:4]}-{salt[4:16]}")
    body: dict[str, Any] = dict(entry.body)
    if isinstance(entry, TaskEntry) and entry.move == "paused":
        body["data"] = {**body["data"], "paused": [*map(question, log.data(entry)["paused"])]}
    elif isinstance(entry, TaskEntry) and entry.move == "answers":
        answers = {question_id(old): answer for old, answer in log.data(entry)["answers"].items()}
        body["data"] = {"answers": answers}
    return Record(entry.seq, scope, orjson.dumps(body))
