"""Starting, following and stopping runs."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BeforeValidator, Field, RootModel
from pydantic.alias_generators import to_snake

from treadle.errors import TreadleError
from treadle.graph import INTERRUPT
from treadle.server.protocols.langgraph import approvals, shapes, streams
from treadle.server.protocols.langgraph.starting import start
from treadle.server.service import (
    Chunk,
    Ended,
    InvalidRequestError,
    NotFoundError,
    Result,
    Run,
    RunRequest,
    RunStatus,
    Session,
    dumps,
    off_loop,
    validated,
    wire,
)
from treadle.server.service.errors import LACKS_CONTEXT
from treadle.server.service.requests import Body, Name, Offset, PageSize
from treadle.server.web import EVENT_STREAM, CurrentSession, Json, Trickle, read

router = APIRouter()

_RUN = "/threads/{thread_id}/runs/{run_id}"

Action = Literal["interrupt", "rollback"]


def _in_snake_case(run: Any) -> Any:
    """JavaScript clients send a batch's options under the names that their own methods take."""
    return {to_snake(name[:60]): value for name, value in run.items()} if isinstance(run, dict) else run


class BatchedRun(RunRequest):
    thread_id: Name | None = None


class Batch(RootModel[list[BatchedRun]]):
    root: Annotated[list[Annotated[BatchedRun, BeforeValidator(_in_snake_case)]], Field(max_length=1000)]


class RunChoice(Body):
    thread_id: Name | None = None
    run_ids: Annotated[list[Name], Field(max_length=1000)] = Field(default_factory=list)
    status: Literal["pending", "running", "all"] | None = None


class Steer(Body):
    text: str


@router.post("/threads/{thread_id}/steer")
async def steer(session: CurrentSession, request: Request, thread_id: str) -> Response:
    sent = await session.runs.steer(thread_id, (await read(request, Steer)).text)
    return Json({"id": sent.id, "text": sent.text, "running": sent.is_running})


@router.get("/threads/{thread_id}/steer")
async def waiting_steers(session: CurrentSession, thread_id: str) -> Response:
    return Json([{"id": each.id, "text": each.text} for each in await session.runs.waiting_steers(thread_id)])


@router.post("/threads/{thread_id}/runs/stream")
@router.post("/runs/stream")
async def stream(session: CurrentSession, request: Request) -> Response:
    body = await read(request, RunRequest)
    run = await start(session, request.path_params.get("thread_id"), body)
    return _streamed(session, run, None, (), body.on_disconnect == "cancel")


@router.post("/threads/{thread_id}/runs/wait")
@router.post("/runs/wait")
async def wait(session: CurrentSession, request: Request) -> Response:
    body = await read(request, RunRequest)
    if "stream_mode" not in body.model_fields_set:
        body.stream_mode = []
    run = await start(session, request.path_params.get("thread_id"), body)
    return _awaited(session, run, body.on_disconnect == "cancel")


@router.post("/threads/{thread_id}/runs")
@router.post("/runs")
async def create(session: CurrentSession, request: Request) -> Response:
    run = await start(session, request.path_params.get("thread_id"), await read(request, RunRequest))
    return Json(shapes.run(run), headers={"Content-Location": _path(run)})


@router.post("/runs/batch")
async def create_batch(session: CurrentSession, request: Request) -> Response:
    """No run starts unless all pass the checks that need no thread. A later refusal cancels the others."""
    bodies = (await read(request, Batch)).root
    requests = [
        validated(RunRequest, body.model_dump(exclude={"thread_id"}, exclude_unset=True)) for body in bodies
    ]
    for body, each in zip(bodies, requests, strict=True):
        await session.runs.check(body.thread_id, each)
    runs: list[Run] = []
    try:
        for body, each in zip(bodies, requests, strict=True):
            runs.append(await start(session, body.thread_id, each))
    except TreadleError:
        for run in reversed(runs):
            await session.runs.cancel(run, "another run of its batch was refused")
        raise
    return Json([*map(shapes.run, runs)])


@router.get("/threads/{thread_id}/runs")
async def list_runs(
    session: CurrentSession,
    thread_id: str,
    limit: PageSize = 10,
    offset: Offset = 0,
    status: RunStatus | None = None,
    select: Annotated[list[str] | None, Query()] = None,
) -> Response:
    runs = await session.runs.of_thread(thread_id, status, limit, offset)
    return Json([shapes.selected(shapes.run(run), streams.names_in(select)) for run in runs])


@router.get(_RUN)
async def get(session: CurrentSession, thread_id: str, run_id: str) -> Response:
    return Json(shapes.run(await session.runs.get(thread_id, run_id)))


@router.delete(_RUN)
async def delete(session: CurrentSession, thread_id: str, run_id: str) -> Response:
    await session.runs.delete(await session.runs.get(thread_id, run_id))
    return Response(status_code=204)


@router.get(_RUN + "/join")
async def join(
    session: CurrentSession, thread_id: str, run_id: str, cancel_on_disconnect: bool = False
) -> Response:
    return _awaited(session, await session.runs.get(thread_id, run_id), cancel_on_disconnect)


@router.get(_RUN + "/stream")
@router.get("/runs/{run_id}/stream")
async def rejoin(
    session: CurrentSession,
    request: Request,
    run_id: str,
    cancel_on_disconnect: bool = False,
    stream_mode: Annotated[list[str] | None, Query()] = None,
) -> Response:
    run = await session.runs.get(request.path_params.get("thread_id"), run_id)
    last = request.headers.get("last-event-id", "")
    after = None if last in ("", "-", "-1") else streams.number_in(last)
    return _streamed(session, run, after, streams.names_in(stream_mode), cancel_on_disconnect)


@router.post(_RUN + "/cancel")
async def cancel(
    session: CurrentSession,
    thread_id: str,
    run_id: str,
    wait: bool = False,
    action: Action = "interrupt",
    reason: Annotated[str, Query(max_length=500)] = "",
) -> Response:
    await _cancel(session, await session.runs.get(thread_id, run_id), action, reason, wait)
    return Response(status_code=204 if wait else 202)


@router.post("/runs/cancel")
async def cancel_many(session: CurrentSession, request: Request, action: Action = "interrupt") -> Response:
    body = await read(request, RunChoice)
    if not (body.status or body.run_ids):
        raise InvalidRequestError("Say which runs to cancel: give a status, or a thread_id and run_ids.")
    named = [await session.runs.get(body.thread_id, run_id) for run_id in body.run_ids]
    runs = [
        run for run in named or await session.runs.unfinished() if body.thread_id in (None, run.thread_id)
    ]
    # Newest first, so that none of them starts because the one before it has stopped.
    for run in sorted(runs, key=lambda run: -run.created_at):
        if body.status in (None, "all", run.status):
            await _cancel(session, run, action)
    return Response(status_code=204)


async def _cancel(session: Session, run: Run, action: Action, reason: str = "", wait: bool = False) -> None:
    if action == "rollback":
        await session.runs.roll_back(run, wait=wait)
    else:
        await session.runs.cancel(run, f"cancelled by a client{reason and ': '}{reason}", wait=wait)


def _path(run: Run) -> str:
    return f"{shapes.thread_path(run.thread_id)}/runs/{run.run_id}"


def _streamed(
    session: Session, run: Run, after: int | None, modes: Collection[str], cancel: bool
) -> Response:
    batches = session.runs.stream(run, after=after or 0, modes=modes)

    async def chunks() -> AsyncGenerator[bytes, None]:
        if after is None:
            yield streams.opening(run, 0)
        async for batch in batches:
            if batch and _refused_an_answer(batch[-1]) and "values" in (modes or run.request.stream_mode):
                batch[-1:-1] = await _open_questions(session, run)
            yield b"".join(map(streams.encoded, batch))

    headers = {"Content-Location": _path(run), "Location": f"{_path(run)}/stream"}
    return Trickle(
        streams.kept_alive(chunks()), EVENT_STREAM, headers, _canceller(session, run) if cancel else None
    )


def _refused_an_answer(item: object) -> bool:
    if not isinstance(item, Ended) or item.failure is None:
        return False
    return item.failure.error == "AnswerError" or item.failure.message.startswith(LACKS_CONTEXT)


async def _open_questions(session: Session, run: Run) -> list[Chunk]:
    """A UI has put its question away on answering it, and must be told that it is still open."""
    with suppress(NotFoundError):
        state = await session.threads.state(run.thread_id)
        if state.interrupts:
            values = {**(wire.fields_of(state.values) or {}), INTERRUPT: state.interrupts}
            return [Chunk("values", (), await off_loop(dumps, values))]
    return []


def _awaited(session: Session, run: Run, cancel: bool) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        async for _ in session.runs.pulses(run):
            yield b"\n"  # JSON may begin with space, and this keeps proxies from giving up.
        yield await off_loop(dumps, _output(await session.runs.result(run)))

    headers = {"Content-Location": _path(run), "Location": f"{_path(run)}/join"}
    return Trickle(chunks(), Json.media_type, headers, _canceller(session, run) if cancel else None)


def _output(result: Result) -> Any:
    return {"__error__": result.failure} if result.failure else approvals.in_output(result.output)


def _canceller(session: Session, run: Run) -> Callable[[], Awaitable[None]]:
    return partial(session.runs.cancel, run, "its client disconnected")
