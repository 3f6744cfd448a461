"""OpenAI's chat API, with a graph in place of the model. Each request is one stateless run."""

from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from hashlib import sha256
from typing import Annotated, Any, Literal
from weakref import WeakValueDictionary

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field

from treadle import AIMessage, Event, TokenEvent, UsageEvent
from treadle.server.service import Gap, InvalidRequestError, Result, Run, Session, Tools
from treadle.server.service.questions import why_it_waits
from treadle.server.service.requests import Name
from treadle.server.web import (
    EVENT_STREAM,
    HEARTBEAT,
    CurrentSession,
    Json,
    Protocol,
    Trickle,
    read,
    server_event,
    while_connected,
)

router = APIRouter(prefix="/v1")

# OpenAI's clients send a failed request again, which would repeat the run and all its effects.
_NO_RETRY = {"x-should-retry": "false"}
_CANCELLED = "The run was cancelled."

_HUNG_UP = "its client hung up"

_RETRY_SECONDS = 600
_replies: "WeakValueDictionary[str, _Reply]" = WeakValueDictionary()
"""Those that a client waits for in this process, by their runs' ids."""


class ChatRequest(BaseModel):
    """Sampling settings and tools are the graph's business, and are ignored."""

    model: Name
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    tool_choice: Any = None
    response_format: dict[str, Any] | None = None


def _error_body(status: int, message: str) -> Any:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


PROTOCOL = Protocol(router, _error_body, exposed_headers=tuple(_NO_RETRY))


@router.get("/models")
async def list_models(session: CurrentSession) -> Response:
    names = filter(session.graphs.chats, session.graphs.names)
    return Json({"object": "list", "data": [_model(session, name) for name in names]})


@router.get("/models/{name}")
async def get_model(session: CurrentSession, name: str) -> Response:
    session.graphs.check_chats(name)
    return Json(_model(session, name))


@router.post("/chat/completions")
async def complete(session: CurrentSession, request: Request) -> Response:
    body = await read(request, ChatRequest)
    session.graphs.check_chats(body.model)
    if body.tool_choice not in (None, "auto", "none"):
        raise InvalidRequestError("A graph calls only its own tools. Leave out `tool_choice`.")
    if (body.response_format or {}).get("type", "text") != "text":
        raise InvalidRequestError("A graph has its own format. Leave out `response_format`.")
    digest = sha256(await request.body()).hexdigest()
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    run = await _first_try(session, digest) if is_retry else None
    if run is None:
        has_system = any(message.get("role") in ("system", "developer") for message in body.messages)
        front_end = {"joins_system_messages": True} if has_system else None
        options = {"front_end": front_end, "metadata": {"request_digest": digest}}
        run = await session.runs.chat(body.model, body.messages, None, **options)
    # Nobody can join this run again, so it must not go on spending for a client that has left.
    reply, stop = _Reply(session, run), partial(session.runs.cancel, run, _HUNG_UP)
    _replies[run.run_id] = reply
    if body.stream:
        chunks = reply.chunks(bool((body.stream_options or {}).get("include_usage")))
        return Trickle(chunks, EVENT_STREAM, on_disconnect=stop)
    request.state.failure_headers = _NO_RETRY
    return await while_connected(request, reply.whole(), stop)


async def _first_try(session: Session, digest: str) -> Run | None:
    """The run of a request that OpenAI's SDK is sending again, if the first try's connection broke.

    No request has an id, so a run with the same body may be another's. One that was answered in good order,
    or that someone still waits for here, is taken for that.
    """
    run = await session.runs.latest_labelled(digest, _RETRY_SECONDS)
    if run is not None and run.cancel_reason == _HUNG_UP:
        problem = (
            "The client gave up waiting for this request, so its run was cancelled, and may have had "
            "effects. Raise the client's timeout, or stream the reply."
        )
        raise HTTPException(409, problem, _NO_RETRY)
    is_orphan = run is not None and run.run_id not in _replies and (not run.has_ended or run.epoch > 1)
    return run if is_orphan else None


def _model(session: Session, name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(session.graphs.loaded_at), "owned_by": "treadle"}


class _Reply:
    def __init__(self, session: Session, run: Run) -> None:
        self._runs = session.runs
        self._run = run
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        self._speaking: str | None = None
        """The id of the message whose tokens came last."""
        self._tools = Tools()
        self._has_gap = False

    async def whole(self) -> Response:
        async for _ in self._texts():
            pass
        result = await self._runs.result(self._run)
        if result.status != "success" or result.failure:
            raise HTTPException(500, str(result.failure or _CANCELLED))
        last = self._last_word(result)
        choice = {
            "message": {"role": "assistant", "content": last.text},
            "finish_reason": _finish_reason(last),
        }
        return Json(self._envelope("chat.completion", choice, usage=self._usage))

    async def chunks(self, with_usage: bool) -> AsyncGenerator[bytes, None]:
        yield self._delta({"role": "assistant", "content": ""})
        async for texts in self._texts():
            yield b"".join(self._delta({"content": text}) for text in texts) or HEARTBEAT
        result = await self._runs.result(self._run)
        if result.status != "success" or result.failure or self._has_gap:
            gaps = "The reply was read too slowly, and has gaps."
            problem = str(result.failure or (gaps if result.status == "success" else _CANCELLED))
            yield server_event({"error": {"message": problem, "type": "server_error"}})
            return
        last = self._last_word(result)
        if last.text and (last.id is None or last.id != self._speaking):  # No model streamed it.
            yield self._delta({"content": ("\n\n" if self._speaking else "") + last.text})
        yield self._delta({}, _finish_reason(last))
        if with_usage:
            yield server_event(self._envelope("chat.completion.chunk", None, usage=self._usage))
        yield b"data: [DONE]\n\n"

    async def _texts(self) -> AsyncIterator[list[str]]:
        async for batch in self._runs.events(self._run):
            self._has_gap |= any(isinstance(item, Gap) for item in batch)
            texts = [self._hear(item) for item in batch if isinstance(item, Event)]
            yield [] if self._has_gap else list(filter(None, texts))

    def _hear(self, event: Event) -> str:
        """The text that an event adds to the stream. What is said inside a tool is not for the user."""
        is_in_tool = self._tools.enclose(event)
        match event:
            case UsageEvent(usage=usage):
                asked, answered = usage.input_tokens, usage.output_tokens
                for key, count in zip(self._usage, (asked, answered, asked + answered), strict=True):
                    self._usage[key] += count
            case TokenEvent(reasoning=False) if not is_in_tool:
                before, self._speaking = self._speaking, event.message_id
                return ("" if before in (None, self._speaking) else "\n\n") + event.text
        return ""

    def _last_word(self, result: Result) -> AIMessage:
        if not result.paused:
            return result.reply
        return AIMessage(why_it_waits(self._run.thread_id, result.interrupts))

    def _delta(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        return server_event(
            self._envelope("chat.completion.chunk", {"delta": delta, "finish_reason": finish_reason})
        )

    def _envelope(self, kind: str, choice: dict[str, Any] | None, **more: Any) -> dict[str, Any]:
        run, choices = self._run, [{"index": 0, **choice}] if choice else []
        identity = {"id": f"chatcmpl-{run.run_id}", "created": int(run.created_at), "model": run.graph}
        return {**identity, "object": kind, "choices": choices, **more}


def _finish_reason(message: AIMessage) -> str:
    return {"length": "length", "refusal": "content_filter"}.get(message.stop_reason or "", "stop")
