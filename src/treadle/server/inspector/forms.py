"""A JSON Schema as a form for the page to draw, and as a check of what comes back from it."""

from collections.abc import Mapping
from math import ceil, floor
from typing import Any, TypeAlias

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match

from treadle.errors import did_you_mean
from treadle.server.service import InvalidRequestError

Schema: TypeAlias = Mapping[str, Any]

_DEEPEST = 4
_KINDS = {"string": "text", "integer": "number", "number": "number"}
_BLANKS = {"string": "", "boolean": False, "array": [], "object": {}}
_FORMATS = {
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "time": "00:00:00",
    "duration": "PT0S",
    "uuid": "00000000-0000-0000-0000-000000000000",
    "uri": "https://example.com/",
}


def form_of(schema: Schema, *, prefilled: bool) -> dict[str, Any]:
    """Its `field`, and the `value` to begin with. An answer is not `prefilled`, so that a person chooses."""
    start = _start(schema, schema, prefilled, _DEEPEST)
    return {"field": _field(schema, schema, True, _DEEPEST), **({"value": start[0]} if start else {})}


def _resolved(schema: Any, root: Schema) -> Schema:
    """Without its reference, and for an optional value that of the value."""
    for _ in range(_DEEPEST):
        if not isinstance(schema, Mapping):
            return {}
        rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "allOf")}
        options = [each for each in schema.get("anyOf", schema.get("allOf", ())) if each != {"type": "null"}]
        if "$ref" in schema:
            name = str(schema["$ref"]).rpartition("/")[2]
            target = root.get("$defs", root.get("definitions", {})).get(name)
            schema = {**target, **rest} if isinstance(target, Mapping) else rest
        elif len(options) == 1 and isinstance(options[0], Mapping):
            schema = {**options[0], **rest}
        else:
            break
    return dict(schema)


def _choices(schema: Schema) -> list[Any] | None:
    if schema.get("type") == "boolean":
        return [True, False]
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _is_decimal(schema: Schema) -> bool:
    """It is typed as text, since a JSON number would become a float and lose digits."""
    match schema.get("anyOf"):
        case [{"type": "number"}, {"type": "string"}, *rest] if rest in ([], [{"type": "null"}]):
            return True
    return False


def _is_required(key: str, schema: Schema) -> bool:
    return key in schema.get("required", ())


def _field(given: Any, root: Schema, is_required: bool, depth: int) -> dict[str, Any]:
    schema = _resolved(given, root)
    kind = "text" if _is_decimal(schema) else _KINDS.get(str(schema.get("type")), "json")
    field = {"kind": kind, "required": is_required}
    field["help"] = schema.get("description") or schema.get("format") or ""
    if choices := _choices(schema):
        labels = [("Yes" if each else "No") if isinstance(each, bool) else str(each) for each in choices]
        return field | {"kind": "choice", "choices": list(zip(choices, labels, strict=True))}
    if depth and (properties := schema.get("properties")):
        inner = [
            {"key": key, **_field(each, root, _is_required(key, schema), depth - 1)}
            for key, each in properties.items()
        ]
        return field | {"kind": "group", "fields": inner}
    return field


def _start(given: Any, root: Schema, prefilled: bool, depth: int) -> list[Any]:
    """A value that fits, in a list. The list is empty if there is none to offer."""
    schema = _resolved(given, root)
    if "default" in schema:
        return [schema["default"]]
    if depth and "properties" in schema:
        starts = {key: _start(each, root, prefilled, depth - 1) for key, each in schema["properties"].items()}
        return [{key: start[0] for key, start in starts.items() if start}]
    if not prefilled:
        return []
    if options := schema.get("anyOf") or schema.get("oneOf"):
        start = _start(options[0], root, prefilled, depth - 1) if depth > 0 else []
        return [*map(str, start)] if _is_decimal(schema) else start
    examples = [*schema.get("examples", ()), *(_choices(schema) or ()), *_made_up(schema, root, depth)]
    if schema.get("type") == "boolean":
        examples.insert(0, False)
    return [each for each in examples if _validator(schema, root).is_valid(each)][:1]


def _made_up(schema: Schema, root: Schema, depth: int) -> list[Any]:
    kind = str(schema.get("type"))
    if kind in ("integer", "number"):
        low = schema.get("minimum", schema.get("exclusiveMinimum", 0))
        high, step = schema.get("maximum", schema.get("exclusiveMaximum", 0)), schema.get("multipleOf", 1)
        return [0, ceil(low / step) * step, (floor(low / step) + 1) * step, ceil(high) - 1, (low + high) / 2]
    if kind == "string":
        return [_FORMATS.get(schema.get("format", ""), "x" * min(schema.get("minLength", 0), 100))]
    if kind == "array" and depth > 0:
        items = schema.get("prefixItems") or [schema.get("items")] * min(schema.get("minItems", 0), 10)
        return [[value for item in items for value in _start(item, root, True, depth - 1)]]
    return [_BLANKS[kind]] if kind in _BLANKS else []


def _validator(schema: Any, root: Schema) -> Draft202012Validator:
    return Draft202012Validator({"allOf": [schema], "$defs": root.get("$defs", {})})


def check(values: Any, schema: Schema, unchecked: set[str], reduced: set[str]) -> None:
    """Refuse values of the wrong type, which a TypedDict or a dataclass would take without a word.

    A key whose reducer builds a list or a dict may be given something else to add to it.
    """
    properties = _resolved(schema, schema).get("properties")
    if properties is None:
        if schema.get("type") != "array":  # A state that is one list has a reducer as a rule.
            _refuse("The input", best_match(_validator(schema, schema).iter_errors(values)))
        return
    if not isinstance(values, dict):
        raise InvalidRequestError('The input must be a JSON object, such as {"name": "value"}.')
    for key, value in values.items():
        if key in unchecked:
            continue
        if key not in properties:
            raise InvalidRequestError(f"The graph takes no {key!r:.60}. {did_you_mean(key[:60], properties)}")
        errors = list(_validator(properties[key], schema).iter_errors(value))
        if key in reduced and _resolved(properties[key], schema).get("type") in ("array", "object"):
            errors = [error for error in errors if error.path]
        _refuse(key, best_match(errors))


def _refuse(name: str, error: ValidationError | None) -> None:
    if error is not None:
        place = ".".join([name, *map(str, error.absolute_path)])
        raise InvalidRequestError(f"{place:.100} does not fit the graph's schema: {error.message:.300}.")
