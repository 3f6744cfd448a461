"""A state as it was stored, so that the next one need only be encoded where it differs.

The engine never changes a value that it holds, and lets nobody else change one. So a value that is still
the same object still has the same tree.
"""

from typing import Any, TypeAlias

from treadle.storage.codec import classes, jsonlib
from treadle.storage.codec.decoding import Decoder
from treadle.storage.codec.trees import LONG, Encoder, FrozenTree, Memo, Tree, shared_prefix
from treadle.storage.log.delta import Packer, too_deep
from treadle.storage.log.entries import CheckpointBody

Grown: TypeAlias = dict[str, tuple[list[Any], list[Any]]]
"""By key, a list and a later one that is known to begin with it. That spares comparing the two."""

_MOST_CLASSES = 256
_LONG_LIST = 256
_LONGEST_TAIL = 64


class _Lengthened:
    """The tree of a long list that has had items added, which is put together only if it is asked for.

    A turn of a long chat then copies no list of trees, which was 6% of one at 2,000 messages.
    """

    __slots__ = ("_head", "_joined", "_tail")

    def __init__(self, before: "list[Tree] | _Lengthened", added: list[Tree]) -> None:
        self._joined: list[Tree] | None = None
        if isinstance(before, _Lengthened) and before._joined is None and len(before._tail) < _LONGEST_TAIL:
            self._head: list[Tree] = before._head
            self._tail: list[Tree] = before._tail + added
        else:
            self._head, self._tail = _whole(before), added

    def joined(self) -> list[Tree]:
        self._joined = self._joined or self._head + self._tail
        return self._joined


def _whole(tree: Tree) -> Tree:
    return tree.joined() if type(tree) is _Lengthened else tree


class Baseline:
    """Each key's tree, and the value that the tree stands for."""

    __slots__ = ("_classes", "_trees", "_whole_trees", "values")

    def __init__(
        self, trees: dict[str, Tree], values: dict[str, Any], held: frozenset[type] = frozenset()
    ) -> None:
        self._trees = trees
        self._whole_trees: dict[str, Tree] | None = None
        self.values = values
        self._classes = held
        """Those of the objects in the values. Another version of the graph may have others."""

    @property
    def trees(self) -> dict[str, Tree]:
        if self._whole_trees is None:
            is_whole = _Lengthened not in map(type, self._trees.values())
            self._whole_trees = self._trees if is_whole else {k: _whole(v) for k, v in self._trees.items()}
        return self._whole_trees

    def tree_of(self, key: str) -> Tree:
        return _whole(self._trees[key])

    def after(
        self, values: dict[str, Any], body: CheckpointBody, memo: Memo, known: "Baseline", grown: Grown
    ) -> "Baseline":
        """The baseline of a later state, whose `delta` and `drop` it adds to `body`.

        That state may share parts with the one of `known`. Any key may differ, as validators change keys
        that nobody wrote.
        """
        trees, delta, encoder = self._trees.copy(), {}, None
        for key, new in values.items():
            if new is (old := self.values.get(key, self)):
                continue
            if type(new) is int and -(2**63) <= new < 2**63:
                trees[key] = delta[key] = new
            else:
                encoder = encoder or Encoder(known, memo)
                trees[key], packed = self._changed(key, old, new, encoder, grown)
                if packed is not self:
                    delta[key] = packed
        if delta:
            body["delta"] = delta
        if len(trees) > len(values):
            body["drop"] = [key for key in trees if key not in values]
            trees = {key: trees[key] for key in trees if key in values}
        held = self._classes
        if encoder is not None and not held.issuperset(encoder.classes):
            # Nodes may define classes as they run. `object`, which no decoder builds, stands for many.
            held = frozenset({object}) if len(held) > _MOST_CLASSES else held.union(encoder.classes)
        return Baseline(trees, values.copy(), held)

    def _changed(self, key: str, old: Any, new: Any, encoder: Encoder, grown: Grown) -> tuple[Tree, Tree]:
        """A key's new tree, and that tree packed as a difference from the old one.

        None is a value, so `self` stands for "nothing": for a key that is new, and for no difference.
        """
        try:
            if type(old) is list and type(new) is list and _begins_with(new, old, grown.get(key)):
                added = encoder.objects(new[len(old) :], key)
                return self._with_more(key, added, len(old))
            before: Tree = self.trees.get(key, self)
            if type(new) is list and not new:
                return [], self if before == [] else []
            old_tree = None if before is self else before
            tree = encoder.encode(new, "state key {!r}", key, old=old, tree=old_tree)
            return tree, self if tree is before else Packer(self.trees, False).pack(tree, old_tree)
        except (jsonlib.JSONEncodeError, RecursionError):
            raise too_deep() from None

    def _with_more(self, key: str, added: list[Tree], length: int) -> tuple[Tree, Tree]:
        for item in added:
            if type(item) is not FrozenTree and type(item) is not int:  # It may repeat parts of the state.
                trees = self.trees
                return trees[key] + added, {"$": "more", "v": [*map(Packer(trees, False).pack, added)]}
        before = self._trees[key]
        tree = before + added if length < _LONG_LIST else _Lengthened(before, added)
        return tree, {"$": "more", "v": added}

    def is_read_back(self, declared: frozenset[type]) -> bool:
        """Whether its objects are what their trees would decode to, for a graph with these classes."""
        return classes.are_read_back(self._classes, declared)

    def load(self, trees: dict[str, Tree], decoder: Decoder) -> "tuple[dict[str, Any], Baseline]":
        """The values of some trees, and their baseline. What this one holds is not decoded again."""
        known = self if self.is_read_back(decoder.declared) else EMPTY
        if trees is known.trees:
            return known.values.copy(), known
        values = {key: known._value(key, tree, decoder) for key, tree in trees.items()}
        return values.copy(), Baseline(trees, values, known._classes.union(decoder.classes))

    def _value(self, key: str, tree: Tree, decoder: Decoder) -> Any:
        old = self.values.get(key)
        if key in self.values and tree is self.trees[key]:
            return old
        if type(old) is list and type(tree) is list:
            shared = shared_prefix(self.trees[key], tree)
            return old[:shared] + decoder.state_value(key, tree[shared:])
        return decoder.state_value(key, tree)


def _begins_with(new: list[Any], old: list[Any], known: tuple[list[Any], list[Any]] | None) -> bool:
    """A list that takes an empty one's place may be a copy of another key's, and so is encoded whole."""
    if known is not None and known[0] is old and known[1] is new:
        return bool(old) or len(new) < LONG
    return 0 < len(old) == shared_prefix(old, new)


EMPTY = Baseline({}, {})
