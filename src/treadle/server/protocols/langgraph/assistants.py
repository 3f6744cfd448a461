"""Assistants: each served graph under its own name, and those that callers have saved."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from treadle.server.protocols.langgraph import shapes
from treadle.server.service import InvalidRequestError, NotFoundError, Session, wire
from treadle.server.service.requests import (
    AssistantCreate,
    AssistantPatch,
    AssistantSearch,
    Body,
    ThreadSearch,
    VersionSearch,
)
from treadle.server.web import CurrentSession, Json, read

router = APIRouter(prefix="/assistants")


class VersionChoice(Body):
    version: Annotated[int, Field(ge=1, lt=2**31)]


@router.post("")
async def create(session: CurrentSession, request: Request) -> Response:
    return Json(shapes.assistant(await session.assistants.create(await read(request, AssistantCreate))))


@router.post("/search")
async def search(session: CurrentSession, request: Request) -> Response:
    body = await read(request, AssistantSearch)
    found, total = await session.assistants.search(body)
    page, end = (
        [shapes.selected(shapes.assistant(each), body.select) for each in found],
        body.offset + body.limit,
    )
    return Json(page, headers={"X-Pagination-Next": str(end)} if end < total else None)


@router.post("/count")
async def count(session: CurrentSession, request: Request) -> Response:
    _, total = await session.assistants.search(await read(request, AssistantSearch))
    return Json(total)


@router.get("/{assistant_id}")
async def get(session: CurrentSession, assistant_id: str) -> Response:
    return Json(shapes.assistant(await session.assistants.get(assistant_id)))


@router.patch("/{assistant_id}")
async def update(session: CurrentSession, request: Request, assistant_id: str) -> Response:
    updated = await session.assistants.update(assistant_id, await read(request, AssistantPatch))
    return Json(shapes.assistant(updated))


@router.delete("/{assistant_id}")
async def delete(session: CurrentSession, assistant_id: str, delete_threads: bool = False) -> Response:
    await session.assistants.delete(assistant_id)
    its_threads = ThreadSearch(metadata={"assistant_id": assistant_id}, limit=100)
    while delete_threads and (threads := await session.threads.search(its_threads)):
        for thread in threads:
            with suppress(NotFoundError):
                await session.threads.delete(thread.thread_id)
    return Response(status_code=204)


@router.post("/{assistant_id}/versions")
async def versions(session: CurrentSession, request: Request, assistant_id: str) -> Response:
    found = await session.assistants.versions(assistant_id, await read(request, VersionSearch))
    return Json([{**shapes.assistant(each), "created_at": wire.timestamp(each.updated_at)} for each in found])


@router.post("/{assistant_id}/latest")
async def choose_version(session: CurrentSession, request: Request, assistant_id: str) -> Response:
    version = (await read(request, VersionChoice)).version
    return Json(shapes.assistant(await session.assistants.choose_version(assistant_id, version)))


@router.get("/{assistant_id}/graph")
async def drawing(session: CurrentSession, assistant_id: str, xray: str = "false") -> Response:
    depth = {"true": True, "false": False}.get(xray.lower())
    if depth is None and not (xray.isdecimal() and len(xray) < 5):
        raise InvalidRequestError("xray is true, false, or how many levels of subgraphs to open.")
    name = await _graph_of(session, assistant_id)
    return Json(session.graphs.drawing(name, int(xray) if depth is None else depth))


@router.get("/{assistant_id}/schemas")
async def schemas(session: CurrentSession, assistant_id: str) -> Response:
    name = await _graph_of(session, assistant_id)
    parts = ("input", "output", "state", "context")
    return Json(_schemas(name, {part: session.graphs.schema(name, part) for part in parts}))


@router.get("/{assistant_id}/subgraphs")
@router.get("/{assistant_id}/subgraphs/{namespace}")
async def subgraphs(
    session: CurrentSession, assistant_id: str, namespace: str | None = None, recurse: bool = False
) -> Response:
    name = await _graph_of(session, assistant_id)
    found = session.graphs.subgraphs(name, recurse=recurse or namespace is not None)
    if namespace is not None:
        if namespace not in found:
            raise NotFoundError(f"Graph {name!r} has no subgraph {namespace!r:.80}. It has {list(found)}.")
        found = {
            path: parts
            for path, parts in found.items()
            if path == namespace or (recurse and path.startswith(f"{namespace}|"))
        }
    return Json({path: _schemas(name, parts) for path, parts in found.items()})


async def _graph_of(session: Session, assistant_id: str) -> str:
    return (await session.assistants.get(assistant_id)).saved.graph_id


def _schemas(name: str, parts: dict[str, Any]) -> dict[str, Any]:
    return {"graph_id": name, "config_schema": None, **{f"{part}_schema": parts[part] for part in parts}}
