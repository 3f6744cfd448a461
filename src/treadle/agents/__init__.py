"""Agents and teams, all built from ordinary graphs."""

from treadle.agents.create import Agent, create_agent
from treadle.agents.handoffs import handoff
from treadle.agents.llm_node import LLMNode
from treadle.agents.teams import create_supervisor, create_swarm
from treadle.agents.tool_node import ToolNode, tools_condition

__all__ = [
    "Agent",
    "LLMNode",
    "ToolNode",
    "create_agent",
    "create_supervisor",
    "create_swarm",
    "handoff",
    "tools_condition",
]
