"""What the inspector needs beyond the SDK's routes."""

from importlib.metadata import version

from fastapi import APIRouter, Response

from treadle.server.service import wire
from treadle.server.service.catalog import has_messages
from treadle.server.service.requests import Name, Offset, PageSize, ThreadSearch, validated
from treadle.server.service.schemas import example_of, json_schema
from treadle.server.service.tables.sql import off_loop
from treadle.server.service.timeline import Timeline
from treadle.server.service.wire import Json
from treadle.server.web.responses import Caller

router = APIRouter(prefix="/inspector")


@router.get("/info")
async def info(caller: Caller) -> Response:
    catalog = caller.service.catalog
    graphs = [
        {
            "name": name,
            "has_messages": has_messages(graph),
            "input_example": example_of(json_schema(graph._program.input.schema) or {}),
        }
        for name, graph in catalog.graphs.items()
    ]
    models = {"models": list(catalog.models), "default_model": catalog.default_model}
    return Json({"graphs": graphs, **models, "version": version("treadle")})


@router.get("/threads")
async def list_threads(
    caller: Caller, status: str = "", q: Name = "", limit: PageSize = 50, offset: Offset = 0
) -> Response:
    search = validated(ThreadSearch, {"status": status or None, "limit": limit, "offset": offset})
    threads = await off_loop(caller.service.threads.search, caller.owner, search, q.strip())
    return Json(
        [
            {
                "thread_id": thread.thread_id,
                "status": thread.status,
                "graph": thread.graph,
                "title": thread.title,
                "preview": thread.preview,
                "updated_at": wire.timestamp(thread.updated_at),
                "interrupts": [{"response_schema": None, **question} for question in thread.interrupts],
            }
            for thread in threads
        ]
    )


@router.get("/threads/{thread_id}/timeline")
async def timeline(
    caller: Caller, thread_id: str, checkpoint_ns: Name = "", limit: PageSize = 100, before: Name = ""
) -> Response:
    threads = caller.service.threads

    def answer() -> Response:
        thread = threads.find(thread_id, caller.owner)
        return Json(Timeline(threads.log(thread), threads.program(thread), checkpoint_ns).page(limit, before))

    return await off_loop(answer)
