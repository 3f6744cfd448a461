"""OpenAI's chat API, with a graph in place of the model. Each request is one stateless run."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Literal

import orjson
from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel, Field

from treadle.errors import InvalidUpdateError
from treadle.messages import AIMessage, to_message
from treadle.server.protocols.langgraph.assistants import LOADED_AT
from treadle.server.service import wire
from treadle.server.service.catalog import has_messages
from treadle.server.service.requests import Name, RunRequest, read
from treadle.server.service.service import CutOff, Service
from treadle.server.service.tables.runs import Run
from treadle.server.service.wire import Json
from treadle.server.web.responses import EVENT_STREAM, HEARTBEAT, Caller, Trickle

router = APIRouter(prefix="/v1")

_NO_RETRY = {"x-should-retry": "false"}  # The client would repeat the run, and the tools that it called.


class ChatRequest(BaseModel):
    """Sampling settings are the graph's business, and are ignored."""

    model: Name
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    tools: list[Any] | None = None
    response_format: dict[str, Any] | None = None


@router.get("/models")
async def list_models(caller: Caller) -> Response:
    graphs = caller.service.catalog.graphs
    return Json({"object": "list", "data": [_model(name) for name in graphs if has_messages(graphs[name])]})


@router.get("/models/{name}")
async def get_model(caller: Caller, name: str) -> Response:
    _check_chats(caller.service, name)
    return Json(_model(name))


@router.post("/chat/completions")
async def complete(caller: Caller) -> Response:
    body, service = await read(caller.request, ChatRequest), caller.service
    _check_chats(service, body.model)
    if body.tools or (body.response_format or {}).get("type", "text") != "text":
        raise HTTPException(
            422, "A graph has its own tools and format. Leave out `tools` and `response_format`."
        )
    request = RunRequest(assistant_id=body.model, input={"messages": body.messages}, stream_mode=["treadle"])
    reply = _Reply(service, await service.submit(None, caller.owner, request))
    if body.stream:
        return Trickle(reply.chunks(bool((body.stream_options or {}).get("include_usage"))), EVENT_STREAM)
    return await reply.whole()


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(LOADED_AT), "owned_by": "treadle"}


def _check_chats(service: Service, name: str) -> None:
    if not has_messages(service.catalog.graph(name)):
        raise HTTPException(
            422, f"Graph {name!r} takes no `messages`, so it cannot chat. Use POST /runs/wait."
        )


class _Reply:
    def __init__(self, service: Service, run: Run) -> None:
        self._service = service
        self._run = run
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        self._speaking: str | None = None
        """The id of the message whose tokens came last."""
        self._tool_nodes: set[tuple[str, ...]] = set()
        self._has_gap = False

    async def whole(self) -> Response:
        async for _ in self._texts():
            pass
        try:
            run = await self._service.ended(self._run)
        except CutOff:
            raise HTTPException(
                503, "The server is stopping. The run goes on when it is back.", _NO_RETRY
            ) from None
        if "error" in run.ending:
            raise HTTPException(500, _failure(run), _NO_RETRY)
        last = self._last_word(run)
        choice = {
            "message": {"role": "assistant", "content": last.text},
            "finish_reason": _finish_reason(last),
        }
        return Json(self._envelope("chat.completion", choice, usage=self._usage))

    async def chunks(self, with_usage: bool) -> AsyncGenerator[bytes, None]:
        yield self._delta({"role": "assistant", "content": ""})
        async for texts in self._texts():
            yield b"".join(self._delta({"content": text}) for text in texts) or HEARTBEAT
        run = await self._service.ended(self._run)
        if "error" in run.ending or self._has_gap:
            problem = (
                _failure(run) if "error" in run.ending else "The reply was read too slowly, and has gaps."
            )
            yield _event({"error": {"message": problem, "type": "server_error"}})
            return
        last = self._last_word(run)
        if last.text and (last.id is None or last.id != self._speaking):  # No model streamed it.
            yield self._delta({"content": ("\n\n" if self._speaking else "") + last.text})
        yield self._delta({}, _finish_reason(last))
        if with_usage:
            yield _event(self._envelope("chat.completion.chunk", None, usage=self._usage))
        yield b"data: [DONE]\n\n"

    async def _texts(self) -> AsyncIterator[list[str]]:
        async for batch in self._service.runner.follow(self._run, 0):
            self._has_gap |= any(part.event == "gap" for part in batch)
            events = (orjson.loads(part.data) for part in batch if part.event == "treadle")
            yield [] if self._has_gap else list(filter(None, map(self._hear, events)))

    def _hear(self, event: dict[str, Any]) -> str:
        """The text that an event adds to the stream. What is said inside a tool is not for the user."""
        path = tuple(event["path"])
        if event["type"] == "tool_start":
            self._tool_nodes.add(path)
        elif event["type"] == "usage":
            asked, answered = event["usage"]["input_tokens"], event["usage"]["output_tokens"]
            for key, count in zip(self._usage, (asked, answered, asked + answered), strict=True):
                self._usage[key] += count
        elif event["type"] == "token" and not event["reasoning"] and not self._is_in_tool(path):
            before, self._speaking = self._speaking, event["message_id"]
            return ("" if before in (None, self._speaking) else "\n\n") + str(event["text"])
        return ""

    def _is_in_tool(self, path: tuple[str, ...]) -> bool:
        return any(path[: len(node)] == node for node in self._tool_nodes)

    def _last_word(self, run: Run) -> AIMessage:
        if run.ending.get("paused"):
            questions = "".join(f"\n\n{wire.dumps(q['value']).decode()}" for q in run.ending["interrupts"])
            return AIMessage(f"This waits for an answer on thread {run.thread_id}.{questions}")
        output = run.ending.get("output")
        messages = output.get("messages") if isinstance(output, dict) else None
        try:
            last = to_message(messages[-1]) if isinstance(messages, list) and messages else None
        except InvalidUpdateError:
            last = None
        if last is None or last.type in ("human", "system"):
            return AIMessage("")
        return last if isinstance(last, AIMessage) else AIMessage(last.text)

    def _delta(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        return _event(
            self._envelope("chat.completion.chunk", {"delta": delta, "finish_reason": finish_reason})
        )

    def _envelope(self, kind: str, choice: dict[str, Any] | None, **more: Any) -> dict[str, Any]:
        run, choices = self._run, [{"index": 0, **choice}] if choice else []
        identity = {"id": f"chatcmpl-{run.run_id}", "created": int(run.created_at), "model": run.graph}
        return {**identity, "object": kind, "choices": choices, **more}


def _event(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % wire.dumps(data)


def _failure(run: Run) -> str:
    return "{error}: {message}".format_map(run.ending["error"])


def _finish_reason(message: AIMessage) -> str:
    return {"length": "length", "refusal": "content_filter"}.get(message.stop_reason or "", "stop")
