"""OpenAI's chat API, with a graph in place of the model. Each request is one stateless run."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field

from treadle import AIMessage, Event, TokenEvent, ToolStartEvent, UsageEvent
from treadle.server.service import Gap, InvalidRequestError, Result, Run, Session, StoppingError, dumps
from treadle.server.service.requests import Name
from treadle.server.web import EVENT_STREAM, HEARTBEAT, CurrentSession, Json, Protocol, Trickle, read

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


def _error_body(status: int, message: str) -> Any:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


PROTOCOL = Protocol(router, _error_body)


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
    if body.tools or (body.response_format or {}).get("type", "text") != "text":
        raise InvalidRequestError(
            "A graph has its own tools and format. Leave out `tools` and `response_format`."
        )
    reply = _Reply(session, await session.runs.chat(body.model, body.messages))
    if body.stream:
        return Trickle(reply.chunks(bool((body.stream_options or {}).get("include_usage"))), EVENT_STREAM)
    return await reply.whole()


def _model(session: Session, name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(session.graphs.loaded_at), "owned_by": "treadle"}


class _Reply:
    def __init__(self, session: Session, run: Run) -> None:
        self._runs = session.runs
        self._run = run
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        self._speaking: str | None = None
        """The id of the message whose tokens came last."""
        self._tool_nodes: set[tuple[str, ...]] = set()
        self._has_gap = False

    async def whole(self) -> Response:
        try:
            async for _ in self._texts():
                pass
        except StoppingError as error:
            raise HTTPException(503, str(error), _NO_RETRY) from None
        result = await self._runs.result(self._run)
        if result.failure:
            raise HTTPException(500, str(result.failure), _NO_RETRY)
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
        if result.failure or self._has_gap:
            problem = str(result.failure or "The reply was read too slowly, and has gaps.")
            yield _event({"error": {"message": problem, "type": "server_error"}})
            return
        last = self._last_word(result)
        if last.text and (last.id is None or last.id != self._speaking):  # No model streamed it.
            yield self._delta({"content": ("\n\n" if self._speaking else "") + last.text})
        yield self._delta({}, _finish_reason(last))
        if with_usage:
            yield _event(self._envelope("chat.completion.chunk", None, usage=self._usage))
        yield b"data: [DONE]\n\n"

    async def _texts(self) -> AsyncIterator[list[str]]:
        async for batch in self._runs.events(self._run):
            self._has_gap |= any(isinstance(item, Gap) for item in batch)
            texts = [self._hear(item) for item in batch if isinstance(item, Event)]
            yield [] if self._has_gap else list(filter(None, texts))

    def _hear(self, event: Event) -> str:
        """The text that an event adds to the stream. What is said inside a tool is not for the user."""
        match event:
            case ToolStartEvent():
                self._tool_nodes.add(event.path)
            case UsageEvent(usage=usage):
                asked, answered = usage.input_tokens, usage.output_tokens
                for key, count in zip(self._usage, (asked, answered, asked + answered), strict=True):
                    self._usage[key] += count
            case TokenEvent(reasoning=False) if not self._is_in_tool(event.path):
                before, self._speaking = self._speaking, event.message_id
                return ("" if before in (None, self._speaking) else "\n\n") + event.text
        return ""

    def _is_in_tool(self, path: tuple[str, ...]) -> bool:
        return any(path[: len(node)] == node for node in self._tool_nodes)

    def _last_word(self, result: Result) -> AIMessage:
        if not result.paused:
            return result.reply
        questions = "".join(f"\n\n{dumps(question.value).decode()}" for question in result.interrupts)
        return AIMessage(f"This waits for an answer on thread {self._run.thread_id}.{questions}")

    def _delta(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        return _event(
            self._envelope("chat.completion.chunk", {"delta": delta, "finish_reason": finish_reason})
        )

    def _envelope(self, kind: str, choice: dict[str, Any] | None, **more: Any) -> dict[str, Any]:
        run, choices = self._run, [{"index": 0, **choice}] if choice else []
        identity = {"id": f"chatcmpl-{run.run_id}", "created": int(run.created_at), "model": run.graph}
        return {**identity, "object": kind, "choices": choices, **more}


def _event(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % dumps(data)


def _finish_reason(message: AIMessage) -> str:
    return {"length": "length", "refusal": "content_filter"}.get(message.stop_reason or "", "stop")
