"""MCP over streamable HTTP, where each served graph is a tool."""

from importlib import import_module

from fastapi import APIRouter, HTTPException, Request, Response

from treadle.server.service import off_loop
from treadle.server.web import CurrentSession, Protocol

router = APIRouter(prefix="/mcp")


def _error_body(status: int, message: str) -> object:
    return {
        "jsonrpc": "2.0",
        "id": None,
        "error": {"code": -32603 if status >= 500 else -32600, "message": message},
    }


PROTOCOL = Protocol(router, _error_body, exposed_headers=["Mcp-Session-Id"])


@router.post("")
@router.post("/")
async def exchange(session: CurrentSession, request: Request) -> Response:
    # The SDK takes half a second to load, which a server that gets no such request need not spend.
    await off_loop(import_module, f"{__name__}.exchanges")
    from treadle.server.protocols.mcp.exchanges import respond

    return await respond(session, request)


@router.api_route("", methods=["GET", "DELETE"], include_in_schema=False)
@router.api_route("/", methods=["GET", "DELETE"], include_in_schema=False)
async def decline() -> Response:
    """Clients ask for a stream of the server's own news, and end their sessions. There is neither."""
    raise HTTPException(405, "This server takes MCP's messages only by POST.", {"Allow": "POST"})
