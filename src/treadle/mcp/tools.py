"""The tools of MCP servers, as Treadle's own."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from treadle import flows
from treadle.errors import ConfigError, InvalidUpdateError, did_you_mean, import_extra
from treadle.flows import Call, Flow, Parallel
from treadle.mcp.errors import McpError
from treadle.messages import FilePart, ImagePart, TextPart
from treadle.messages.parts import Part
from treadle.messages.repair import legal_name
from treadle.models.request import distinct_name
from treadle.tools import Tool, ToolRuntime

if TYPE_CHECKING:
    from mcp import types

    from treadle.mcp.connection import Connection

Servers: TypeAlias = str | os.PathLike[str] | list[str] | tuple[str, ...] | Mapping[str, Any]
Approval: TypeAlias = bool | Collection[str] | Callable[[str, dict[str, Any]], Any]

# Any other kind would be refused by the providers, in this turn and in every later one.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class McpTool(Tool):
    def __init__(
        self, connection: "Connection", listed: "types.Tool", name: str, timeout: float | None
    ) -> None:
        from treadle.mcp.arguments import lenient_format

        self._connection = connection
        self._remote_name = listed.name

        def call(**arguments: Any) -> Any:
            return self.invoke(arguments)

        description = listed.description or listed.title or listed.name
        if not listed.name.isascii() and listed.name not in description:
            description = f"{listed.name}: {description}"
        shape = lenient_format(listed.input_schema)
        super().__init__(call, name, description=description, args_schema=shape, timeout=timeout)
        self.args_schema = listed.input_schema

    def run(self, args: dict[str, Any], runtime: ToolRuntime) -> Flow[Any]:
        result = yield from self._connection.call(self._remote_name, args)
        parts = [_to_part(block) for block in result.content]
        texts = [part.text for part in parts if isinstance(part, TextPart)]
        if result.structured_content is not None and not _is_said(result.structured_content, texts):
            texts.append(json.dumps(result.structured_content, ensure_ascii=False))
            parts.append(TextPart(texts[-1]))
        if result.is_error:
            raise McpError(self._connection.server.redact("\n".join(texts)) or "The call failed.")
        return "\n".join(texts) if len(texts) == len(parts) else parts


class McpTools(list[Tool]):
    """A list of tools, whose servers run until it is closed or the process ends."""

    def __init__(self, tools: Iterable[Tool] = (), connections: Iterable[Any] = ()) -> None:
        super().__init__(tools)
        self._connections: list[Connection] = list(connections)

    def close(self) -> None:
        """Stop the servers that were started, and close every connection."""
        flows.run(self._close())

    async def aclose(self) -> None:
        await flows.arun(self._close())

    def _close(self) -> Flow[None]:
        yield Parallel([connection.close() for connection in self._connections])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def mcp_tools(
    servers: Servers,
    *,
    needs_approval: Approval = False,
    timeout: float | None = None,
    startup_timeout: float = 60,
) -> McpTools:
    """Connect to MCP servers and give their tools, which work in sync and async code alike.

    `servers` is a URL, a command line, one server's dict, an `{"mcpServers": ...}` dict, or the path of
    a JSON file with one. `needs_approval` is True, some tools' names, or a function of a tool's name and
    its arguments. `timeout` limits each call.
    """
    return flows.run(_connect(servers, needs_approval, timeout, startup_timeout))


async def amcp_tools(
    servers: Servers,
    *,
    needs_approval: Approval = False,
    timeout: float | None = None,
    startup_timeout: float = 60,
) -> McpTools:
    """`mcp_tools` for async code: it connects without blocking the event loop."""
    return await flows.arun(_connect(servers, needs_approval, timeout, startup_timeout))


def _connect(servers: Servers, approval: Approval, timeout: float | None, patience: float) -> Flow[McpTools]:
    from treadle.mcp.servers import read_servers

    found = read_servers(servers)
    yield Call(import_extra, "mcp", "mcp")
    from treadle.mcp.connection import Connection

    connections = [Connection(server, patience) for server in found]
    tools = McpTools((), connections)
    try:
        listings = yield Parallel([connection.list_tools() for connection in connections])
        offers = [(each, tool) for each, listed in zip(connections, listings, strict=True) for tool in listed]
        names = _names([(connection.server.name, listed.name) for connection, listed in offers])
        made = [McpTool(*offer, name, timeout) for offer, name in zip(offers, names, strict=True)]
        _require_approval(made, approval)
    except GeneratorExit:
        raise
    except BaseException:
        yield from tools._close()
        raise
    tools += made
    return tools


def _names(offers: list[tuple[str, str]]) -> list[str]:
    """Legal and distinct names. Tools that would share one get their server's name in front."""
    uses = Counter(_legal(tool) for _, tool in offers)
    names: list[str] = []
    for server, tool in offers:
        name = _legal(tool) if uses[_legal(tool)] == 1 else _legal(f"{server}_{tool}")
        if name in names:
            name = next(free for number in count(2) if (free := f"{name[:58]}_{number}") not in names)
        names.append(name)
    return names


def _legal(name: str) -> str:
    """A name in another script must not depend on the order of the list, since threads store it."""
    return legal_name(name) if name.isascii() else distinct_name(name)


def _require_approval(tools: list[McpTool], approval: Approval) -> None:
    if callable(approval):
        for tool in tools:
            tool.needs_approval = partial(_ask_rule, approval, tool.name)
    elif isinstance(approval, Collection):
        wanted = {approval} if isinstance(approval, str) else set(approval)
        known = [name for tool in tools for name in (tool.name, tool._remote_name)]
        for name in wanted.difference(known):  # A misspelt name must not leave a tool unguarded.
            hint = did_you_mean(name, dict.fromkeys(known))
            raise ConfigError(f"needs_approval names {name!r}, which no server offers. {hint}")
        for tool in tools:
            tool.needs_approval = not wanted.isdisjoint((tool.name, tool._remote_name))
    else:
        for tool in tools:
            tool.needs_approval = bool(approval)


def _ask_rule(rule: Callable[[str, dict[str, Any]], Any], name: str, /, **arguments: Any) -> Any:
    return rule(name, arguments)


def _is_said(structured: Any, texts: list[str]) -> bool:
    """Whether the text blocks already hold the structured result, as the protocol asks of servers."""
    values = [_parsed(text) for text in texts]
    if structured in values:
        return True
    # The Python SDK wraps a result that is not an object, and gives each item of a list a block of its own.
    is_wrapped = isinstance(structured, dict) and list(structured) == ["result"]
    return bool(texts) and is_wrapped and structured["result"] in (*texts, *values, texts, values)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _to_part(block: Any) -> Part:
    if block.type == "resource_link":
        return TextPart(f"[{block.name}]({block.uri})")
    item = block.resource if block.type == "resource" else block
    if (text := getattr(item, "text", None)) is not None:
        return TextPart(text)
    kind, data = getattr(item, "mime_type", None), getattr(item, "data", None) or getattr(item, "blob", "")
    with suppress(InvalidUpdateError):  # Data that is not base64 gets the line below.
        if data and kind in _IMAGE_TYPES:
            return ImagePart(f"data:{kind};base64,{data}")
        if data and kind == "application/pdf":
            return FilePart(f"data:{kind};base64,{data}", str(item.uri).rpartition("/")[2] or None)
    return TextPart(f"[The result holds {kind or block.type} data, which a model cannot be shown.]")
