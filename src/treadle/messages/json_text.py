"""The JSON text inside messages. Plain messages have none, so `json` is loaded at first use."""

from collections.abc import Callable
from functools import cache
from typing import Any

from treadle.errors import InvalidUpdateError


def to_json(value: object, what: str, *names: str) -> str:
    """`what` describes the value for an error, with `{!r}` for each of the `names`."""
    try:
        return _strict()[0](value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidUpdateError(f"{what.format(*names)} must be JSON data: {error}.") from None


def from_json(text: str) -> Any:
    """It raises ValueError for anything that is not JSON, as NaN is not."""
    return _strict()[1](text)


@cache
def _strict() -> tuple[Callable[[Any], str], Callable[[str], Any]]:
    from json import JSONDecoder, JSONEncoder

    encoder = JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return encoder.encode, JSONDecoder(parse_constant=_refuse_constant).decode


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
