"""Prompts for a local model, and the tool calls in what it writes. Nothing here needs torch."""

import json
import re
from collections.abc import Iterator
from textwrap import shorten
from typing import Any

from treadle.messages import AIMessage, BaseMessage, SystemMessage, TextPart, ToolCall, ToolMessage, Usage
from treadle.models.content import parts_of
from treadle.models.providers.draft import Draft, Emit, Json
from treadle.models.request import ModelRequest, ToolSpec

_TOOLS_PROMPT = """\
You can call the tools that are listed here:
<tools>{tools}</tools>

When a tool helps to answer, reply with only the call, in exactly this form:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
When no tool is needed, answer in plain words."""
_AFTER_RESULTS = 'Using this, answer in plain words what I asked you: "{question}"'

_CALL_TAGS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>")
_TAGS = (*_CALL_TAGS, "<think>", "</think>")
_any_tag = re.compile("|".join(map(re.escape, _TAGS)))
_between_calls = re.compile("|".join(map(re.escape, (*_CALL_TAGS, "</tool_call>"))))
_call_name = re.compile(r'"name"\s*:\s*"([^"]+)"')
_bare_call = re.compile(r'\[?\s*\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(arguments|parameters)"')


def tool_schemas(tools: tuple[ToolSpec, ...]) -> list[Json]:
    return [
        {
            "type": "function",
            "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
        }
        for t in tools
    ]


def native_chat(request: ModelRequest) -> list[Json]:
    """The chat for a template that knows about tools."""
    chat = _system_turn(_system_texts(request))
    for message in request.messages:
        if isinstance(message, ToolMessage):
            turn = {"role": "tool", "tool_call_id": message.tool_call_id, "name": message.name}
            chat.append({**turn, "content": _text(message)})
        elif isinstance(message, AIMessage) and message.tool_calls:
            calls = [
                {"type": "function", "id": call.id, "function": {"name": call.name, "arguments": call.args}}
                for call in message.tool_calls
            ]
            chat.append({"role": "assistant", "content": message.text, "tool_calls": calls})
        elif not isinstance(message, SystemMessage):
            _add_turn(chat, message.role, _text(message))
    return chat


def prompted_chat(request: ModelRequest) -> list[Json]:
    """The chat for a template that knows only text: tools, calls and results are spelt out."""
    system = _system_texts(request)
    if request.tools:
        system.append(_TOOLS_PROMPT.format(tools=json.dumps(tool_schemas(request.tools), ensure_ascii=False)))
    chat = _system_turn(system)
    waiting: list[ToolCall] = []
    question = ""
    for message in request.messages:
        if isinstance(message, ToolMessage):
            verb = "failed" if message.status == "error" else "returned"
            _add_turn(chat, "user", f"The tool {waiting.pop(0).name} {verb}: {_text(message)}")
            if not waiting:  # A small model takes the last user turn for the question, so repeat that.
                _add_turn(chat, "user", _AFTER_RESULTS.format(question=shorten(question, 300)))
        elif isinstance(message, AIMessage) and message.tool_calls:
            waiting = list(message.tool_calls)
            calls = json.dumps([{"name": c.name, "arguments": c.args} for c in waiting], ensure_ascii=False)
            _add_turn(chat, "assistant", f"{message.text}<tool_call>{calls}</tool_call>")
        elif not isinstance(message, SystemMessage):
            question = message.text if message.type == "human" else question
            _add_turn(chat, message.role, _text(message))
    return chat


def _system_texts(request: ModelRequest) -> list[str]:
    texts = [message.text for message in request.messages if isinstance(message, SystemMessage)]
    if request.tools and request.tool_choice not in (None, "auto"):
        which = "a tool" if request.tool_choice == "required" else f"the tool {request.tool_choice}"
        texts.append(f"You must call {which}.")
    return texts


def _system_turn(texts: list[str]) -> list[Json]:
    return [{"role": "system", "content": "\n\n".join(texts)}] if texts else []


def _add_turn(chat: list[Json], role: str, text: str) -> None:
    """Many templates insist that roles alternate."""
    if chat and chat[-1]["role"] == role:
        chat[-1]["content"] += f"\n\n{text}"
    else:
        chat.append({"role": role, "content": text})


def _text(message: BaseMessage) -> str:
    return "".join(
        part.text if isinstance(part, TextPart) else f"[{part.type}, which this model cannot see]"
        for part in parts_of(message)
    )


class ReplyReader:
    """Sorts generated text into reasoning, answer and calls, and streams the first two."""

    def __init__(self, tools: tuple[ToolSpec, ...], emit: Emit | None, thinking: bool = False) -> None:
        self._names = {tool.name for tool in tools}
        self._emit = emit
        self._mode = "reasoning" if thinking else "text"
        self._written = {"text": "", "reasoning": "", "calls": ""}
        self._held = ""

    def feed(self, text: str) -> None:
        self._held += text
        while self._mode != "calls" and (tag := _any_tag.search(self._held)):
            self._write(self._held[: tag.start()].rstrip())
            self._held = self._held[tag.end() :]
            if tag[0] not in _CALL_TAGS:
                self._mode = "reasoning" if tag[0] == "<think>" else "text"
            elif self._names and self._mode == "text":
                self._mode = "calls"
            else:
                self._write(tag[0])
        if self._mode == "calls" or self._may_be_bare_call():
            return
        # The end may be the start of a tag.
        start = max(self._held.rfind("<"), self._held.rfind("["))
        if start < 0 or not any(tag.startswith(self._held[start:]) for tag in _TAGS):
            start = len(self._held)
        ready = self._held[:start].rstrip()
        self._write(ready)
        self._held = self._held[len(ready) :]

    def _may_be_bare_call(self) -> bool:
        """Some models write a call as their whole reply, with no tag."""
        unbegun = self._mode == "text" and not self._written["text"]
        return bool(self._names) and unbegun and self._held.lstrip().startswith(("{", "["))

    def _write(self, text: str) -> None:
        if text := text if self._written[self._mode] else text.lstrip():
            self._written[self._mode] += text
            if self._emit is not None:
                self._emit(text, self._mode == "reasoning")

    def message(self, cut_off: bool, usage: Usage) -> AIMessage:
        bare = _bare_call.match(self._held.lstrip()) if self._may_be_bare_call() else None
        calls = []
        if self._mode == "calls" or (bare and bare[1] in self._names):
            calls = [call for text in _between_calls.split(self._held) for call in _calls_in(text.strip())]
        else:
            self._write(self._held.rstrip())
        draft = Draft()
        draft.reasoning.append(self._written["reasoning"])
        draft.pieces.append((self._written["text"], {}))
        draft.pieces += [(call, {}) for call in calls]
        return draft.message("length" if cut_off else "stop", usage)


def _calls_in(text: str) -> Iterator[ToolCall]:
    if not text.startswith(("{", "[")):
        return
    try:
        written: Any = json.JSONDecoder().raw_decode(text)[0]
    except ValueError:  # A call that cannot be read is still answered, with an error.
        yield ToolCall(name[1] if (name := _call_name.search(text)) else "unknown", text)
        return
    for call in written if isinstance(written, list) else [written]:
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", call.get("parameters")) or {}
            yield ToolCall(call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments))
