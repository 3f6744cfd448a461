"""The routes of LangGraph's clients, where a graph's name is its assistant id."""

from fastapi import APIRouter

from treadle.server.protocols.langgraph import assistants, crons, runs, store, threads
from treadle.server.web import Protocol

_router = APIRouter()
for _module in (runs, crons, threads, assistants, store):
    _router.include_router(_module.router)

PROTOCOL = Protocol(_router, exposed_headers=("Location", "Content-Location", "X-Pagination-Next"))
