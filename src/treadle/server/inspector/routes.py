"""What the inspector needs beyond the SDK's routes."""

from importlib.metadata import version

from fastapi import APIRouter, Response

from treadle.graph.json_schemas import example_of
from treadle.server.service import validated, wire
from treadle.server.service.requests import Name, Offset, PageSize, ThreadSearch
from treadle.server.web import CurrentSession, Json, large_json

router = APIRouter(prefix="/inspector")


@router.get("/info")
async def info(session: CurrentSession) -> Response:
    graphs = [
        {
            "name": name,
            "has_messages": session.graphs.chats(name),
            "input_example": example_of(session.graphs.schema(name, "input") or {}),
        }
        for name in session.graphs.names
    ]
    models = {"models": session.graphs.models, "default_model": session.graphs.default_model}
    return Json({"graphs": graphs, **models, "version": version("treadle")})


@router.get("/threads")
async def list_threads(
    session: CurrentSession, status: str = "", q: Name = "", limit: PageSize = 50, offset: Offset = 0
) -> Response:
    search = validated(ThreadSearch, {"status": status or None, "limit": limit, "offset": offset})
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
            for thread in await session.threads.search(search, text=q.strip())
        ]
    )


@router.get("/threads/{thread_id}/timeline")
async def timeline(
    session: CurrentSession,
    thread_id: str,
    checkpoint_ns: Name = "",
    limit: PageSize = 100,
    before: Name = "",
) -> Response:
    return await large_json(await session.threads.timeline(thread_id, checkpoint_ns, limit, before))
