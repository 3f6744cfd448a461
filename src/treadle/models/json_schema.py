"""JSON schemas as people and MCP servers write them, and the check of a value against one.

They come in drafts 4, 7 and 2020-12, often without saying which, with OpenAPI's `nullable` and with
JavaScript's regular expressions. So each is first respelt as draft 2020-12.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache, lru_cache
from typing import Any

from treadle.errors import ConfigError

UNIONS = ("anyOf", "oneOf", "allOf")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = (*UNIONS, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else")


def rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy in which `change` has been applied to every schema, the innermost first."""
    if isinstance(schema, list | tuple):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[key] = {name: rewritten(inner, change) for name, inner in value.items()}
        elif key in _INNER_SCHEMAS:
            copy[key] = rewritten(value, change)
    return change(copy)


def modernised(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in draft 2020-12."""
    modern: dict[str, Any] = rewritten(schema, _respelt)
    return modern


def _respelt(given: dict[str, Any]) -> dict[str, Any]:
    # Servers written in Go send null for a keyword that they do not use.
    schema = {key: value for key, value in given.items() if value is not None or key in ("default", "const")}
    schema.pop("$schema", None)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", {})
    if "array" in str(schema.get("type")):
        schema.setdefault("items", {})
    if schema.pop("nullable", None) is True and isinstance(schema.get("type"), str):
        schema["type"] = list(dict.fromkeys([schema["type"], "null"]))
    return schema


def checker(schema: Mapping[str, Any]) -> Callable[[Any], list[str]]:
    """A function that lists what is wrong with a value."""
    from referencing import Registry

    modern = modernised(schema)
    for fault in _faults(modern):
        raise ConfigError(f"This is not a valid JSON schema, at {fault.json_path}: {fault.message}")
    validator = _validator_class()(modern, registry=Registry())  # An empty registry fetches no `$ref`.
    return lambda value: [f"{error.json_path}: {error.message}" for error in validator.iter_errors(value)]


def valid_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema, or if it is not valid, a modern copy without what is wrong, such as `"type": "int"`."""
    if next(_faults(schema), None) is None:
        return schema
    modern = deepcopy(modernised(schema))
    while (fault := next(_faults(modern), None)) is not None:
        path = list(fault.absolute_path)
        while not isinstance(path[-1], str):
            path.pop()
        holder = modern
        for step in path[:-1]:
            holder = holder[step]
        if path[-2:-1] == ["properties"] and not isinstance(holder[path[-1]], dict):
            holder[path[-1]] = {}  # The field stays on offer, with any value.
        else:
            del holder[path[-1]]
    return modern


def _faults(schema: Mapping[str, Any]) -> Iterator[Any]:
    from jsonschema import Draft202012Validator, FormatChecker

    formats = FormatChecker(())
    formats.checks("regex")(lambda pattern: not isinstance(pattern, str) or _matcher(pattern) is not None)
    return Draft202012Validator(Draft202012Validator.META_SCHEMA, format_checker=formats).iter_errors(schema)


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and (matches := _matcher(pattern)) and not matches(value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    extend: Any = validators.extend
    return extend(Draft202012Validator, {"pattern": check_pattern})


@lru_cache(maxsize=1024)
def _matcher(pattern: str) -> Callable[[str], object] | None:
    r"""Python's engine lacks JavaScript's `\p{L}` and `(?<name>)`, and pydantic's lacks lookaround."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    with suppress(re.error):
        return re.compile(pattern).search
    with suppress(SchemaError):
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    return None
