"""Assistants. Each served graph is one, and its name is its id."""

from time import time
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Response
from pydantic import Field

from treadle.engine.program.nodes import Program
from treadle.server.service import wire
from treadle.server.service.requests import Body, Filter, Offset, PageSize, read
from treadle.server.service.schemas import json_schema
from treadle.server.service.wire import Json
from treadle.server.web.responses import Caller

router = APIRouter(prefix="/assistants")

LOADED_AT = time()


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
async def search(caller: Caller) -> Response:
    body = await read(caller.request, AssistantSearch)
    found, end = _matching(caller, body), body.offset + body.limit
    found.sort(key=lambda assistant: assistant[body.sort_by], reverse=body.sort_order == "desc")
    page = [wire.selected(assistant, body.select) for assistant in found[body.offset : end]]
    return Json(page, headers={"X-Pagination-Next": str(end)} if end < len(found) else None)


@router.post("/count")
async def count(caller: Caller) -> Response:
    return Json(len(_matching(caller, await read(caller.request, AssistantSearch))))


@router.get("/{name}")
async def get(caller: Caller, name: str) -> Response:
    caller.service.catalog.graph(name)
    return Json(_assistant(name))


@router.get("/{name}/graph")
async def drawing(caller: Caller, name: str, xray: str = "false") -> Response:
    depth = {"true": True, "false": False}.get(xray.lower())
    if depth is None and not (xray.isdecimal() and len(xray) < 5):
        raise HTTPException(422, "xray is true, false, or how many levels of subgraphs to open.")
    graph = caller.service.catalog.graph(name)
    return Json(graph.get_graph(xray=int(xray) if depth is None else depth).to_json())


@router.get("/{name}/schemas")
async def schemas(caller: Caller, name: str) -> Response:
    return Json(_schemas(name, caller.service.catalog.graph(name)._program))


def _schemas(name: str, program: Program) -> dict[str, Any]:
    return {
        "graph_id": name,
        "input_schema": json_schema(program.input.schema),
        "output_schema": json_schema(program.output.schema),
        "state_schema": json_schema(program.state.schema),
        "config_schema": None,
        "context_schema": json_schema(program.context_schema),
    }


def _matching(caller: Caller, search: AssistantSearch) -> list[dict[str, Any]]:
    return [
        assistant
        for assistant in map(_assistant, caller.service.catalog.graphs)
        if search.graph_id in (None, assistant["graph_id"])
        and search.name.casefold() in assistant["name"].casefold()
        and all(assistant["metadata"].get(key) == value for key, value in search.metadata.items())
    ]


def _assistant(name: str) -> dict[str, Any]:
    return {
        **dict.fromkeys(("assistant_id", "graph_id", "name"), name),
        **dict.fromkeys(("created_at", "updated_at"), wire.timestamp(LOADED_AT)),
        "description": None,
        "config": {},
        "context": {},
        "metadata": {"created_by": "system"},
        "version": 1,
    }
