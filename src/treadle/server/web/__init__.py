"""What all protocols share of HTTP: who may call, reading bodies, and writing responses."""

from treadle.server.web.auth import CurrentSession
from treadle.server.web.bodies import read
from treadle.server.web.protocol import Protocol
from treadle.server.web.responses import (
    EVENT_STREAM,
    HEARTBEAT,
    Json,
    Trickle,
    json_array,
    large_json,
    server_event,
    while_connected,
)

__all__ = [
    "EVENT_STREAM",
    "HEARTBEAT",
    "CurrentSession",
    "Json",
    "Protocol",
    "Trickle",
    "json_array",
    "large_json",
    "read",
    "server_event",
    "while_connected",
]
