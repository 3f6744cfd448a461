"""A thread's log, cut into the stretches that its graph ran by itself.

Input, an answer, an edit or a fork comes from outside. The log up to one is a whole thread, on which any
graph can go on; what the recorded graph did next is the stretch.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import TypeAlias

from treadle.storage.log.reader import Entry, Log, data_base_of, is_checkpoint

JobId: TypeAlias = tuple[int, int]
"""The checkpoint that planned a job, and the job's index there."""


def job_of(entry: Entry) -> JobId:
    return int(entry["scope"][1:]), entry["task"]


def ending_of(entry: Entry) -> str | None:
    return next((name for name in ("writes", "paused", "error") if name in entry["data"]), None)


class Stretch:
    def __init__(self, turn: int, start: Entry, after: int, entries: list[Entry]) -> None:
        self.turn = turn
        self.start = start
        """The outermost graph's checkpoint from which it goes on."""
        self.after = after
        """The seq of the last record before it."""
        self.successors: dict[int, Entry] = {}
        self.subgraphs: dict[tuple[int, int, str], Entry] = {}
        """The first checkpoint of each graph that a job called."""
        self.records: dict[tuple[JobId, str], Entry] = {}
        """How each job ended (under the key ""), and the result of each of its recorded calls."""
        self.begun: set[JobId] = set()
        self.endings: dict[JobId, list[str]] = {}
        """A job has several if the thread was continued with input None."""
        for entry in entries:
            if not is_checkpoint(entry):
                self.begun.add(job_of(entry))
                if ending := ending_of(entry):
                    self.endings.setdefault(job_of(entry), []).append(ending)
                if ending or "result" in entry["data"]:
                    self.records[job_of(entry), entry.get("key", "")] = entry
                continue
            if entry["source"] == "input":
                origin, index, call = entry["up"]
                self.subgraphs[origin, index, call] = entry
            else:
                self.successors[entry.get("parent", 0)] = entry
            if "up" in entry:
                self.begun.add((entry["up"][0], entry["up"][1]))


def stretches(log: Log, entries: list[Entry]) -> Iterator[Stretch]:
    """`entries` are all of the log's, oldest first."""
    turn, after, latest = 0, 0, None
    for outside, marked in groupby(_marked(log, entries), itemgetter(0)):
        group = [entry for _, entry in marked]
        if outside:
            turn += sum(entry.get("source") == "input" and "replaces" not in entry for entry in group)
        elif latest is not None:
            yield Stretch(max(turn, 1), _start_of(log, group) or latest, after, group)
        after = group[-1]["seq"]
        latest = next((e for e in reversed(group) if is_checkpoint(e) and "up" not in e), latest)


def _marked(log: Log, entries: list[Entry]) -> Iterator[tuple[bool, Entry]]:
    """Says of each entry whether it is from outside."""
    caller = None
    for entry in entries:
        if entry["scope"].startswith("!"):
            continue
        # An edit of a subgraph goes on to rewrite the questions of the jobs above it.
        if caller and "paused" in entry.get("data", ()) and job_of(entry) == tuple(caller[:2]):
            caller = (log.get(caller[0]) or {}).get("up")
            yield True, entry
        else:
            caller = entry.get("up") if entry.get("source") == "update" else None
            yield _is_from_outside(entry), entry


def _is_from_outside(entry: Entry) -> bool:
    if not is_checkpoint(entry):
        return "answers" in entry["data"]
    if entry["source"] in ("update", "fork") or "replaces" in entry:
        return True
    # With no parent, it is the oldest that pruning has left.
    return "up" not in entry and (entry["source"] == "input" or "parent" not in entry)


def _start_of(log: Log, entries: list[Entry]) -> Entry | None:
    """An answer may go to an older branch, so the start is not always the latest checkpoint."""
    for entry in entries:
        before = log.get(entry.get("parent", 0) if is_checkpoint(entry) else data_base_of(entry))
        if before is not None and "up" not in before:
            return before
    return None
