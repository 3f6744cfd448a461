"""Values on their way out of the sandbox."""

import json
from typing import Any

from treadle.tools.results import as_data


class UnfitError(ValueError):
    """A value cannot leave the sandbox. Its text is for the model."""


def to_data(value: Any, limit: int, what: str, *, allow_nan: bool = True) -> Any:
    """The value as JSON data of about `limit` characters at most."""
    _check_size(value, limit, what)
    try:
        data = as_data(value)
        json.dumps(data, allow_nan=allow_nan)
    except (ValueError, TypeError, RecursionError) as error:
        raise UnfitError(f"{what} cannot be written as JSON: {error!s:.200}") from None
    return data


def _check_size(value: Any, limit: int, what: str) -> None:
    """A list that holds another twice, sixty levels deep, is tiny in memory and endless as text."""
    waiting, room = [value], limit
    while waiting:
        item = waiting.pop()
        item = getattr(item, "attributes", item)  # An instance of a class that the code defined.
        if isinstance(item, str | bytes):
            room -= len(item)
        elif isinstance(item, int):
            room -= item.bit_length() // 4
        elif isinstance(item, dict | list | tuple | set | frozenset):
            room -= 2 * len(item)
            if room >= 0:
                waiting += [*item, *item.values()] if isinstance(item, dict) else item
        if room < 0:
            raise UnfitError(f"{what} is longer than the limit of {limit:,} characters.")
