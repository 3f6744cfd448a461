"""An MCP server for tests: over stdio, or over HTTP on a loopback port, which it prints."""

import asyncio
import os
import socket
import sys

from mcp.server.mcpserver import Audio, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="ERROR")
arrivals = asyncio.Barrier(2)


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="who.am/i")
def identity() -> str:
    return f"{os.environ.get('WHO')} {os.getpid()}"


@server.tool(structured_output=False)
def media():
    return ["A dot.", Image(data=b"\x89PNG", format="png"), Audio(data=b"RIFF", format="wav")]


@server.tool()
def refuse() -> str:
    raise ToolError("No such order.")


@server.tool()
async def meet() -> str:
    """Returns only once two calls are in it."""
    await arrivals.wait()
    return "met"


@server.tool()
def die() -> str:
    print(f"out of memory, with key {os.environ.get('WHO')}", file=sys.stderr, flush=True)
    os._exit(1)


def serve_http():
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", b"Bearer open-sesame") in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([listener])


if __name__ == "__main__":
    serve_http() if "http" in sys.argv else server.run()
