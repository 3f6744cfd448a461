"""JSON Schemas of a graph's input, output, state and context."""

from dataclasses import MISSING, fields, is_dataclass
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, PydanticUserError, RootModel, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from treadle.engine.interface.keys import IsLastStep, RemainingSteps
from treadle.graph.schemas import has_keys
from treadle.storage.codec.classes import is_pydantic


class _Lenient(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def json_schema(schema: Any) -> dict[str, Any] | None:
    """A key whose type pydantic cannot describe accepts anything."""
    if schema is None:
        return None
    if is_pydantic(schema):
        return dict(schema.model_json_schema(schema_generator=_Lenient))
    definitions: dict[str, Any] = {}
    described = _describe(schema, definitions, ())
    return described | ({"$defs": definitions} if definitions else {})


def _describe(hint: Any, definitions: dict[str, Any], within: tuple[Any, ...]) -> dict[str, Any]:
    # Key by key, as pydantic refuses the standard library's TypedDict before Python 3.12.
    if isinstance(hint, type) and has_keys(hint) and not is_pydantic(hint):
        hints = {} if hint in within else _given_hints(hint)
        properties = {key: _describe(inner, definitions, (*within, hint)) for key, inner in hints.items()}
        required = (
            {"required": needed} if (needed := [key for key in hints if _is_required(hint, key)]) else {}
        )
        return {"title": hint.__name__, "type": "object", "properties": properties, **required}
    hint = _bare(hint)
    try:
        config = None if is_pydantic(hint) else ConfigDict(arbitrary_types_allowed=True)
        described = TypeAdapter(hint, config=config).json_schema(schema_generator=_Lenient)
    except (PydanticUserError, NameError):
        bare = get_args(hint)[0] if get_origin(hint) is Annotated else hint
        return {"type": "array"} if get_origin(bare) is list else {}
    definitions.update(described.pop("$defs", {}))
    return described


def as_model(schema: Any) -> Any:
    """A pydantic model with the schema's keys, or a RootModel of a bare value."""
    if is_pydantic(schema):
        return schema
    if not has_keys(schema):
        return RootModel[schema]
    cls = get_origin(schema) or schema
    keys: dict[str, Any] = {
        key: (_bare(hint), ... if _is_required(cls, key) else None) for key, hint in _given_hints(cls).items()
    }
    return create_model(cls.__name__, __config__=ConfigDict(arbitrary_types_allowed=True), **keys)


def _given_hints(schema: Any) -> dict[str, Any]:
    """The keys that count steps are in no input or output."""
    hints = hints_of(schema).items()
    return {key: hint for key, hint in hints if _bare(hint) not in (RemainingSteps, IsLastStep)}


def _bare(hint: Any) -> Any:
    while get_origin(hint) in (Required, NotRequired):
        hint = get_args(hint)[0]
    return hint


def _is_required(schema: Any, key: str) -> bool:
    if not is_dataclass(schema):
        return key in schema.__required_keys__
    field = schema.__dataclass_fields__[key]
    return field.default is MISSING and field.default_factory is MISSING


def hints_of(schema: Any) -> dict[str, Any]:
    """The type of each key. A state that is one bare value has none."""
    cls = get_origin(schema) or schema
    if not has_keys(cls):
        return {}
    if is_pydantic(cls):
        return {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in fields(cls)} if is_dataclass(cls) else hints
