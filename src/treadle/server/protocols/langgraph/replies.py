"""A model's reply in the newer protocol: a start, blocks of content that grow in turn, and a finish."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import orjson

from treadle.server.service import wire


class Piece(NamedTuple):
    namespace: Sequence[str]
    data: dict[str, Any]
    node: str


@dataclass(slots=True)
class _Reply:
    namespace: tuple[str, ...]
    node: str
    task_id: str
    index: int = 0
    kind: str = ""
    """What the open block holds: "text" or "reasoning"."""
    texts: list[str] = field(default_factory=list)
    calls: dict[Any, dict[str, str]] = field(default_factory=dict)
    usage: Any = None

    def piece(self, event: str, **data: Any) -> Piece:
        return Piece(self.namespace, {"event": event, **data}, self.node)

    def write(self, kind: str, text: str) -> Iterator[Piece]:
        if kind != self.kind:
            yield from self._close_block()
            self.kind = kind
            yield self.piece("content-block-start", index=self.index, content={"type": kind, kind: ""})
        self.texts.append(text)
        yield self.piece("content-block-delta", index=self.index, delta={"type": f"{kind}-delta", kind: text})

    def note_calls(self, message: dict[str, Any]) -> None:
        whole = [
            {**call, "args": wire.dumps(call["args"]).decode()} for call in message.get("tool_calls") or ()
        ]
        for part in message.get("tool_call_chunks") or whole:
            key = part["id"] if part.get("index") is None else part["index"]
            call = self.calls.setdefault(key, {"id": "", "name": "", "args": ""})
            call |= {name: part[name] for name in ("id", "name") if part.get(name)}
            call["args"] += part.get("args") or ""

    def finish(self) -> Iterator[Piece]:
        yield from self._close_block()
        for index, call in enumerate(self.calls.values(), self.index):
            yield self.piece("content-block-start", index=index, content={"type": "tool_call_chunk", **call})
            try:
                block = {"type": "tool_call", **call, "args": wire.loads(call["args"] or "{}")}
            except orjson.JSONDecodeError:
                block = {"type": "invalid_tool_call", **call, "error": "The arguments are not JSON."}
            yield self.piece("content-block-finish", index=index, content=block)
        yield self.piece("message-finish", **({"usage": self.usage} if self.usage else {}))

    def _close_block(self) -> Iterator[Piece]:
        if self.kind:
            block = {"type": self.kind, self.kind: "".join(self.texts)}
            yield self.piece("content-block-finish", index=self.index, content=block)
            self.index, self.kind, self.texts = self.index + 1, "", []


class Replies:
    """The replies of one run that are being written. Other messages reach clients with the state."""

    def __init__(self) -> None:
        self._open: dict[str | None, _Reply] = {}

    def add(
        self, namespace: Sequence[str], message: dict[str, Any], metadata: dict[str, Any]
    ) -> Iterator[Piece]:
        id, is_whole = message.get("id"), message.get("type") == "ai"
        if not id or not (is_whole or message.get("type") == "AIMessageChunk"):
            return
        if (reply := self._open.get(id)) is None:
            reply = self._open[id] = self._begin(tuple(namespace), metadata)
            yield reply.piece("message-start", role="ai", id=id)
        for kind, text in _texts(message):
            if text:
                yield from reply.write(kind, text)
        reply.note_calls(message)
        reply.usage = message.get("usage_metadata") or reply.usage
        if is_whole or wire.ends_reply(message):
            yield from self._open.pop(id).finish()

    def finish(self, task_id: str | None = None) -> Iterator[Piece]:
        """End the replies of a task that has ended, or of all tasks."""
        for id in [id for id, reply in self._open.items() if task_id in (None, reply.task_id)]:
            yield from self._open.pop(id).finish()

    def _begin(self, namespace: tuple[str, ...], metadata: dict[str, Any]) -> _Reply:
        node, task = metadata["langgraph_node"], metadata["langgraph_checkpoint_ns"].rpartition("|")[2]
        if node == "tools":  # Under this name, clients keep what a tool's own model says out of the chat.
            namespace += (task,)
        # Clients tell replies apart by their namespace and node, so two at once must differ in one.
        taken = {reply.node for reply in self._open.values() if reply.namespace == namespace}
        names = (f"{node}#{number}" if number > 1 else node for number in count(1))
        return _Reply(namespace, next(name for name in names if name not in taken), task.rpartition(":")[2])


def _texts(message: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "reasoning", message.get("reasoning")
    content = message["content"]
    for block in [content] if isinstance(content, str) else content:
        if isinstance(block, str):
            yield "text", block
        elif block.get("type") == "text":
            yield "text", block.get("text")
        elif block.get("type") in ("reasoning", "thinking"):
            yield "reasoning", block.get(block["type"])
