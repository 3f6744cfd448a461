"""Following all of a thread's runs, in the form of `threads.join_stream`."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from treadle.server.protocols.langgraph import shapes, streams
from treadle.server.service import Ended, InvalidRequestError, NotFoundError, Run, Session, dumps, off_loop
from treadle.server.web import EVENT_STREAM, CurrentSession, Trickle

router = APIRouter()

_MODES = ("run_modes", "lifecycle", "state_update")
_DONE = "done"


@router.get("/threads/{thread_id}/stream")
async def join_thread(
    session: CurrentSession,
    request: Request,
    thread_id: str,
    stream_mode: Annotated[list[str] | None, Query()] = None,
) -> Response:
    """An event's id is its run's, and then its place in that run."""
    modes = streams.names_in(stream_mode) or {"run_modes"}
    for unknown in modes.difference(_MODES):
        raise InvalidRequestError(f"A thread has no stream mode {unknown!r:.40}. It has {', '.join(_MODES)}.")
    last_id = request.headers.get("last-event-id", "")
    last_run, _, place = last_id.partition(":")
    old = [] if last_id else [run.run_id for run in await session.runs.of_thread(thread_id) if run.has_ended]
    runs = await session.runs.watch(thread_id, since=last_run)

    async def chunks() -> AsyncGenerator[bytes, None]:
        async for run in runs:
            if run is None:
                yield b""
            elif run.run_id not in old and (run.run_id, place) != (last_run, _DONE):
                after = streams.number_in(place) if run.run_id == last_run else None
                async for piece in _one_run(session, run, modes, after):
                    yield piece

    return Trickle(
        streams.kept_alive(chunks()), EVENT_STREAM, {"Location": shapes.thread_path(thread_id) + "/stream"}
    )


async def _one_run(session: Session, run: Run, modes: set[str], after: int | None) -> AsyncIterator[bytes]:
    prefix, tells_runs = f"{run.run_id}:", modes != {"state_update"}
    if after is None and tells_runs:
        yield streams.opening(run, f"{prefix}0")
    async for batch in session.runs.stream(run, after=after or 0):
        items = [item for item in batch if not isinstance(item, Ended) or item.failure]
        yield b"".join(streams.encoded(item, prefix) for item in items if "run_modes" in modes)
    if "state_update" in modes:
        try:
            state = await session.threads.state(run.thread_id)
        except NotFoundError:
            return
        yield streams.event(
            "state_update", await off_loop(dumps, shapes.state(state)), None if tells_runs else prefix + _DONE
        )
    if tells_runs:
        yield streams.event("metadata", dumps({"status": "run_done", "run_id": run.run_id}), prefix + _DONE)
