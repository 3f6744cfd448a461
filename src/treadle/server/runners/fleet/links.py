"""A worker's links to the servers, over which they ask for its runs' parts. `relay.py` is the other end."""

import asyncio
import ssl
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

import orjson
from websockets.asyncio.client import ClientConnection, connect
from websockets.asyncio.server import broadcast
from websockets.exceptions import ConnectionClosed, WebSocketException

from treadle.server.runners.feed import Feed
from treadle.server.runners.fleet.relay import IS_UP, LINK_OPTIONS, Address
from treadle.server.runners.fleet.streams import POLL_SECONDS, encoded
from treadle.server.service.log import logger
from treadle.server.service.tables.runs import Run
from treadle.server.service.tables.sql import Database, off_loop

_RETRY_SECONDS = 1
_SERVERS = f"SELECT {', '.join(Address._fields)} FROM treadle_relays WHERE {IS_UP}"


class Links:
    """`on_missing` is called when `reach_all` stops being true. It works on the worker's event loop."""

    def __init__(self, database: Database, on_missing: Callable[[], None]) -> None:
        self.reach_all = False
        """Whether every server that is up has a link to this worker."""
        self._database = database
        self._on_missing = on_missing
        self._servers: set[Address] = set()
        self._callers: dict[Address, asyncio.Task[None]] = {}
        self._open: dict[Address, ClientConnection] = {}
        self._feeds: dict[tuple[str, int], Feed] = {}

    async def refresh(self) -> None:
        """Call the servers that have come, and give up on those that have gone."""
        self._servers = {Address(*row) for row in await off_loop(self._database.query, _SERVERS, {})}
        for server in self._callers.keys() - self._servers:
            self._callers.pop(server).cancel()
        for server in self._servers - self._callers.keys():
            if server.host:
                self._callers[server] = asyncio.create_task(self._keep_calling(server), context=Context())
        self._take_stock()

    def offer(self, run: Run, feed: Feed) -> None:
        if run.request.stream_mode:
            self._feeds[run.run_id, run.epoch] = feed
            broadcast(self._open.values(), orjson.dumps(["has", run.run_id, run.epoch]))

    def withdraw(self, run: Run) -> None:
        self._feeds.pop((run.run_id, run.epoch), None)
        broadcast(self._open.values(), orjson.dumps(["left", run.run_id, run.epoch]))

    async def close(self) -> None:
        for caller in self._callers.values():
            caller.cancel()
        await asyncio.gather(*self._callers.values(), return_exceptions=True)

    def _take_stock(self) -> None:
        reached_all, self.reach_all = self.reach_all, self._servers <= self._open.keys()
        if reached_all and not self.reach_all:
            self._on_missing()

    async def _keep_calling(self, server: Address) -> None:
        failures = 0
        while True:
            try:
                async with _calling(server) as link:
                    failures = 0
                    await self._serve(server, link)
            except (OSError, WebSocketException) as error:
                failures += 1
                if failures == 2:  # The first may only mean that the server is stopping.
                    advice = "Events go by the database until it can. See the server's option --relay."
                    logger.warning("This worker cannot reach %s:%d (%r). %s", *server[:2], error, advice)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, server: Address, link: ClientConnection) -> None:
        for attempt in self._feeds:
            broadcast([link], orjson.dumps(["has", *attempt]))
        self._open[server] = link
        self._take_stock()
        answering: set[asyncio.Task[None]] = set()
        try:
            with suppress(ConnectionClosed):
                async for message in link:
                    answering.add(task := asyncio.create_task(self._answer(link, *orjson.loads(message))))
                    task.add_done_callback(answering.discard)
        finally:
            self._open.pop(server, None)
            self._take_stock()
            for task in answering:
                task.cancel()

    async def _answer(self, link: ClientConnection, ticket: int, run_id: str, epoch: int, after: int) -> None:
        if (feed := self._feeds.get((run_id, epoch))) and await feed.wait(after, POLL_SECONDS):
            first_id, batch = feed.take(after)
            if batch:
                with suppress(ConnectionClosed):
                    await link.send(b"%b\n%b" % (orjson.dumps(["parts", ticket, first_id]), encoded(batch)))


def _calling(server: Address) -> connect:
    """A connection that trusts only that server's certificate, so the name in it does not matter."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=server.certificate)
    host = f"[{server.host}]" if ":" in server.host else server.host
    headers = {"Authorization": "Basic " + b64encode(f"worker:{server.password}".encode()).decode()}
    url = f"wss://{host}:{server.port}"
    return connect(url, ssl=context, additional_headers=headers, proxy=None, **LINK_OPTIONS)
