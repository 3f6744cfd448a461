"""Chat Completions, as OpenAI and the many compatible servers speak it: `openai-chat:` and `ollama:`."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

from treadle.messages import AIMessage, BaseMessage, ImagePart, TextPart, ToolCall, ToolMessage, Usage
from treadle.messages.parts import Part
from treadle.messages.repair import legal_name
from treadle.models.providers.draft import Draft, Emit, Json, pieces_of
from treadle.models.providers.encoding import openai_format, parts_of, rename, with_schema_in_prompt
from treadle.models.providers.faults import cut_short, reported
from treadle.models.providers.remote import NO_KEY, RemoteModel
from treadle.models.request import ModelRequest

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
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._texts: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._calls: list[Json] = []
        self._latest: dict[int | None, Json] = {}
        self._finish_reason: str | None = None
        self._usage: Json | None = None

    def feed(self, event: Json) -> None:
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            if choice.get("error") or choice.get("finish_reason") == "error":
                raise reported(choice.get("error") or {"code": "server_error"})
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            delta = choice.get("delta") or {}
            # Some servers send the same reasoning under both names.
            thinking = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
            for field in (thinking, "content", "refusal"):
                if text := _text(delta.get(field)):
                    self._texts.setdefault(field, []).append(text)
                    self._emit(text, field is thinking)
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
        message: Json = {field: "".join(texts) for field, texts in self._texts.items()}
        message.update(tool_calls=self._calls, reasoning_details=self._details)
        return {"choices": [{"message": message, "finish_reason": self._finish_reason}], "usage": self._usage}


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
    _sdk_name = "openai"
    _client_class = "OpenAI"
    _path = "/chat/completions"
    _key_variable = "OPENAI_API_KEY"
    _url_variable = "OPENAI_BASE_URL"
    _other_variables = ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS")
    _accumulator = _Accumulator
    _output_cap = "max_completion_tokens"

    def _client_options(self) -> Json:
        options = super()._client_options()
        if options["base_url"] and not options["api_key"]:
            options["api_key"] = NO_KEY
        return options

    def _wrote(self, message: AIMessage) -> bool:
        return message.model == self.name  # Another name may well be another server.

    def _encode(self, request: ModelRequest, settings: Json, stream: bool) -> Json:
        messages: list[Json] = []
        attached: list[Json] = []
        for message in request.messages:
            if isinstance(message, ToolMessage):
                messages.append(_tool_result(message, attached))
                continue
            if attached:
                messages.append({"role": "user", "content": attached})
                attached = []
            if not isinstance(message, AIMessage):
                messages.append(_prompt(message))
            elif message.tool_calls or message.text:
                messages.append(_assistant(message, self._wrote(message)))
        if attached:
            messages.append({"role": "user", "content": attached})
        rename(settings, self._output_cap, "max_tokens", "max_output_tokens")
        tools = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
            }
            for t in request.tools
        ]
        choice = request.tool_choice if tools else None
        named = choice not in (None, "auto", "none", "required")
        output_format = openai_format(request)
        return {
            "model": self._model,
            "messages": messages,
            "tools": [*tools, *settings.pop("tools", ())] or None,
            "tool_choice": {"type": "function", "function": {"name": choice}} if named else choice,
            "response_format": output_format and {"type": "json_schema", "json_schema": output_format},
            "stream_options": {"include_usage": True} if stream else None,
            **settings,
            "stream": stream or None,
        }

    def _decode(self, body: Json) -> AIMessage:
        choice = body["choices"][0]
        if choice.get("error"):
            raise reported(choice["error"])
        message, draft = choice["message"], Draft()
        field = next((field for field in _REASONING_FIELDS if message.get(field)), None)
        if field is not None:
            draft.reasoning.append(message[field])
        if message.get("reasoning_details"):
            draft.pieces.append((None, {"reasoning_details": message["reasoning_details"]}))
        elif field is not None:
            draft.pieces.append((None, {field: None}))  # None stands for the message's own `reasoning`.
        draft.pieces.append((_text(message.get("content")) + (message.get("refusal") or ""), {}))
        for call in message.get("tool_calls") or ():
            function = call["function"]
            native = {"extra_content": call["extra_content"]} if call.get("extra_content") else {}
            draft.pieces.append(
                (ToolCall(function["name"] or "", function.get("arguments"), call.get("id")), native)
            )
        reason = "refusal" if message.get("refusal") else (choice.get("finish_reason") or "").lower()
        usage = _usage(body["usage"]) if body.get("usage") else None
        return draft.message(_STOP_REASONS.get(reason, reason), usage)


class OllamaModel(ChatCompletionsModel):
    provider = "ollama"
    _key_variable = "OLLAMA_API_KEY"
    _output_cap = "max_tokens"

    def _client_options(self) -> Json:
        address = (self._base_url or os.environ.get("OLLAMA_HOST") or "localhost").strip().rstrip("/")
        if "://" not in address:
            address = f"http://{address}" + ("" if ":" in address else ":11434")
        return {
            "api_key": (self._api_key or os.environ.get(self._key_variable) or NO_KEY).strip(),
            "base_url": address if urlsplit(address).path else f"{address}/v1",
        }

    def _encode(self, request: ModelRequest, settings: Json, stream: bool) -> Json:
        # Ollama enforces a format on every token, which would leave no way to call a tool.
        return super()._encode(with_schema_in_prompt(request) if request.tools else request, settings, stream)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def _usage(usage: Json) -> Usage:
    inputs, outputs = usage.get("prompt_tokens_details") or {}, usage.get("completion_tokens_details") or {}
    return Usage(
        usage.get("prompt_tokens") or 0,
        usage.get("completion_tokens") or 0,
        inputs.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
        inputs.get("cache_write_tokens") or 0,
        outputs.get("reasoning_tokens") or 0,
    )


def _prompt(message: BaseMessage) -> Json:
    encoded: Json = {"role": message.role, "content": message.content}
    if not isinstance(message.content, str):
        encoded["content"] = [_part(part) for part in parts_of(message)] or ""
    if message.name:
        encoded["name"] = legal_name(message.name)
    return encoded


def _assistant(message: AIMessage, own: bool) -> Json:
    encoded: Json = {"role": "assistant", "content": message.text or None}
    for value, native in pieces_of(message, own):
        if value is None:
            encoded.update({field: kept or message.reasoning for field, kept in native.items()})
        elif isinstance(value, ToolCall):
            function = {"name": value.name, "arguments": value.arguments}
            call = {"id": value.id, "type": "function", "function": function, **native}
            encoded.setdefault("tool_calls", []).append(call)
    return encoded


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
