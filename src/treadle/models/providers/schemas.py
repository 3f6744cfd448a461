"""JSON schemas in the narrow dialects that providers take.

Schemas come from pydantic, from users and from MCP servers, in several drafts. One that a provider cannot
read fails the whole request, whichever tool the model would have called. So what a dialect lacks is moved
into a description, where the model still reads it. Replies and arguments are checked against the original.
"""

import json
import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from treadle.models.json_schema import UNIONS, modernised, rewritten
from treadle.models.profiles import Profile
from treadle.models.providers.draft import Json

_NOT_AT_ROOT = (*UNIONS, "not", "enum", "const", "if", "then", "else")
_NOT_STRICT = {"allOf", "oneOf", "not", "if", "prefixItems", "patternProperties", "uniqueItems"}
_ONLY_DESCRIBED = {"contentEncoding", "contentMediaType", "minProperties", "maxProperties", "contains"}
_lookaround = re.compile(r"\(\?<?[=!]")

_REMEMBERED = 1024
_tool_schemas: dict[tuple[int, bool], tuple[Mapping[str, Any], Json]] = {}


def _described(schema: Json, keys: list[str]) -> Json:
    if not keys:
        return schema
    words = json.dumps({key: schema[key] for key in keys}, ensure_ascii=False)
    kept = {key: value for key, value in schema.items() if key not in keys}
    return {**kept, "description": f"{schema.get('description') or ''}\nMust fit: {words}".lstrip()}


def tool_schema(schema: Mapping[str, Any], profile: Profile) -> Json:
    """A tool's parameters as one object of draft 2020-12. Each call offers the same tools, so it is kept."""
    key = id(schema), profile.root_unions
    if (known := _tool_schemas.get(key)) is None:
        if len(_tool_schemas) >= _REMEMBERED:
            _tool_schemas.clear()
        modern = modernised(schema)
        root = {**modern, "type": "object"} if profile.root_unions else _one_object(modern)
        known = _tool_schemas[key] = schema, root
    return known[1]


def _one_object(root: Json) -> Json:
    """Offer the fields of every alternative together, and say in words how they may be combined."""
    choices: dict[str, list[Any]] = {}
    for each in _alternatives(root, root, set()):
        for name, field in (each.get("properties") or {}).items():
            if field not in choices.setdefault(name, []):
                choices[name].append(field)
    merged = _described(root, [key for key in _NOT_AT_ROOT if key in root])
    properties = {name: {"anyOf": fields} if fields[1:] else fields[0] for name, fields in choices.items()}
    merged = {**merged, "type": "object", "properties": {**properties, **(root.get("properties") or {})}}
    merged.pop("$ref", None)
    if required := _always_required(root, root, frozenset()):
        merged["required"] = required
    return merged


def _target(schema: Json, root: Json) -> list[Json]:
    """What a schema's `$ref` points to within the root, as a list of one or none."""
    if not isinstance(reference := schema.get("$ref"), str) or not reference.startswith("#/"):
        return []
    found: Any = root
    for step in reference.split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return [found] if isinstance(found, dict) else []


def _members(schema: Json, key: str) -> list[Json]:
    return [member for member in schema.get(key) or () if isinstance(member, dict)]


def _alternatives(schema: Json, root: Json, seen: set[int]) -> Iterator[Json]:
    if id(schema) not in seen:
        seen.add(id(schema))
        yield schema
        for inner in (*_target(schema, root), *(each for key in UNIONS for each in _members(schema, key))):
            yield from _alternatives(inner, root, seen)


def _always_required(schema: Json, root: Json, above: frozenset[int]) -> list[str]:
    if id(schema) in above:
        return []
    above |= {id(schema)}
    names = list(schema.get("required", ()))
    for inner in (*_target(schema, root), *_members(schema, "allOf")):
        names += _always_required(inner, root, above)
    for key in ("anyOf", "oneOf"):
        if lists := [_always_required(inner, root, above) for inner in _members(schema, key)]:
            names += [name for name in lists[0] if all(name in others for others in lists)]
    return list(dict.fromkeys(names))


def strict_schema(schema: Mapping[str, Any], profile: Profile) -> Json | None:
    """The schema with closed objects and every key required, or None if that would change its meaning."""

    def tightened(inner: Json) -> Json:
        return _closed(_described(inner, _unenforceable(inner, profile)))

    try:
        strict: Json = rewritten(modernised(schema), tightened)
    except ValueError:
        return None
    return strict


def _unenforceable(schema: Json, profile: Profile) -> list[str]:
    keys = [key for key in schema if key in _ONLY_DESCRIBED]
    if profile.string_formats is not None and schema.get("format") not in (None, *profile.string_formats):
        keys.append("format")
    if not profile.lookaround and _lookaround.search(schema.get("pattern", "")):
        keys.append("pattern")
    return keys


def _closed(schema: Json) -> Json:
    kinds = schema.get("type", ())
    is_open = "object" in kinds and ("properties" not in schema or schema.get("additionalProperties"))
    inner = [*schema.get("properties", {}).values(), *([schema.get("items")] if "array" in kinds else ())]
    is_untyped = schema.keys().isdisjoint({"type", "anyOf", "$ref", "enum", "const"})
    if is_open or is_untyped or schema.keys() & _NOT_STRICT or not all(isinstance(i, dict) for i in inner):
        raise ValueError("This schema cannot be enforced.")
    schema.pop("default", None)
    if "$ref" in schema and len(schema) > 1:  # A reference may have nothing beside it.
        schema["anyOf"] = [{"$ref": schema.pop("$ref")}]
    if "object" in kinds:
        schema.update(required=list(schema["properties"]), additionalProperties=False)
    return schema


def is_within_limits(schema: Mapping[str, Any], profile: Profile) -> bool:
    """Whether there are few enough union and optional fields. A definition counts each time it is used."""
    if profile.max_union_fields is None and profile.max_optional_fields is None:
        return True
    root = dict(schema)
    limits = profile.max_union_fields, profile.max_optional_fields
    counts = _field_counts(root, root, {})
    return all(limit is None or count <= limit for count, limit in zip(counts, limits, strict=True))


def _field_counts(schema: Any, root: Json, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    if not isinstance(schema, dict):
        return 0, 0
    if id(schema) not in known:
        known[id(schema)] = 0, 0  # A recursive schema meets itself before it is counted.
        fields = schema.get("properties", {})
        inner = (*fields.values(), schema.get("items"), *schema.get("anyOf", ()), *_target(schema, root))
        own = int("anyOf" in schema or isinstance(schema.get("type"), list))
        counts = [(own, len(fields.keys() - schema.get("required", ())))]
        counts += [_field_counts(each, root, known) for each in inner]
        known[id(schema)] = sum(unions for unions, _ in counts), sum(optional for _, optional in counts)
    return known[id(schema)]


def is_recursive(schema: Mapping[str, Any]) -> bool:
    texts = {name: json.dumps(inner) for name, inner in schema.get("$defs", {}).items()}
    uses = {name: [other for other in texts if f'"#/$defs/{other}"' in text] for name, text in texts.items()}
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return '"$ref": "#"' in json.dumps(dict(schema))
