"""What the providers' request encoders share."""

import json
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from treadle.messages import BaseMessage, FilePart, SystemMessage, TextPart
from treadle.messages.parts import Part
from treadle.models.providers.draft import Json
from treadle.models.request import ModelRequest

NO_TEXT = "(empty)"

_NOT_STRICT = {"allOf", "oneOf", "not", "if", "prefixItems", "patternProperties", "uniqueItems"}


def parts_of(message: BaseMessage) -> list[Part]:
    """A message's parts. Text files become text, as providers take only PDFs as files."""
    if isinstance(message.content, str):
        return [TextPart(message.content)]
    return [_readable(part) for part in message.content]


def _readable(part: Part) -> Part:
    inline = part.inline if isinstance(part, FilePart) else None
    if inline is None or not inline[0].startswith(("text/", "application/json")):
        return part
    text = b64decode(inline[1]).decode("utf-8-sig", errors="replace")
    return TextPart(f"[File: {part.get('filename') or 'unnamed'}]\n{text}")


def rename(settings: Json, new: str, *old: str) -> None:
    for name in old:
        if name in settings:
            settings[new] = settings.pop(name)


def nest(settings: Json, outer: str, inner: str, value: object) -> None:
    """Set `settings[outer][inner]`, keeping what the user put beside it."""
    if value is not None:
        settings[outer] = {**(settings.get(outer) or {}), inner: value}


def with_schema_in_prompt(request: ModelRequest) -> ModelRequest:
    """Ask for the response format in words, where it cannot be enforced."""
    if request.response_format is None:
        return request
    schema = json.dumps(dict(request.response_format.schema))
    ask = f"Give your final answer as one JSON object that fits this JSON schema, and nothing else:\n{schema}"
    messages = list(request.messages)
    if messages and isinstance(messages[0], SystemMessage):
        ask = f"{messages.pop(0).text}\n\n{ask}"
    return request.replace(messages=(SystemMessage(ask), *messages), response_format=None)


def strict_schema(schema: Mapping[str, Any]) -> Json | None:
    """The schema with closed objects and every key required, or None if that would change its meaning."""
    try:
        return _strict(schema)
    except ValueError:
        return None


def _strict(schema: Any) -> Json:
    if not isinstance(schema, Mapping) or not _NOT_STRICT.isdisjoint(schema):
        raise ValueError
    if schema.keys().isdisjoint({"type", "anyOf", "$ref", "enum", "const"}):
        raise ValueError
    strict = {key: value for key, value in schema.items() if key != "default"}
    if "$ref" in strict and len(strict) > 1:  # A reference may have nothing beside it.
        strict["anyOf"] = [{"$ref": strict.pop("$ref")}]
    kinds = strict.get("type", ())
    if "object" in kinds:
        if "properties" not in strict or strict.get("additionalProperties"):
            raise ValueError
        strict.update(required=list(strict["properties"]), additionalProperties=False)
    if "array" in kinds:
        strict["items"] = _strict(strict.get("items"))
    for key in strict.keys() & {"properties", "$defs", "definitions"}:
        strict[key] = {name: _strict(inner) for name, inner in strict[key].items()}
    if "anyOf" in strict:
        strict["anyOf"] = list(map(_strict, strict["anyOf"]))
    return strict


def openai_format(request: ModelRequest) -> Json | None:
    if (output := request.response_format) is None:
        return None
    strict = strict_schema(output.schema)
    return {"name": output.name, "schema": strict or dict(output.schema), "strict": strict is not None}
