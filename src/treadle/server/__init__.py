"""Graphs over HTTP: the routes of `langgraph-sdk` and of OpenAI's chat API, and the inspector."""

from treadle.errors import import_extra

import_extra("fastapi", "server")

from treadle.server.app import create_app  # noqa: E402
from treadle.server.service.limits import Limits  # noqa: E402

__all__ = ["Limits", "create_app"]
