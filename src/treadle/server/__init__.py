"""Graphs over HTTP: a service, the protocols that clients speak to it, and the inspector."""

from treadle.errors import import_extra

import_extra("fastapi", "server")

from treadle.server.app import create_app  # noqa: E402
from treadle.server.service import OPERATOR, Caller, Limits  # noqa: E402
from treadle.server.web import CurrentSession, Protocol  # noqa: E402

__all__ = ["OPERATOR", "Caller", "CurrentSession", "Limits", "Protocol", "create_app"]
