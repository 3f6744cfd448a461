"""A server's end of its links to the workers, over which it asks for the parts of runs that are under way.

Workers open no port, so they call. A server notes in the database where it listens, with a certificate and a
password that are made up when it starts. So a link is encrypted, and only those who can read the database
get one. The note holds for as long as the server's listening session does, which takes no heartbeat.

A link is a WebSocket. Each message is a line of JSON, and in an answer the parts follow it:

    to the server   ["has", run_id, epoch]      An attempt that streams has begun, or is under way.
    to the server   ["left", run_id, epoch]     An attempt is over, and what it left is in the table.
    to the worker   [ticket, run_id, epoch, id] Send the parts after this id, once there are some.
    to the server   ["parts", ticket, first_id] The answer. None comes if there are none within a poll.
"""

import asyncio
import logging
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import Context
from datetime import datetime
from ipaddress import ip_address
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import orjson
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from websockets.asyncio.server import Server, ServerConnection, basic_auth, broadcast, serve
from websockets.exceptions import ConnectionClosed

from treadle.errors import ConfigError
from treadle.server.runners.fleet import signals
from treadle.server.service.log import logger
from treadle.storage.sql.postgres import Connection, PostgresDatabase

OFF, AUTO = "off", "auto"
LINK_OPTIONS: dict[str, Any] = {
    "compression": None,
    "max_size": None,
    "open_timeout": 5,
    "ping_interval": 2,
    "ping_timeout": 3,
    "close_timeout": 0.5,
    # The library's own log would quote the password and users' text.
    "logger": logging.Logger("treadle.links", logging.CRITICAL),
}
"""The WebSocket options for both ends of a link."""

IS_UP = """session IN (
    SELECT application_name FROM pg_stat_activity
    WHERE datname = current_database() AND application_name IS NOT NULL)"""
"""Whether a row of `treadle_relays` is that of a server that is still there."""
# PostgreSQL makes up the password, because its log may quote statements and their values, but not results.
_REGISTER = f"""
    WITH gone AS (DELETE FROM treadle_relays WHERE NOT {IS_UP})
    INSERT INTO treadle_relays VALUES (%s, %s, %s, %s, gen_random_uuid()) RETURNING password"""


class Address(NamedTuple):
    """How to reach a server. One that does not listen has no host."""

    host: str = ""
    port: int = 0
    certificate: str = ""
    password: str = ""


class Relay:
    """`on_news` is told the id of each run that has begun or ended on a worker, or lost its link."""

    def __init__(self, on_news: Callable[[str], None]) -> None:
        self._on_news = on_news
        self._address = Address()
        self._serving: asyncio.Task[None] | None = None
        self._sources: dict[tuple[str, int], ServerConnection] = {}
        self._answers: WeakValueDictionary[int, asyncio.Future[tuple[int, bytes]]] = WeakValueDictionary()
        self._tickets = count()

    async def open(self, place: tuple[str, int] | None) -> None:
        """Listen there. If that fails, or with None, workers pass all parts through the table."""
        if place is None:
            return
        try:
            context, certificate = _identity()
            guard = basic_auth(check_credentials=self._admits)
            server = await serve(self._hear, *place, ssl=context, process_request=guard, **LINK_OPTIONS)
        except OSError as error:
            logger.warning("Cannot listen for workers on %s, so events go by the database: %s", place, error)
            return
        host, port = next(iter(server.sockets)).getsockname()[:2]
        self._address = Address(host, port, certificate)
        # As a task, so that the port is also closed if the loop ends with no call of `close`.
        self._serving = asyncio.create_task(self._serve(server), context=Context())

    def register(self, connection: Connection) -> None:
        """Be known to workers for as long as this connection lasts. It blocks."""
        session = f"treadle server {secrets.token_hex(8)}"
        connection.execute("SELECT set_config('application_name', %s, false)", [session])
        host, port, certificate, _ = self._address
        [(password,)] = connection.execute(_REGISTER, [session, host, port, certificate])
        self._address = self._address._replace(password=password)
        connection.execute(f"NOTIFY {signals.SERVERS}")

    def ask(self, run_id: str, epoch: int, after: int) -> "asyncio.Future[tuple[int, bytes]]":
        """The first id and the body of an attempt's next parts. It may never be done."""
        answer: asyncio.Future[tuple[int, bytes]] = asyncio.Future()
        if link := self._sources.get((run_id, epoch)):
            ticket = next(self._tickets)
            self._answers[ticket] = answer
            broadcast([link], orjson.dumps([ticket, run_id, epoch, after]))  # Unlike `send`, it never waits.
        return answer

    async def close(self) -> None:
        if self._serving and self._serving.get_loop() is asyncio.get_running_loop():
            self._serving.cancel()
            await asyncio.wait([self._serving], timeout=1)

    def _admits(self, user: str, password: str) -> bool:
        return bool(password) and secrets.compare_digest(password.encode(), self._address.password.encode())

    async def _serve(self, server: Server) -> None:
        async with server:
            await asyncio.Future()

    async def _hear(self, link: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            while True:
                head, _, body = (await link.recv(decode=False)).partition(b"\n")
                match orjson.loads(head):
                    case ["parts", ticket, first_id] if answer := self._answers.pop(ticket, None):
                        answer.set_result((first_id, body))
                    case ["has", run_id, epoch]:
                        self._sources[run_id, epoch] = link
                        self._on_news(run_id)
                    case ["left", run_id, epoch]:
                        self._sources.pop((run_id, epoch), None)
                        self._on_news(run_id)
        for attempt in [attempt for attempt, source in self._sources.items() if source is link]:
            del self._sources[attempt]
            self._on_news(attempt[0])


def place_for(relay: str | None, url: str) -> tuple[str, int] | None:
    """Where to listen, if anywhere.

    `AUTO` is the address from which this machine reaches the database. The default is that address only if it
    is loopback, so that no port is open to other machines unless someone has asked for one.
    """
    if relay == OFF:
        return None
    if relay is None or relay == AUTO:
        with closing(PostgresDatabase(url, None, 1)) as database:
            host = database.run(_own_host)
        return (host, 0) if relay == AUTO or ip_address(host).is_loopback else None
    with suppress(ValueError, AttributeError, TypeError):
        parts = urlsplit("//" + relay)
        if parts.netloc == relay and parts.hostname and parts.hostname.strip("0.:") and "@" not in relay:
            return parts.hostname, parts.port or 0
    raise ConfigError(
        f"relay must be {OFF!r}, {AUTO!r}, or an address of this machine that workers can call, such as "
        f"'10.0.0.5' or '10.0.0.5:8124', not {relay!r:.80}."
    )


def _own_host(connection: Connection) -> str:
    with socket.socket(fileno=socket.dup(connection.fileno())) as own:
        return str(own.getsockname()[0]) if own.family in (socket.AF_INET, socket.AF_INET6) else "127.0.0.1"


def _identity() -> tuple[ssl.SSLContext, str]:
    """A new key, and the certificate by which workers know it."""
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=treadle")
    always = datetime(2000, 1, 1), datetime(9999, 1, 1)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, None)
    pem = serialization.Encoding.PEM
    certificate = signed.public_bytes(pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # The ssl module loads keys only from files, so this one lies in one for a moment, under a passphrase.
    passphrase = secrets.token_hex().encode()
    locked = serialization.BestAvailableEncryption(passphrase)
    with TemporaryDirectory() as folder:
        path = Path(folder, "relay.pem")
        path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked) + certificate)
        context.load_cert_chain(path, password=passphrase)
    return context, certificate.decode()
