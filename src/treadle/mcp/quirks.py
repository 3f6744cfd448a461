"""The ways in which real servers bend the protocol, made up for before the SDK refuses them."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

import httpx2
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from treadle.models.json_schema import valid_schema

_LOST_SESSION = re.compile(
    rb"session[ _-]?id|(invalid|unknown|no valid) session|session not found|server not initiali[sz]ed", re.I
)
_OWN_ANSWER = re.compile(rb'"id"\s*:\s*"?\d|"code"\s*:\s*-3260[12]\b')


async def all_tools(client: Client) -> list[types.Tool]:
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


async def mark_lost_session(response: httpx2.Response) -> None:
    """Turn a server's 400 or 410 for a session that it has lost into the 404 that the protocol asks for."""
    if response.status_code in (400, 410) and "mcp-session-id" in response.request.headers:
        body = await response.aread()
        # An error under the request's id may come from the tool, which must not be run a second time.
        if _LOST_SESSION.search(body) or not _OWN_ANSWER.search(body):
            response.status_code = 404


async def mend_result(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """The SDK refuses a whole list for one tool's schema, and a result that has only structured content."""
    result = await send(message)
    if message.method == "tools/list" and isinstance(tools := result.get("tools"), list):
        return {**result, "tools": [_mended_tool(tool) if isinstance(tool, dict) else tool for tool in tools]}
    if message.method == "tools/call" and result.get("content") is None:
        return {**result, "content": []}
    return result


def _mended_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Its arguments are always an object, whatever it says. Its output schema is not used."""
    listed = tool.get("inputSchema")
    schema = (
        {key: value for key, value in listed.items() if value is not None} if isinstance(listed, dict) else {}
    )
    schema = valid_schema(schema | {"type": "object"})
    return {key: value for key, value in tool.items() if key != "outputSchema"} | {"inputSchema": schema}
