"""Assistants. Each served graph is one, and its name is its id."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from treadle.server.protocols.langgraph import shapes
from treadle.server.service import InvalidRequestError, Session, wire
from treadle.server.service.requests import Body, Filter, Offset, PageSize
from treadle.server.web import CurrentSession, Json, read

router = APIRouter(prefix="/assistants")


class AssistantSearch(Body):
    graph_id: str | None = None
    name: str = ""
    metadata: Filter = Field(default_factory=dict)
    limit: PageSize = 10
    offset: Offset = 0
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "asc"
    select: list[str] = Field(default_factory=list)


@router.post("/search")
async def search(session: CurrentSession, request: Request) -> Response:
    body = await read(request, AssistantSearch)
    found, end = _matching(session, body), body.offset + body.limit
    found.sort(key=lambda assistant: assistant[body.sort_by], reverse=body.sort_order == "desc")
    page = [shapes.selected(assistant, body.select) for assistant in found[body.offset : end]]
    return Json(page, headers={"X-Pagination-Next": str(end)} if end < len(found) else None)


@router.post("/count")
async def count(session: CurrentSession, request: Request) -> Response:
    return Json(len(_matching(session, await read(request, AssistantSearch))))


@router.get("/{name}")
async def get(session: CurrentSession, name: str) -> Response:
    session.graphs.check(name)
    return Json(_assistant(session, name))


@router.get("/{name}/graph")
async def drawing(session: CurrentSession, name: str, xray: str = "false") -> Response:
    depth = {"true": True, "false": False}.get(xray.lower())
    if depth is None and not (xray.isdecimal() and len(xray) < 5):
        raise InvalidRequestError("xray is true, false, or how many levels of subgraphs to open.")
    return Json(session.graphs.drawing(name, int(xray) if depth is None else depth))


@router.get("/{name}/schemas")
async def schemas(session: CurrentSession, name: str) -> Response:
    parts = ("input", "output", "state", "context")
    found = {f"{part}_schema": session.graphs.schema(name, part) for part in parts}
    return Json({"graph_id": name, "config_schema": None, **found})


def _matching(session: Session, search: AssistantSearch) -> list[dict[str, Any]]:
    return [
        assistant
        for assistant in (_assistant(session, name) for name in session.graphs.names)
        if search.graph_id in (None, assistant["graph_id"])
        and search.name.casefold() in assistant["name"].casefold()
        and all(assistant["metadata"].get(key) == value for key, value in search.metadata.items())
    ]


def _assistant(session: Session, name: str) -> dict[str, Any]:
    return {
        **dict.fromkeys(("assistant_id", "graph_id", "name"), name),
        **dict.fromkeys(("created_at", "updated_at"), wire.timestamp(session.graphs.loaded_at)),
        "description": None,
        "config": {},
        "context": {},
        "metadata": {"created_by": "system"},
        "version": 1,
    }
