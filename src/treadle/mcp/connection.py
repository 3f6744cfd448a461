"""A connection to one MCP server, which any thread or event loop may use.

The SDK's client belongs to the task that opened it. So a task on a loop of Treadle's own holds it open,
and callers hand their requests to that loop.
"""

import asyncio
import atexit
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from treadle import flows
from treadle.flows import Flow, Promise, Wait
from treadle.flows.background import background_loop
from treadle.mcp.errors import McpError
from treadle.mcp.quirks import all_tools
from treadle.mcp.servers import Server
from treadle.mcp.session import Session

T = TypeVar("T")

# No user's code runs on the background loop of this number, so nothing can stall it waiting for a server.
_LOOP = -1
_open: set["Connection"] = set()


class Connection:
    """A server's connection. It opens at first use, and again whenever the server is lost."""

    def __init__(self, server: Server, patience: float) -> None:
        self.server = server
        self._patience = patience
        self._sessions: list[Session] = []
        """The last is in use. The others are over, and end once their requests have been answered."""
        self._closed = False
        _open.add(self)

    def list_tools(self) -> Flow[list[types.Tool]]:
        listed = yield from _on_loop(self._ask(all_tools, "list its tools", self._patience))
        return [tool for tool in listed if self.server.offers(tool.name)]

    def call(self, name: str, arguments: dict[str, Any]) -> Flow[types.CallToolResult]:
        return _on_loop(self._ask(lambda client: client.call_tool(name, arguments), f"run {name!r}"))

    def close(self) -> Flow[None]:
        async def close() -> None:
            self._closed = True
            for session in self._own_sessions():
                await session.end()
            _open.discard(self)

        return _on_loop(close())

    def _own_sessions(self) -> list[Session]:
        """Those that have not ended. After a fork, the sessions and their loop are the parent's."""
        loop = asyncio.get_running_loop()
        return [each for each in self._sessions if each.task.get_loop() is loop and not each.task.done()]

    def _session(self) -> Session:
        self._sessions = self._own_sessions()
        if not self._sessions or self._sessions[-1].is_over:
            self._sessions.append(Session(self.server, self._patience))
        for session in self._sessions[:-1]:
            if not session.requests:
                session.stop()
        return self._sessions[-1]

    async def _ask(
        self, request: Callable[[Client], Coroutine[Any, Any, T]], what: str, timeout: float | None = None
    ) -> T:
        """A server that has forgotten the session has not acted on the request, which can be sent again."""
        who = f"MCP server {self.server.name!r}"
        for _ in range(2):
            if self._closed:
                raise McpError(f"{who} cannot {what}: its tools were closed. Call mcp_tools again.")
            session = self._session()
            session.requests += 1
            try:
                client = await session.client()
                async with asyncio.timeout(timeout):
                    return await request(client)
            except SessionNotFoundError:
                session.is_forgotten = True
            except ConnectionClosedError:
                raise McpError(
                    f"{who} was lost when asked to {what}, which may or may not have happened. "
                    f"The next call connects again. The cause: {await session.end()}"
                ) from None
            except TimeoutError:
                raise McpError(f"{who} did not {what} in {timeout} s. Raise startup_timeout.") from None
            except (MCPError, RuntimeError, ValueError) as error:
                # The SDK raises RuntimeError or ValueError for a reply that breaks the protocol.
                raise McpError(f"{who} could not {what}: {self.server.redact(str(error))}") from None
            finally:
                session.requests -= 1
        raise McpError(
            f"{who} did not {what}: it refused the request in a new session too. "
            "If it runs as several processes, each session must stay with one of them."
        )


def _on_loop(work: Coroutine[Any, Any, T]) -> Flow[T]:
    future = asyncio.run_coroutine_threadsafe(work, background_loop(_LOOP))
    done: Promise[None] = Promise()
    future.add_done_callback(lambda _: done.settle())
    try:
        yield Wait(done)
    finally:
        future.cancel()
    return future.result()


@atexit.register
def _close_at_exit() -> None:
    for connection in list(_open):  # They close one by one, as no thread can be started now.
        with suppress(Exception):
            flows.run(connection.close())
