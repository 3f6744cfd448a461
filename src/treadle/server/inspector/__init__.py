"""The web page that shows threads, and the routes that only it needs."""

from pathlib import Path

from treadle.server.inspector.routes import router
from treadle.server.web import Protocol

PROTOCOL = Protocol(router)
STATIC = Path(__file__).with_name("static")
