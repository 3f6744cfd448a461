"""Tools, agents and teams, all built from ordinary graphs."""

from treadle.agent.budget import Budget
from treadle.agent.create import Agent, create_agent
from treadle.agent.delegation import handoff, total_usage
from treadle.agent.events import ToolEndEvent, ToolStartEvent
from treadle.agent.llm_node import LLMNode
from treadle.agent.mcp import McpError, McpTools, amcp_tools, mcp_tools
from treadle.agent.middleware import ModelCallRequest, ToolCallRequest, wrap_model_call, wrap_tool_call
from treadle.agent.runtime import InjectedState, InjectedStore, InjectedToolCallId, ToolRuntime
from treadle.agent.teams import create_supervisor, create_swarm
from treadle.agent.tool_node import ToolNode, tools_condition
from treadle.agent.tools import Tool, tool
from treadle.agent.tracing import enable_tracing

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
