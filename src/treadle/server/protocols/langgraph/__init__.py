"""The routes of LangGraph's clients, where a graph's name is its assistant id."""

from importlib.metadata import version

from fastapi import APIRouter, Response

from treadle.server.protocols.langgraph import assistants, commands, crons, runs, store, threads, watching
from treadle.server.web import CurrentSession, Json, Protocol

_router = APIRouter()
for _module in (runs, crons, threads, commands, watching, assistants, store):
    _router.include_router(_module.router)


@_router.get("/info")
async def info(session: CurrentSession) -> Response:
    """Chat UIs ask for this to learn whether the address and the key are right."""
    flags = {"assistants": True, "crons": session.crons.are_offered, "langsmith": False}
    return Json({"version": version("treadle"), "flags": flags, "host": {"kind": "self-hosted"}})


PROTOCOL = Protocol(_router, exposed_headers=("Location", "Content-Location", "X-Pagination-Next"))
