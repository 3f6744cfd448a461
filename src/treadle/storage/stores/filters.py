"""The `filter` of a search. It runs on decoded values, so it means the same on every back end."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from treadle.errors import ConfigError, did_you_mean

Test: TypeAlias = Callable[[Any], bool]


def _ordered(compare: Callable[[Any, Any], Any], value: Any, bound: Any) -> bool:
    try:
        if isinstance(value, str) != isinstance(bound, str):
            value, bound = float(value), float(bound)
        return bool(compare(value, bound))
    except (TypeError, ValueError, ArithmeticError):
        return False


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": partial(_ordered, operator.gt),
    "$gte": partial(_ordered, operator.ge),
    "$lt": partial(_ordered, operator.lt),
    "$lte": partial(_ordered, operator.le),
    "$in": lambda value, choices: any(value == choice for choice in choices),
    "$nin": lambda value, choices: all(value != choice for choice in choices),
}


def fields_of(value: Any) -> Mapping[Any, Any]:
    """A mapping's entries, or the fields of a dataclass or a pydantic model. Other values have none."""
    if isinstance(value, Mapping):
        return value
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__pydantic_fields__", ())
    return {name: getattr(value, name, None) for name in names}


def compile_filter(conditions: Mapping[str, Any]) -> Test:
    if not isinstance(conditions, Mapping):
        raise ConfigError(f"A filter is a dict, such as {{'stars': {{'$gte': 4}}}}, not {conditions!r}.")
    tests = [_compile_entry(key, wanted) for key, wanted in conditions.items()]
    return lambda value: all(test(value) for test in tests)


def required_strings(conditions: Mapping[str, Any]) -> Iterator[str]:
    """Strings that every matching value contains, with which the database can rule out most rows."""
    for key, wanted in conditions.items():
        if _is_operator(key) and key != "$eq":
            continue
        if type(wanted) is str and wanted.isprintable():
            yield wanted
        elif isinstance(wanted, Mapping) and key != "$eq":
            yield from required_strings(wanted)


def _is_operator(key: object) -> bool:
    return isinstance(key, str) and key.startswith("$")


def _compile_entry(key: str, wanted: Any) -> Test:
    if not _is_operator(key):
        test = compile_filter(wanted if isinstance(wanted, Mapping) else {"$eq": wanted})
        return lambda value: test(_look_up(value, key))
    if key not in _OPERATORS:
        raise ConfigError(f"{key!r} is not a filter operator. {did_you_mean(key, _OPERATORS)}")
    if key in ("$in", "$nin") and not isinstance(wanted, list | tuple | set | frozenset):
        raise ConfigError(f"{key} takes a list of values, not {wanted!r}.")
    return lambda value: bool(_OPERATORS[key](value, wanted))


def _look_up(value: Any, key: str) -> Any:
    fields = fields_of(value)
    if key in fields or not isinstance(key, str) or "." not in key:
        return fields.get(key)
    first, _, rest = key.partition(".")
    return _look_up(fields.get(first), rest)
