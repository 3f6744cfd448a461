"""Handing the conversation over to another agent."""

from typing import Any

from treadle.errors import ConfigError, GraphDefinitionError, did_you_mean
from treadle.graph import Command, CompiledGraph, require_task
from treadle.models.request import distinct_name
from treadle.tools import Tool

ACTIVE_AGENT = "active_agent"


class Handoff(Tool):
    only_steers = True

    def __init__(self, target: str, name: str | None, description: str | None) -> None:
        self.target = target

        def transfer(**remarks: Any) -> Any:  # Models like to add a reason, which is no cause to refuse.
            return self._transfer()

        super().__init__(
            transfer,
            name or distinct_name(f"transfer_to_{target}"),
            description=description or f"Hand the conversation over to the agent {target}.",
        )

    def _transfer(self) -> list[Any]:
        own = require_task("A handoff").graph_call
        # An agent that was called as a tool has no siblings: its caller waits for its answer.
        parent = own.caller.graph_call if own.caller and not own.caller.key else None
        team = next((each for each in (parent, own) if each and self.target in each.graph.nodes), None)
        if team is None:
            hint = did_you_mean(self.target, parent.graph.nodes) if parent else ""
            raise GraphDefinitionError(
                f"handoff({self.target!r}) found no agent of that name beside this one. Put both in "
                f"create_swarm([...]), or make both nodes of one graph. {hint}".strip()
            )
        update = {ACTIVE_AGENT: self.target} if ACTIVE_AGENT in team.graph.keys else None
        command: Command[Any] = Command(
            goto=self.target, update=update, graph=None if team is own else Command.PARENT
        )
        return [f"Transferred to {self.target}.", command]


def handoff(
    agent: str | CompiledGraph | None = None, *, description: str | None = None, name: str | None = None
) -> Tool:
    """A tool, `transfer_to_<agent>`, that gives the conversation to a sibling once all calls are answered.

    `name` renames the tool. Given alone, it is the agent's name.
    """
    if agent is None:
        agent, name = name, None
    if not agent or not isinstance(agent, str | CompiledGraph):
        raise ConfigError(f"handoff takes an agent or its name, as in handoff('billing'), not {agent!r:.60}.")
    if isinstance(agent, CompiledGraph):
        return Handoff(agent.name, name, description or agent.describe().description)
    return Handoff(agent, name, description)
