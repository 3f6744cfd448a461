"""A connection to one MCP server, which any thread or event loop may use.

The SDK's client belongs to the task that opened it. So a task on a loop of Treadle's own holds it open,
and callers hand their requests to that loop.
"""

import asyncio
import atexit
import math
import os
import re
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar

import anyio
import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from treadle import flows
from treadle.flows import Flow, Promise, Wait
from treadle.flows.background import background_loop
from treadle.mcp.errors import McpError
from treadle.mcp.servers import Server

T = TypeVar("T")

# No user's code runs on the background loop of this number, so nothing can stall it waiting for a server.
_LOOP = -1
_STDERR_SHOWN = 1500
_open: set["Connection"] = set()


class _Session:
    """One life of the connection. For a command, that is one process."""

    def __init__(self, server: Server, patience: float) -> None:
        self._server = server
        self._patience = patience
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + patience)
        self._stderr = TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._refusal: int | None = None
        self._settled = asyncio.Event()
        self._client: Client | None = None
        self._failure = "it was closed"
        self.task = asyncio.create_task(self._hold(), context=Context())

    async def client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise McpError(f"MCP server {self._server.name!r} did not start: {self._failure}")
        return self._client

    async def end(self) -> str:
        """Stop the server, and say what is known of why it failed."""
        self._scope.cancel()
        await asyncio.wait([self.task])
        return self._failure

    async def _hold(self) -> None:
        reason = ""
        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    self._client = await stack.enter_async_context(Client(await self._transport(stack)))
                    self._scope.deadline = math.inf
                    self._settled.set()
                    await anyio.sleep_forever()
            if self._client is None:
                reason = f"it gave no answer in {self._patience:g} s. If it is slow, raise startup_timeout"
        except Exception as error:
            reason = self._explain(error)
        finally:
            with self._stderr:
                self._failure = self._server.redact(f"{reason or 'the connection closed'}.")
                if words := self._server.redact(_tail(self._stderr))[-_STDERR_SHOWN:]:
                    self._failure += f" Its last output: {words}"
            self._settled.set()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        if server.command:
            program, *args = server.command
            parameters = StdioServerParameters(command=program, args=args, env=server.env, cwd=server.cwd)
            return stdio_client(parameters, errlog=self._stderr)
        if server.sse:
            return sse_client(server.url, server.headers, max_sse_event_size=None)
        http = httpx2.AsyncClient(
            headers=server.headers,
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"response": [self._note_status, _mark_lost_session]},
        )
        await stack.enter_async_context(http)
        return streamable_http_client(server.url, http_client=http, max_sse_event_size=None)

    async def _note_status(self, response: httpx2.Response) -> None:
        self._refusal = response.status_code if response.is_error else None

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._refusal in (401, 403):
            return f"it answered HTTP {self._refusal}. Check the key in its 'headers'"
        if self._refusal and not self._server.sse and self._server.url.rstrip("/").endswith("/sse"):
            return f'it answered HTTP {self._refusal}. For the older transport, add "type": "sse"'
        if self._refusal:
            return f"it answered HTTP {self._refusal}. Check its URL, which often ends in /mcp"
        if isinstance(error, FileNotFoundError):
            return f"there is no {error.filename!r}. Check its 'command' and 'cwd'"
        if isinstance(error, ConnectionClosedError):
            return "the connection closed"
        return f"{type(error).__name__}: {error}".rstrip(".: ")


def _tail(file: IO[str]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - 4 * _STDERR_SHOWN))
    return file.read().strip()


class Connection:
    """A server's connection. It opens at first use, and again at the next use after the server is lost."""

    def __init__(self, server: Server, patience: float) -> None:
        self.server = server
        self._patience = patience
        self._session: _Session | None = None
        self._closed = False
        _open.add(self)

    def list_tools(self) -> Flow[list[types.Tool]]:
        listed = yield from _on_loop(self._ask(_all_tools, "list its tools", self._patience))
        return [tool for tool in listed if self.server.offers(tool.name)]

    def call(self, name: str, arguments: dict[str, Any]) -> Flow[types.CallToolResult]:
        return _on_loop(self._ask(lambda client: client.call_tool(name, arguments), f"run {name!r}"))

    def close(self) -> Flow[None]:
        async def close() -> None:
            self._closed = True
            if session := self._live_session():
                await session.end()
            _open.discard(self)

        return _on_loop(close())

    def _live_session(self) -> _Session | None:
        session = self._session
        # After a fork, the session and its loop are the parent's.
        is_ours = session is not None and session.task.get_loop() is asyncio.get_running_loop()
        return session if session and is_ours and not session.task.done() else None

    async def _ask(
        self, request: Callable[[Client], Coroutine[Any, Any, T]], what: str, timeout: float | None = None
    ) -> T:
        who = f"MCP server {self.server.name!r}"
        if self._closed:
            raise McpError(f"{who} cannot {what}: its tools were closed. Call mcp_tools again.")
        session = self._session = self._live_session() or _Session(self.server, self._patience)
        client = await session.client()
        try:
            async with asyncio.timeout(timeout):
                return await request(client)
        except (ConnectionClosedError, SessionNotFoundError):
            raise McpError(
                f"{who} was lost when asked to {what}, which may or may not have happened. "
                f"The next call connects again. The cause: {await session.end()}"
            ) from None
        except TimeoutError:
            raise McpError(f"{who} did not {what} in {timeout} s. Raise startup_timeout.") from None
        except (MCPError, RuntimeError, ValueError) as error:
            # The SDK raises RuntimeError or ValueError for a reply that breaks the protocol.
            raise McpError(f"{who} could not {what}: {self.server.redact(str(error))}") from None


async def _all_tools(client: Client) -> list[types.Tool]:
    """The tools on every page. A server that has only prompts or resources has none."""
    offers = client.server_capabilities
    if offers.tools is None and (offers.prompts is not None or offers.resources is not None):
        return []
    tools: dict[str, types.Tool] = {}
    # Only a missing cursor ends the list: an empty one is a cursor like any other. Some servers do send an
    # empty one to mean the end, and then answer it with their first page or with an error.
    cursor, seen = None, set[str | None]()
    while cursor not in seen:
        seen.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except (ConnectionClosedError, SessionNotFoundError):
            raise
        except MCPError as error:
            if cursor == "" or (cursor is None and error.code == types.METHOD_NOT_FOUND):
                break
            raise
        tools.update((tool.name, tool) for tool in page.tools)
        cursor = page.next_cursor
    return list(tools.values())


async def _mark_lost_session(response: httpx2.Response) -> None:
    """Turn a server's 400 or 410 for a session that it has lost into the 404 that the protocol asks for."""
    if response.status_code in (400, 410) and "mcp-session-id" in response.request.headers:
        body = await response.aread()
        # These codes say that the method or its arguments are wrong, which only a live session can tell.
        if b"session" in body.lower() or not re.search(rb'"code"\s*:\s*-3260[12]\b', body):
            response.status_code = 404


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
