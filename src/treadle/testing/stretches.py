"""A thread's log, cut into the stretches that its graph ran by itself.

Input, an answer, an edit or a fork comes from outside. The log up to one is a whole thread, on which any
graph can go on; what the recorded graph did next is the stretch.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import TypeAlias

from treadle.storage.log.entries import PRESENT, Caller, CheckpointEntry, JobId, TaskEntry
from treadle.storage.log.reader import Log

Event: TypeAlias = CheckpointEntry | TaskEntry

ENDINGS = ("writes", "paused", "error")


def events_in(log: Log) -> list[Event]:
    """What the graph and its users did, oldest first, without the engine's own bookkeeping."""
    entries = (entry for entry in log.scan() if isinstance(entry, CheckpointEntry | TaskEntry))
    return [entry for entry in entries if not (isinstance(entry, TaskEntry) and entry.key == PRESENT)][::-1]


class Stretch:
    def __init__(self, turn: int, start: CheckpointEntry, after: int, entries: list[Event]) -> None:
        self.turn = turn
        self.start = start
        """The outermost graph's checkpoint from which it goes on."""
        self.after = after
        """The seq of the last record before it."""
        self.successors: dict[int, CheckpointEntry] = {}
        self.subgraphs: dict[Caller, CheckpointEntry] = {}
        """The first checkpoint of each graph that a job called."""
        self.records: dict[tuple[JobId, str], TaskEntry] = {}
        """How each job ended (under the key ""), and the result of each of its recorded calls."""
        self.begun: set[JobId] = set()
        self.endings: dict[JobId, list[str]] = {}
        """A job has several if the thread was continued with input None."""
        for entry in entries:
            if isinstance(entry, TaskEntry):
                self._add_move(entry)
            elif entry.caller and entry.source == "input":
                self.subgraphs[entry.caller] = entry
            else:
                self.successors[entry.parent] = entry
            if isinstance(entry, CheckpointEntry) and entry.caller:
                self.begun.add(entry.caller[:2])

    def _add_move(self, entry: TaskEntry) -> None:
        self.begun.add(entry.job)
        if entry.move in ENDINGS:
            self.endings.setdefault(entry.job, []).append(entry.move)
        if entry.move in (*ENDINGS, "result"):
            self.records[entry.job, entry.key] = entry


def stretches(log: Log) -> Iterator[Stretch]:
    turn, after, latest = 0, 0, None
    for outside, marked in groupby(_marked(log, events_in(log)), itemgetter(0)):
        group = [entry for _, entry in marked]
        checkpoints = [entry for entry in group if isinstance(entry, CheckpointEntry)]
        if outside:
            turn += sum(entry.begins_turn for entry in checkpoints)
        elif latest is not None:
            yield Stretch(max(turn, 1), _start_of(log, group) or latest, after, group)
        after = group[-1].seq
        latest = next((entry for entry in reversed(checkpoints) if entry.caller is None), latest)


def _marked(log: Log, entries: list[Event]) -> Iterator[tuple[bool, Event]]:
    """Says of each entry whether it is from outside."""
    caller = None
    for entry in entries:
        if isinstance(entry, CheckpointEntry):
            caller = entry.caller if entry.source == "update" else None
            yield _is_from_outside(entry), entry
        # An edit of a subgraph goes on to rewrite the questions of the jobs above it.
        elif caller and entry.move == "paused" and entry.job == caller[:2]:
            above = log.get(caller.origin)
            caller = above.caller if above else None
            yield True, entry
        else:
            caller = None
            yield entry.move == "answers", entry


def _is_from_outside(entry: CheckpointEntry) -> bool:
    if entry.source in ("update", "fork") or "replaces" in entry.body:
        return True
    # With no parent, it is the oldest that pruning has left.
    return entry.caller is None and (entry.source == "input" or not entry.parent)


def _start_of(log: Log, entries: list[Event]) -> CheckpointEntry | None:
    """An answer may go to an older branch, so the start is not always the latest checkpoint."""
    for entry in entries:
        before = log.get(entry.parent if isinstance(entry, CheckpointEntry) else entry.data_base)
        if before is not None and before.caller is None:
            return before
    return None
