"""Values as the text that a person reads or types."""

import json
from math import isfinite
from typing import Any

from treadle.server.service import InvalidRequestError, Limits, wire
from treadle.server.service.requests import check_depth
from treadle.server.service.sizes import check_items

_LINE_LENGTH = 160


def pretty(value: Any) -> str:
    return json.dumps(wire.plain(value), indent=2, ensure_ascii=False)


def clipped(text: str, length: int = _LINE_LENGTH) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def one_line(value: Any) -> str:
    """Such as `city: "Oslo", days: 2`."""
    if isinstance(value, dict):
        return clipped(", ".join(f"{key}: {wire.dumps(item).decode()}" for key, item in value.items()))
    return clipped(value if isinstance(value, str) else wire.dumps(value).decode())


def parsed(text: str, limits: Limits) -> Any:
    """The standard library's parser keeps every digit of an integer, as orjson does not."""
    check_items(limits.body_items, text.encode())
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair could not be stored.
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"This is not valid JSON: {error}.") from None
    check_depth(limits.json_depth, value)
    return value


def _finite(text: str) -> float:
    if not isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number
