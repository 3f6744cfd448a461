"""The journal of a graph that has `UntrackedValue` keys. It leaves them out of all that it writes."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from treadle.engine.interface.control import Command, Send
from treadle.engine.program.marked import without
from treadle.engine.program.outcomes import Outcome
from treadle.engine.program.state import Values, vouched, vouched_keys
from treadle.engine.thread import journal
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import Job
from treadle.storage.log.appender import Appender
from treadle.storage.log.entries import PRESENT, Move


class UntrackingJournal:
    def __init__(self, keys: frozenset[str]) -> None:
        self._keys = keys

    def write_checkpoint(
        self,
        log: Appender,
        checkpoint: Checkpoint,
        base: Checkpoint | None,
        outer: Checkpoint | None,
        marks: Mapping[str, Any],
        extra: Mapping[str, Any] | None,
    ) -> None:
        stored, state = copy(checkpoint), checkpoint.values
        stored.values, stored.jobs = without(state, self._keys), [*map(copy, checkpoint.jobs)]
        stored.upward, stored.jumps = self._clean([checkpoint.upward, checkpoint.jumps], state)
        for job in stored.jobs:
            job.arg = self._clean(job.arg, state) if type(job.arg) is not list else job.arg
        extra = {name: self._clean(value, state) for name, value in (extra or {}).items()}
        journal.write_checkpoint(log, stored, base, outer, marks, extra)
        checkpoint.seq, checkpoint.at = stored.seq, stored.at
        checkpoint.baseline, checkpoint.chain = stored.baseline, stored.chain

    def write_move(
        self,
        log: Appender,
        checkpoint: Checkpoint,
        job: Job,
        move: Move,
        value: Any,
        key: str = "",
        notes: Sequence[Any] = (),
    ) -> None:
        state = checkpoint.values
        if move == "writes":
            seen = state | {name: new for update in value.updates for name, new in update.items()}
            updates = [without(update, self._keys) for update in value.updates]
            updates = vouched(updates, vouched_keys(value.updates))
            value = Outcome(updates, *self._clean([value.routes, value.jumps, value.upward], seen))
        elif key == PRESENT:
            value = without(value, self._keys)
        elif isinstance(value, Command):
            value = self._clean(value, state)
        journal.write_move(log, checkpoint, job, move, value, key, notes)

    def _clean(self, value: Any, state: Values) -> Any:
        """Updates, Sends and Commands without the keys. A Send may also hold the state one level down."""
        if isinstance(value, Send):
            return value if type(value.arg) is list else Send(value.node, self._clean(value.arg, state))
        if isinstance(value, Command):
            return replace(
                value, update=self._clean(value.update, state), goto=self._clean(value.goto, state)
            )
        if type(value) in (list, tuple):
            return type(value)(self._clean(item, state) for item in value)
        if type(value) is not dict:
            return value
        return {key: self._held(item, state) for key, item in without(value, self._keys).items()}

    def _held(self, item: Any, state: Values) -> Any:
        if type(item) is not dict:
            return item
        return without(item, frozenset(k for k in self._keys & state.keys() if item.get(k, self) is state[k]))
