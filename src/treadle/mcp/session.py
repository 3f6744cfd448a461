"""Starting a server or reaching it, holding the SDK's client open, and saying why that failed."""

import asyncio
import math
import os
from contextlib import AsyncExitStack, nullcontext
from contextvars import Context
from tempfile import TemporaryFile
from typing import IO, Any

import anyio
import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from treadle.mcp.errors import McpError
from treadle.mcp.quirks import mark_lost_session, mend_result
from treadle.mcp.servers import Server

_STDERR_SHOWN = 1500


class Session:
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
        self._output: Any = None
        self.is_forgotten = False
        """Whether the server has said that it does not know this session."""
        self.requests = 0
        """How many requests are waiting for their answers."""
        self.task = asyncio.create_task(self._hold(), context=Context())

    @property
    def is_over(self) -> bool:
        """Whether a request would be in vain. A command that has exited has closed its output."""
        has_exited = self._output is not None and not self._output.statistics().open_send_streams
        return self.task.done() or self.is_forgotten or has_exited

    async def client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise McpError(f"MCP server {self._server.name!r} did not start: {self._failure}")
        return self._client

    def stop(self) -> None:
        self._scope.cancel()

    async def end(self) -> str:
        """Stop the server, and say what is known of why it failed."""
        self.stop()
        await asyncio.wait([self.task])
        return self._failure

    async def _hold(self) -> None:
        reason = ""
        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    # A result that does not fit its schema still tells the model what the tool has done.
                    transport = await self._transport(stack)
                    client = Client(transport, middleware=[mend_result], validate_tool_results=False)
                    self._client = await stack.enter_async_context(client)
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
            streams = await stack.enter_async_context(stdio_client(parameters, errlog=self._stderr))
            self._output = streams[0]
            return nullcontext(streams)
        if server.sse:
            return sse_client(server.url, server.headers, max_sse_event_size=None)
        http = httpx2.AsyncClient(
            headers=server.headers,
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"response": [self._note_status, mark_lost_session]},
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
