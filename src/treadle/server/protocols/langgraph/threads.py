"""Threads, their states and their histories."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any
from uuid import uuid4

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BeforeValidator, Field, ValidationError

from treadle.engine.thread import snapshots
from treadle.errors import InvalidUpdateError, StorageError
from treadle.server.service import wire
from treadle.server.service.requests import (
    AtCheckpoint,
    CheckpointRef,
    Filter,
    PageSize,
    ThreadCreate,
    ThreadPatch,
    ThreadSearch,
    describe,
    read,
    validated,
)
from treadle.server.service.service import Service
from treadle.server.service.tables.runs import thread_is_busy
from treadle.server.service.tables.sql import off_loop
from treadle.server.service.tables.threads import NOBODY, Thread
from treadle.server.service.threads import config_of
from treadle.server.service.wire import Json
from treadle.server.web.responses import Caller

router = APIRouter(prefix="/threads")


def _reference(given: Any) -> Any:
    """Clients name a checkpoint by its id, by a reference, or by a config."""
    if isinstance(given, dict):
        return given.get("configurable", given)
    return {"checkpoint_id": given}


class StateQuery(AtCheckpoint):
    subgraphs: bool = False
    select: list[str] = Field(default_factory=list)


class StateUpdate(AtCheckpoint):
    values: Any = None
    as_node: str | None = None


class HistoryQuery(AtCheckpoint):
    limit: PageSize = 10
    before: Annotated[CheckpointRef, BeforeValidator(_reference)] = CheckpointRef()
    metadata: Filter = Field(default_factory=dict)
    select: list[str] = Field(default_factory=list)


@router.post("")
async def create(caller: Caller) -> Response:
    body, threads = await read(caller.request, ThreadCreate), caller.service.threads
    thread_id = body.thread_id or str(uuid4())
    if (
        not await off_loop(threads.create, thread_id, caller.owner, body.metadata)
        and body.if_exists == "raise"
    ):
        raise HTTPException(409, f"The thread id {thread_id!r} is taken. Choose another, or leave it out.")
    return await get(caller, thread_id)


@router.post("/search")
async def search(caller: Caller) -> Response:
    body, service = await read(caller.request, ThreadSearch), caller.service
    found = await off_loop(service.threads.search, caller.owner, body)
    return await off_loop(lambda: Json([_shown(service, thread, body.select) for thread in found]))


@router.post("/count")
async def count(caller: Caller) -> Response:
    body = await read(caller.request, ThreadSearch)
    return Json(await off_loop(caller.service.threads.count, caller.owner, body))


@router.get("/{thread_id}")
async def get(caller: Caller, thread_id: str) -> Response:
    service = caller.service
    return await off_loop(lambda: Json(_shown(service, service.threads.current(thread_id, caller.owner), [])))


@router.patch("/{thread_id}")
async def patch(caller: Caller, thread_id: str) -> Response:
    body, thread = await read(caller.request, ThreadPatch), await _find(caller, thread_id)
    validated(ThreadPatch, {"metadata": thread.own_metadata | body.metadata})
    await off_loop(caller.service.threads.table.add_metadata, thread_id, body.metadata)
    if caller.request.headers.get("prefer") == "return=minimal":
        return Response(status_code=204)
    return await get(caller, thread_id)


@router.delete("/{thread_id}")
async def delete(caller: Caller, thread_id: str) -> Response:
    await caller.service.delete_thread(await _find(caller, thread_id))
    return Response(status_code=204)


@router.get("/{thread_id}/state")
@router.get("/{thread_id}/state/{checkpoint_id}")
async def get_state(
    caller: Caller,
    thread_id: str,
    checkpoint_id: str | None = None,
    subgraphs: bool = False,
    select: Annotated[list[str] | None, Query()] = None,
) -> Response:
    query = validated(StateQuery, {"checkpoint_id": checkpoint_id, "subgraphs": subgraphs, "select": select})
    return await _state(caller, thread_id, query)


@router.post("/{thread_id}/state/checkpoint")
async def get_state_at(caller: Caller, thread_id: str) -> Response:
    return await _state(caller, thread_id, await read(caller.request, StateQuery))


@router.post("/{thread_id}/state")
async def update_state(caller: Caller, thread_id: str) -> Response:
    body, service = await read(caller.request, StateUpdate), caller.service
    async with service.turn(thread_id):
        thread = await _find(caller, thread_id)
        if thread.has_runs:
            raise thread_is_busy(thread_id)
        name = thread.graph or _only_graph(service)
        graph = service.catalog.graph_for(name, thread.owner)
        owner = {} if thread.owner == NOBODY else {"owner": thread.owner}  # Routers run here, as in a run.
        config = config_of(thread, {**body.address, **owner, "on_busy": "reject"})
        try:
            stored = await graph.aupdate_state(config, body.values, body.as_node)
        except ValidationError as error:
            raise InvalidUpdateError(f"The values do not fit the state: {describe(error.errors())}") from None
        except (TypeError, ValueError, LookupError) as error:  # From a reducer or a router.
            raise InvalidUpdateError(f"The graph refused the values: {error}") from None
        await off_loop(service.threads.refresh, replace(thread, graph=name))
    checkpoint = wire.checkpoint(stored)
    return Json({"checkpoint": checkpoint, "configurable": checkpoint})


@router.post("/{thread_id}/history")
async def history(caller: Caller, thread_id: str) -> Response:
    return await _history(caller, thread_id, await read(caller.request, HistoryQuery))


@router.get("/{thread_id}/history")
async def history_by_query(caller: Caller, thread_id: str) -> Response:
    return await _history(caller, thread_id, validated(HistoryQuery, dict(caller.request.query_params)))


async def _find(caller: Caller, thread_id: str) -> Thread:
    return await off_loop(caller.service.threads.find, thread_id, caller.owner)


async def _state(caller: Caller, thread_id: str, query: StateQuery) -> Response:
    threads = caller.service.threads

    def answer() -> Response:
        state = threads.state(threads.find(thread_id, caller.owner), query.address, query.subgraphs)
        return Json(wire.selected(wire.state(state), query.select))

    return await off_loop(answer)


async def _history(caller: Caller, thread_id: str, query: HistoryQuery) -> Response:
    threads, thread = caller.service.threads, await _find(caller, thread_id)
    before = config_of(thread, query.before.model_dump(exclude_none=True))
    states = snapshots.get_history(
        threads.program(thread),
        threads.saver(thread),
        config_of(thread, query.address),
        before,
        query.metadata,
    )
    shown = (wire.selected(wire.state(state), query.select) for state in islice(states, query.limit))
    return await off_loop(lambda: Json(list(shown)))


def _only_graph(service: Service) -> str:
    if len(service.catalog.graphs) > 1:
        raise HTTPException(422, "The thread has no graph yet. Run one on it, or create it with a graph_id.")
    return next(iter(service.catalog.graphs))


def _shown(service: Service, thread: Thread, select: list[str]) -> dict[str, Any]:
    shown: dict[str, Any] = {
        "thread_id": thread.thread_id,
        "created_at": wire.timestamp(thread.created_at),
        "updated_at": wire.timestamp(thread.updated_at),
        "metadata": thread.metadata,
        "status": thread.status,
        "config": {},
        "values": None,
        "interrupts": {},
    }
    if thread.stamp and (not select or any(name.startswith(("values", "interrupts")) for name in select)):
        with suppress(StorageError):  # One unreadable thread must not hide the others.
            state = service.threads.state(thread)
            shown["values"] = state.values
            for task in state.tasks:
                if waiting := [question for question in task.interrupts if question in state.interrupts]:
                    shown["interrupts"][task.id] = waiting
    return wire.selected(shown, select)
