"""Treadle's values as JSON. Messages take LangChain's shape, which most clients know."""

import json
import re
from base64 import b64encode
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from math import isfinite
from typing import Any

import orjson
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from treadle.graph import Command, Interrupt, Overwrite, Send
from treadle.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall, Usage, message_to_dict

SPELLINGS = "attachments_sent_as"
"""The key of `additional_kwargs` that holds, by their places, the blocks that a client sent, less data."""

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_PAST_64_BITS = b"0" * 19
"""orjson may round an integer of so many digits."""
_OPTIONS = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
_SURROGATES = re.compile("[\ud800-\udfff]")
_DEEPEST = 100
_ONLY_IF_SET = ("stop_reason", "model", "reasoning", "provider_data")


def dumps(value: Any) -> bytes:
    """JSON for any value. A run must not fail over what its state looks like on the wire."""
    try:
        return orjson.dumps(value, _simpler, _OPTIONS)
    except TypeError:  # Huge integers, lone surrogates, tuples as keys, cycles.
        text = json.dumps(_tamed(value, ()), ensure_ascii=False, separators=(",", ":"))
        return valid_text(text).encode()


def loads(text: bytes | str) -> Any:
    """Strict JSON, with every digit of its integers. It raises orjson's JSONDecodeError."""
    data = text.encode() if isinstance(text, str) else text
    value = orjson.loads(data)
    return json.loads(data) if _PAST_64_BITS in data.translate(_DIGITS_AS_ZEROS) else value


def plain(value: Any) -> Any:
    """The value as a client will have it."""
    return json.loads(dumps(value))


def ends_reply(chunk: Mapping[str, Any]) -> bool:
    """Whether a chunk on the wire is known to be its message's last. Otherwise only its node's end tells."""
    if "chunk_position" in chunk:  # LangChain's chunks say so. Our last one has no text.
        return bool(chunk["chunk_position"] == "last")
    has_text = chunk.get("content") or chunk.get("reasoning")
    return not has_text and bool(chunk.get("usage_metadata") or chunk.get("tool_calls"))


def valid_text(text: str) -> str:
    return _SURROGATES.sub("\ufffd", text)


def _simpler(value: Any) -> Any:
    match value:
        case BaseMessage():
            return message(value)
        case ToolCall() | Usage():
            return dict(value)
        case Interrupt():
            schema = {"response_schema": value.response_schema} if value.response_schema else {}
            return {"id": value.id, "value": value.value, **schema}
        case Overwrite():
            return {"__overwrite__": value.value}
        case Send():
            return {"node": value.node, "input": value.arg}
        case Command():
            return {"update": value.update, "goto": value.goto}
        case BaseException():
            return f"{type(value).__name__}: {value}"
    return _plainer(value)


def _plainer(value: Any) -> Any:
    """The simpler form of a value whose class is not one of Treadle's."""
    if isinstance(value, bytes | bytearray):
        return b64encode(value).decode()
    if (named := fields_of(value)) is not None:
        return dict(named)
    if isinstance(value, Collection):
        return list(value)
    # Only the class of an unknown object is shown, as a client's repr may hold its key.
    return to_jsonable_python(value, fallback=lambda unknown: f"<{type(unknown).__name__}>")


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """The keys of a mapping, a pydantic model or a dataclass, with their values. None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        hidden = {name for name, field in type(value).model_fields.items() if field.exclude}
        return {name: item for name, item in value if name not in hidden}
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return None


def _tamed(value: Any, within: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if isfinite(value) else None
    if id(value) in within or len(within) > _DEEPEST:
        return "..."
    within += (id(value),)
    if isinstance(value, dict):
        return {str(key): _tamed(item, within) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tamed(item, within) for item in value]
    return _tamed(_simpler(value), within)


def message(given: BaseMessage) -> dict[str, Any]:
    """LangChain's shape, plus what Treadle needs to get an equal message back."""
    data = {"additional_kwargs": {}, "response_metadata": {}, **message_to_dict(given)}
    del data["role"]
    if isinstance(spellings := data["additional_kwargs"].get(SPELLINGS), dict) and isinstance(
        data["content"], list
    ):
        data["content"] = [
            _respelled(block, spellings.get(str(place))) for place, block in enumerate(data["content"])
        ]
    if isinstance(given, AIMessage):
        del data["usage"]
        data["usage_metadata"] = given.usage_metadata
        for key in _ONLY_IF_SET:
            if not data[key]:
                del data[key]
    if isinstance(given, AIMessageChunk):
        data["type"] = "AIMessageChunk"
        data["tool_call_chunks"] = [
            {
                "type": "tool_call_chunk",
                "index": index,
                "id": call.id,
                "name": call.name,
                "args": call.arguments,
            }
            for index, call in enumerate(given.tool_calls)
        ]
    return data


def _respelled(block: dict[str, Any], spelling: Any) -> dict[str, Any]:
    header, _, encoded = block.get("url", "").partition(";base64,")
    is_same_kind = isinstance(spelling, dict) and spelling.get("type") == block["type"]
    return {**spelling, "data": encoded} if is_same_kind and encoded and header.startswith("data:") else block


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")
