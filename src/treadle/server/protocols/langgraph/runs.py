"""Starting, following and stopping runs."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response

from treadle.server.protocols.langgraph import shapes
from treadle.server.service import (
    Chunk,
    Ended,
    Gap,
    Result,
    Run,
    RunRequest,
    RunStatus,
    Session,
    dumps,
    off_loop,
)
from treadle.server.service.requests import Offset, PageSize
from treadle.server.web import EVENT_STREAM, HEARTBEAT, CurrentSession, Json, Trickle, read

router = APIRouter()

_RUN = "/threads/{thread_id}/runs/{run_id}"


@router.post("/threads/{thread_id}/runs/stream")
@router.post("/runs/stream")
async def stream(session: CurrentSession, request: Request) -> Response:
    body = await read(request, RunRequest)
    run = await session.runs.start(request.path_params.get("thread_id"), body)
    return _streamed(session, run, None, (), body.on_disconnect == "cancel")


@router.post("/threads/{thread_id}/runs/wait")
@router.post("/runs/wait")
async def wait(session: CurrentSession, request: Request) -> Response:
    body = await read(request, RunRequest)
    if "stream_mode" not in body.model_fields_set:
        body.stream_mode = []
    run = await session.runs.start(request.path_params.get("thread_id"), body)
    return _awaited(session, run, body.on_disconnect == "cancel")


@router.post("/threads/{thread_id}/runs")
@router.post("/runs")
async def create(session: CurrentSession, request: Request) -> Response:
    run = await session.runs.start(request.path_params.get("thread_id"), await read(request, RunRequest))
    return Json(shapes.run(run), headers={"Content-Location": _path(run)})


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
    return Json([shapes.selected(shapes.run(run), select) for run in runs])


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
async def rejoin(
    session: CurrentSession,
    request: Request,
    thread_id: str,
    run_id: str,
    cancel_on_disconnect: bool = False,
    stream_mode: Annotated[list[str] | None, Query()] = None,
) -> Response:
    run = await session.runs.get(thread_id, run_id)
    # JavaScript clients send several modes as one JSON array.
    modes = {mode.strip('[]" ') for given in stream_mode or () for mode in given.split(",")} - {""}
    last = request.headers.get("last-event-id", "")
    after = None if last in ("", "-", "-1") else int(last) if last.isdecimal() and len(last) < 20 else -1
    return _streamed(session, run, after, modes, cancel_on_disconnect)


@router.post(_RUN + "/cancel")
async def cancel(
    session: CurrentSession,
    thread_id: str,
    run_id: str,
    wait: bool = False,
    action: Literal["interrupt"] = "interrupt",
) -> Response:
    await session.runs.cancel(await session.runs.get(thread_id, run_id), wait=wait)
    return Response(status_code=204 if wait else 202)


def _path(run: Run) -> str:
    """Clients put their base URL before it, so it leaves out the prefix of a mount."""
    return _RUN.format(thread_id=quote(run.thread_id, safe=""), run_id=run.run_id)


def _streamed(
    session: Session, run: Run, after: int | None, modes: Collection[str], cancel: bool
) -> Response:
    batches = session.runs.stream(run, after=after or 0, modes=modes)

    async def chunks() -> AsyncGenerator[bytes, None]:
        if after is None:
            opening = {"run_id": run.run_id, "thread_id": run.thread_id, "attempt": max(run.attempts, 1)}
            yield _event("metadata", dumps(opening), 0)
        async for batch in batches:
            yield b"".join(map(_encoded, batch)) or HEARTBEAT

    headers = {"Content-Location": _path(run), "Location": f"{_path(run)}/stream"}
    return Trickle(chunks(), EVENT_STREAM, headers, _canceller(session, run) if cancel else None)


def _encoded(item: Chunk | Gap | Ended) -> bytes:
    if isinstance(item, Chunk):
        return _event("|".join((item.name, *item.namespace)), item.json, item.id)
    if isinstance(item, Gap):
        return _event("gap", dumps({"reason": item.reason}), item.id)
    if item.failure:
        return _event("error", dumps(item.failure))
    return _event("end", dumps({"status": item.status}))


def _event(name: str, json: bytes, id: int | None = None) -> bytes:
    numbered = b"" if id is None else b"id: %d\n" % id
    return b"event: %b\ndata: %b\n%b\n" % (name.encode(), json, numbered)


def _awaited(session: Session, run: Run, cancel: bool) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        async for _ in session.runs.pulses(run):
            yield b"\n"  # JSON may begin with space, and this keeps proxies from giving up.
        yield await off_loop(dumps, _output(await session.runs.result(run)))

    headers = {"Content-Location": _path(run), "Location": f"{_path(run)}/join"}
    return Trickle(chunks(), Json.media_type, headers, _canceller(session, run) if cancel else None)


def _output(result: Result) -> Any:
    return {"__error__": result.failure} if result.failure else result.output


def _canceller(session: Session, run: Run) -> Callable[[], Awaitable[None]]:
    return partial(session.runs.cancel, run, "its client disconnected")
