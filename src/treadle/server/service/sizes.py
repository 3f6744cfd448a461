"""Refusing a request that is too much work, before that work is done.

A request's cost goes by how many values and messages it holds, and a few megabytes can hold a million.
"""

from collections.abc import Iterator
from typing import Any

from treadle.server.service.errors import TooLargeError
from treadle.server.service.limits import Limits
from treadle.server.service.outline import Outline

# Each key that a graph does not know costs a warning, with a search for what was meant.
_SPARE_KEYS = 200


def check_items(limit: int, text: bytes) -> None:
    """Count the items of all the arrays and objects in some JSON, without building any."""
    if len(text) <= limit or _separators(text) <= limit:
        return
    bare = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # An item has at most two strings, its key and its value. What is in them does not count.
    if bare.count(b'"') <= 4 * limit:
        structure = b'"'.join(bare.split(b'"')[::2]).translate(None, b" \t\r\n")
        if _separators(structure) - structure.count(b"[]") - structure.count(b"{}") <= limit:
            return
    raise TooLargeError(
        f"The body holds more than this server's limit of {limit} items in its arrays and objects. "
        "Send it in parts, or have the operator raise the limit body_items."
    )


def _separators(text: bytes) -> int:
    return sum(map(text.count, (b",", b"[", b"{")))


def check_message_count(limit: int, count: int) -> None:
    if count > limit:
        raise TooLargeError(
            f"The request holds {count} messages, and this server's limit is {limit}. "
            "Send them in parts to a thread, or have the operator raise the limit messages."
        )


def check_update(limits: Limits, outline: Outline, update: Any) -> None:
    """`update` is a run's input, a command's update, or the values of an edit."""
    pairs, talk = [*_pairs(update)], outline.message_keys | {"messages"}
    check_message_count(limits.messages, sum(_length(value) for key, value in pairs if key in talk))
    if outline.writable is not None and len(pairs) > len(outline.writable) + _SPARE_KEYS:
        raise TooLargeError(
            f"The request sets {len(pairs)} keys of the state, and the graph's input has "
            f"{len(outline.writable)}. Leave out the others."
        )


def _pairs(update: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(update, dict):
        yield from update.items()
    elif isinstance(update, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in update):
        yield from ((str(key), value) for key, value in update)


def _length(messages: Any) -> int:
    if isinstance(messages, dict):
        messages = messages.get("__overwrite__")
    return len(messages) if isinstance(messages, list) else 1
