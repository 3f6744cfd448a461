"""What ported code imported from `langgraph_swarm`: agents that hand the conversation to one another."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from treadle.errors import ConfigError, did_you_mean
from treadle.graph import START, never_blocks
from treadle.langchain.command import Command
from treadle.langchain.graphs import StateGraph
from treadle.langchain.handoffs import (
    METADATA_KEY_HANDOFF_DESTINATION,
    destinations_of,
    handoff_tool,
    names_of,
)
from treadle.langchain.reducer import MessagesState
from treadle.langchain.tool_node import ToolNode
from treadle.tools.runtime import read_key

__all__ = [
    "METADATA_KEY_HANDOFF_DESTINATION",
    "SwarmState",
    "add_active_agent_router",
    "create_handoff_tool",
    "create_swarm",
    "get_handoff_destinations",
]


class SwarmState(MessagesState):
    """The messages, and the name of the agent that has the conversation."""

    active_agent: str | None


def create_handoff_tool(
    *, agent_name: str, name: str | None = None, description: str | None = None
) -> BaseTool:
    """A tool that makes another agent the active one, for this turn and those after it."""

    def hand_over(state: Any, receipt: ToolMessage) -> Any:
        update = {"messages": [*read_key(state, "messages"), receipt], "active_agent": agent_name}
        return Command(graph=Command.PARENT, goto=agent_name, update=update)

    return handoff_tool(agent_name, name, description, hand_over)


def get_handoff_destinations(agent: Any, tool_node_name: str = "tools") -> list[str]:
    """The names of the agents that this agent's handoff tools lead to."""
    node = agent.describe().nodes.get(tool_node_name)
    return (
        destinations_of(node.action.tools_by_name.values())
        if node and isinstance(node.action, ToolNode)
        else []
    )


def add_active_agent_router(
    builder: StateGraph, *, route_to: Sequence[str], default_active_agent: str
) -> StateGraph:
    """Begin each turn at the agent that was last handed to."""
    if default_active_agent not in route_to:
        raise ConfigError(
            f"No agent is named {default_active_agent!r}. {did_you_mean(default_active_agent, route_to)}"
        )

    @never_blocks
    def route_to_active_agent(state: Any) -> Any:
        active = state.get("active_agent") if isinstance(state, dict) else state.active_agent
        return active or default_active_agent

    return builder.add_conditional_edges(START, route_to_active_agent, [*route_to])


def create_swarm(
    agents: Sequence[Any],
    *,
    default_active_agent: str,
    state_schema: Any = SwarmState,
    context_schema: Any = None,
    config_schema: Any = None,
) -> StateGraph:
    """The team's graph, which is still to be compiled."""
    if not any("active_agent" in getattr(cls, "__annotations__", ()) for cls in state_schema.__mro__):
        raise ConfigError("A swarm's state_schema needs the key 'active_agent'. Derive it from SwarmState.")
    builder = StateGraph(state_schema, context_schema or config_schema)
    add_active_agent_router(builder, route_to=names_of(agents), default_active_agent=default_active_agent)
    for agent in agents:
        builder.add_node(agent.name, agent, destinations=get_handoff_destinations(agent))
    return builder
