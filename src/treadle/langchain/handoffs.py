"""What supervisors and swarms share: the tools by which one agent hands the conversation to another."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, tool

from treadle.errors import ConfigError
from treadle.graph import CompiledGraph
from treadle.langchain.injection import ToolRuntime

METADATA_KEY_HANDOFF_DESTINATION = "__handoff_destination"
"""In a tool's metadata, it names the agent that the tool hands over to."""


def in_tool_name(agent_name: str) -> str:
    return "_".join(agent_name.lower().split())


def handoff_tool(
    agent_name: str, name: str | None, description: str | None, hand_over: Callable[[Any, ToolMessage], Any]
) -> BaseTool:
    """`hand_over` makes the Command, from the state and the call's result."""
    name = name or f"transfer_to_{in_tool_name(agent_name)}"

    @tool(name, description=description or f"Ask agent '{agent_name}' for help")
    def transfer(runtime: ToolRuntime) -> Any:
        receipt = ToolMessage(
            f"Successfully transferred to {agent_name}", name=name, tool_call_id=runtime.tool_call_id
        )
        return hand_over(runtime.state, receipt)

    transfer.metadata = {METADATA_KEY_HANDOFF_DESTINATION: agent_name}
    return transfer


def destinations_of(tools: Iterable[BaseTool]) -> list[str]:
    marks = ((each.metadata or {}).get(METADATA_KEY_HANDOFF_DESTINATION) for each in tools)
    return [*filter(None, marks)]


def names_of(agents: Sequence[Any]) -> list[str]:
    names: list[Any] = [
        each.describe().name if isinstance(each, CompiledGraph) else each.name for each in agents
    ]
    if not names or None in names or len({*names}) < len(names):
        raise ConfigError(
            f"A team needs agents that each have a name= of their own, and their names are {names}."
        )
    return names
