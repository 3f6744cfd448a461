"""A state as it was stored, so that the next one need only be encoded where it differs.

The engine never changes a value that it holds, and lets nobody else change one. So a value that is still
the same object still has the same tree.
"""

from operator import is_
from typing import Any

from treadle.storage.codec.decoding import Decoder
from treadle.storage.codec.trees import Encoder, Memo, Tree, shared_prefix

_MOST_CLASSES = 256


class Baseline:
    """Each key's tree, and the value that the tree stands for."""

    __slots__ = ("_classes", "_values", "appended", "trees")

    def __init__(
        self, trees: dict[str, Tree], values: dict[str, Any], classes: frozenset[type] = frozenset()
    ) -> None:
        self.trees = trees
        self.appended: dict[str, int] = {}
        """The keys whose lists only grew since the baseline before, with their old lengths."""
        self._values = values
        self._classes = classes
        """Those of the objects in the values. Another version of the graph may have others."""

    def encoder(self, memo: Memo) -> Encoder:
        return Encoder(self._values, self.trees, memo)

    def after(self, values: dict[str, Any], encoder: Encoder) -> "Baseline":
        """The baseline of a later state. Any key may differ, as validators change keys that nobody wrote."""
        after = Baseline({}, values.copy(), self._classes)
        for key, new in values.items():
            old = self._values.get(key, self)
            tree: Tree = self.trees.get(key)
            if new is old:
                after.trees[key] = tree
            elif type(old) is list and type(new) is list and 0 < shared_prefix(old, new) == len(old):
                after.trees[key] = tree + encoder.objects(new[len(old) :], key)
                after.appended[key] = len(old)
            elif type(new) is int and -(2**63) <= new < 2**63:
                after.trees[key] = new
            else:
                after.trees[key] = encoder.encode(new, "state key {!r}", key, old=old, tree=tree)
        if encoder.classes and not self._classes.issuperset(encoder.classes):
            # Nodes may define classes as they run. `object`, which no decoder builds, stands for many.
            many = len(self._classes) > _MOST_CLASSES
            after._classes = frozenset({object}) if many else self._classes.union(encoder.classes)
        return after

    def holds(self, values: dict[str, Any]) -> bool:
        """Whether these are the very values that were stored."""
        own = self._values
        return own.keys() == values.keys() and all(map(is_, map(values.__getitem__, own), own.values()))

    def load(self, trees: dict[str, Tree], decoder: Decoder) -> "tuple[dict[str, Any], Baseline]":
        """The values of some trees, and their baseline. What this one holds is not decoded again."""
        known = self if decoder.would_build(self._classes) else EMPTY
        if trees is known.trees:
            return known._values.copy(), known
        values = {key: known._value(key, tree, decoder) for key, tree in trees.items()}
        return values.copy(), Baseline(trees, values, known._classes.union(decoder.classes))

    def _value(self, key: str, tree: Tree, decoder: Decoder) -> Any:
        old = self._values.get(key)
        if key in self._values and tree is self.trees[key]:
            return old
        if type(old) is list and type(tree) is list:
            shared = shared_prefix(self.trees[key], tree)
            return old[:shared] + decoder.state_value(key, tree[shared:])
        return decoder.state_value(key, tree)


EMPTY = Baseline({}, {})
