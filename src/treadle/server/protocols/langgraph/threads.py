"""Threads, their states and their histories."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from treadle.errors import TreadleError
from treadle.graph import START
from treadle.server.protocols.langgraph import shapes, streams
from treadle.server.service import InvalidRequestError, NotFoundError, Session, validated
from treadle.server.service.requests import (
    Body,
    HistoryQuery,
    Name,
    StateQuery,
    StateUpdate,
    ThreadCreate,
    ThreadPatch,
    ThreadSearch,
)
from treadle.server.web import CurrentSession, Json, json_array, large_json, read

router = APIRouter(prefix="/threads")


class Superstep(Body):
    updates: Annotated[list[StateUpdate], Field(min_length=1, max_length=1)]


class Creation(ThreadCreate):
    supersteps: Annotated[list[Superstep], Field(max_length=1000)] = Field(default_factory=list)


class Search(ThreadSearch):
    extract: Annotated[dict[str, Name], Field(max_length=10)] = Field(default_factory=dict)


class Pruning(Body):
    thread_ids: Annotated[list[Name], Field(max_length=1000)]
    strategy: Literal["delete", "keep_latest"] = "delete"


@router.post("")
async def create(session: CurrentSession, request: Request) -> Response:
    body = await read(request, Creation)
    if body.supersteps and body.if_exists != "raise":
        raise InvalidRequestError("supersteps are for a new thread, so leave out if_exists.")
    thread_id = await session.threads.create(body)
    try:
        for step in body.supersteps:
            [edit] = step.updates
            edit.as_node = START if edit.as_node == "__input__" else edit.as_node
            await session.threads.update_state(thread_id, edit)
    except TreadleError:
        await session.threads.delete(thread_id)
        raise
    return await get(session, thread_id)


@router.post("/search")
async def search(session: CurrentSession, request: Request) -> Response:
    body = await read(request, Search)
    names = [*body.select, *body.extract.values()]
    with_state = not body.select or any(name.startswith(("values", "interrupts")) for name in names)

    def shown(thread: dict[str, Any]) -> dict[str, Any]:
        picked = {alias: shapes.extracted(thread, path) for alias, path in body.extract.items()}
        return shapes.selected(thread, body.select) | ({"extracted": picked} if picked else {})

    found = await session.threads.search(body)
    if not with_state:
        return await large_json([shown(shapes.thread(thread)) for thread in found])
    return await json_array(
        shown(shapes.thread(thread)) async for thread in session.threads.with_states(found)
    )


@router.post("/prune")
async def prune(session: CurrentSession, request: Request) -> Response:
    body, pruned = await read(request, Pruning), 0
    for thread_id in dict.fromkeys(body.thread_ids):
        with suppress(NotFoundError):
            await (session.threads.delete if body.strategy == "delete" else session.threads.prune)(thread_id)
            pruned += 1
    return Json({"pruned_count": pruned})


@router.post("/count")
async def count(session: CurrentSession, request: Request) -> Response:
    return Json(await session.threads.count(await read(request, ThreadSearch)))


@router.get("/{thread_id}")
async def get(
    session: CurrentSession, thread_id: str, include: Annotated[list[str] | None, Query()] = None
) -> Response:
    thread = shapes.thread(await session.threads.get(thread_id))
    if "ttl" in streams.names_in(include):
        ttl = await session.threads.ttl(thread_id)
        thread["ttl"] = ttl and {"strategy": ttl.strategy, "ttl_minutes": ttl.ttl}
    return await large_json(thread)


@router.post("/{thread_id}/copy")
async def copy(session: CurrentSession, thread_id: str) -> Response:
    return await get(session, await session.threads.copy(thread_id))


@router.patch("/{thread_id}")
@router.patch("/{thread_id}/state")
async def patch(session: CurrentSession, request: Request, thread_id: str) -> Response:
    body = await read(request, ThreadPatch)
    await session.threads.add_metadata(thread_id, body.metadata)
    if body.ttl:
        await session.threads.set_ttl(thread_id, body.ttl)
    if request.headers.get("prefer") == "return=minimal":
        return Response(status_code=204)
    return await get(session, thread_id)


@router.delete("/{thread_id}")
async def delete(session: CurrentSession, thread_id: str) -> Response:
    await session.threads.delete(thread_id)
    return Response(status_code=204)


@router.get("/{thread_id}/state")
@router.get("/{thread_id}/state/{checkpoint_id}")
async def get_state(
    session: CurrentSession,
    thread_id: str,
    checkpoint_id: str | None = None,
    subgraphs: bool = False,
    select: Annotated[list[str] | None, Query()] = None,
) -> Response:
    query = validated(StateQuery, {"checkpoint_id": checkpoint_id, "subgraphs": subgraphs, "select": select})
    return await _state(session, thread_id, query)


@router.post("/{thread_id}/state/checkpoint")
async def get_state_at(session: CurrentSession, request: Request, thread_id: str) -> Response:
    return await _state(session, thread_id, await read(request, StateQuery))


@router.post("/{thread_id}/state")
async def update_state(session: CurrentSession, request: Request, thread_id: str) -> Response:
    stored = await session.threads.update_state(thread_id, await read(request, StateUpdate))
    checkpoint = shapes.checkpoint(stored)
    return Json({"checkpoint": checkpoint, "configurable": checkpoint})


@router.post("/{thread_id}/history")
async def history(session: CurrentSession, request: Request, thread_id: str) -> Response:
    return await _history(session, thread_id, await read(request, HistoryQuery))


@router.get("/{thread_id}/history")
async def history_by_query(session: CurrentSession, request: Request, thread_id: str) -> Response:
    return await _history(session, thread_id, validated(HistoryQuery, dict(request.query_params)))


async def _state(session: Session, thread_id: str, query: StateQuery) -> Response:
    state = await session.threads.state(thread_id, query)
    return await large_json(shapes.selected(shapes.state(state), query.select))


async def _history(session: Session, thread_id: str, query: HistoryQuery) -> Response:
    states = session.threads.history(thread_id, query)
    return await json_array(shapes.selected(shapes.state(state), query.select) async for state in states)
