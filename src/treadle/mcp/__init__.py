"""Tools from MCP servers."""

from treadle.mcp.errors import McpError
from treadle.mcp.tools import McpTools, amcp_tools, mcp_tools

__all__ = ["McpError", "McpTools", "amcp_tools", "mcp_tools"]
