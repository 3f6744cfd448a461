"""The tables that a fleet has beside the server's own, and how its processes wait out their database."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from treadle.errors import StorageError
from treadle.server.service.log import logger
from treadle.storage.sql.database import Schema

P = ParamSpec("P")
T = TypeVar("T")

SCHEMA = Schema(
    "fleet",
    1,
    [
        """CREATE TABLE treadle_workers (
            worker_id text PRIMARY KEY, concurrency integer NOT NULL, seen_at timestamptz NOT NULL)""",
        # Unlogged, so tokens cost no WAL. A crash empties it, and readers are told of the gap.
        """CREATE UNLOGGED TABLE treadle_parts (
            run_id text, first_id bigint NOT NULL, last_id bigint, body bytea NOT NULL,
            PRIMARY KEY (run_id, last_id))""",
        """CREATE TABLE treadle_crons (
            cron_id text PRIMARY KEY, owner text NOT NULL,
            thread_id text REFERENCES treadle_served_threads ON DELETE CASCADE,
            created_at double precision NOT NULL, updated_at double precision NOT NULL,
            request text NOT NULL)""",
        "CREATE INDEX treadle_crons_by_owner ON treadle_crons (owner)",
        "CREATE INDEX treadle_crons_by_thread ON treadle_crons (thread_id)",
    ],
)
RELAYS = Schema(
    "fleet_relays",
    1,
    [
        # Unlogged, as each row holds only while the session that it names does.
        """CREATE UNLOGGED TABLE treadle_relays (
            session text PRIMARY KEY, host text NOT NULL, port integer NOT NULL,
            certificate text NOT NULL, password text NOT NULL)"""
    ],
)


async def patiently(work: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Repeat some work until the database is there for it."""
    while True:
        try:
            return await work(*args, **kwargs)
        except StorageError as error:
            logger.warning("%s Trying again.", error)
            await asyncio.sleep(1)
