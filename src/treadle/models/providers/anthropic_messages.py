"""Anthropic's Messages API: `anthropic:`."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

from treadle.flows import Flow
from treadle.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    ImagePart,
    SystemMessage,
    TextPart,
    ToolCall,
    ToolMessage,
    Usage,
)
from treadle.models.content import parts_of
from treadle.models.events import TokenSink
from treadle.models.json_schema import modernised
from treadle.models.profiles import Profile
from treadle.models.providers.connection import Accumulator, Sdk, merged_headers
from treadle.models.providers.draft import THOUGHTS, Draft, Emit, Json, pieces_of
from treadle.models.providers.encoding import nest, rename, tier_of
from treadle.models.providers.faults import cut_short
from treadle.models.providers.fitting import BEGIN, CONTINUE, NO_TEXT, with_schema_in_prompt
from treadle.models.providers.remote import HEADERS, RemoteModel, declared_tools
from treadle.models.providers.schemas import is_recursive, strict_schema
from treadle.models.request import ModelRequest, ToolSpec

BINDING_BETA = "thinking-binding-controls-2026-08-01"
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
                block["input"] = text if block["type"] == "tool_use" else ToolCall("", text).parsed()
        return {**self._message, "content": list(self._blocks.values())}


class AnthropicModel(RemoteModel):
    provider = "anthropic"
    _sdk = Sdk(
        "anthropic",
        "Anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_PROFILE", "ANTHROPIC_CUSTOM_HEADERS"),
        {"open_telemetry": False},  # The SDK's spans would count usage a second time.
    )
    _path = "/v1/messages"

    def _accumulator(self, emit: Emit, profile: Profile) -> Accumulator:
        return _Accumulator(emit)

    def _converse(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        """A turn that the provider pauses is sent back until it ends, and becomes one reply."""
        body = yield from self._ask(request, tokens)
        reply = self._decoded(body)
        for _ in range(MAX_PAUSES):
            if reply.stop_reason != "pause_turn" or reply.tool_calls:
                break
            so_far = request.replace(messages=(*request.messages, reply.replace(model=self.name)))
            more = yield from self._ask(so_far, tokens, resumed=True)
            usage = Usage() + reply.usage + self._decoded(more).usage
            body = {**more, "content": body["content"] + more["content"]}
            reply = self._decoded(body).replace(usage=usage)
        return reply

    def _encode(self, request: ModelRequest, settings: Json, profile: Profile) -> Json:
        if request.response_format is not None:
            if schema := _enforceable(request.response_format.schema, profile):
                nest(settings, "output_config", "format", {"type": "json_schema", "schema": schema})
            else:
                request = with_schema_in_prompt(request)
        rename(settings, "stop_sequences", "stop")
        if isinstance(settings.get("stop_sequences"), str):
            settings["stop_sequences"] = [settings["stop_sequences"]]
        nest(settings, "output_config", "effort", settings.pop("reasoning_effort", None))
        _add_betas(settings, profile)
        system = [m.text for m in request.messages if m.type == "system" and m.text.strip()]
        tools = declared_tools(request, settings, profile, _tool)
        choice = _tool_choice(request.tool_choice, settings.pop("parallel_tool_calls", None))
        cache = settings.pop("cache_control", {"type": "ephemeral"})
        body = {
            "model": self._model,
            "system": "\n\n".join(system) or None,
            "messages": self._turns(request.messages),
            "tools": tools or None,
            "tool_choice": choice if tools else None,
            "cache_control": cache if profile.prompt_cache == "request" else None,
            **settings,
        }
        return _with_cached_blocks(body, cache) if cache and profile.prompt_cache == "blocks" else body

    def _turns(self, messages: Sequence[AnyMessage]) -> list[Json]:
        """Turns alternate, are never empty, and begin and end with the user's."""
        turns: list[Json] = []
        unpaired = _unpaired_server_calls(messages)
        for message in messages:
            if isinstance(message, AIMessage):
                is_own = bool(message.provider_data) and self._wrote(message)
                role, content = "assistant", _assistant_content(message, is_own, unpaired)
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
            turns.insert(0, {"role": "user", "content": BEGIN})
        if turns[-1]["role"] != "user" and getattr(messages[-1], "stop_reason", None) != "pause_turn":
            turns.append({"role": "user", "content": CONTINUE})
        return turns

    def _decode(self, body: Json, profile: Profile) -> AIMessage:
        draft = Draft()
        for block in body["content"]:
            if block["type"] == "text":
                citations = block.get("citations") or ()
                draft.add_text(block["text"], {"citations": citations} if citations else {}, citations)
            elif block["type"] == "tool_use":
                # A call that the provider's own code made must go back with its caller.
                is_direct = (block.get("caller") or {}).get("type", "direct") == "direct"
                call = ToolCall(block["name"], block["input"], block["id"])
                draft.pieces.append((call, {} if is_direct else {"caller": block["caller"]}))
            else:
                draft.pieces.append((None, block))
                draft.reasoning.append(block.get("thinking", ""))
        reason = body.get("stop_reason") or "end_turn"
        return draft.message(_STOP_REASONS.get(reason, reason), _usage(body) if body.get("usage") else None)


def _usage(body: Json) -> Usage:
    usage = body["usage"]
    read, written = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
    return Usage(
        (usage.get("input_tokens") or 0) + read + written,
        usage.get("output_tokens") or 0,
        read,
        written,
        (usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
        (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
        (usage.get("server_tool_use") or {}).get("web_search_requests") or 0,
        # This API's priority tier is capacity that was bought in advance, and has no price for a token.
        tier_of(usage.get("speed") or body.get("speed")),
    )


def _enforceable(schema: Mapping[str, Any], profile: Profile) -> Json | None:
    """The schema as the API can enforce it. It cannot if there are open dicts or recursion."""
    if is_recursive(schema) or "definitions" in schema or not strict_schema(schema, profile):
        return None
    from anthropic import transform_schema

    try:
        return transform_schema(modernised(schema))
    except ValueError:
        return None


def _add_betas(settings: Json, profile: Profile) -> None:
    """Turn `betas` into its header, with the one that has stale thinking dropped and not refused."""
    betas = list(settings.pop("betas", None) or ())
    thinking = settings.get("thinking") or {"type": "adaptive"}
    if profile.binds_thinking and thinking.get("type") in ("adaptive", "enabled"):
        settings["thinking"] = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}, **thinking}
        betas.append(BINDING_BETA)
    if betas:
        settings[HEADERS] = merged_headers(settings.get(HEADERS), {"anthropic-beta": ",".join(betas)})


def _with_cached_blocks(body: Json, cache: Json) -> Json:
    """Mark the ends of the system prompt and of the conversation, as the request's own mark would."""

    def marked(content: str | list[Json]) -> list[Json]:
        *blocks, last = _as_blocks(content)
        return [*blocks, {"cache_control": cache, **last}]

    *turns, last = body["messages"]
    system = body["system"] and marked(body["system"])
    return {**body, "system": system, "messages": [*turns, {**last, "content": marked(last["content"])}]}


def _tool(tool: ToolSpec, schema: Json) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _unpaired_server_calls(messages: Sequence[AnyMessage]) -> set[str]:
    """The ids of the provider's own calls that lack their result, and of results that lack their call.

    The API refuses both, except for a call that it is about to finish: one in the last reply, if that was
    paused or is followed only by the results of our tools.
    """
    if not any(
        "tool_use" in data
        for data in filter(None, map(getattr, messages, repeat("provider_data"), repeat(None)))
    ):
        return set()
    calls: set[str] = set()
    results: set[str] = set()
    pending: set[str] = set()
    for message in messages:
        if isinstance(message, AIMessage):
            items = [item for value, item in pieces_of(message, True) if value is None]
            made = {item["id"] for item in items if item.get("type", "").endswith("_tool_use")}
            calls |= made
            results |= {item["tool_use_id"] for item in items if "tool_use_id" in item}
            pending = made if message.tool_calls or message.stop_reason == "pause_turn" else set()
        elif message.type == "human":
            pending = set()
    return (calls ^ results) - pending


def _tool_choice(choice: str | None, parallel: bool | None) -> Json | None:
    if choice is None and parallel is not False:
        return None
    kind = {None: "auto", "auto": "auto", "none": "none", "required": "any"}.get(choice)
    encoded: Json = {"type": kind} if kind else {"type": "tool", "name": choice}
    return {**encoded, "disable_parallel_tool_use": True} if parallel is False and kind != "none" else encoded


def _as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _assistant_content(message: AIMessage, own: bool, unpaired: set[str]) -> str | list[Json]:
    if not own and not message.tool_calls:
        return text if (text := message.text).strip() else []
    blocks: list[Json] = []
    for value, native in pieces_of(message, own):
        if value is None:
            is_cut_off = native["type"] == "thinking" and not native.get("signature")
            if not is_cut_off and native.get("tool_use_id", native.get("id")) not in unpaired:
                blocks.append(native)
        elif isinstance(value, ToolCall):
            blocks.append(
                {"type": "tool_use", "id": value.id, "name": value.name, "input": value.parsed(), **native}
            )
        elif value.strip():
            blocks.append({"type": "text", "text": value, **native})
    while blocks and blocks[-1]["type"] in THOUGHTS:  # A turn cannot end in thought.
        blocks.pop()
    return blocks


def _tool_result(message: ToolMessage) -> Json:
    result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": _content(message)}
    return {**result, "is_error": True} if message.status == "error" else result


def _content(message: BaseMessage) -> str | list[Json]:
    """The API refuses blank text, wherever it stands."""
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
