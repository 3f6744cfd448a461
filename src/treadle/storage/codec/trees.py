"""Python values to tagged JSON trees, which `decoding` turns back into the same types.

Plain JSON data is its own tree. Anything else is `{"$": tag, "v": ...}`; a dict with a "$" key is too.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cached_property
from itertools import compress, count, filterfalse, repeat
from math import isfinite
from operator import is_, is_not
from typing import Any, Protocol, TypeAlias, TypeVar

from treadle.errors import StorageError
from treadle.storage.codec import classes, models
from treadle.storage.codec.likeness import are_copies
from treadle.storage.codec.standard_types import STAND_INS, TUPLES, form_of

Tree: TypeAlias = Any
C = TypeVar("C", bound=type)

LONG = 32
"""A list or dict with this many items is worth recognising when it appears again."""

_INT = frozenset({int})
_MEMO_SIZE = 4096
_MEMO_TEXT = 4 * 2**20


class FrozenTree(dict[str, Any]):
    """The tree of a deeply immutable object, which the log stores once however often it appears."""

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]  # The log knows it by its identity.


def register_type(
    cls: C,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
    copy: Callable[[Any], Any] | None = None,
    sparse: bool = False,
) -> C:
    """Let instances of a class be stored.

    `encode` turns one into storable values and `decode` turns those back; dataclasses, pydantic models,
    enums and named tuples need neither. A `name` outlives renaming the class. With `sparse`, a
    dataclass's fields that hold their default are left out, so the defaults may never change.
    `copy` is a quicker way to a deep copy than through the fields, or through `encode` and `decode`.
    """
    if (encode is None) != (decode is None) or (encode is None and not classes.holds_data(cls)):
        raise TypeError(f"To store {cls.__qualname__}, give register_type both encode= and decode=.")
    classes.register(cls, classes.Registration(name or classes.name_of(cls), sparse, encode, decode, copy))
    return cls


def encode(value: Any, where: str = "the value") -> Tree:
    return Encoder(_NoState(), Memo()).encode(value, where)


def shared_prefix(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many leading items are the very same objects."""
    if all(map(is_, one, other)):
        return min(len(one), len(other))
    return next(compress(count(), map(is_not, one, other)))


def inserted_at(place: int, old: Sequence[Any], new: Sequence[Any]) -> Sequence[Any]:
    """The few items that were put before the old list's long tail from `place` on, if that is all."""
    more = len(new) - len(old)
    fits = 0 < more < LONG <= len(old) - place and all(map(is_, old[place:], new[place + more :]))
    return new[place : place + more] if fits else ()


def added_keys(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any] | None:
    """The keys that follow the old ones, if those still come first and hold the very same objects."""
    if len(new) < len(old) or not all(map(is_, old.values(), new.values())):
        return None
    keys = [*new]
    return keys[len(old) :] if keys[: len(old)] == [*old] else None


class _UnstorableError(Exception):
    pass


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class Memo(dict[int, tuple[Any, FrozenTree]]):
    """Immutable objects that were encoded lately, by id. It holds a bounded number, with bounded text."""

    __slots__ = ("_text",)

    def __init__(self) -> None:
        self._text = 0

    def keep(self, value: Any, tree: FrozenTree, text: int) -> None:
        if len(self) > _MEMO_SIZE or self._text > _MEMO_TEXT:
            self.clear()
            self._text = 0
        self[id(value)] = value, tree
        self._text += text


class StoredState(Protocol):
    values: dict[str, Any]

    def tree_of(self, key: str) -> Tree: ...


class _NoState:
    values: dict[str, Any] = {}  # noqa: RUF012

    def tree_of(self, key: str) -> Tree:
        raise KeyError(key)


class Encoder:
    """Encodes the values of one record.

    The engine never changes a value that it holds. So any part of the `stored` state that is still the same
    object has the same tree, and is not encoded again.
    """

    __slots__ = ("_known", "_long", "_memo", "_mutables", "_stored", "_text", "classes")

    def __init__(self, stored: StoredState, memo: Memo) -> None:
        self._stored = stored
        self._known = stored.values
        self._memo = memo
        self._long: dict[int, tuple[Any, Tree]] = {}
        """Long lists and dicts by id, as every `Send` of a step may carry the same one."""
        self._mutables = 0
        self._text = 0
        self.classes: dict[type, str] = {}
        """The classes of the objects that were encoded, with their stored names."""

    def encode(self, value: Any, where: str, *names: str, old: Any = None, tree: Tree = None) -> Tree:
        """`where` describes the value for an error, with `{!r}` for each of the `names`.

        `old` is a value of the engine's that this one may share parts with, and `tree` is its tree.
        """
        try:
            return self._tree(value) if tree is None else self._changed(value, old, tree)
        except RecursionError:
            problem = "it contains itself, or is nested too deeply."
        except _UnstorableError as error:
            problem = error.args[0]
        raise StorageError(f"Cannot store {where.format(*names) if names else where}: {problem}")

    def brief(self, update: dict[str, Any]) -> Tree:
        """The tree of an update that has nothing to gain from packing, or else None.

        It holds only small values and short lists of integers or immutable objects, as most do.
        """
        tree = {}
        for key, value in update.items():
            cls = type(value)
            if key == "$" or type(key) is not str or not key.isascii():
                return None
            if cls is list and self._is_few_objects(value, self._known.get(key)):
                tree[key] = self.objects(value, key)
            elif (cls is int and -(2**63) <= value < 2**63) or (
                cls is str and len(value) < 64 and value.isascii()
            ):
                tree[key] = value
            else:
                return None
        return tree

    @staticmethod
    def _is_few_objects(items: list[Any], old: Any) -> bool:
        """A list about as long as the stored one may well repeat it, and is packed."""
        if len(items) > 3 or (type(old) is list and 0 < len(old) <= 4 * len(items)):
            return False
        return _INT.issuperset(map(type, items)) or all(map(classes.is_immutable, map(type, items)))

    def objects(self, items: list[Any], key: str) -> list[Tree]:
        """The trees of a key's new items. Most are objects, and have just been encoded or are about to be."""
        trees = []
        for item in items:
            trees.append(self._remembered(item) or self.encode(item, "state key {!r}", key))
        return trees

    def _remembered(self, value: Any) -> FrozenTree | None:
        """The tree of an immutable object, if it was encoded lately."""
        if (known := self._memo.get(id(value))) is None:
            return None
        self.classes[type(value)] = known[1]["class"]
        return known[1]

    def _tree(self, value: Any) -> Tree:
        cls = type(value)
        if cls is str:
            self._text += len(value)
            if value.isascii() or _is_unicode(value):
                return value
        elif cls is int:
            if -(2**63) <= value < 2**63:
                return value
        elif cls is list or cls is dict:
            self._mutables += 1
            if len(value) >= LONG:
                return self._once(value)
            return self._items(value) if cls is list else self._dict(value)
        elif value is None or cls is bool or (cls is float and isfinite(value)):
            return value
        elif cls in TUPLES:
            return {"$": "tuple", "v": self._items(value)}
        return self._remembered(value) or self._object(cls, value)

    def _once(self, value: Any) -> Tree:
        if id(value) not in self._long:
            self._long[id(value)] = value, self._items(value) if type(value) is list else self._dict(value)
        return self._long[id(value)][1]

    def _dict(self, value: dict[Any, Any]) -> Tree:
        tree = {}
        for key, item in value.items():
            if type(key) is not str or key == "$" or not (key.isascii() or _is_unicode(key)):
                return self._object(dict, value)
            if key in self._known and _may_be_edit(item, self._known[key]):  # Writes repeat the state's keys.
                tree[key] = self._changed(item, self._known[key], self._stored.tree_of(key))
            else:
                tree[key] = self._tree(item)
        return tree

    def _items(self, items: Sequence[Any]) -> list[Tree]:
        if len(items) > 2:
            for key, known in self._known.items():
                is_comparable = type(known) is list and 0 < len(known) <= 4 * len(items)
                if is_comparable and _overlap(known, items, self._stored.tree_of(key)):
                    return self._changed_items(items, known, self._stored.tree_of(key))
        return [*map(self._tree, items)]

    def _changed(self, value: Any, old: Any, tree: Tree) -> Tree:
        cls = type(value)
        if cls is not type(old):
            return self._tree(value)
        if value is old:
            self._mutables += 1
            return tree
        if type(tree) is dict and "$" in tree:
            return self._changed_tagged(value, old, tree)
        if cls is not type(tree) or (cls is not list and cls is not dict):
            return self._tree(value)
        self._mutables += 1
        if id(value) not in self._long:
            changed: Any = self._changed_items if cls is list else self._changed_dict
            self._long[id(value)] = value, changed(value, old, tree)
        return self._long[id(value)][1]

    def _changed_tagged(self, value: Any, old: Any, tree: dict[str, Tree]) -> Tree:
        cls, tag, parts = type(value), tree["$"], tree["v"]
        if cls is tuple and tag == "tuple" and len(value) >= LONG:
            self._mutables += 1
            return {"$": tag, "v": self._changed_items(value, old, parts)}
        if cls is deque and tag == "deque" and len(value) >= LONG:
            self._mutables += 1
            items = self._changed_items([*value], [*old], parts[1:])
            return {"$": tag, "v": [value.maxlen, *items]}
        if cls is set and tag == "set" and (items := self._grown_set(value, old, parts)):
            self._mutables += 1
            return {"$": tag, "v": items}
        if cls is dict and tag == "dict" and len(parts) == len(old) == shared_prefix([*old], [*value]):
            self._mutables += 1
            return {"$": tag, "v": self._changed_pairs(value, old, parts)}
        self._encode_long_parts(value, old, tree)
        return self._tree(value)

    def _grown_set(self, value: set[Any], old: set[Any], trees: list[Tree]) -> list[Tree]:
        """The trees of a long set of texts or of integers that has only gained a few, or else none."""
        if len(old) < LONG or not 0 <= len(value) - len(old) < LONG:
            return []
        added = value - old
        is_plain = {*map(type, value), *map(type, old), *map(type, trees)} in ({str}, {int})
        if not is_plain or len(old) + len(added) != len(value):
            return []
        from bisect import insort

        trees = trees.copy()
        for item in added:
            if self._tree(item) is not item:
                return []
            insort(trees, item, key=repr)
        return trees

    def _changed_pairs(self, value: dict[Any, Any], old: dict[Any, Any], trees: list[Tree]) -> list[Tree]:
        """For a dict whose keys are not all text, and that begins with the old one's keys."""
        keys, pairs = [*value], [*trees]
        for place in compress(count(), map(is_not, value.values(), old.values())):
            key, (key_tree, tree) = keys[place], trees[place]["v"]
            pairs[place] = {"$": "tuple", "v": [key_tree, self._changed(value[key], old[key], tree)]}
        return pairs + [self._tree((key, value[key])) for key in keys[len(old) :]]

    def _encode_long_parts(self, value: Any, old: Any, tree: Tree) -> None:
        """Encode the long lists and dicts in an object as changes, for `_once` to find when it meets them."""
        for part, old_part, part_tree in _parts_alike(value, old, tree):
            cls = type(part)
            if cls is not type(old_part) or type(part_tree) not in (list, dict):
                continue
            if (cls is list or cls is dict) and len(part) >= LONG:
                self._long[id(part)] = part, self._changed(part, old_part, part_tree)
            else:
                self._encode_long_parts(part, old_part, part_tree)

    def _changed_items(self, items: Sequence[Any], old: Sequence[Any], trees: list[Tree]) -> list[Tree]:
        kept = shared_prefix(old, items)
        if kept == len(old) or _begins_with_copies(items, old, trees):
            return [*trees, *map(self._tree, items[len(old) :])] if len(items) > len(old) else trees
        if inserted := inserted_at(kept, old, items):
            return [*trees[:kept], *map(self._tree, inserted), *trees[kept:]]
        by_id = dict(zip(map(id, old[kept:]), trees[kept:], strict=True))
        rest = [*map(by_id.get, map(id, items[kept:]))]
        new = [*compress(count(kept), map(is_, rest, repeat(None)))]
        for at in new:
            # A few new items are most likely edits of those whose places they have taken.
            is_edit = at < len(old) and len(new) < LONG
            rest[at - kept] = (
                self._changed(items[at], old[at], trees[at]) if is_edit else self._tree(items[at])
            )
        return trees[:kept] + rest

    def _changed_dict(self, value: dict[Any, Any], old: dict[str, Any], trees: dict[str, Tree]) -> Tree:
        changed = added_keys(old, value) if len(old) >= LONG else None
        tree = dict(zip(value, map(trees.get, value), strict=True)) if changed is None else trees.copy()
        if changed is None:
            changed = _changed_keys(value, old, trees)
        for key in changed:
            if key in old and len(changed) < LONG:
                tree[key] = self._changed(value[key], old[key], trees[key])
            elif type(key) is str and key != "$" and _is_unicode(key):
                tree[key] = self._tree(value[key])
            else:
                return self._object(dict, value)
        return trees if len(tree) == len(trees) and added_keys(trees, tree) is not None else tree

    def _object(self, cls: type, value: Any) -> Tree:
        registration = classes.registrations.get(cls)
        if registration is None and cls in STAND_INS:
            return self._tree(STAND_INS[cls](value))
        if registration is None and (form := form_of(cls)):
            self._mutables += not form.immutable
            reduced = form.reduce(value)
            return {"$": form.tag, "v": (self._items if type(reduced) is tuple else self._tree)(reduced)}
        if cls not in self.classes:
            self.classes[cls] = classes.remember(cls if registration else _storable(cls))
        mutables, text = self._mutables, self._text
        if registration and registration.encode:
            self._mutables += 1
            parts = self._tree(registration.encode(value))
        elif layout := models.dataclass_layout(cls):
            parts = self._dataclass(layout, value)
        else:
            parts = self._fields(cls, value)
        tree = {"$": "object", "class": self.classes[cls], "v": parts}
        if self._mutables == mutables:
            self._memo.keep(value, tree := FrozenTree(tree), self._text - text)
        return tree

    def _fields(self, cls: Any, value: Any) -> Tree:
        if isinstance(value, Enum):
            return self._tree(value.value)
        if isinstance(value, tuple):
            return {name: self._tree(item) for name, item in zip(cls._fields, value, strict=True)}
        self._mutables += not cls.model_config.get("frozen")
        present = [name for name in cls.__pydantic_fields__ if name in value.__dict__]
        tree: Tree = {"fields": {name: self._tree(value.__dict__[name]) for name in present}}
        if unset := [name for name in present if name not in value.model_fields_set]:
            tree["unset"] = unset
        for part in ("extra", "private"):
            if items := getattr(value, f"__pydantic_{part}__", None):
                tree[part] = self._tree(items)
        return tree

    def _dataclass(self, layout: models.Layout, value: Any) -> Tree:
        omitted, tree = layout.omitted, {}
        self._mutables += not layout.frozen
        for name, item in (value.__dict__ if layout.is_lean else _attributes(value, omitted)).items():
            if name in omitted:
                if item is omitted[name]:
                    continue
            elif isinstance(getattr(type(value), name, None), cached_property):
                continue
            if type(item) is str and item.isascii():  # Most of a message's fields.
                tree[name] = item
                self._text += len(item)
            else:
                tree[name] = self._tree(item)
        return tree


def _attributes(value: Any, omitted: dict[str, Any]) -> dict[str, Any]:
    """A dataclass's fields, and then whatever else was set on it."""
    own = {}
    for name, default in omitted.items():
        own[name] = getattr(value, name, default)
    return own | vars(value) | own if type(value).__dictoffset__ else own


def _changed_keys(value: dict[Any, Any], old: dict[str, Any], trees: dict[str, Tree]) -> list[Any]:
    changed = [*compress(value, map(is_not, value.values(), map(old.get, value, repeat(object()))))]
    if len(changed) >= LONG:
        kept = [*filter(old.__contains__, changed)]
        if _begins_with_copies(*([*map(each.__getitem__, kept)] for each in (value, old, trees))):
            return [*filterfalse(old.__contains__, changed)]
    return changed


def _may_be_edit(value: Any, old: Any) -> bool:
    """Other lists are left to `_items`, which looks for their forerunner under every key."""
    cls = type(value)
    return cls is type(old) and cls is not str and (cls is not list or len(value) == len(old) < LONG)


def _overlap(known: list[Any], items: Sequence[Any], trees: Tree) -> bool:
    """A quick guess at whether two lists hold many of the same objects, or copies of them."""
    middle = min(len(known), len(items)) // 2
    if known[0] is items[0] or known[middle] is items[middle] or any(map(is_, items[-4:], repeat(known[-1]))):
        return True
    return len(known) >= LONG and type(trees) is list and are_copies(items[:1], known[:1], trees[:1])


def _begins_with_copies(items: Sequence[Any], old: Sequence[Any], trees: list[Tree]) -> bool:
    """A node that writes `[*old, new]` has read every old item, and so gives back a copy of each."""
    length = len(old)
    return (
        LONG <= length <= len(items)
        and items[length - 1] is not old[-1]
        and are_copies(items[length - 1 : length], old[-1:], trees[-1:])
        and are_copies(items[:length], old, trees)
    )


def _parts_alike(value: Any, old: Any, tree: Tree) -> Iterable[tuple[Any, Any, Tree]]:
    """Each part of a value, with the same part of an old value of its class, and that one's tree."""
    cls: type = type(value)
    if type(tree) is list:
        return zip(value, old, tree, strict=False) if cls is list else ()
    if "$" not in tree:
        return [(value[key], old[key], tree[key]) for key in tree if key in value] if cls is dict else ()
    registration = classes.registrations.get(cls)
    if tree["$"] != "object" or (registration and registration.encode) or not classes.holds_data(cls):
        return ()
    # The tree may be from before the class changed, so only today's fields are trusted.
    stored = models.fields_in(tree["v"]) if classes.is_pydantic(cls) else tree["v"]
    names = classes.shape_of(cls) if type(stored) is dict else ()
    return [(getattr(value, n, None), getattr(old, n, None), stored[n]) for n in names if n in stored]


def _storable(cls: type) -> type:
    name = cls.__qualname__
    if not classes.holds_data(cls):
        raise _UnstorableError(
            f"it holds a {name}. Write plain data, a dataclass or a pydantic "
            f"model, or call treadle.register_type({name}, encode=..., decode=...)."
        )
    if cls in classes.ambiguous:
        raise _UnstorableError(
            f"its schema has two classes named {classes.name_of(cls)}, which could not be told apart when "
            "read back. Give each a name of its own, with treadle.register_type(TheClass, name=...)."
        )
    return cls
