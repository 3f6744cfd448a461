"""What the routes share: who is calling, and responses that take as long as a run."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Annotated, NamedTuple, TypeAlias

from fastapi import Depends, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.server.service.service import CutOff, Service


class _Caller(NamedTuple):
    service: Service
    owner: str
    request: Request


async def _caller(request: Request) -> _Caller:
    state = request.app.state
    return _Caller(state.service, await state.doorkeeper.owner_of(request), request)


Caller: TypeAlias = Annotated[_Caller, Depends(_caller)]

EVENT_STREAM = "text/event-stream"
HEARTBEAT = b": heartbeat\n\n"


class Trickle(Response):
    """Sends chunks as they come, until they end or the client leaves."""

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
        elif not isinstance(error, CutOff):
            raise error

    async def _send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
