"""Copying a thread, up to a checkpoint, to a new thread id.

Records keep their numbers, so all that ties them together holds. The ids of tasks and of questions end in
the thread's salt, and get the copy's instead.
"""

from typing import Any

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.storage.codec.trees import Tree
from treadle.storage.log.export import as_record, frozen_log, jobs_of, progress_of, require_thread
from treadle.storage.log.reader import HIDDEN, Entry, Log, is_checkpoint
from treadle.storage.log.saver import Record, Saver
from treadle.storage.log.thread_info import Lease
from treadle.storage.log.turns import Turn, check_thread_id


def fork_thread(saver: Saver, thread_id: str, new_id: str, checkpoint_id: str | None = None) -> Flow[str]:
    """Returns the id of the copy's latest checkpoint."""
    thread = yield from saver._perform(require_thread, saver, thread_id)
    log = yield from saver._perform(frozen_log, saver, thread)
    last = find_checkpoint(log, checkpoint_id)
    with log.parsing():
        entries = _up_to(log, last)
    if (yield from saver._perform(saver.get_thread, check_thread_id(new_id))):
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
        yield from saver._perform(turn.release, "interrupted" if "next" in last else "idle", records)
    return Log(saver, new_id, lease.salt).checkpoint_id(last["seq"])


def _taken(thread_id: str) -> ConfigError:
    return ConfigError(f"Thread {thread_id!r} already exists, and was left as it is. Choose another id.")


def find_checkpoint(log: Log, checkpoint_id: str | None) -> Entry:
    """One of the outermost graph's checkpoints: the one with this id, or else the latest."""
    entry = log.find(checkpoint_id) if checkpoint_id else log.latest("")
    if entry is None and not checkpoint_id:
        raise ConfigError(f"Thread {log.thread_id!r} has stored nothing yet.")
    if entry is None or entry["scope"]:
        raise ConfigError(
            f"The history of thread {log.thread_id!r} has no checkpoint {checkpoint_id!r}. "
            "List them with `treadle threads show --history`."
        )
    return entry


def _up_to(log: Log, last: Entry) -> list[Entry]:
    """The records as far as a checkpoint, and its step's progress if the step is unfinished or paused."""
    entries = [entry for entry in log.scan(None) if not entry["scope"].startswith("!")][::-1]
    seq = last["seq"]
    end = entries[-1]["seq"] + 1
    later = next((e["seq"] for e in entries if e["seq"] > seq and e["scope"] in ("", HIDDEN)), None)
    progress = [entry for _, job in jobs_of(last) for entry in progress_of(log, job)]
    if later is not None:
        end = later if any("paused" in e["data"] and e["seq"] < later for e in progress) else seq + 1
    # The copy stops short of an answer that it could act on, and so stands at the open question.
    live = _questions_of_unfinished(log, entries) if later is None else None
    for entry in progress:
        if "answers" in entry["data"] and (live is None or not live.isdisjoint(entry["data"]["answers"])):
            end = min(end, entry["seq"])
    return [e for e in entries if e["seq"] < end or (e["seq"] <= seq and e["scope"] in ("", HIDDEN))]


def _questions_of_unfinished(log: Log, entries: list[Entry]) -> set[str]:
    """The questions whose node is yet to finish. Those of a subgraph's finished nodes are history."""
    asker: dict[str, tuple[str, int]] = {}
    finished = set()
    for entry in entries:
        if "task" not in entry:
            continue
        job = entry["scope"], entry["task"]
        if "writes" in entry["data"]:
            finished.add(job)
        elif "paused" in entry["data"]:
            for question in log.data(entry)["paused"]:
                asker.setdefault(question["v"]["id"], job)  # The graphs above repeat it later.
    return {question for question, job in asker.items() if job not in finished}


def _resalted(log: Log, entry: Entry, salt: str) -> Record:
    def question_id(old: str) -> str:
        return old[:16] + salt[:16]

    def question(tree: Tree) -> Tree:
        return {**tree, "v": {**tree["v"], "id": question_id(tree["v"]["id"])}}

    scope = entry["scope"].replace(f"{log.salt[:4]}-{log.salt[4:16]}", f"{salt[:4]}-{salt[4:16]}")
    data: dict[str, Any] = {} if is_checkpoint(entry) else entry["data"]
    if "paused" in data:
        entry = {**entry, "data": {**data, "paused": [*map(question, log.data(entry)["paused"])]}}
    elif "answers" in data:
        answers = {question_id(old): answer for old, answer in log.data(entry)["answers"].items()}
        entry = {**entry, "data": {"answers": answers}}
    return as_record({**entry, "scope": scope})
