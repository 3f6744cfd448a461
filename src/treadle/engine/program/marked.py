"""The state of a graph that has marked keys. Other graphs use the plain classes, and so pay nothing.

A key that counts steps is never in the state. It is worked out as a node's view is built, and a write to it
is dropped, so that a node may return all that it was given.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from treadle.engine.interface.config import RECURSION_LIMIT
from treadle.engine.interface.current import running_task
from treadle.engine.interface.keys import EphemeralValue, KeyMark, OneStepLeft, StepsLeft, UntrackedValue
from treadle.engine.program.state import Channels, Update, Values, View
from treadle.engine.program.state.channels import Writes
from treadle.engine.program.state.lending import lent_fields
from treadle.engine.program.state.validation import Checked
from treadle.storage.log.baseline import Grown

COUNTS = (StepsLeft, OneStepLeft)


def without(values: Values, keys: frozenset[str]) -> Values:
    return values if keys.isdisjoint(values) else {k: v for k, v in values.items() if k not in keys}


def _only(values: Values, keys: frozenset[str]) -> Values:
    return {key: value for key, value in values.items() if key in keys}


class MarkedView(View):
    """The view of a schema that counts steps, or has untracked keys. Those are never copied."""

    counts: Mapping[str, type[KeyMark]]
    untracked: frozenset[str]

    def pick(self, values: Values) -> Any:
        return super().pick(without(values, self.untracked)) | _only(values, self.untracked)

    def build(self, values: Values, reader: object = None) -> Any:
        task = running_task.get()
        return self.build_at(values, task.remaining_steps if task else RECURSION_LIMIT, reader)

    def build_at(self, values: Values, remaining: int, reader: object = None) -> Any:
        if isinstance(values, Checked):
            values.raise_for(self.schema)
        counts = {
            key: remaining if mark is StepsLeft else remaining == 1 for key, mark in self.counts.items()
        }
        own = counts | _only(values, self.untracked)
        if self.kind == "dict":
            state = super().build(without(values, self.untracked))
            state.update(own)
            return state
        tracked = _only(values, frozenset(self.keys) - self.untracked)
        return self._object({}, lent_fields(self.schema, tracked, reader) | own)


class MarkedChannels(Channels):
    def __init__(self, plain: Channels, nodes: frozenset[str]) -> None:
        super().__init__(*(getattr(plain, part.name) for part in fields(plain)))
        self._nodes = nodes
        self._ephemeral, self._counts = self._marked(EphemeralValue), self._marked(*COUNTS)
        self.untracked = self._marked(UntrackedValue)

    def _marked(self, *marks: type[KeyMark]) -> frozenset[str]:
        return frozenset(key for key, mark in self.marks.items() if mark in marks)

    def for_new_turn(self, values: Values) -> Values:
        return without(values, self._ephemeral)

    def as_update(self, written: Any, writer: str) -> Update:
        written = without(self.as_dict(written, writer), self._counts)
        return super().as_update(without(written, self.untracked), writer) | _only(written, self.untracked)

    def _reduced(self, values: Values, writes: Writes, grown: Grown | None = None) -> Values:
        # An answer's update or a migration is no step, and must leave what the waiting nodes are to read.
        is_step = any(writer in self._nodes for writer, _ in writes)
        return super()._reduced(without(values, self._ephemeral) if is_step else values, writes, grown)

    def _settled(self, before: Values, values: Values, writes: Writes) -> Values:
        """A pydantic model may require the counts, so it is validated with stand-ins for them."""
        counts = {key: RECURSION_LIMIT if self.marks[key] is StepsLeft else False for key in self._counts}
        after = super()._settled(before, values | counts, writes)
        for key in counts:
            del after[key]
        return after
