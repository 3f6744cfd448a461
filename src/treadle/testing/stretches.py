"""A thread's log, cut into the stretches that its graph ran by itself.

Input, an answer, an edit or a fork comes from outside. The log up to one is a whole thread, on which any
graph can go on; what the recorded graph did next is the stretch.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, TypeAlias

from treadle.storage.log import Entry, Log, data_base_of, is_checkpoint

JobId: TypeAlias = tuple[int, int]
"""The checkpoint that planned a job, and the job's index there."""


def job_of(entry: Entry) -> JobId:
    return int(entry["scope"][1:]), entry["task"]


def steady(key: str) -> str:
    """A recorded call's key, without the ids that are new in each run."""
    return re.sub("[0-9a-f]{12,}", "*", key)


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
        self.failed: set[JobId] = set()
        for entry in entries:
            if not is_checkpoint(entry):
                self.records[job_of(entry), steady(entry.get("key", ""))] = entry
                self.begun.add(job_of(entry))
                if "error" in entry["data"]:
                    self.failed.add(job_of(entry))
                continue
            if entry["source"] == "input":
                origin, index, call = entry["up"]
                self.subgraphs[origin, index, steady(call)] = entry
            else:
                self.successors[entry.get("parent", 0)] = entry
            if "up" in entry:
                self.begun.add((entry["up"][0], entry["up"][1]))


def stretches(log: Log, entries: list[Entry]) -> Iterator[Stretch]:
    """`entries` are all of the log's, oldest first."""
    turn, after, latest = 0, 0, None
    runs: Any = groupby((entry for entry in entries if not entry["scope"].startswith("!")), _is_from_outside)
    for outside, group in runs:
        group = list(group)
        if outside:
            turn += sum(entry.get("source") == "input" and "replaces" not in entry for entry in group)
        elif latest is not None:
            yield Stretch(max(turn, 1), _start_of(log, group) or latest, after, group)
        after = group[-1]["seq"]
        latest = next((e for e in reversed(group) if is_checkpoint(e) and "up" not in e), latest)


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
