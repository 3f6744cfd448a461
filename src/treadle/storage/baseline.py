"""A state as it was stored, out of the reach of code that mutates the live one."""

from collections.abc import Iterable
from typing import Any

from treadle.storage.codec import Decoder, Encoder, Tree, shared_prefix


class Baseline:
    """Each key's tree and, where it cannot change under us, the value that the tree stands for.

    That is an immutable value, or a private copy of a list of immutable items, such as messages.
    """

    __slots__ = ("_kept", "_lists", "trees")

    def __init__(self, trees: dict[str, Tree], kept: dict[str, Any]) -> None:
        self.trees = trees
        self._kept = kept
        self._lists = [(items, trees[key]) for key, items in kept.items() if type(items) is list and items]

    def encoder(self) -> Encoder:
        return Encoder(self._lists)

    def after(self, values: dict[str, Any], written: Iterable[str], known: "Baseline") -> "Baseline":
        """The baseline once these keys were written. `known` may spare encoding some items."""
        trees, kept = self.trees.copy(), self._kept.copy()
        for key in written:
            encoder = known.encoder()
            trees[key] = encoder.encode(values[key], f"state key {key!r}")
            _keep(kept, key, values[key], encoder.mutables)
        return Baseline(trees, kept)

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
