"""Stored trees as plain JSON for people and scripts to read. No class is needed, and types are lost."""

import json
from typing import Any

from treadle.storage.codec.trees import Tree, decode

_SEQUENCES = ("tuple", "set", "frozenset")
_WRAPPERS = ("bytearray", "ordereddict", "counter")
_MODEL_PARTS = {"fields", "unset", "extra", "private"}


def plain(tree: Tree) -> Any:
    """An object becomes its fields, after a "type" that names its class. A date and the like become text."""
    if isinstance(tree, list):
        return [plain(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tag = tree.get("$")
    if tag is None:
        return {key: plain(item) for key, item in tree.items()}
    inner = tree["v"]
    if tag == "object":
        if isinstance(inner, dict) and "fields" in inner and inner.keys() <= _MODEL_PARTS:
            inner = {**inner["fields"], **inner.get("extra", {})}
        fields = plain(inner)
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
