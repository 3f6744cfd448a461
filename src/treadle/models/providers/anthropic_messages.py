"""Anthropic's Messages API: `anthropic:`."""

import json
import warnings
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from treadle.flows import Flow
from treadle.messages import (
    AIMessage,
    BaseMessage,
    ImagePart,
    SystemMessage,
    TextPart,
    ToolCall,
    ToolMessage,
    Usage,
)
from treadle.models.events import TokenSink
from treadle.models.providers.draft import Draft, Emit, Json, pieces_of
from treadle.models.providers.encoding import (
    NO_TEXT,
    nest,
    parts_of,
    rename,
    strict_schema,
    with_schema_in_prompt,
)
from treadle.models.providers.faults import cut_short
from treadle.models.providers.remote import RemoteModel
from treadle.models.request import ModelRequest

MAX_TOKENS = 16_384
MAX_PAUSES = 10

_STOP_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class _Accumulator:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._message: Json = {"usage": {}}
        self._blocks: dict[int, Json] = {}
        self._fragments: dict[tuple[int, str], list[str]] = {}
        self._last_thought: int | None = None
        self._closed = False

    def feed(self, event: Json) -> None:
        kind = event["type"]
        if kind == "content_block_delta":
            delta = event["delta"]
            if field := _DELTA_FIELDS.get(delta["type"]):
                self._add(event["index"], field, delta[field])
            elif delta["type"] == "citations_delta":
                block = self._blocks[event["index"]]
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        elif kind == "content_block_start":
            block = self._blocks[event["index"]] = dict(event["content_block"])
            for field in ("text", "thinking"):
                self._add(event["index"], field, block.get(field))
        elif kind in ("message_start", "message_delta"):
            update = event.get("message") or {**event["delta"], "usage": event.get("usage")}
            # Streamed counts are running totals, and null where they have not changed.
            counts = {key: value for key, value in (update.get("usage") or {}).items() if value is not None}
            self._message = {**self._message, **update, "usage": {**self._message["usage"], **counts}}
        elif kind == "message_stop":
            self._closed = True

    def _add(self, index: int, field: str, text: str | None) -> None:
        if not text:
            return
        self._fragments.setdefault((index, field), []).append(text)
        if field == "text":
            self._emit(text, False)
        elif field == "thinking":
            self._emit(text if self._last_thought in (None, index) else f"\n\n{text}", True)
            self._last_thought = index

    def body(self) -> Json:
        if not self._closed or not {index for index, _ in self._fragments} <= self._blocks.keys():
            raise cut_short()
        for (index, field), fragments in self._fragments.items():
            block, text = self._blocks[index], "".join(fragments)
            if field != "partial_json":
                block[field] = text
            else:  # A call keeps its text, which may be broken; a server tool's input goes back as data.
                block["input"] = text if block["type"] == "tool_use" else ToolCall("", text).args
        return {**self._message, "content": list(self._blocks.values())}


class AnthropicModel(RemoteModel):
    provider = "anthropic"
    _sdk_name = "anthropic"
    _client_class = "Anthropic"
    _path = "/v1/messages"
    _key_variable = "ANTHROPIC_API_KEY"
    _url_variable = "ANTHROPIC_BASE_URL"
    _other_variables = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_PROFILE", "ANTHROPIC_CUSTOM_HEADERS")
    _accumulator = _Accumulator

    def _client_options(self) -> Json:
        return {**super()._client_options(), "open_telemetry": False}  # Its spans would count usage twice.

    def _converse(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        """A turn that the provider pauses is sent back until it ends, and becomes one reply."""
        body = yield from self._ask(request, tokens)
        reply = self._decoded(body)
        for _ in range(MAX_PAUSES):
            if reply.stop_reason != "pause_turn" or reply.tool_calls:
                break
            so_far = request.replace(messages=(*request.messages, reply.replace(model=self.name)))
            more = yield from self._post(so_far, tokens, resumed=True)
            usage = Usage() + reply.usage + self._decoded(more).usage
            body = {**more, "content": body["content"] + more["content"]}
            reply = self._decoded(body).replace(usage=usage)
        return reply

    def _encode(self, request: ModelRequest, settings: Json, stream: bool) -> Json:
        if request.response_format is not None:
            if schema := _enforceable(request.response_format.schema):
                nest(settings, "output_config", "format", {"type": "json_schema", "schema": schema})
            else:
                request = with_schema_in_prompt(request)
        system = [m.text for m in request.messages if isinstance(m, SystemMessage) and m.text.strip()]
        rename(settings, "max_tokens", "max_output_tokens", "max_completion_tokens")
        rename(settings, "stop_sequences", "stop")
        nest(settings, "output_config", "effort", settings.pop("reasoning_effort", None))
        if settings.pop("temperature", None) is not None:
            warnings.warn("Anthropic's API has no temperature, so it is not sent.", stacklevel=1)
        tools = [
            {"name": t.name, "description": t.description, "input_schema": t.parameters}
            for t in request.tools
        ]
        choice = _tool_choice(request.tool_choice, settings.pop("parallel_tool_calls", None))
        return {
            "model": self._model,
            "system": "\n\n".join(system) or None,
            "messages": self._turns(request),
            "tools": [*tools, *settings.pop("tools", ())] or None,
            "tool_choice": choice if tools else None,
            "cache_control": {"type": "ephemeral"},
            **settings,
            "max_tokens": settings.get("max_tokens") or MAX_TOKENS,
            "stream": stream or None,
        }

    def _turns(self, request: ModelRequest) -> list[Json]:
        """Turns alternate, are never empty, and begin and end with the user's."""
        turns: list[Json] = []
        for message in request.messages:
            if isinstance(message, AIMessage):
                role, content = "assistant", _assistant_content(message, self._wrote(message))
            elif isinstance(message, ToolMessage):
                role, content = "user", [_tool_result(message)]
            elif isinstance(message, SystemMessage):
                continue
            else:
                role, content = "user", _content(message)
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] = _as_blocks(turns[-1]["content"]) + _as_blocks(content)
            elif content:
                turns.append({"role": role, "content": content})
        if not turns or turns[0]["role"] != "user":
            turns.insert(0, {"role": "user", "content": "Begin."})
        if turns[-1]["role"] != "user" and getattr(request.messages[-1], "stop_reason", None) != "pause_turn":
            turns.append({"role": "user", "content": "Continue."})
        return turns

    def _decode(self, body: Json) -> AIMessage:
        draft = Draft()
        for block in body["content"]:
            if block["type"] == "text":
                draft.pieces.append(
                    (block["text"], {"citations": block["citations"]} if block.get("citations") else {})
                )
            elif block["type"] == "tool_use":
                draft.pieces.append((ToolCall(block["name"], block["input"], block["id"]), {}))
            else:
                draft.pieces.append((None, block))
                draft.reasoning.append(block.get("thinking", ""))
        reason = body.get("stop_reason") or "end_turn"
        return draft.message(
            _STOP_REASONS.get(reason, reason), _usage(body["usage"]) if body.get("usage") else None
        )


def _usage(usage: Json) -> Usage:
    read, written = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
    thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0
    fresh = usage.get("input_tokens") or 0
    return Usage(fresh + read + written, usage.get("output_tokens") or 0, read, written, thinking)


def _enforceable(schema: Mapping[str, Any]) -> Json | None:
    """The schema as the API can enforce it. It cannot if there are open dicts or recursion."""
    from anthropic import transform_schema

    texts = {name: json.dumps(inner) for name, inner in schema.get("$defs", {}).items()}
    uses = {name: [other for other in texts if f'"#/$defs/{other}"' in text] for name, text in texts.items()}
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return None
    return transform_schema(dict(schema)) if strict_schema(schema) else None


def _tool_choice(choice: str | None, parallel: bool | None) -> Json | None:
    if choice is None and parallel is not False:
        return None
    kind = {None: "auto", "auto": "auto", "none": "none", "required": "any"}.get(choice)
    encoded: Json = {"type": kind} if kind else {"type": "tool", "name": choice}
    return {**encoded, "disable_parallel_tool_use": True} if parallel is False and kind != "none" else encoded


def _as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _assistant_content(message: AIMessage, own: bool) -> str | list[Json]:
    if not message.tool_calls and not (own and message.provider_data):
        return message.text if message.text.strip() else []
    blocks: list[Json] = []
    for value, native in pieces_of(message, own):
        if value is None:
            if native["type"] != "thinking" or native.get("signature"):  # Unsigned, it was cut off.
                blocks.append(native)
        elif isinstance(value, ToolCall):
            blocks.append({"type": "tool_use", "id": value.id, "name": value.name, "input": value.args})
        elif value.strip():
            blocks.append({"type": "text", "text": value, **native})
    while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):  # A turn cannot end in thought.
        blocks.pop()
    return blocks


def _tool_result(message: ToolMessage) -> Json:
    result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": _content(message)}
    return {**result, "is_error": True} if message.status == "error" else result


def _content(message: BaseMessage) -> str | list[Json]:
    if isinstance(message.content, str):
        return message.content if message.content.strip() else NO_TEXT
    blocks: list[Json] = []
    for part in parts_of(message):
        if not isinstance(part, TextPart):
            source = {"type": "url", "url": part.url}
            if inline := part.inline:
                source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
            blocks.append({"type": "image" if isinstance(part, ImagePart) else "document", "source": source})
        elif part.text.strip():
            blocks.append({"type": "text", "text": part.text})
    return blocks or NO_TEXT
