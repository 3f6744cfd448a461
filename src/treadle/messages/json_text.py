"""The JSON text inside messages. Plain messages have none, so `json` is loaded at first use."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from treadle.errors import InvalidUpdateError


def to_json(value: object, what: str, *names: str) -> str:
    """`what` describes the value for an error, with `{!r}` for each of the `names`."""
    try:
        return "".join(_strict()[0](value, 0))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidUpdateError(f"{what.format(*names)} must be JSON data: {error}.") from None


def from_json(text: str) -> Any:
    """It raises ValueError for anything that is not JSON, as NaN is not."""
    return _strict()[1](text)


@cache
def _strict() -> tuple[Callable[[Any, int], Iterable[str]], Callable[[str], Any]]:
    from _json import encode_basestring, make_encoder
    from json import JSONDecoder, JSONEncoder

    # `JSONEncoder.encode` makes this anew at each call, which was 2% of a tool round trip. It writes compact
    # text that keeps Unicode, refuses NaN, and finds a cycle by running out of depth.
    encoder = make_encoder(
        None, JSONEncoder().default, encode_basestring, None, ":", ",", False, False, False
    )
    return encoder, JSONDecoder(parse_constant=_refuse_constant).decode


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
