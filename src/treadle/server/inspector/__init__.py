"""The web page that shows threads, and the routes that only it needs.

Three rules keep the page honest. The server works out all that is shown, and the page only draws it. Every
action names what was on screen, and is refused if that is no longer so. And what a person types as JSON
comes here as text, since JavaScript would round its numbers.
"""

from pathlib import Path

from fastapi import APIRouter

from treadle.server.inspector import actions, routes
from treadle.server.web import Protocol

_router = APIRouter(prefix="/inspector")
_router.include_router(routes.router)
_router.include_router(actions.router)

PROTOCOL = Protocol(_router)
STATIC = Path(__file__).with_name("static")
