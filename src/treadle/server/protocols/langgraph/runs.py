"""Starting, following and stopping runs."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Response

from treadle.server.service import wire
from treadle.server.service.requests import Offset, PageSize, RunRequest, read
from treadle.server.service.service import Service
from treadle.server.service.tables.runs import Run, RunStatus
from treadle.server.service.tables.sql import off_loop
from treadle.server.service.wire import Json
from treadle.server.web.responses import EVENT_STREAM, HEARTBEAT, Caller, Trickle

router = APIRouter()

_RUN = "/threads/{thread_id}/runs/{run_id}"


@router.post("/threads/{thread_id}/runs/stream")
@router.post("/runs/stream")
async def stream(caller: Caller) -> Response:
    run = await _submit(caller, await read(caller.request, RunRequest))
    return _streamed(
        caller.service, run, None, run.request.stream_mode, run.request.on_disconnect == "cancel"
    )


@router.post("/threads/{thread_id}/runs/wait")
@router.post("/runs/wait")
async def wait(caller: Caller) -> Response:
    request = await read(caller.request, RunRequest)
    if "stream_mode" not in request.model_fields_set:
        request.stream_mode = []
    run = await _submit(caller, request)
    return _awaited(caller.service, run, request.on_disconnect == "cancel")


@router.post("/threads/{thread_id}/runs")
@router.post("/runs")
async def create(caller: Caller) -> Response:
    run = await _submit(caller, await read(caller.request, RunRequest))
    return Json(run.to_wire(), headers={"Content-Location": _path(run)})


@router.get("/threads/{thread_id}/runs")
async def list_runs(
    caller: Caller,
    thread_id: str,
    limit: PageSize = 10,
    offset: Offset = 0,
    status: RunStatus | None = None,
    select: Annotated[list[str] | None, Query()] = None,
) -> Response:
    service = caller.service
    await off_loop(service.threads.find, thread_id, caller.owner)
    runs = await off_loop(service.runs.of_thread, thread_id, status, limit, offset)
    return Json([wire.selected(run.to_wire(), select) for run in runs])


@router.get(_RUN)
async def get(caller: Caller) -> Response:
    return Json((await _find(caller)).to_wire())


@router.delete(_RUN)
async def delete(caller: Caller) -> Response:
    run = await _find(caller)
    if not run.has_ended:
        raise HTTPException(409, "The run has not ended. Cancel it first.")
    await off_loop(caller.service.runs.delete, run.run_id)
    return Response(status_code=204)


@router.get(_RUN + "/join")
async def join(caller: Caller, cancel_on_disconnect: bool = False) -> Response:
    return _awaited(caller.service, await _find(caller), cancel_on_disconnect)


@router.get(_RUN + "/stream")
async def rejoin(
    caller: Caller,
    cancel_on_disconnect: bool = False,
    stream_mode: Annotated[list[str] | None, Query()] = None,
) -> Response:
    run = await _find(caller)
    # JavaScript clients send several modes as one JSON array.
    modes = {mode.strip('[]" ') for given in stream_mode or () for mode in given.split(",")} - {""}
    if missing := modes.difference(run.request.stream_mode):
        raise HTTPException(
            422,
            f"The run streams {run.request.stream_mode}, not {min(missing)!r:.40}. Ask for it at the start.",
        )
    last = caller.request.headers.get("last-event-id", "")
    after = None if last in ("", "-", "-1") else int(last) if last.isdecimal() and len(last) < 20 else -1
    return _streamed(caller.service, run, after, modes or run.request.stream_mode, cancel_on_disconnect)


@router.post(_RUN + "/cancel")
async def cancel(caller: Caller, wait: bool = False, action: Literal["interrupt"] = "interrupt") -> Response:
    run = await _find(caller)
    await caller.service.cancel(run, "cancelled by a client")
    if wait:
        await caller.service.wait(run)
    return Response(status_code=204 if wait else 202)


async def _submit(caller: Caller, request: RunRequest) -> Run:
    return await caller.service.submit(caller.request.path_params.get("thread_id"), caller.owner, request)


async def _find(caller: Caller) -> Run:
    path = caller.request.path_params
    return await off_loop(caller.service.find_run, path["thread_id"], path["run_id"], caller.owner)


def _path(run: Run) -> str:
    """Clients put their base URL before it, so it leaves out the prefix of a mount."""
    return _RUN.format(thread_id=quote(run.thread_id, safe=""), run_id=run.run_id)


def _streamed(
    service: Service, run: Run, after: int | None, modes: Collection[str], cancel: bool
) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        async for batch in service.stream(run, after, modes):
            yield b"".join(part.encode() for part in batch) or HEARTBEAT

    headers = {"Content-Location": _path(run), "Location": f"{_path(run)}/stream"}
    return Trickle(chunks(), EVENT_STREAM, headers, _canceller(service, run) if cancel else None)


def _awaited(service: Service, run: Run, cancel: bool) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        async for batch in service.runner.follow(run, 0):
            if not batch:
                yield b"\n"  # JSON may begin with space, and this keeps proxies from giving up.
        ended = await service.ended(run)
        yield await off_loop(lambda: wire.dumps(service.output(ended)))

    headers = {"Content-Location": _path(run), "Location": f"{_path(run)}/join"}
    return Trickle(chunks(), Json.media_type, headers, _canceller(service, run) if cancel else None)


def _canceller(service: Service, run: Run) -> Callable[[], Awaitable[None]]:
    return partial(service.cancel, run, "its client disconnected")
