"""Nudges between processes, by NOTIFY.

One carries at most a run's id, and may be lost. Whoever waits for one also looks at the tables now and then.
All the fleets in a database hear each other's, and find nothing to do about them.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context
from threading import Event, Thread

from treadle.errors import StorageError
from treadle.server.service.log import logger
from treadle.server.service.tables.sql import Database, off_loop
from treadle.storage.sql.postgres import Connection, PostgresDatabase

WORK, CANCEL, NEWS, SERVERS = "treadle_work", "treadle_cancel", "treadle_news", "treadle_servers"
"""A run is in line; a run is to stop; a run has new parts, or has ended; a server has come."""

WORK_SECONDS = 0.025
"""One signal of work also stands for the runs that its server accepts within this time."""


async def send(database: Database, channel: str, run_id: str = "") -> None:
    with suppress(StorageError):
        await off_loop(database.query, "SELECT pg_notify(:channel, :id)", {"channel": channel, "id": run_id})


class Receiver:
    """Calls each channel's handler on the running event loop, until it is closed.

    `on_connect` gets each connection that it listens on, on the receiver's own thread.
    """

    def __init__(
        self,
        url: str,
        handlers: Mapping[str, Callable[[str], object]],
        on_connect: Callable[[Connection], None] = lambda connection: None,
    ) -> None:
        self._on_connect = on_connect
        self._database = PostgresDatabase(url, None, 1)
        self._handlers = handlers
        self._loop = asyncio.get_running_loop()
        self._closing = Event()
        self._failures = 0
        Thread(target=self._receive, name="treadle-signals", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _receive(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while not self._closing.is_set():
                try:
                    self._database.run(self._listen)
                except StorageError as error:
                    self._failures += 1
                    if self._failures == 2:  # The first may only be a dropped connection.
                        logger.warning(
                            "Cannot listen for the fleet's signals, so events come late: %s", error
                        )
                    self._closing.wait(0.1)
        self._database.close()

    def _listen(self, connection: Connection) -> None:
        for channel in self._handlers:
            connection.execute(f"LISTEN {channel}")
        self._on_connect(connection)
        self._failures = 0
        while not self._closing.is_set():
            for signal in connection.notifies(timeout=0.5):
                handler = self._handlers[signal.channel]
                self._loop.call_soon_threadsafe(handler, signal.payload, context=Context())
