"""OpenAI's Responses API: `openai:`."""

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
from treadle.messages.parts import Part
from treadle.models.providers.draft import Draft, Emit, Json, pieces_of
from treadle.models.providers.encoding import nest, openai_format, parts_of, rename
from treadle.models.providers.faults import cut_short, reported
from treadle.models.providers.remote import RemoteModel
from treadle.models.request import ModelRequest

_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-", "ft:gpt-3", "ft:gpt-4")
_STOP_REASONS = {"max_output_tokens": "length", "content_filter": "refusal"}
_IS_REASONING = {
    "response.output_text.delta": False,
    "response.refusal.delta": False,
    "response.reasoning_text.delta": True,
    "response.reasoning_summary_text.delta": True,
}


class _Accumulator:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._items: list[Json] = []
        self._closing: Json | None = None
        self._thought: tuple[object, ...] | None = None

    def feed(self, event: Json) -> None:
        kind = event["type"]
        if kind in _IS_REASONING:
            if _IS_REASONING[kind] and event["delta"]:
                thought = tuple(map(event.get, ("type", "output_index", "summary_index", "content_index")))
                if self._thought not in (None, thought):
                    self._emit("\n\n", True)
                self._thought = thought
            if event["delta"]:
                self._emit(event["delta"], _IS_REASONING[kind])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self._closing = {"status": kind.removeprefix("response."), **event["response"]}
        elif kind == "response.failed":
            raise reported(event["response"].get("error") or {"code": "server_error"})
        elif kind == "error":
            raise reported(event)

    def body(self) -> Json:
        if self._closing is None:
            raise cut_short()
        # Only the items' own events are sure to hold the encrypted reasoning.
        unfinished = (self._closing.get("output") or [])[len(self._items) :]
        return {**self._closing, "output": self._items + unfinished}


class ResponsesModel(RemoteModel):
    provider = "openai"
    _sdk_name = "openai"
    _client_class = "OpenAI"
    _path = "/responses"
    _key_variable = "OPENAI_API_KEY"
    _url_variable = "OPENAI_BASE_URL"
    _other_variables = ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS")
    _accumulator = _Accumulator

    def _encode(self, request: ModelRequest, settings: Json, stream: bool) -> Json:
        instructions: list[str] = []
        items: list[Json] = []
        for message in request.messages:
            if isinstance(message, AIMessage):
                items += _output_items(message, self._wrote(message))
            elif isinstance(message, ToolMessage):
                output = _content(message)
                items.append(
                    {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
                )
            elif isinstance(message, SystemMessage) and not items:
                instructions.append(message.text)
            else:
                items.append({"role": message.role, "content": _content(message)})
        if not items:
            items, instructions = [{"role": "system", "content": "\n\n".join(instructions)}], []
        rename(settings, "max_output_tokens", "max_tokens", "max_completion_tokens")
        nest(settings, "reasoning", "effort", settings.pop("reasoning_effort", None))
        if output_format := openai_format(request):
            nest(settings, "text", "format", {"type": "json_schema", **output_format})
        tools = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": False,
            }
            for tool in request.tools
        ]
        include = list(settings.pop("include", ()))
        if not self._model.startswith(_WITHOUT_REASONING) and "reasoning.encrypted_content" not in include:
            include.append("reasoning.encrypted_content")
        choice = request.tool_choice if tools else None
        named = choice not in (None, "auto", "none", "required")
        return {
            "model": self._model,
            "instructions": "\n\n".join(instructions) or None,
            "input": items,
            "tools": [*tools, *settings.pop("tools", ())] or None,
            "tool_choice": {"type": "function", "name": choice} if named else choice,
            "store": False,
            "include": include or None,
            **settings,
            "stream": stream or None,
        }

    def _decode(self, body: Json) -> AIMessage:
        draft, stop_reason = Draft(), "stop"
        if body.get("status") in ("incomplete", "failed", "cancelled", "in_progress", "queued"):
            reason = (body.get("incomplete_details") or {}).get("reason") or body["status"]
            stop_reason = _STOP_REASONS.get(reason, reason)
        # An item's id ties it to the reasoning before it, and is of no other use.
        tied = any(item["type"] == "reasoning" and _is_replayable(item) for item in body["output"])
        for item in body["output"]:
            native = {key: item[key] for key in (("id", "phase") if tied else ("phase",)) if item.get(key)}
            if item["type"] == "message":
                if any(part["type"] == "refusal" for part in item["content"]):
                    stop_reason = "refusal"
                text = "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
                draft.pieces.append((text, native))
            elif item["type"] == "function_call":
                if item.get("status") == "incomplete":
                    stop_reason = "length"
                draft.pieces.append(
                    (ToolCall(item["name"], item.get("arguments"), item.get("call_id")), native)
                )
            elif item["type"] == "reasoning":
                draft.reasoning += [p["text"] for key in ("content", "summary") for p in item.get(key) or ()]
                if _is_replayable(item):
                    draft.pieces.append(
                        (None, {k: v for k, v in item.items() if v is not None and k != "status"})
                    )
            elif tied:
                draft.pieces.append((None, item))
        return draft.message(stop_reason, _usage(body["usage"]) if body.get("usage") else None)


def _is_replayable(reasoning: Json) -> bool:
    """Nothing is stored at the provider, so an id alone would refer to nothing."""
    return bool(reasoning.get("encrypted_content") or reasoning.get("content"))


def _usage(usage: Json) -> Usage:
    inputs, outputs = usage.get("input_tokens_details") or {}, usage.get("output_tokens_details") or {}
    return Usage(
        usage.get("input_tokens") or 0,
        usage.get("output_tokens") or 0,
        inputs.get("cached_tokens") or 0,
        inputs.get("cache_write_tokens") or 0,
        outputs.get("reasoning_tokens") or 0,
    )


def _output_items(message: AIMessage, own: bool) -> list[Json]:
    items: list[Json] = []
    for value, native in pieces_of(message, own):
        if value is None:
            items.append(native)
        elif isinstance(value, ToolCall):
            call = {"call_id": value.id, "name": value.name, "arguments": value.arguments}
            items.append({"type": "function_call", **call, **native})
        elif "id" in native:
            content = [{"type": "output_text", "text": value, "annotations": []}]
            items.append(
                {"type": "message", "role": "assistant", "status": "completed", "content": content, **native}
            )
        else:
            items.append({"role": "assistant", "content": value, **native})
    while items and items[-1].get("type") == "reasoning":  # Reasoning that led to nothing is refused.
        items.pop()
    return items


def _content(message: BaseMessage) -> str | list[Json]:
    if isinstance(message.content, str):
        return message.content
    return [_part(part) for part in parts_of(message)] or ""


def _part(part: Part) -> Json:
    if isinstance(part, TextPart):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, ImagePart):
        return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    if part.url.startswith("data:"):
        return {"type": "input_file", "filename": part.filename or "document.pdf", "file_data": part.url}
    return {"type": "input_file", "file_url": part.url}
