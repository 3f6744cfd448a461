"""A tool's arguments, where they are described apart from a function. This loads pydantic: import it late."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.models.request import ToolSpec
from treadle.models.schema import to_output_format
from treadle.tools.results import as_data

_JSON_TYPES: dict[type, set[str]] = {
    list: {"array"},
    dict: {"object"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
}


class GivenSchema:
    """Like `FunctionSchema`, from a pydantic class, a dataclass, a TypedDict or a JSON schema."""

    def __init__(
        self, name: str, description: str, shape: Any, injected: dict[str, type] | None = None
    ) -> None:
        self.injected = injected or {}
        self._format = to_output_format({"type": "object", **shape} if isinstance(shape, Mapping) else shape)
        parameters = {"properties": {}, **self._format.schema}
        parameters.pop("title", None)
        about = parameters.pop("description", "")
        self.spec = ToolSpec(name, description or about, parameters)

    def parse(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        valid = self._format.parse(
            arguments if isinstance(arguments, str) else json.dumps(as_data(arguments))
        )
        kwargs = dict(vars(valid) if hasattr(valid, "__dataclass_fields__") else valid)
        return {name: value for name, value in kwargs.items() if name not in self.injected}


def with_json_text_read(value: Any, schema: Mapping[str, Any]) -> Any:
    """The value, with JSON text read wherever the schema wants another type and takes no text.

    Models often send `"[1, 2]"` for a list, `"2"` for a number and `"null"` for nothing.
    """
    try:
        return _mended(value, [schema], schema)
    except RecursionError:
        return value


def _mended(value: Any, schemas: list[Any], root: Mapping[str, Any]) -> Any:
    choices = [choice for schema in schemas for choice in _choices(schema, root)]
    if isinstance(value, str):
        value = _read(value, {kind for choice in choices for kind in _types(choice)})
    if isinstance(value, list):
        return [_mended(item, [choice.get("items") for choice in choices], root) for item in value]
    if isinstance(value, dict):
        return {
            key: _mended(item, [_of_key(each, key) for each in choices], root) for key, item in value.items()
        }
    return value


def _read(text: str, wanted: set[str]) -> Any:
    if "string" in wanted:
        return text
    try:
        value = json.loads(text, parse_constant=str)
    except ValueError:
        return text
    return value if wanted & _JSON_TYPES.get(type(value), set()) else text


def _choices(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A schema and its alternatives, with references to the root's definitions followed."""
    if not isinstance(schema, Mapping):
        return
    yield schema
    group, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
    referred = root[group].get(name) if group in ("$defs", "definitions") and group in root else None
    for inner in (referred, *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _choices(inner, root)


def _types(schema: Mapping[str, Any]) -> list[str]:
    kinds = schema.get("type") or []
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _of_key(schema: Mapping[str, Any], key: str) -> Any:
    return (schema.get("properties") or {}).get(key, schema.get("additionalProperties"))
