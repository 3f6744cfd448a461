"""Chat Completions, as OpenAI and the many compatible servers speak it: `openai-chat:` and `ollama:`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from treadle.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    ImagePart,
    TextPart,
    ToolCall,
    ToolMessage,
    Usage,
)
from treadle.messages.parts import Part
from treadle.messages.repair import legal_name
from treadle.models.content import parts_of
from treadle.models.profiles import Profile
from treadle.models.providers.connection import NO_KEY, Accumulator
from treadle.models.providers.draft import Draft, Emit, Json, pieces_of
from treadle.models.providers.encoding import OPENAI_SDK, is_named, openai_format, tier_of
from treadle.models.providers.faults import cut_short, reported
from treadle.models.providers.fitting import BEGIN, CONTINUE, NOTED
from treadle.models.providers.remote import RemoteModel, declared_tools
from treadle.models.providers.think_tags import ThinkTags, split_thought
from treadle.models.request import ModelRequest, ToolSpec

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_STOP_REASONS = {
    "": "stop",
    "eos": "stop",
    "eos_token": "stop",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "function_call": "tool_calls",
    "tool_call": "tool_calls",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refusal",
}


class _Accumulator:
    def __init__(self, emit: Emit, think_tags: bool) -> None:
        self._emit = emit
        self._tags = ThinkTags(emit) if think_tags else None
        self._texts: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._annotations: list[Json] = []
        self._calls: list[Json] = []
        self._latest: dict[int | None, Json] = {}
        self._finish_reason: str | None = None
        self._totals: Json = {}

    def feed(self, event: Json) -> None:
        self._totals.update({key: event[key] for key in ("usage", "service_tier") if event.get(key)})
        # Some servers report usage inside the last choice, or under a key of their own.
        for holder in () if event.get("usage") else (*(event.get("choices") or ()), *event.values()):
            if type(holder) is dict and holder.get("usage"):
                self._totals["usage"] = holder["usage"]
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            if choice.get("error") or choice.get("finish_reason") == "error":
                raise reported(choice.get("error") or {"code": "server_error"})
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            self._add_delta(choice.get("delta") or {})

    def _add_delta(self, delta: Json) -> None:
        # Some servers send the same reasoning under both names.
        thinking = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        for field in (thinking, "content", "refusal"):
            if text := _text(delta.get(field)):
                self._texts.setdefault(field, []).append(text)
                if field == "content" and self._tags is not None:
                    self._tags.feed(text)
                else:
                    self._emit(text, field is thinking)
        self._annotations += delta.get("annotations") or ()
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for fragment in delta.get("tool_calls") or ():
            self._add_to_call(fragment)

    def _add_detail(self, detail: Json) -> None:
        last = self._details[-1] if self._details else {}
        if "data" in detail or any(detail.get(key) != last.get(key) for key in ("type", "index")):
            self._details.append(dict(detail))
            return
        for key, value in detail.items():
            if value:
                last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value

    def _add_to_call(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        index, id, name = fragment.get("index"), fragment.get("id"), function.get("name")
        arguments = function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call = self._latest.get(index)
        if index is None:
            known = (each for each in reversed(self._calls) if not id or each.get("id") == id)
            call = next(known, call)
        if call is None or _begins_another(call, id, name, arguments):
            call = {"function": {"name": "", "arguments": ""}}
            self._calls.append(call)
        self._latest[index] = call
        call.update(
            {key: fragment[key] for key in ("id", "extra_content") if fragment.get(key) and key not in call}
        )
        if name and name != call["function"]["name"]:
            call["function"]["name"] += name
        call["function"]["arguments"] += arguments

    def body(self) -> Json:
        if self._finish_reason is None:
            raise cut_short()
        if self._tags is not None:
            self._tags.close()
        message: Json = {field: "".join(texts) for field, texts in self._texts.items()}
        message.update(tool_calls=self._calls, reasoning_details=self._details, annotations=self._annotations)
        return {"choices": [{"message": message, "finish_reason": self._finish_reason}], **self._totals}


def _begins_another(call: Json, id: str | None, name: str | None, arguments: str) -> bool:
    """Servers reuse an index, repeat a name or leave out ids, so no one sign is enough."""
    if not name:
        return False
    if id and call.get("id") and id != call["id"]:
        return True
    so_far = call["function"]
    if not so_far["arguments"].rstrip().endswith("}") or ToolCall(name, so_far["arguments"]).error:
        return False
    return name != so_far["name"] or bool(arguments.strip())


class ChatCompletionsModel(RemoteModel):
    provider = "openai-chat"
    _sdk = OPENAI_SDK
    _path = "/chat/completions"

    def _accumulator(self, emit: Emit, profile: Profile) -> Accumulator:
        return _Accumulator(emit, profile.think_tags)

    def _address(self) -> tuple[str | None, str | None]:
        key, url = super()._address()
        return key or (NO_KEY if url else None), url

    def _wrote(self, message: AIMessage) -> bool:
        return message.model == self.name  # Another name may well be another server.

    def _encode(self, request: ModelRequest, settings: Json, profile: Profile) -> Json:
        turns = self._turns(request.messages, profile)
        tools = declared_tools(request, settings, profile, _tool)
        if tools and not profile.tools_with_reasoning:
            settings.setdefault("reasoning_effort", "none")
        choice = request.tool_choice if tools else None
        output_format = openai_format(request, profile)
        return {
            "model": self._model,
            "messages": _alternating(turns) if profile.alternating_turns else turns,
            "tools": tools or None,
            "tool_choice": {"type": "function", "function": {"name": choice}} if is_named(choice) else choice,
            "response_format": output_format and {"type": "json_schema", "json_schema": output_format},
            "stream_options": {"include_usage": True} if settings["stream"] else None,
            **settings,
        }

    def _turns(self, messages: Sequence[AnyMessage], profile: Profile) -> list[Json]:
        turns: list[Json] = []
        attached: list[Json] = []
        for message in messages:
            if isinstance(message, ToolMessage):
                turns.append(_tool_result(message, attached))
                continue
            if attached:
                turns.append({"role": "user", "content": attached})
                attached = []
            if not isinstance(message, AIMessage):
                turns.append(_prompt(message, profile))
            elif message.tool_calls or message.text:
                turns.append(_assistant(message, self._wrote(message), profile))
        return [*turns, {"role": "user", "content": attached}] if attached else turns

    def _decode(self, body: Json, profile: Profile) -> AIMessage:
        choice = body["choices"][0]
        if choice.get("error"):
            raise reported(choice["error"])
        message, draft = choice["message"], Draft()
        field = next((field for field in _REASONING_FIELDS if message.get(field)), None)
        text = _text(message.get("content"))
        thought, text = split_thought(text) if profile.think_tags else ("", text)
        draft.reasoning.append((message[field] if field else "") + thought)
        if message.get("reasoning_details"):
            draft.pieces.append((None, {"reasoning_details": message["reasoning_details"]}))
        elif field is not None:
            draft.pieces.append((None, {field: None}))  # None stands for the message's own `reasoning`.
        cited = [
            {"type": each["type"], **(each.get(each["type"]) or {})}
            for each in message.get("annotations") or ()
        ]
        draft.add_text(text + (message.get("refusal") or ""), {}, cited)
        for call in message.get("tool_calls") or ():
            function = call["function"]
            native = {"extra_content": call["extra_content"]} if call.get("extra_content") else {}
            draft.pieces.append(
                (ToolCall(function["name"] or "", _arguments(function), call.get("id")), native)
            )
        reason = "refusal" if message.get("refusal") else (choice.get("finish_reason") or "").lower()
        return draft.message(_STOP_REASONS.get(reason, reason), _usage(body) if body.get("usage") else None)


class OllamaModel(ChatCompletionsModel):
    provider = "ollama"
    _sdk = OPENAI_SDK._replace(key_variable="OLLAMA_API_KEY", url_variable="OLLAMA_HOST")

    def _address(self) -> tuple[str | None, str | None]:
        key, url = super()._address()
        address = (url or "localhost").strip().rstrip("/")
        if "://" not in address:
            address = f"http://{address}" + ("" if ":" in address else ":11434")
        return key or NO_KEY, address if urlsplit(address).path else f"{address}/v1"


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def _arguments(function: Json) -> Any:
    """Some servers encode a call's arguments as JSON twice."""
    arguments = function.get("arguments")
    if isinstance(arguments, str) and arguments.startswith('"{'):
        with suppress(ValueError):
            return json.loads(arguments)
    return arguments


def _usage(body: Json) -> Usage:
    usage = body["usage"]
    inputs, outputs = usage.get("prompt_tokens_details") or {}, usage.get("completion_tokens_details") or {}
    read = usage.get("prompt_tokens") or usage.get("input_tokens") or 0
    written = usage.get("completion_tokens") or usage.get("output_tokens") or 0
    # Some servers count thinking tokens only in the total.
    unlisted = max((usage.get("total_tokens") or 0) - read - written, 0)
    return Usage(
        read,
        written + unlisted,
        inputs.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
        inputs.get("cache_write_tokens") or 0,
        outputs.get("reasoning_tokens") or unlisted,
        tier=tier_of(body.get("service_tier")),
    )


def _tool(tool: ToolSpec, schema: Json) -> Json:
    declared = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": declared}


def _prompt(message: BaseMessage, profile: Profile) -> Json:
    role = profile.system_role if message.type == "system" else message.role
    encoded: Json = {"role": role, "content": message.content}
    if not isinstance(message.content, str):
        encoded["content"] = _plainest([_part(part) for part in parts_of(message)])
    if message.name and profile.message_names:
        encoded["name"] = legal_name(message.name)
    return encoded


def _plainest(parts: list[Json]) -> str | list[Json]:
    """A server for models that read only text may refuse a list of parts."""
    return parts if any(part["type"] != "text" for part in parts) else "\n\n".join(p["text"] for p in parts)


def _assistant(message: AIMessage, own: bool, profile: Profile) -> Json:
    encoded: Json = {"role": "assistant", "content": message.text or None}
    for value, native in pieces_of(message, own):
        if value is None:
            encoded.update({field: kept or message.reasoning for field, kept in native.items()})
        elif isinstance(value, ToolCall):
            function = {"name": value.name, "arguments": value.arguments}
            # Of the calls in one reply, only the first is ever signed.
            stand_in = {} if "tool_calls" in encoded else profile.unsigned_call or {}
            call = {"id": value.id, "type": "function", "function": function, **stand_in, **native}
            encoded.setdefault("tool_calls", []).append(call)
    if message.tool_calls and profile.reasoning_field:
        encoded.setdefault(profile.reasoning_field, "")
    return encoded


def _alternating(turns: list[Json]) -> list[Json]:
    """Join neighbours of one role, and fill the gaps that a strict chat template refuses."""
    joined: list[Json] = []
    for turn in turns:
        before, role = joined[-1]["role"] if joined else "system", turn["role"]
        if before == role and role in ("user", "assistant"):
            parts = [part for each in (joined[-1], turn) for part in _as_parts(each["content"])]
            joined[-1] = {**turn, "content": _plainest(parts)}
            continue
        if before in ("system", "developer") and role == "assistant":
            joined.append({"role": "user", "content": BEGIN})
        elif before == "tool" and role == "user":
            joined.append({"role": "assistant", "content": NOTED})
        joined.append(turn)
    ends_well = joined and joined[-1]["role"] in ("user", "tool")
    return joined if ends_well else [*joined, {"role": "user", "content": CONTINUE}]


def _as_parts(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _tool_result(message: ToolMessage, attached: list[Json]) -> Json:
    """A result holds only text, so its images and files go to `attached`, for a user turn after it."""
    parts = parts_of(message)
    text = "".join(part.text for part in parts if isinstance(part, TextPart))
    if media := [_part(part) for part in parts if not isinstance(part, TextPart)]:
        attached += [{"type": "text", "text": f"Attached to the result of {message.tool_call_id}:"}, *media]
        text = text or "The result is attached to the next message."
    return {"role": "tool", "tool_call_id": message.tool_call_id, "content": text}


def _part(part: Part) -> Json:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    if isinstance(part, ImagePart):
        return {
            "type": "image_url",
            "image_url": {"url": part.url, **({"detail": part.detail} if part.detail else {})},
        }
    if part.url.startswith("data:"):
        return {"type": "file", "file": {"filename": part.filename or "document.pdf", "file_data": part.url}}
    return {"type": "text", "text": f"[A file that this API cannot fetch: {part.url}]"}
