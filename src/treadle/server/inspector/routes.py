"""What the page reads."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from treadle.graph import Interrupt
from treadle.server.inspector import edits, forms, live, markdown, questions, steps
from treadle.server.inspector.pictures import Picture, Place, glance_at, title_of
from treadle.server.inspector.values import pretty
from treadle.server.service import Thread, off_loop, validated, wire
from treadle.server.service.requests import Name, Offset, PageSize, StateQuery, ThreadSearch
from treadle.server.service.tables.passages import LONGEST_QUERY
from treadle.server.web import EVENT_STREAM, CurrentSession, Json, Trickle, large_json

router = APIRouter()

_VERSION = version("treadle")


class _Asked(Place):
    unless: Name = ""
    """The tag of the picture that the page has."""


@router.get("/info")
async def info(session: CurrentSession) -> Response:
    graphs, caller = session.graphs, session.caller
    return Json(
        {
            "graphs": [{"name": name, "has_messages": graphs.chats(name)} for name in graphs.names],
            "loaded_at": wire.timestamp(graphs.loaded_at),
            "models": graphs.models,
            "default_model": graphs.default_model,
            "owner": caller.owner,
            "may_edit": caller.may("write"),
            "version": _VERSION,
        }
    )


@router.get("/graph")
async def graph(session: CurrentSession, name: Name) -> Response:
    def described() -> dict[str, Any]:
        given, context = (session.graphs.schema(name, part) for part in ("input", "context"))
        if given and "properties" in given:  # Messages may be written in many shorthands.
            talk = session.graphs.message_keys(name) & given["properties"].keys()
            given["properties"] |= {key: {"default": []} for key in talk}
        return {
            "drawing": session.graphs.drawing(name, xray=True),
            "input": forms.form_of(given or {}, prefilled=True),
            "context": context and forms.form_of(context, prefilled=True),
        }

    return Json(await off_loop(described))


@router.get("/threads")
async def list_threads(
    session: CurrentSession,
    status: str = "",
    q: Annotated[str, Query(max_length=LONGEST_QUERY)] = "",
    limit: PageSize = 50,
    offset: Offset = 0,
) -> Response:
    """A header says how many threads a search could not yet look into."""
    search = validated(ThreadSearch, {"status": status or None, "limit": limit, "offset": offset})
    found = await session.threads.search(search, text=(text := q.strip()))
    rows = await off_loop(lambda: [_row(thread, is_a_match=bool(text)) for thread in found])
    return Json(rows, headers={"X-Unindexed": str(await session.threads.unindexed())} if text else None)


def _row(thread: Thread, is_a_match: bool) -> dict[str, Any]:
    asked = [Interrupt(**question) for question in thread.interrupts]
    gist = questions.gist_of(asked[0]) if asked else markdown.unmarked(thread.preview)
    return {
        "thread_id": thread.thread_id,
        "status": thread.status,
        "graph": thread.graph,
        "title": title_of(thread),
        "preview": thread.preview if is_a_match and not asked else gist,
        "updated_at": wire.timestamp(thread.updated_at),
        "interrupts": [{"response_schema": None, **question} for question in thread.interrupts],
    }


@router.get("/threads/{thread_id}")
async def picture(session: CurrentSession, thread_id: str, asked: Annotated[_Asked, Query()]) -> Response:
    glance = await glance_at(session, thread_id)
    if glance.tag == asked.unless:
        return Json(None)
    return await large_json(await off_loop((await Picture.of(session, glance, asked)).as_json))


@router.get("/threads/{thread_id}/runs/{run_id}")
async def watch(
    session: CurrentSession, thread_id: str, run_id: str, place: Annotated[Place, Query()]
) -> Response:
    return Trickle(live.frames(session, await session.runs.get(thread_id, run_id), place), EVENT_STREAM)


@router.get("/threads/{thread_id}/timeline")
async def timeline(
    session: CurrentSession,
    thread_id: str,
    checkpoint_ns: Name = "",
    task_id: Name = "",
    limit: PageSize = 100,
    before: Name = "",
) -> Response:
    rows = await session.threads.timeline(thread_id, checkpoint_ns, task_id, limit, before)
    return await large_json(await off_loop(lambda: [*map(steps.worded, rows)]))


@router.get("/threads/{thread_id}/editable/{checkpoint_id}")
async def editable(session: CurrentSession, thread_id: str, checkpoint_id: Name) -> Response:
    state = await session.threads.state(thread_id, StateQuery(checkpoint_id=checkpoint_id))
    return await large_json({"text": await off_loop(lambda: pretty(edits.editable(state.values)))})
