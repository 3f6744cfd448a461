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
from treadle.models.content import parts_of
from treadle.models.profiles import Profile
from treadle.models.providers.connection import Accumulator
from treadle.models.providers.draft import Draft, Emit, Json, pieces_of
from treadle.models.providers.encoding import OPENAI_SDK, is_named, nest, openai_format, tier_of
from treadle.models.providers.faults import cut_short, reported
from treadle.models.providers.remote import RemoteModel, declared_tools
from treadle.models.request import ModelRequest, ToolSpec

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
    _sdk = OPENAI_SDK
    _path = "/responses"

    def _accumulator(self, emit: Emit, profile: Profile) -> Accumulator:
        return _Accumulator(emit)

    def _encode(self, request: ModelRequest, settings: Json, profile: Profile) -> Json:
        instructions, items = self._input(request, profile)
        nest(settings, "reasoning", "effort", settings.pop("reasoning_effort", None))
        if output_format := openai_format(request, profile):
            nest(settings, "text", "format", {"type": "json_schema", **output_format})
        tools = declared_tools(request, settings, profile, _tool)
        include = dict.fromkeys([*(settings.pop("include", None) or ()), "reasoning.encrypted_content"])
        if not profile.encrypts_reasoning:
            del include["reasoning.encrypted_content"]
        return {
            "model": self._model,
            "instructions": "\n\n".join(instructions) or None,
            "input": items,
            "tools": tools or None,
            "tool_choice": _tool_choice(request) if tools else None,
            "store": False,
            "include": list(include) or None,
            **settings,
        }

    def _input(self, request: ModelRequest, profile: Profile) -> tuple[list[str], list[Json]]:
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
            elif not isinstance(message, SystemMessage):
                items.append({"role": message.role, "content": _content(message)})
            elif items or profile.system_role != "system":
                items.append({"role": profile.system_role, "content": _content(message)})
            else:
                instructions.append(message.text)
        if not items:
            return [], [{"role": "system", "content": "\n\n".join(instructions)}]
        return instructions, items

    def _decode(self, body: Json, profile: Profile) -> AIMessage:
        draft, items = Draft(), body["output"]
        # An item's id ties it to the reasoning or the search before it, and is of no other use.
        tied = any(
            item["type"] not in ("message", "function_call") and _is_replayable(item) for item in items
        )
        for item in items:
            native = {key: item[key] for key in (("id", "phase") if tied else ("phase",)) if item.get(key)}
            if item["type"] == "message":
                _add_message(draft, item, native)
            elif item["type"] == "function_call":
                call = ToolCall(item["name"], item.get("arguments"), item.get("call_id"))
                draft.pieces.append((call, native))
            elif item["type"] != "reasoning":
                draft.pieces.append((None, item))
            else:
                draft.reasoning += [p["text"] for key in ("content", "summary") for p in item.get(key) or ()]
                if _is_replayable(item):
                    kept = {
                        key: value for key, value in item.items() if value is not None and key != "status"
                    }
                    draft.pieces.append((None, kept))
        return draft.message(_stop_reason(body), _usage(body) if body.get("usage") else None)


def _tool(tool: ToolSpec, schema: Json) -> Json:
    declared = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", **declared, "strict": False}


def _tool_choice(request: ModelRequest) -> str | Json | None:
    if not is_named(request.tool_choice):
        return request.tool_choice
    for tool in request.tools:
        if tool.name == request.tool_choice and tool.native is not None:
            return {key: tool.native[key] for key in ("type", "name", "server_label") if key in tool.native}
    return {"type": "function", "name": request.tool_choice}


def _add_message(draft: Draft, item: Json, native: Json) -> None:
    """A message's parts become one text, so the places of their annotations move."""
    text, annotations = "", []
    for part in item["content"]:
        for each in part.get("annotations") or ():
            moved = {
                key: each[key] + len(text) for key in ("start_index", "end_index", "index") if key in each
            }
            annotations.append({**each, **moved})
        text += part.get("text") or part.get("refusal") or ""
    draft.add_text(text, {**native, "annotations": annotations} if annotations else native, annotations)


def _stop_reason(body: Json) -> str:
    items = body["output"]
    if any(item["type"] == "function_call" and item.get("status") == "incomplete" for item in items):
        return "length"
    if any(
        part["type"] == "refusal" for item in items if item["type"] == "message" for part in item["content"]
    ):
        return "refusal"
    if body.get("status") not in ("incomplete", "failed", "cancelled", "in_progress", "queued"):
        return "stop"
    reason: str = (body.get("incomplete_details") or {}).get("reason") or body["status"]
    return _STOP_REASONS.get(reason, reason)


def _is_replayable(item: Json) -> bool:
    """Nothing is stored at the provider, so reasoning that is only an id would refer to nothing."""
    return item["type"] != "reasoning" or bool(item.get("encrypted_content") or item.get("content"))


def _usage(body: Json) -> Usage:
    usage = body["usage"]
    inputs, outputs = usage.get("input_tokens_details") or {}, usage.get("output_tokens_details") or {}
    actions = [item.get("action") or {} for item in body["output"] if item["type"] == "web_search_call"]
    return Usage(
        usage.get("input_tokens") or 0,
        usage.get("output_tokens") or 0,
        inputs.get("cached_tokens") or 0,
        inputs.get("cache_write_tokens") or 0,
        outputs.get("reasoning_tokens") or 0,
        web_searches=sum(action.get("type", "search") == "search" for action in actions),
        tier=tier_of(body.get("service_tier")),
    )


def _output_items(message: AIMessage, own: bool) -> list[Json]:
    items: list[Json] = []
    pieces = pieces_of(message, own)
    answered = {item.get("call_id") for _, item in pieces if item.get("type", "").endswith("_output")}
    for value, native in pieces:
        if isinstance(value, ToolCall):
            call = {"call_id": value.id, "name": value.name, "arguments": value.arguments}
            items.append({"type": "function_call", **call, **native})
        elif value is not None:
            items.append(_message_item(value, native))
        elif native.get("call_id") is None or native["call_id"] in answered:
            items.append(native)  # The other items wait for an output that nobody will give, and are refused.
    while items and items[-1].get("type") == "reasoning":  # Reasoning that led to nothing is refused.
        items.pop()
    return items


def _message_item(text: str, native: Json) -> Json:
    fields = {key: value for key, value in native.items() if key != "annotations"}
    if "id" not in native:
        return {"role": "assistant", "content": text, **fields}
    content = [{"type": "output_text", "text": text, "annotations": native.get("annotations", [])}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}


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
