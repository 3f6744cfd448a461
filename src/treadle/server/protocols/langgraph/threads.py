"""Threads, their states and their histories."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from treadle.server.protocols.langgraph import shapes
from treadle.server.service import Session, validated
from treadle.server.service.requests import (
    HistoryQuery,
    StateQuery,
    StateUpdate,
    ThreadCreate,
    ThreadPatch,
    ThreadSearch,
)
from treadle.server.web import CurrentSession, Json, json_array, large_json, read

router = APIRouter(prefix="/threads")


@router.post("")
async def create(session: CurrentSession, request: Request) -> Response:
    return await get(session, await session.threads.create(await read(request, ThreadCreate)))


@router.post("/search")
async def search(session: CurrentSession, request: Request) -> Response:
    body = await read(request, ThreadSearch)
    found = await session.threads.search(body)
    if body.select and not any(name.startswith(("values", "interrupts")) for name in body.select):
        return await large_json([shapes.selected(shapes.thread(thread), body.select) for thread in found])
    threads = session.threads.with_states(found)
    return await json_array(shapes.selected(shapes.thread(thread), body.select) async for thread in threads)


@router.post("/count")
async def count(session: CurrentSession, request: Request) -> Response:
    return Json(await session.threads.count(await read(request, ThreadSearch)))


@router.get("/{thread_id}")
async def get(session: CurrentSession, thread_id: str) -> Response:
    return await large_json(shapes.thread(await session.threads.get(thread_id)))


@router.patch("/{thread_id}")
async def patch(session: CurrentSession, request: Request, thread_id: str) -> Response:
    await session.threads.add_metadata(thread_id, (await read(request, ThreadPatch)).metadata)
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
