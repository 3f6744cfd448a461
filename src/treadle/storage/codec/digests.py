"""Checksums that are the same for equal values, in any process."""

from typing import Any

from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import Tree, encode


def digest_of(value: Any, where: str) -> str:
    """It raises StorageError, naming `where`, for a value that cannot be stored."""
    from hashlib import blake2b

    return blake2b(jsonlib.dumps(_in_order(encode(value, where))), digest_size=16).hexdigest()


def _in_order(tree: Tree) -> Tree:
    """The order of a dict's keys does not count, and that of a set's items differs between processes."""
    if isinstance(tree, list):
        return [*map(_in_order, tree)]
    if not isinstance(tree, dict):
        return tree
    if tree.get("$") in ("set", "frozenset"):
        return {"$": tree["$"], "v": sorted(map(_in_order, tree["v"]), key=jsonlib.dumps)}
    return {key: _in_order(tree[key]) for key in sorted(tree)}
