"""Tools, written as the Python functions that a model's code can call."""

import builtins
import json
import keyword
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from treadle.models import ToolSpec
from treadle.tools import BaseTool

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST = 5


def function_name(tool: str) -> str:
    name = tool.replace("-", "_")
    if name[0].isdigit():
        return f"_{name}"
    return f"{name}_" if keyword.iskeyword(name) or hasattr(builtins, name) else name


def stub(spec: ToolSpec, tool: BaseTool) -> str:
    schema = spec.parameters
    parameters, notes = [], [spec.description] if spec.description else []
    for name, field in schema.get("properties", {}).items():
        facts = field if isinstance(field, Mapping) else {}
        default = repr(facts["default"]) if "default" in facts else "..."
        is_required = name in schema.get("required", ())
        parameters.append(f"{name}: {_type(field, schema)}{'' if is_required else f' = {default}'}")
        if "description" in facts:
            notes.append(f"{name}: {facts['description']}")
    head = f"def {function_name(spec.name)}({', '.join(parameters)}){_returns(tool)}:"
    body = "\n".join(notes).replace("\n", "\n    ")
    return f'{head}\n    """{body}"""' if body else f"{head} ..."


def _returns(tool: BaseTool) -> str:
    from pydantic import TypeAdapter

    if tool.response_format == "content":
        with suppress(Exception):  # It has no annotation, or one that is not data, such as a Command.
            hint = get_type_hints(getattr(tool, "func", None))["return"]
            schema = TypeAdapter(hint).json_schema(mode="serialization")
            return "" if "Command" in repr(hint) else f" -> {_type(schema, schema)}"
    return ""


def _type(schema: Any, root: Mapping[str, Any], depth: int = 0) -> str:
    """An object with known keys is shown as a dict of their types, with a ? after each optional key."""

    def inner(part: Any) -> str:
        return _type(part, root, depth + 1)

    match schema if depth <= _DEEPEST else None:
        case {"$ref": str(reference)}:
            return inner(root.get("$defs", {}).get(reference.rpartition("/")[2]))
        case {"enum": [*choices]}:
            return f"Literal[{', '.join(map(repr, choices))}]"
        case {"const": only}:
            return f"Literal[{only!r}]"
        case {"anyOf": [*options]} | {"oneOf": [*options]}:
            return " | ".join(_type(option, root, depth) for option in options)
        case {"type": [*names]}:
            return " | ".join(_type({**schema, "type": name}, root, depth) for name in names)
        case {"type": "array"}:
            return f"list[{inner(schema.get('items'))}]"
        case {"properties": {**fields}} if fields:
            marks = {name: "" if name in schema.get("required", ()) else "?" for name in fields}
            pairs = (f"{json.dumps(name)}{marks[name]}: {inner(each)}" for name, each in fields.items())
            return f"{{{', '.join(pairs)}}}"
        case {"type": "object"}:
            return f"dict[str, {inner(schema.get('additionalProperties'))}]"
    return (
        _TYPES.get(schema.get("type", ""), "Any")
        if isinstance(schema, Mapping) and depth <= _DEEPEST
        else "Any"
    )
