"""What a server does, whatever protocol asks for it. Nothing here knows HTTP.

A protocol works with a `Session`, which is the service as one caller may use it. Owners, the rules for end
users and the limits are enforced behind it, so no protocol can forget them.
"""

from treadle.server.service.access.assistants import AssistantAccess
from treadle.server.service.access.crons import CronAccess
from treadle.server.service.access.graphs import GraphAccess
from treadle.server.service.access.runs import RunAccess
from treadle.server.service.access.session import Session
from treadle.server.service.access.threads import ThreadAccess
from treadle.server.service.callers import OPERATOR, Caller, Grant
from treadle.server.service.crons import Cron
from treadle.server.service.errors import (
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    ServiceError,
    StoppingError,
    TooLargeError,
    TooManyError,
)
from treadle.server.service.events import Chunk, Ended, Failure, Gap, Result, Tools
from treadle.server.service.limits import Limits
from treadle.server.service.requests import RunRequest, validated
from treadle.server.service.tables.assistants import Assistant
from treadle.server.service.tables.runs import Run, RunStatus
from treadle.server.service.tables.sql import off_loop
from treadle.server.service.tables.threads import Thread
from treadle.server.service.wire import dumps

__all__ = [
    "OPERATOR",
    "Assistant",
    "AssistantAccess",
    "Caller",
    "Chunk",
    "ConflictError",
    "Cron",
    "CronAccess",
    "Ended",
    "Failure",
    "ForbiddenError",
    "Gap",
    "Grant",
    "GraphAccess",
    "InvalidRequestError",
    "Limits",
    "NotFoundError",
    "Result",
    "Run",
    "RunAccess",
    "RunRequest",
    "RunStatus",
    "ServiceError",
    "Session",
    "StoppingError",
    "Thread",
    "ThreadAccess",
    "TooLargeError",
    "TooManyError",
    "Tools",
    "dumps",
    "off_loop",
    "validated",
]
