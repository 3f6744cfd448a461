"""Tools, agents and teams, all built from ordinary graphs."""

from treadle.agents.create import Agent, create_agent
from treadle.agents.delegation import handoff, total_usage
from treadle.agents.llm_node import LLMNode
from treadle.agents.teams import create_supervisor, create_swarm
from treadle.agents.tool_node import ToolNode, tools_condition
from treadle.mcp.tools import McpError, McpTools, amcp_tools, mcp_tools
from treadle.middleware.budget import Budget
from treadle.middleware.hooks import ModelCallRequest, ToolCallRequest, wrap_model_call, wrap_tool_call
from treadle.tools.events import ToolEndEvent, ToolStartEvent
from treadle.tools.runtime import InjectedState, InjectedStore, InjectedToolCallId, ToolRuntime
from treadle.tools.tool import Tool, tool
from treadle.tracing.switch import enable_tracing

__all__ = [
    "Agent",
    "Budget",
    "InjectedState",
    "InjectedStore",
    "InjectedToolCallId",
    "LLMNode",
    "McpError",
    "McpTools",
    "ModelCallRequest",
    "Tool",
    "ToolCallRequest",
    "ToolEndEvent",
    "ToolNode",
    "ToolRuntime",
    "ToolStartEvent",
    "amcp_tools",
    "create_agent",
    "create_supervisor",
    "create_swarm",
    "enable_tracing",
    "handoff",
    "mcp_tools",
    "tool",
    "tools_condition",
    "total_usage",
    "wrap_model_call",
    "wrap_tool_call",
]
