"""Stored trees as plain JSON for people and scripts to read. No class is needed, and types are lost."""

import json
from typing import Any

from treadle.storage.codec.decoding import decode
from treadle.storage.codec.models import fields_in, is_model_tree
from treadle.storage.codec.trees import Tree

_SEQUENCES = ("tuple", "set", "frozenset")
_WRAPPERS = ("bytearray", "ordereddict", "counter")


def plain(tree: Tree) -> Any:
    """An object becomes its fields, after a "type" that names its class. A date and the like become text."""
    if isinstance(tree, list):
        return [plain(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    return _tagged(tree) if "$" in tree else {key: plain(item) for key, item in tree.items()}


def _tagged(tree: Tree) -> Any:
    tag, inner = tree["$"], tree["v"]
    if tag == "object":
        fields = plain(fields_in(inner) if is_model_tree(inner) else inner)
        return {"type": tree["class"], **fields} if isinstance(fields, dict) else fields
    if tag in _SEQUENCES or tag in _WRAPPERS:
        return plain(inner)
    if tag == "dict":
        return {key if isinstance(key, str) else json.dumps(key): item for key, item in plain(inner)}
    if tag == "deque":
        return plain(inner[1:])
    if tag == "defaultdict":
        return plain(inner[1])
    if isinstance(inner, str):
        return inner
    value = decode(tree)
    text = value.isoformat() if hasattr(value, "isoformat") else str(value)
    return text.encode(errors="backslashreplace").decode()
