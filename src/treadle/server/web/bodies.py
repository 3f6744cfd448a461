"""Reading a request's body within the server's limits."""

from typing import TypeVar

import orjson
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.service import InvalidRequestError, Limits, off_loop, wire
from treadle.server.service.requests import check_depth, validated
from treadle.server.service.sizes import check_items, check_message_count

B = TypeVar("B", bound=BaseModel)

_QUICK_BYTES = 2**14


class BodyLimit:
    """Refuses a body that is too large as it arrives, however a route reads it."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            self._check(int(Headers(scope=scope).get("content-length", 0)))
            message = await receive()
            size += len(message.get("body", b""))
            self._check(size)
            return message

        await self._app(scope, counted if scope["type"] == "http" else receive, send)

    def _check(self, size: int) -> None:
        if size > self._limit:  # FastAPI would turn any other class of error into a 400.
            raise HTTPException(413, f"The body is larger than this server's limit of {self._limit} bytes.")


async def read(request: Request, model: type[B]) -> B:
    """The body as a pydantic model. An empty body counts as an empty object."""
    body, limits = await request.body(), request.app.state.service.limits
    if len(body) < _QUICK_BYTES:
        return _parsed(body, model, limits)
    return await off_loop(_parsed, body, model, limits)


def _parsed(body: bytes, model: type[B], limits: Limits) -> B:
    check_items(limits.body_items, body)
    try:
        data = wire.loads(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None
    check_depth(limits.json_depth, data)
    if isinstance(data, dict) and isinstance(messages := data.get("messages"), list):
        check_message_count(limits.messages, len(messages))  # Before a chat protocol translates them.
    return validated(model, data)
