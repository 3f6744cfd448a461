"""Giving JSON input the types that a TypedDict or a dataclass declares, as neither converts by itself."""

from collections.abc import Callable, Container, Iterator
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, TypeAlias, Union, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from treadle.errors import InvalidUpdateError
from treadle.graph.json_schemas import hints_of
from treadle.server.service.catalog import Catalog
from treadle.server.service.requests import RunRequest, describe
from treadle.storage.codec.classes import is_pydantic

_Convert: TypeAlias = Callable[[Any], Any]


def given_to(catalog: Catalog, graph: str, request: RunRequest) -> Any:
    """What the graph is called with. A reducer may take values of another type than its key's."""
    if not request.converts_input or not isinstance(request.given, dict):
        return request.given
    info, given = catalog.info(graph), dict(request.given)
    hints = {} if is_pydantic(info.input_schema) else hints_of(info.input_schema)
    for key in (hints.keys() & given.keys()) - catalog.outline(graph).message_keys - {"messages"}:
        try:
            given[key] = _converter(hints[key])(given[key])
        except ValidationError as error:
            if key not in info.reducers:
                problem = describe(error.errors())
                raise InvalidUpdateError(f"{key} does not fit the graph's schema: {problem}") from None
    return given


def _converter(hint: Any) -> _Convert:
    """TypedDicts go key by key: pydantic drops their other keys, and before Python 3.12 refuses them."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin in (Required, NotRequired) or (origin is Annotated and _has_a_typed_dict(hint)):
        return _converter(inner[0])
    if _is_a_typed_dict(hint):
        # A key's converter is made when it is first needed, as a TypedDict may hold its own kind.
        hints = hints_of(hint)
        return partial(_by_keys, cache(lambda key: _converter(hints[key])), hints.keys())
    if _has_a_typed_dict(hint):
        return _of_parts(origin, [each for each in inner if each is not NoneType])
    try:
        return partial(_validated, TypeAdapter(hint))
    except (PydanticUserError, NameError):  # Pydantic does not know the type.
        return _unchanged


def _is_a_typed_dict(hint: Any) -> bool:
    return hasattr(hint, "__required_keys__")


def _has_a_typed_dict(hint: Any) -> bool:
    return _is_a_typed_dict(hint) or any(map(_has_a_typed_dict, get_args(hint)))


def _by_keys(converter_of: Callable[[str], _Convert], known: Container[str], value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: converter_of(key)(item) if key in known else item for key, item in value.items()}


def _of_parts(origin: Any, inner: list[Any]) -> _Convert:
    convert = _converter(inner[-1])
    if origin in (Union, UnionType):
        return convert if len(inner) == 1 else _unchanged
    if len(inner) == 1:
        return lambda value: [*map(convert, value)] if isinstance(value, list) else value
    return lambda value: {key: convert(value[key]) for key in value} if isinstance(value, dict) else value


def _validated(adapter: TypeAdapter[Any], value: Any) -> Any:
    """An iterable would become an iterator, which cannot be stored."""
    converted = adapter.validate_python(value)
    return value if isinstance(converted, Iterator) else converted


def _unchanged(value: Any) -> Any:
    return value
