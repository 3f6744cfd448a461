"""The newer protocol of `@langchain/react` and `threads.stream`: commands to a thread, and its events.

A client posts a command, and hears what comes of it on streams that it keeps open across runs. The server
keeps nothing for a stream, so any server of a fleet can answer any request.
"""

from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from treadle.server.protocols.langgraph import channels, streams
from treadle.server.protocols.langgraph.starting import start
from treadle.server.service import ConflictError, Run, RunRequest, Session, validated
from treadle.server.service.requests import Body, Name
from treadle.server.web import EVENT_STREAM, CurrentSession, Json, Trickle, read

router = APIRouter(prefix="/threads/{thread_id}")


class ThreadCommand(Body):
    id: int
    method: str
    params: dict[str, Any] = Field(default_factory=dict)


class Answer(Body):
    ignored = ("namespace", "strict_resume")

    interrupt_id: Name = ""
    response: Any = None


class Answers(Answer):
    responses: list[Answer] = Field(default_factory=list)
    update: Any = None
    goto: Any = None
    config: Any = None
    metadata: Any = None


@router.post("/commands")
async def command(session: CurrentSession, request: Request, thread_id: str) -> Response:
    body = await read(request, ThreadCommand)
    if body.method == "run.start":
        run = await _start(session, thread_id, body.params)
    elif body.method == "input.respond":
        run = await _respond(session, thread_id, validated(Answers, body.params))
    else:
        message = f"Treadle takes run.start and input.respond, not {body.method!r:.60}. Use the REST routes."
        return Json({"type": "error", "id": body.id, "error": "not_supported", "message": message})
    meta = {"applied_through_seq": channels.first_seq(run) - 1}
    return Json({"type": "success", "id": body.id, "result": {"run_id": run.run_id}, "meta": meta})


@router.post("/stream/events")
async def events(session: CurrentSession, request: Request, thread_id: str) -> Response:
    subscription = await read(request, channels.Subscription)
    runs = await session.runs.watch(thread_id)

    async def chunks() -> AsyncGenerator[bytes, None]:
        subscriber = channels.Subscriber(session, subscription)
        async for run in runs:
            if run is None:
                yield b""
                continue
            async for piece in subscriber.follow(run):
                yield piece

    return Trickle(streams.kept_alive(chunks()), EVENT_STREAM)


async def _start(session: Session, thread_id: str, params: dict[str, Any]) -> Run:
    """These clients take it that a new message stops the reply which is under way."""
    given = {name: value for name, value in params.items() if name != "multitaskStrategy"}
    strategy = params.get("multitask_strategy") or params.get("multitaskStrategy") or "interrupt"
    request = {**given, "multitask_strategy": strategy, "if_not_exists": "create", **channels.RUN_OPTIONS}
    return await start(session, thread_id, validated(RunRequest, request))


async def _respond(session: Session, thread_id: str, answers: Answers) -> Run:
    assistant_id = await session.threads.assistant_id(thread_id)
    if assistant_id is None:
        raise ConflictError("Nothing has run on this thread, so nothing waits for an answer.")
    command = {"update": answers.update, "goto": answers.goto}
    if answers.responses or answers.response is not None or not answers.goto:
        command["resume"] = {each.interrupt_id: each.response for each in answers.responses or [answers]}
    request = {
        "assistant_id": assistant_id,
        "command": command,
        "config": answers.config,
        "metadata": answers.metadata,
    }
    return await start(session, thread_id, validated(RunRequest, {**request, **channels.RUN_OPTIONS}))
