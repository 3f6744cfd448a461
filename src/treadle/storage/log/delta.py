"""A tree as its difference from a state that is already stored. No class or reducer is involved.

    {"$": "patch", "v": {key: packed}, "drop": [key]}      the old dict, changed
    {"$": "splice", "v": [[i, j], {"add": [packed]}]}      runs of the old list, and new items
    {"$": "more", "v": [packed] or text}                   the old list or string, and more
    {"$": [seq, i]}                                        item i of that record's "shared" list
    {"$": "held", "v": [seq, i, seq, i]}                   the old list, and those shared items

A splice with a "key" takes its runs from that key of the state instead. A run may also be
{"edit": i, "v": packed}, which is item i of the old list, changed. A splice of a string has runs of the old
string's characters, and new text.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from treadle.errors import StorageError
from treadle.storage.codec import jsonlib
from treadle.storage.codec.models import fields_in
from treadle.storage.codec.trees import LONG, FrozenTree, Tree, added_keys, inserted_at, shared_prefix
from treadle.storage.log.text_runs import text_runs

_LONG_TEXT = 64
_BIG_ITEM = 256
"""The bytes from which a changed item of a list is worth storing as a difference."""
_HUGE_ITEM = 4096
"""The bytes from which it is worth searching a long list for the item that a short write changes."""
_DICTS = (dict, FrozenTree)


def _same(one: Tree, other: Tree) -> bool:
    # `==` alone would take 1 for 1.0 and for True, and overlook a dict's order.
    return one is other or (one == other and jsonlib.dumps(one) == jsonlib.dumps(other))


def _alike(old: list[Tree], new: list[Tree]) -> int:
    """How many leading items are surely the same: all of `old`, or else those that are the same objects."""
    start = shared_prefix(old, new)
    return len(old) if _same(old[start:], new[start : len(old)]) else start


class LongText(str):
    """Like a FrozenTree, it becomes a reference to a "shared" list when its record is written."""

    __slots__ = ()

    def __hash__(self) -> int:
        """The log knows it by its text, but must not take a name with the same text for it."""
        return ~str.__hash__(self)


class SharedList(list[Tree]):
    """A long list that a record holds many times, and so also becomes a reference."""

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]


def _changed_text(new: str, old: str) -> Tree:
    if new.startswith(old):
        return {"$": "more", "v": new[len(old) :]}
    runs = text_runs(new, old)
    return LongText(new) if runs is None else {"$": "splice", "v": runs}


def is_more_items(packed: Tree) -> bool:
    """Whether a packed value is the old list with more items."""
    return type(packed) is dict and packed.get("$") == "more" and type(packed["v"]) is list


def too_deep() -> StorageError:
    return StorageError("Cannot store a value that is nested some hundred levels deep. Flatten it.")


class Packer:
    """With `anywhere`, a dict at any depth is compared with the whole state.

    That suits writes and Send arguments, which often repeat parts of it.
    """

    __slots__ = ("_anywhere", "_long", "_stand_in", "_state")

    def __init__(self, state: dict[str, Tree], anywhere: bool) -> None:
        self._state = state
        self._anywhere = anywhere
        self._stand_in = state if anywhere else {}
        self._long: dict[tuple[int, int], tuple[Tree, Tree, bool]] = {}
        """Long trees by their id and their old tree's, with their packed form and whether it is final."""

    def data(self, tree: Tree) -> Tree:
        """A value that a record carries beside the state."""
        try:
            return self.pack(tree)
        except (jsonlib.JSONEncodeError, RecursionError):
            raise too_deep() from None

    def pack(self, new: Tree, old: Tree = None) -> Tree:
        kind = type(new)
        if kind is str:
            if len(new) < _LONG_TEXT:
                return new
            return _changed_text(new, old) if type(old) is str and len(old) >= _LONG_TEXT else LongText(new)
        if kind is FrozenTree:
            return self._patch(new, old) if type(old) in _DICTS else new
        if (kind is not dict and kind is not list) or not new:
            return new
        if self._anywhere and len(new) >= LONG:
            return self._once(new, old)
        return self._dict(new, old) if kind is dict else self._list(new, old)

    def _once(self, new: Tree, old: Tree) -> Tree:
        """Every `Send` of a step may carry the same list. From its second time on, it costs a few bytes."""
        key = id(new), id(old)
        if key not in self._long:
            self._long[key] = new, self._dict(new, old) if type(new) is dict else self._list(new, old), False
        elif not self._long[key][2]:
            packed = self._long[key][1]
            if len(jsonlib.dumps(packed)) > _BIG_ITEM:
                packed = FrozenTree(new) if type(new) is dict else SharedList(new)
            self._long[key] = new, packed, True
        return self._long[key][1]

    def _dict(self, new: dict[str, Tree], old: Tree) -> Tree:
        if type(old) in _DICTS:
            return self._patch(new, old)
        packed = {}
        for key, item in new.items():
            packed[key] = self.pack(item, self._stand_in.get(key))
        return packed

    def _patch(self, new: dict[str, Tree], old: dict[str, Tree]) -> Tree:
        if len(old) >= LONG and (added := added_keys(old, new)) is not None:
            return {"$": "patch", "v": {key: self.pack(new[key]) for key in added}}
        changed = {
            key: self.pack(item, old.get(key))
            for key, item in new.items()
            if key not in old or (item is not old[key] and not _same(item, old[key]))
        }
        if len(changed) == len(new):
            return changed
        kept = [key for key in old if key in new] if len(old) <= 2 * len(new) else None
        if kept is None or kept != list(new)[: len(kept)]:  # A patch would be longer, or cannot reorder.
            return {key: changed[key] if key in changed else self.pack(new[key], old[key]) for key in new}
        if len(kept) == len(old):
            return {"$": "patch", "v": changed}
        return {"$": "patch", "v": changed, "drop": [key for key in old if key not in new]}

    def _list(self, new: list[Tree], old: Tree) -> Tree:
        if type(old) is list and old:
            if len(old) <= 4 * len(new):
                start = _alike(old, new)
                if start == len(old):
                    return {"$": "more", "v": [*map(self.pack, new[start:])]}
                return {"$": "splice", "v": self._runs(new, old, start)}
            # A much longer list is searched only for huge records, such as a reducer merges by id. Any other
            # short write must not cost what the history's length costs.
            if new and type(new[0]) is dict and len(jsonlib.dumps(new)) > _HUGE_ITEM * len(new):
                return {"$": "splice", "v": [self._new_item(item, old, _namesake(item, old)) for item in new]}
        return (len(new) > 3 and self._splice_from_state(new)) or [*map(self.pack, new)]

    def _splice_from_state(self, new: list[Tree]) -> Tree:
        for key, other in self._state.items():
            comparable = type(other) is list and 3 < len(other) <= 4 * len(new)
            if comparable and (other[0] in new[:4] or other[-1] in new[-4:]):
                return {"$": "splice", "v": self._runs(new, other, _alike(other, new)), "key": key}
        return None

    def _runs(self, new: list[Tree], old: list[Tree], start: int) -> list[Any]:
        runs: list[Any] = [[0, start]]
        if inserted := inserted_at(start, old, new):
            return [*runs, {"add": [*map(self.pack, inserted)]}, [start, len(old)]]
        if (slid := _slid_to(new, old, start)) is not None:
            runs.append([slid, len(old)])
            new, old = new[:start] + new[start + len(old) - slid :], old[:slid]
        places = _places(new, old, start)
        replaced = _Replaced(old, sorted({*range(start, len(old))}.difference(places)))
        for item, place in zip(new[start:], places, strict=True):
            last = runs[-1]
            if place is None:
                run = self._new_item(item, old, replaced.by(item))
                if "add" in run and type(last) is dict and "add" in last:
                    last["add"] += run["add"]
                else:
                    runs.append(run)
            elif type(last) is list and last[1] == place:
                last[1] += 1
            else:
                runs.append([place, place + 1])
        return runs

    def _new_item(self, item: Tree, old: list[Tree], place: int | None) -> dict[str, Any]:
        """The run for an item that the old list lacks, and that may be a change of the one at `place`."""
        if place is not None and (size := len(jsonlib.dumps(item))) > _BIG_ITEM:
            packed = self.pack(item, old[place])
            if 2 * len(jsonlib.dumps(packed)) < size:
                return {"edit": place, "v": packed}
        return {"add": [self.pack(item)]}


def _slid_to(new: list[Tree], old: list[Tree], start: int) -> int | None:
    """Where the old list's long tail begins, if the new one has it at `start`, as a sliding window does."""
    if min(len(new), len(old)) - start < LONG:
        return None
    place = next(compress(count(start), map(is_, old[start:], repeat(new[start]))), len(old))
    return place if LONG <= len(old) - place == shared_prefix(old[place:], new[start:]) else None


def _places(new: list[Tree], old: list[Tree], start: int) -> list[int | None]:
    """Where the old list has each item of the new one, from `start` on. Runs are kept as long as can be."""
    by_id = dict(zip(map(id, old[start:]), range(start, len(old)), strict=True))
    present = set(map(id, new[start:]))
    texts = {at: jsonlib.dumps(old[at]) for at in range(start, len(old)) if id(old[at]) not in present}
    by_text = {text: at for at, text in reversed(texts.items())}
    places: list[int | None] = []
    following = start
    for item in new[start:]:
        place = following if following < len(old) and old[following] is item else by_id.get(id(item))
        if place is None and texts:
            text = jsonlib.dumps(item)
            place = following if texts.get(following) == text else by_text.get(text)
        places.append(place)
        following = following if place is None else place + 1
    return places


class _Replaced:
    """The items that have left a list, of which new items may be changed versions."""

    def __init__(self, old: list[Tree], places: list[int]) -> None:
        self._labels = [_label(old[place]) for place in places]
        self._in_order = iter(places)
        unique = Counter(self._labels)
        self._by_label = {
            label: place for label, place in zip(self._labels, places, strict=True) if unique[label] == 1
        }

    def by(self, item: Tree) -> int | None:
        """The one with the same label, or else the next in order."""
        return self._by_label.get(_label(item), next(self._in_order, None))


def _label(tree: Tree) -> Any:
    """What most likely names a record: its "id", or else its first field."""
    if type(tree) not in _DICTS:
        return None
    if tree.get("$") == "object":
        tree = fields_in(tree["v"])
    label = tree.get("id") or next(iter(tree.values()), None)
    return label if type(label) in (str, int) else None


def _namesake(item: Tree, old: list[Tree]) -> int | None:
    label = _label(item)
    return (
        None if label is None else next((at for at, other in enumerate(old) if _label(other) == label), None)
    )


class Unpacker:
    """The inverse of a Packer with the same state and `anywhere`."""

    __slots__ = ("_anywhere", "_fetch", "_stand_in", "state")

    def __init__(self, state: dict[str, Tree], fetch: Callable[[int, int], Tree], *, anywhere: bool) -> None:
        self.state = state
        self._fetch = fetch
        self._anywhere = anywhere
        self._stand_in = state if anywhere else {}

    def unpack(self, packed: Tree, old: Tree = None) -> Tree:
        kind = type(packed)
        if kind is list:
            return [*map(self.unpack, packed)]
        if kind is not dict:
            return packed
        tag = packed.get("$")
        if type(tag) is list:
            return self._fetch(*tag)
        if tag == "more":
            # Many Sends may carry one list. A state's own lists are not shared, as `advance` extends them.
            return old if self._anywhere and not packed["v"] else old + self.unpack(packed["v"])
        if tag == "splice":
            return self._spliced(packed["v"], self.state[packed["key"]] if "key" in packed else old)
        if tag == "patch":
            return self._patched(packed["v"], packed.get("drop", ()), old)
        parts = old if type(old) in _DICTS else self._stand_in
        return {key: self.unpack(item, parts.get(key)) for key, item in packed.items()}

    def _spliced(self, runs: list[Any], source: list[Tree] | str) -> Tree:
        if isinstance(source, str):
            return "".join(run if isinstance(run, str) else source[run[0] : run[1]] for run in runs)
        if self._anywhere and runs == [[0, len(source)]]:
            return source
        items: list[Tree] = []
        for run in runs:
            if type(run) is list:
                items += source[run[0] : run[1]]
            elif "edit" in run:
                items.append(self.unpack(run["v"], source[run["edit"]]))
            else:
                items += self.unpack(run["add"])
        return items

    def _patched(self, changed: dict[str, Tree], dropped: Iterable[str], old: dict[str, Tree]) -> Tree:
        if not changed and not dropped:
            return old
        patched = old | {key: self.unpack(item, old.get(key)) for key, item in changed.items()}
        for key in dropped:
            del patched[key]
        return patched

    def advance(self, delta: dict[str, Tree], dropped: Collection[str], owned: set[str]) -> None:
        """Move `state` on by a checkpoint's delta. Lists at `owned` keys are ours to extend in place."""
        changed = {}
        for key, packed in delta.items():
            old: Any = self.state.get(key)
            tag = packed.get("$") if type(packed) is dict else None
            if tag not in ("more", "held") or type(old) is not list:
                changed[key] = self.unpack(packed, old)
                owned.discard(key)
                continue
            if key not in owned:
                old = changed[key] = old.copy()
                owned.add(key)
            added = packed["v"]
            old += map(self.unpack, added) if tag == "more" else map(self._fetch, added[::2], added[1::2])
        if changed or dropped:
            self.state = self.state | changed
            for key in dropped:
                del self.state[key]
