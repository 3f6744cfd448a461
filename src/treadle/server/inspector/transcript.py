"""A conversation as the items that the page draws: messages, their speakers, and calls with their results."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from treadle.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from treadle.server.inspector import markdown
from treadle.server.inspector.values import one_line
from treadle.server.service import wire

Item: TypeAlias = dict[str, Any]

_CUT_SHORT = {"length": "The reply reached the model's token limit.", "refusal": "The model refused."}
_HELD_IMAGE = re.compile("data:image/(png|jpeg|gif|webp);")
_WITHOUT_A_RESULT = {"busy": "running", "interrupted": "waiting"}


class Transcript:
    """A call of the last turn that has no result is doing whatever the thread is, which `status` says."""

    def __init__(self, messages: Sequence[BaseMessage], status: str) -> None:
        self._messages = messages
        self._status = status
        self._turn_start = max((at for at, each in enumerate(messages) if each.type == "human"), default=-1)
        self._results: dict[tuple[int, str], ToolMessage] = {}
        self._answers: set[int] = set()
        self._colours: dict[str, int] = {}
        self._speaking: str | None = None
        callers: dict[str, int] = {}
        for place, message in enumerate(messages):
            if isinstance(message, AIMessage):
                callers |= {call.id: place for call in message.tool_calls}
                self._colours.setdefault(message.name or "Assistant", len(self._colours))
            # Some models use a call's id again, so a result answers the nearest call before it.
            elif isinstance(message, ToolMessage) and message.tool_call_id in callers:
                self._results[callers.pop(message.tool_call_id), message.tool_call_id] = message
                self._answers.add(place)

    def items(self, limit: int) -> list[Item]:
        """Those of the last `limit` messages."""
        places = range(max(len(self._messages) - limit, 0), len(self._messages))
        return [item for place in places for item in self._items_at(place)]

    def streamed(self, replies: Sequence[AIMessage]) -> Iterator[Item]:
        """The items of replies that are still being written, to follow what `items` gave."""
        speaking = self._speaking
        for number, reply in enumerate(replies):
            place, name = len(self._messages) + number, reply.name or "Assistant"
            if name != speaking:
                yield self._speaker(place, name, None)
            speaking = name
            yield _reply(place, reply) | {"is_streaming": True}

    def _items_at(self, place: int) -> Iterator[Item]:
        message, key = self._messages[place], str(place)
        if isinstance(message, AIMessage):
            if (name := message.name or "Assistant") != self._speaking:
                yield self._speaker(place, name, message.model)
            self._speaking = name
            if message.text or message.reasoning or _media(message):
                yield _reply(place, message)
            yield from (self._call(place, number, call) for number, call in enumerate(message.tool_calls))
        elif isinstance(message, ToolMessage):
            if place not in self._answers:
                yield {"kind": "call", "key": key, "name": message.name or "tool", **_result(message)}
        elif message.type == "system":
            yield {"kind": "system", "key": key, "text": markdown.tree_of(message.text)}
        else:
            self._speaking = None
            yield {
                "kind": "human",
                "key": key,
                "place": place,
                "text": message.text,
                "media": _media(message),
            }

    def _speaker(self, place: int, name: str, model: str | None) -> Item:
        colour = self._colours.setdefault(name, len(self._colours))
        return {"kind": "speaker", "key": f"speaker {place}", "name": name, "colour": colour, "model": model}

    def _call(self, place: int, number: int, call: ToolCall) -> Item:
        args = call.arguments if call.error else call.parsed()
        item = {"kind": "call", "key": f"{place} {number}", "name": call.name, "args": args}
        item["gist"] = one_line(args)
        if result := self._results.get((place, call.id)):
            return item | _result(result)
        status = self._status if place > self._turn_start else "idle"
        return item | {"progress": _WITHOUT_A_RESULT.get(status, "unanswered")}


def _reply(place: int, message: AIMessage) -> Item:
    return {
        "kind": "reply",
        "key": str(place),
        "name": message.name or "Assistant",
        "text": markdown.tree_of(message.text),
        "reasoning": markdown.tree_of(message.reasoning or ""),
        "media": _media(message),
        "note": _CUT_SHORT.get(message.stop_reason or ""),
    }


def _result(message: ToolMessage) -> Item:
    """A JSON object or array is shown as a tree. The page parses it, and so keeps each number's digits."""
    is_json = False
    with suppress(ValueError, RecursionError):  # With `int` for constants, NaN is refused as browsers do.
        is_json = isinstance(json.loads(message.text, parse_constant=int), dict | list)
    result = {"text": message.text, "is_json": is_json, "media": _media(message)}
    return {"progress": "error" if message.status == "error" else "success", "result": result}


def _media(message: BaseMessage) -> list[dict[str, Any]]:
    """Only an image that the message holds is shown. Loading another would tell its host of the reader."""
    parts = () if isinstance(message.content, str) else map(wire.fields_of, message.content)
    return [_attachment(part) for part in parts if part and part.get("url")]


def _attachment(part: Any) -> dict[str, Any]:
    url = part["url"]
    if _HELD_IMAGE.match(url):
        return {"image": url}
    name = part.get("filename") or ("attached" if url.startswith("data:") else url)
    return {"label": markdown.link(url, f"{'Image' if part.get('type') == 'image' else 'File'}: {name}")}
