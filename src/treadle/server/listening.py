"""Serving an app on a socket until the process is told to stop."""

import socket

import uvicorn
from fastapi import FastAPI

from treadle.errors import ConfigError

IDLE_SECONDS = 620
"""How long an idle connection stays open. The other end must close it first, or a request that it sends as
the server closes is lost. Load balancers and clients' pools keep one for up to ten minutes."""


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_level="warning",
                server_header=False,
                ws="none",
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=3,
            )
        )
        self._service = app.state.service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop the runs first: uvicorn waits for open responses, and those wait for the runs."""
        for server in self.servers:
            server.close()
        await self._service.stop()
        await super().shutdown(sockets)
