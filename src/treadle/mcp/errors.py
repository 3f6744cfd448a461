"""What goes wrong with an MCP server. It is apart from the connection, whose SDK is slow to import."""

from treadle.errors import TreadleError


class McpError(TreadleError):
    """An MCP server did not start, was lost, or reported that a call failed."""
