"""Every key of a graph's state, and how writes change them.

The values that the engine holds are private and never change. A write is copied on its way in, a reducer
works on what it is lent, and a step makes a new state that shares with the old one all that it left alone.
"""

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from treadle.engine.interface.control import ABSENT, START, Overwrite
from treadle.engine.program.state.copying import ATOMS, isolated, owned
from treadle.engine.program.state.lending import LentDict, lent
from treadle.engine.program.state.reducers import Reducer, ReducerLike, reduce_from_none
from treadle.engine.program.state.validation import Checked, is_same, settle
from treadle.engine.program.state.views import WHOLE, Values, View, declared_alike
from treadle.errors import InvalidUpdateError, did_you_mean
from treadle.storage.codec.classes import is_pydantic
from treadle.storage.codec.models import by_name
from treadle.storage.log.baseline import Grown

Update: TypeAlias = dict[str, Any]
Writes: TypeAlias = list[tuple[str, list[Update]]]
"""Each writer's name with its updates, in the order in which they apply."""

_MAY_OVERWRITE = frozenset({Overwrite, dict})


class Vouched(list[Update]):
    """One writer's updates, which leave some keys with values that another graph has validated already."""

    keys: frozenset[str]


def vouched(updates: list[Update], keys: Iterable[str]) -> list[Update]:
    if not (keys := frozenset(keys)):
        return updates
    marked = Vouched(updates)
    marked.keys = keys
    return marked


def vouched_keys(updates: list[Update]) -> frozenset[str]:
    return updates.keys if isinstance(updates, Vouched) else frozenset()


def shallow(values: Values) -> Values:
    """Plain copies of some values, for a caller."""
    return {key: isolated(value) for key, value in values.items()}


@dataclass(eq=False, repr=False)
class Channels:
    """Every key of a graph's state, from all its schemas."""

    keys: dict[str, None] = field(default_factory=dict)
    reducers: dict[str, ReducerLike] = field(default_factory=dict)
    empties: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """What a reducer key starts from, by its type."""
    defaults: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """What a reducer key starts from, by its schema."""
    optional: dict[str, Callable[[], Any] | None] = field(default_factory=dict)
    """The reducer keys that may be None, each with the empty value of its other type, if that has one."""
    generated: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """The other keys whose default comes from a function, such as `uuid4`."""
    pure: set[str] = field(default_factory=set)
    """The keys whose reducers need no copies."""
    prepared: set[str] = field(default_factory=set)
    """The keys whose reducers are `Reducer`s, and so prepare their writes."""
    flat: set[str] = field(default_factory=set)
    """The keys whose reducers keep only immutable items."""
    views: dict[Any, View] = field(default_factory=dict)
    model: View | None = None
    """The state's schema, if it is a pydantic model, which writes must fit."""
    input: View | None = None
    """The input's schema, if it is another pydantic model."""
    shared: frozenset[str] = frozenset()
    """The fields that those two models declare alike."""
    marks: dict[str, type] = field(default_factory=dict)
    """The keys that have a `KeyMark`. A graph with any is compiled with `MarkedChannels`."""
    untracked: frozenset[str] = frozenset()
    ignores_unknown: bool = False
    """Whether a write to an unknown key, or a route to an unknown node, is dropped with a warning."""

    def copy(self) -> "Channels":
        return Channels(*(copy(getattr(self, part.name)) for part in fields(self)))

    def initial(self, given: Iterable[str] = ()) -> Values:
        """A new state. The `given` keys are about to get a parent's value, so they take no default."""
        values = self._starts(given)
        for key, make in self.generated.items():
            if key not in given and _varies(value := make(), make()):  # Or each node would get another.
                values[key] = owned(value)
        return values

    def for_new_turn(self, values: Values) -> Values:
        """What new input finds of the last turn's state."""
        return values

    def _starts(self, given: Iterable[str] = ()) -> Values:
        starts = self.empties | {key: make for key, make in self.defaults.items() if key not in given}
        return {key: owned(make()) for key, make in starts.items()}

    def filled(self, stored: Values, *, validated: bool = True) -> Values:
        """A stored state, fitted to a schema that has gained reducer keys since, or renamed some by alias.

        The first storage format held values as they were written, and they are not yet `validated`.
        """
        if self.model is not None:
            stored = self._by_name(stored)
        if not validated and (self.model or self.input):
            stored = self._settled({}, stored, [("", [stored])])
        is_whole = self.empties.keys() | self.defaults.keys() <= stored.keys()
        return stored if is_whole else self._starts() | stored

    def _by_name(self, values: Values) -> Values:
        for view in filter(None, (self.input, self.model)):
            values = by_name(view.schema, values, self.keys)
        return values

    def everything(self, values: Values) -> Any:
        """The values of all the keys, for a caller."""
        keys = (WHOLE,) if WHOLE in self.keys else tuple(self.keys)
        return View(None, "whole" if WHOLE in self.keys else "dict", keys, self.flat).pick(values)

    def as_update(self, written: Any, writer: str) -> Update:
        """Check what a node returned, and copy it into the one form that the engine uses."""
        if WHOLE in self.keys:
            written = {WHOLE: written}
        elif type(written) is not dict:
            written = self.as_dict(written, writer)
        update = {}
        try:
            for key, value in written.items():
                if key in self.prepared:
                    update[key] = self._prepared(key, value, writer)
                elif key in self.keys:
                    update[key] = value if type(value) in ATOMS else owned(value)
                else:
                    self._unknown(key, writer)
        except RecursionError:
            raise InvalidUpdateError(
                f"{who(writer)} wrote a value to {key!r} that is nested too deeply. Flatten it."
            ) from None
        return update

    def _unknown(self, key: str, writer: str) -> None:
        problem = f"{who(writer)} wrote {key!r}, which is not a key of the state"
        if not self.ignores_unknown:
            raise InvalidUpdateError(f"{problem}. {did_you_mean(key, self.keys)}")
        warnings.warn(f"{problem}, and is ignored. {did_you_mean(key, self.keys)}", stacklevel=2)

    def _prepared(self, key: str, value: Any, writer: str) -> Any:
        reducer: Any = self.reducers[key]
        whole = _overwritten(value) if type(value) in _MAY_OVERWRITE else ABSENT
        try:
            value = reducer.prepare(value if whole is ABSENT else whole)
        except Exception as error:
            error.add_note(f"{who(writer)} wrote this to {key!r}.")
            raise
        value = value.copy() if key in self.flat and type(value) is list else owned(value)
        return value if whole is ABSENT else Overwrite(value)

    def as_dict(self, written: Any, writer: str, *, starts_thread: bool = False) -> Update:
        """A write or an input as a dict for `as_update`. What was lent and not read is not copied."""
        if type(written) is LentDict:
            written = written.with_loans(self._is_only_copied)
        if isinstance(written, (dict, Mapping)):  # The first is far quicker to check.
            has_aliases = writer == START and (self.model or self.input)
            return self._by_name(dict(written)) if has_aliases else dict(written)
        if is_pydantic(type(written)):
            return {
                key: value
                for key, value in written
                if key in written.model_fields_set or (value is not None and not self._is_default(key, value))
            }
        if hasattr(type(written), "__dataclass_fields__"):
            present = {item.name: getattr(written, item.name) for item in fields(written)}
            return {
                key: value
                for key, value in present.items()
                if not (starts_thread and self._is_default(key, value))
            }
        if isinstance(written, list | tuple) and all(
            type(pair) is tuple and len(pair) == 2 for pair in written
        ):
            return dict(written)
        raise InvalidUpdateError(
            f"{who(writer)} gave a {type(written).__name__}, {written!r:.80}. "
            "Give a dict of the keys to change, None or a Command."
        )

    def _is_only_copied(self, key: str) -> bool:
        if key not in self.keys:
            return not (self.model or self.input)  # It may be an alias.
        return key not in self.untracked and key not in self.prepared

    def _is_default(self, key: str, value: Any) -> bool:
        """A reducer key already started from its default, so an object that only carries it adds nothing."""
        return key in self.defaults and bool(value == self.defaults[key]())

    def apply(self, values: Values, writes: Writes, grown: Grown | None = None) -> Values:
        """The state after one step's writes. Neither `values` nor the writes are changed.

        With a pydantic schema the result holds what the validators returned, and `validate` says if it fits.
        The lists that only had items added are noted in `grown`.
        """
        if self.model is None and self.input is None:
            return self._reduced(values, writes, grown)
        writes = [
            (writer, vouched([*map(self._by_name, each)], vouched_keys(each))) for writer, each in writes
        ]
        return self._settled(values, self._reduced(values, writes, grown), writes)

    def apply_simply(self, values: Values, update: Update, grown: Grown) -> Values | None:
        """`apply` for a step's only update, if that just sets keys and adds to lists. Otherwise None."""
        if self.model or self.input or self.marks:
            return None
        after = values | update
        for key, write in update.items():
            if type(write) in _MAY_OVERWRITE and is_overwrite(write):
                return None
            if key in self.reducers:
                current = values.get(key, ABSENT)
                if (added := self._appended(key, current, write)) is None:
                    return None
                after[key] = longer = current + added
                grown[key] = current, longer
        return after

    def _appended(self, key: str, current: Any, write: Any) -> list[Any] | None:
        """The items that a write adds to a list, if that is known to be all that its reducer does."""
        if type(current) is not list:
            return None
        if (reducer := self.reducers[key]) is operator.add:
            return write if type(write) is list else None
        try:
            added = (
                reducer.appended(current, write) if isinstance(reducer, Reducer) and reducer.pure else None
            )
        except Exception:  # Calling the reducer will say what is wrong, and whose write it was.
            return None
        return added if type(added) is list else None

    def vouch(self, values: Values, updates: list[Update], other: "Channels", theirs: Values) -> list[Update]:
        """Mark the keys that the updates leave just as another graph holds them, under the same rules.

        A value that crosses into or out of a subgraph would otherwise meet its validators again.
        """
        if self.model is None or other.model is None:
            return updates
        keys = {key for update in updates for key in update if key in theirs}
        for view in filter(None, (self.model, self.input)):
            is_set_alike = view.schema.model_config == other.model.schema.model_config
            keys -= {*view.keys} - (declared_alike(view, other.model) if is_set_alike else set())
        with suppress(Exception):  # Applying them will say what is wrong.
            after = self._reduced(
                values, [(START, [{k: each[k] for k in keys & each.keys()} for each in updates])]
            )
            return vouched(
                updates, {key for key in keys if is_same(after[key], theirs[key])} | vouched_keys(updates)
            )
        return updates

    def _reduced(self, values: Values, writes: Writes, grown: Grown | None = None) -> Values:
        after, reducers = values.copy(), self.reducers
        setters: dict[str, str] = {}
        # The keys whose values were made in this step. Each has the list that it grew from, or None if a
        # reducer's own code has held it.
        working: dict[str, list[Any] | None] = {}
        for writer, updates in writes:
            for update in updates:
                for key, value in update.items():
                    if working.get(key) is not None and type(value) is list and reducers[key] is operator.add:
                        after[key] += value  # As `_reduce` would, which takes a wide fan-out 2% longer.
                        continue
                    whole = _overwritten(value) if type(value) in _MAY_OVERWRITE else ABSENT
                    if key not in reducers or whole is not ABSENT:
                        if key in setters and key in self.keys:  # An old thread's key may have left.
                            raise blame(_conflict(key, setters[key], writer, key in reducers), [key])
                        after[key], setters[key] = (value if whole is ABSENT else whole), writer
                        working.pop(key, None)
                    elif key not in setters:
                        after[key] = self._reduce(key, after.get(key, ABSENT), value, writer, working)
        return _finished(after, working, grown) if working else after

    def _reduce(
        self, key: str, current: Any, value: Any, writer: str, working: dict[str, list[Any] | None]
    ) -> Any:
        if (added := self._appended(key, current, value)) is not None:
            # A thousand appends in one step should copy the list once.
            if key in working:
                current += added
                return current
            working[key] = current
            return current + added
        reducer = self.reducers[key]
        try:
            if key not in self.pure:
                current, value = current if key in working else lent(current), lent(value)
                working[key] = None
            elif working:
                working.pop(key, None)
            if current is not ABSENT and current is not None:
                return reducer(current, value)
            return self._first(key, current, value)
        except Exception as error:
            error.add_note(f"Raised by the reducer of {key!r}. {who(writer)} wrote {value!r:.80}.")
            raise blame(error, [key]) from error.__cause__

    def _first(self, key: str, current: Any, value: Any) -> Any:
        reducer = self.reducers[key]
        if current is ABSENT and isinstance(reducer, Reducer):
            return reducer.first(value)
        if key in self.optional:
            return reduce_from_none(reducer, value, self.optional[key])
        return value if current is ABSENT else reducer(current, value)

    def _settled(self, before: Values, values: Values, writes: Writes) -> Values:
        after = Checked(values)
        after.problems, after.is_input = {}, [writer for writer, _ in writes] == [START]
        written = {
            key for key in _writers(writes) if key not in before or not is_same(before[key], values[key])
        }
        if any(type(updates) is Vouched for _, updates in writes):
            written -= _vouched_by_all(writes)
        written.update(getattr(before, "refused", ()))
        own = written if after.is_input else written - self.shared
        if self.input is not None and (after.is_input or not own.isdisjoint(self.input.keys)):
            settle(self.input.schema, self.input.validated, before, after, own)
            if not after.is_input:  # Only the input has to fit the input's schema.
                after.problems, after.refused = {}, ()
        if self.model is not None and (after.is_input or not written.isdisjoint(self.model.keys)):
            # A field that both schemas declare alike has been through its validators.
            done = self.shared.difference(after.refused) if self.input and after.is_input else ()
            settle(self.model.schema, self.model.validated, before, after, written.difference(done))
            if after.is_input and (after.refused or after.keys() >= {*self.model.keys}):
                after.misfit = after.problems.get(self.model.schema)
        return after

    def validate(self, values: Values, writes: Writes, *, fields_only: bool = False) -> None:
        """Refuse writes that leave a pydantic state invalid. Keys may still be missing."""
        if (view := self.model) is None:
            return
        checked: Any = values if isinstance(values, Checked) else self._settled({}, values, writes)
        error, writers = checked.problems.get(view.schema), _writers(writes)
        if error is None or not writers:
            return
        if not hasattr(error, "errors"):  # A validator of the whole model may meet an incomplete state.
            if values.keys() >= {*view.keys}:
                raise error
            return
        for problem in error.errors():
            place = problem["loc"]
            if (problem["type"] == "missing" and len(place) == 1) or (fields_only and not place):
                continue
            keys = [place[0]] if place and place[0] in writers else list(writers)
            where = f" at {'.'.join(map(str, place))!r}" if place else ""
            refusal = InvalidUpdateError(
                f"{who(writers[keys[0]])} wrote a value that does not fit {view.schema.__name__}"
                f"{where}: {problem['msg']}. Write a value that fits, or change the schema."
            )
            raise blame(refusal, keys) from error


def _finished(after: Values, working: dict[str, list[Any] | None], grown: Grown | None) -> Values:
    """Take ownership of what reducers have held, and note the lists that only grew."""
    for key, origin in working.items():
        if origin is None:
            after[key] = owned(after[key])
        elif grown is not None:
            grown[key] = origin, after[key]
    return after


def _varies(one: Any, other: Any) -> bool:
    """Whether a default differs from call to call. A clock may not have moved between two."""
    return type(one) is float or hasattr(one, "timestamp") or not is_same(one, other)


def _writers(writes: Writes) -> dict[str, str]:
    return {key: writer for writer, updates in writes for update in updates for key in update}


def _vouched_by_all(writes: Writes) -> set[str]:
    """The keys whose only writer vouches for them."""
    counts = Counter(key for _, updates in writes for key in {key for update in updates for key in update})
    return {key for _, updates in writes for key in vouched_keys(updates) if counts[key] == 1}


def _overwritten(value: Any) -> Any:
    if type(value) is Overwrite:
        return value.value
    return value.get("__overwrite__", ABSENT) if type(value) is dict and len(value) == 1 else ABSENT


def is_overwrite(value: Any) -> bool:
    return _overwritten(value) is not ABSENT


def _conflict(key: str, first: str, second: str, has_reducer: bool) -> InvalidUpdateError:
    both = f"Two writes by node {first!r}" if first == second else f"Nodes {first!r} and {second!r}"
    if has_reducer:
        return InvalidUpdateError(f"{both} both overwrote {key!r} in one step. Let only one use Overwrite.")
    return InvalidUpdateError(
        f"{both} both set {key!r} in one step. Give the key a reducer, "
        f"as in `{key}: Annotated[list, operator.add]`, or let only one of them write it."
    )


def blame(error: Exception, keys: list[str]) -> Exception:
    """Mark which keys' writes an error refuses."""
    error.__dict__["_treadle_keys"] = keys
    return error


def blamed_keys(error: Exception) -> list[str]:
    keys: list[str] = error.__dict__.get("_treadle_keys", [])
    return keys


def who(writer: str) -> str:
    return "The input" if writer == START else f"Node {writer!r}"
