"""A state as it was stored, out of the reach of code that mutates the live one."""

from collections.abc import Iterable
from typing import Any

from treadle.storage.codec.trees import Decoder, Encoder, Memo, Tree, shared_prefix


class Baseline:
    """Each key's tree and, where it cannot change under us, the value that the tree stands for.

    That is an immutable value, or a private copy of a list of immutable items, such as messages.
    """

    __slots__ = ("_kept", "appended", "trees")

    def __init__(self, trees: dict[str, Tree], kept: dict[str, Any]) -> None:
        self.trees = trees
        self.appended: dict[str, int] = {}
        """The keys whose lists only grew since the baseline before, with their old lengths."""
        self._kept = kept

    def encoder(self, memo: Memo) -> Encoder:
        return Encoder(self._kept, self.trees, memo)

    def after(self, values: dict[str, Any], written: Iterable[str], encoder: Encoder) -> "Baseline":
        """The baseline once these keys were written."""
        after = Baseline(self.trees.copy(), self._kept.copy())
        for key in written:
            old, new = self._kept.get(key), values[key]
            encoder.mutables = 0
            if type(old) is list and type(new) is list and 0 < shared_prefix(old, new) == len(old):
                after.trees[key] = self.trees[key] + encoder.encode(new[len(old) :], "state key {!r}", key)
                after.appended[key] = len(old)
            else:
                after.trees[key] = encoder.encode(new, "state key {!r}", key)
            _keep(after._kept, key, new, encoder.mutables)
        return after

    def restore(self, decoder: Decoder) -> dict[str, Any]:
        """Fresh live values for this baseline."""
        values = {
            key: self._kept[key] if key in self._kept else decoder.decode(tree)
            for key, tree in self.trees.items()
        }
        return values | {key: old.copy() for key, old in self._kept.items() if type(old) is list}

    def load(self, trees: dict[str, Tree], decoder: Decoder) -> "tuple[dict[str, Any], Baseline]":
        """Fresh live values for some trees, and their baseline. Items that we hold are not decoded again."""
        values: dict[str, Any] = {}
        kept: dict[str, Any] = {}
        for key, tree in trees.items():
            old, decoder.mutables = self._kept.get(key), 0
            if type(old) is list and type(tree) is list:
                shared = len(old) if tree is self.trees[key] else shared_prefix(self.trees[key], tree)
                values[key] = old[:shared] + decoder.decode(tree[shared:])
            else:
                values[key] = decoder.decode(tree)
            _keep(kept, key, values[key], decoder.mutables)
        return values, Baseline(trees, kept)


def _keep(kept: dict[str, Any], key: str, value: Any, mutables: int) -> None:
    if mutables == 0:
        kept[key] = value
    elif mutables == 1 and type(value) is list:
        kept[key] = value.copy()
    else:
        kept.pop(key, None)


EMPTY = Baseline({}, {})
