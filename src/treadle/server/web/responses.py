"""Responses: JSON for any value, and those that take as long as a run."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.server.service import StoppingError, dumps, off_loop

T = TypeVar("T")

EVENT_STREAM = "text/event-stream"
"""The media type of server-sent events."""
HEARTBEAT = b": heartbeat\n\n"
"""A chunk that clients ignore, and that keeps a quiet stream's connection alive."""

_PIECE_BYTES = 2**18


class Json(Response):
    """A JSON response for any value that a state can hold."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        """The body's bytes."""
        return dumps(content)


async def large_json(content: Any) -> Json:
    """Encode on a worker thread, as a long conversation would hold up every other request."""
    return await off_loop(Json, content)


async def json_array(items: AsyncIterator[Any]) -> Response:
    """A long array is sent as its items come, so that only one of them is in memory at a time."""
    pieces = _pieces(items)
    first, is_all = await anext(pieces)
    if is_all:
        await pieces.aclose()
        return Response(first, media_type=Json.media_type)

    async def chunks() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            yield first
            async for piece, _ in pieces:
                yield piece

    return Trickle(chunks(), Json.media_type)


async def _pieces(items: AsyncIterator[Any]) -> AsyncGenerator[tuple[bytes, bool], None]:
    """The array's text in pieces, and whether each is the last."""
    piece, separator = bytearray(b"["), b""
    async for item in items:
        piece += separator + await off_loop(dumps, item)
        separator = b","
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece), False
            piece.clear()
    yield bytes(piece + b"]"), True


def server_event(data: Any) -> bytes:
    """One event of an `EVENT_STREAM`, with this as its JSON."""
    return b"data: %b\n\n" % dumps(data)


async def while_connected(
    request: Request, work: Awaitable[T], on_disconnect: Callable[[], Awaitable[None]]
) -> T:
    """Wait for a response that comes in one piece, unless its client leaves first. Read the body before."""
    working, leaving = asyncio.ensure_future(work), asyncio.create_task(_disconnect(request.receive))
    try:
        done, _ = await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
    if working in done:
        return working.result()
    await on_disconnect()
    raise ClientDisconnect


class Trickle(Response):
    """Sends chunks as they come, until they end or the client leaves.

    If the server stops first, the connection is dropped, so that the client knows to connect again.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        on_disconnect: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers({**(headers or {}), "X-Accel-Buffering": "no"})
        self._chunks = chunks
        self._on_disconnect = on_disconnect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending, leaving = asyncio.create_task(self._send(send)), asyncio.create_task(_disconnect(receive))
        try:
            done, _ = await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            leaving.cancel()
        error = sending.exception() if sending in done else ConnectionError()
        if error is None:
            await send({"type": "http.response.body", "body": b""})
        elif isinstance(error, OSError):
            if self._on_disconnect is not None:
                await self._on_disconnect()
        elif not isinstance(error, StoppingError):
            raise error

    async def _send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
