"""A tree as its difference from a state that is already stored. No class or reducer is involved.

    {"$": "patch", "v": {key: packed}, "drop": [key]}      the old dict, changed
    {"$": "splice", "v": [[i, j], {"add": [packed]}]}      runs of the old list, and new items
    {"$": "more", "v": [packed] or text}                   the old list or string, and more
    {"$": [seq, i]}                                        item i of that record's "shared" list

A splice with a "key" takes its runs from that key of the state instead.
"""

from collections.abc import Callable
from typing import Any

from treadle.errors import StorageError
from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import FrozenTree, Tree, shared_prefix

_LONG_TEXT = 64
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


def too_deep() -> StorageError:
    return StorageError("Cannot store a value that is nested some hundred levels deep. Flatten it.")


class Packer:
    """With `anywhere`, a dict at any depth is compared with the whole state.

    That suits writes and Send arguments, which often repeat parts of it.
    """

    __slots__ = ("_stand_in", "_state")

    def __init__(self, state: dict[str, Tree], anywhere: bool) -> None:
        self._state = state
        self._stand_in = state if anywhere else {}

    def data(self, tree: Tree) -> Tree:
        """A value that a record carries beside the state."""
        try:
            return self.pack(tree)
        except (jsonlib.JSONEncodeError, RecursionError):
            raise too_deep() from None

    def changes(self, new: dict[str, Tree], appended: dict[str, int]) -> dict[str, Tree]:
        """A checkpoint's delta. `appended` gives the old lengths of the lists that have only grown."""
        delta = {}
        for key, tree in new.items():
            if key in appended:
                delta[key] = self._grown(tree, appended[key])
            elif key not in self._state or self._state[key] is not tree:
                delta[key] = self.pack(tree, self._state.get(key))
        return delta

    def pack(self, new: Tree, old: Tree = None) -> Tree:
        kind = type(new)
        if kind is FrozenTree or kind is dict:
            if type(old) in _DICTS:
                return self._dict(new, old)
            if kind is FrozenTree:
                return new
            packed = {}
            for key, item in new.items():
                packed[key] = self.pack(item, self._stand_in.get(key))
            return packed
        if kind is list:
            # A much longer list is not searched: a short write must not cost what the history's length costs.
            if type(old) is list and 0 < len(old) <= 4 * len(new):
                return self._splice(new, old)
            return (len(new) > 3 and self._splice_from_state(new)) or [*map(self.pack, new)]
        if kind is str and len(new) >= _LONG_TEXT:
            if type(old) is str and len(old) >= _LONG_TEXT and new.startswith(old):
                return {"$": "more", "v": new[len(old) :]}
            return LongText(new)
        return new

    def _dict(self, new: dict[str, Tree], old: dict[str, Tree]) -> Tree:
        changed = {
            key: self.pack(item, old.get(key))
            for key, item in new.items()
            if key not in old or not _same(item, old[key])
        }
        if len(changed) == len(new):
            return changed
        kept = [key for key in old if key in new] if len(old) <= 2 * len(new) else None
        if kept is None or kept != list(new)[: len(kept)]:  # A patch would be longer, or cannot reorder.
            return {key: changed[key] if key in changed else self.pack(new[key], old[key]) for key in new}
        if len(kept) == len(old):
            return {"$": "patch", "v": changed}
        return {"$": "patch", "v": changed, "drop": [key for key in old if key not in new]}

    def _splice(self, new: list[Tree], old: list[Tree]) -> Tree:
        start = _alike(old, new)
        if start == len(old):
            return self._grown(new, start)
        return {"$": "splice", "v": self._runs(new, old, start)}

    def _splice_from_state(self, new: list[Tree]) -> Tree:
        for key, other in self._state.items():
            comparable = type(other) is list and 3 < len(other) <= 4 * len(new)
            if comparable and (other[0] in new[:4] or other[-1] in new[-4:]):
                return {"$": "splice", "v": self._runs(new, other, _alike(other, new)), "key": key}
        return None

    def _grown(self, new: list[Tree], length: int) -> Tree:
        return {"$": "more", "v": [*map(self.pack, new[length:])]}

    def _runs(self, new: list[Tree], old: list[Tree], start: int) -> list[Any]:
        runs: list[Any] = [[0, start]]
        texts = [jsonlib.dumps(item) for item in old[start:]]
        places = {text: index for index, text in reversed(list(enumerate(texts, start)))}
        for item in new[start:]:
            text, last = jsonlib.dumps(item), runs[-1]
            if type(last) is list and last[1] < len(old) and texts[last[1] - start] == text:
                last[1] += 1
            elif text in places:
                runs.append([places[text], places[text] + 1])
            elif type(last) is dict:
                last["add"].append(self.pack(item))
            else:
                runs.append({"add": [self.pack(item)]})
        return runs


class Unpacker:
    """The inverse of a Packer with the same state and `anywhere`."""

    __slots__ = ("_fetch", "_stand_in", "state")

    def __init__(self, state: dict[str, Tree], fetch: Callable[[int, int], Tree], *, anywhere: bool) -> None:
        self.state = state
        self._fetch = fetch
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
            return old + self.unpack(packed["v"])
        if tag == "splice":
            source = self.state[packed["key"]] if "key" in packed else old
            items: list[Tree] = []
            for run in packed["v"]:
                items += source[run[0] : run[1]] if type(run) is list else self.unpack(run["add"])
            return items
        if tag == "patch":
            patched = old | {key: self.unpack(item, old.get(key)) for key, item in packed["v"].items()}
            for key in packed.get("drop", ()):
                del patched[key]
            return patched
        parts = old if type(old) in _DICTS else self._stand_in
        return {key: self.unpack(item, parts.get(key)) for key, item in packed.items()}

    def advance(self, delta: dict[str, Tree], dropped: list[str], owned: set[str]) -> None:
        """Move `state` on by a checkpoint's delta. Lists at `owned` keys are ours to extend in place."""
        changed = {}
        for key, packed in delta.items():
            old: Any = self.state.get(key)
            tag = packed.get("$") if type(packed) is dict else None
            if tag == "more" and key in owned:
                old += self.unpack(packed["v"])
                continue
            changed[key] = self.unpack(packed, old)
            if tag == "more" and type(old) is list:
                owned.add(key)
            else:
                owned.discard(key)
        if changed or dropped:
            self.state = self.state | changed
            for key in dropped:
                del self.state[key]
