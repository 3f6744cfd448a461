"""Recognising, at C speed, values that are exactly like stored ones, so that they are not encoded again.

`==` alone would take 1 for True and overlook a dict's order. Version 2 of marshal's format tells those apart,
and does not depend on which parts are the same object. It takes only plain data, so other values are simply
not recognised.
"""

import marshal
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

from treadle.storage.codec import classes

_EXTRA_AND_PRIVATE = attrgetter("__pydantic_extra__"), attrgetter("__pydantic_private__")
_FIELDS_SET = attrgetter("__pydantic_fields_set__")


def are_copies(items: Sequence[Any], old: Sequence[Any], trees: list[Any]) -> bool:
    """Whether each item has the tree of the old one in its place. There is at least one."""
    try:
        cls = type(old[0])
        if not classes.holds_data(cls):
            return _are_plain_copies([*items], [*old], trees)
        return {*map(type, items), *map(type, old)} == {cls} and _are_object_copies(cls, items, old, trees)
    except (LookupError, TypeError, ValueError):  # It is not plain data, or was stored in another form.
        return False


def _are_plain_copies(items: list[Any], old: list[Any], trees: list[Any]) -> bool:
    return marshal.dumps(items, 2) == marshal.dumps(trees, 2) and items == old


def _are_object_copies(cls: type, items: Sequence[Any], old: Sequence[Any], trees: list[Any]) -> bool:
    """For dataclasses and pydantic models whose fields hold plain data, as a `Document`'s do."""
    stored = map(itemgetter("v"), trees)
    if classes.is_pydantic(cls):
        has_more = any(any(map(part, (*items, *old))) for part in _EXTRA_AND_PRIVATE)
        if has_more or [*map(_FIELDS_SET, items)] != [*map(_FIELDS_SET, old)]:
            return False
        stored = map(itemgetter("fields"), stored)
    elif any(vars(base).get("__slots__") for base in cls.__mro__):
        return False
    return _are_plain_copies([*map(vars, items)], [*map(vars, old)], [*stored])
