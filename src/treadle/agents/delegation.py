"""The two ways in which an agent passes work on: asking another as a tool, and handing over to it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Unpack

from treadle.engine.interface.control import Command
from treadle.engine.program.state import Update, Values
from treadle.engine.run.context import Task, current_task, require_task
from treadle.engine.run.outcomes import Handover
from treadle.engine.run.subgraph_node import SubgraphNode
from treadle.errors import ConfigError, GraphDefinitionError, did_you_mean
from treadle.flows import Flow
from treadle.graph import CompiledGraph
from treadle.messages import AIMessage, HumanMessage, ToolCall, ToolMessage, Usage
from treadle.messages.parts import to_usage
from treadle.messages.repair import legal_name
from treadle.storage.log.saver import Saver
from treadle.tools.results import to_content
from treadle.tools.runtime import ToolRuntime
from treadle.tools.tool import Tool, ToolOptions

ACTIVE_AGENT = "active_agent"
SHOWN_OF_A_RESULT = 500


class AgentTool(Tool):
    """An agent that works on one task, in a conversation of its own, as a subgraph of the call."""

    _plumbing = True

    def __init__(self, agent: CompiledGraph, name: str | None = None, **options: Unpack[ToolOptions]) -> None:
        program = agent._program
        if not (name or program.name):
            raise ConfigError("This agent has no name. Use create_agent(name=...) or as_tool(name=...).")
        if "messages" not in program.input.keys or "messages" not in program.output.keys:
            raise ConfigError(f"The graph {agent.name!r} has no 'messages' key, so it cannot take a task.")
        # It is stored in its caller's thread, never in a thread of its own that every call would share.
        storage = None if isinstance(program.checkpointer, Saver) else program.checkpointer
        self.agent = CompiledGraph(replace(program, name=program.name or name, checkpointer=storage))
        about = getattr(agent, "description", None) or f"Give a task to the agent {self.agent.name}."
        options["description"] = options.get("description") or about

        def ask(task: Annotated[str, "What to do, with all that it needs: it sees nothing else."]) -> Any:
            return self.invoke({"task": task})

        super().__init__(ask, name or legal_name(agent.name), **options)

    def _perform(self, kwargs: dict[str, Any], runtime: Callable[[], ToolRuntime]) -> Flow[Any]:
        task = HumanMessage(kwargs["task"] if list(kwargs) == ["task"] else to_content(kwargs))
        config = None if current_task() else runtime().config
        output = yield from self.agent._invoke({"messages": [task]}, config, "values", False, {})
        messages = output["messages"]
        asked = max((place for place, each in enumerate(messages) if each.type == "human"), default=0)
        answer = output.get("structured_response")
        return _Answer(
            messages[-1].content if answer is None else to_content(answer), total_usage(messages[asked:])
        )

    def _invoke(self, given: Any, config: Any) -> Flow[Any]:
        value = yield from super()._invoke(given, config)
        return value.content if isinstance(value, _Answer) else value

    def _result(self, call: ToolCall, value: Any, messages_key: str = "messages") -> Any:
        spent = {"usage": dict(value.usage)} if value.usage.total_tokens else {}
        return super()._result(call, ToolMessage(value.content, call.id, response_metadata=spent))

    def progress(self, key: str, task: Task) -> str:
        """What an unfinished call had done, so that its caller does not have it done again."""
        inner = Task(task.frame, task.job, task.node, key)
        left = _Leftovers(self.agent._program).salvage(None, inner)
        results = [each for each in (left.updates[0]["messages"] if left else ()) if each.type == "tool"]
        lines = [f"\n- {result.name}: {result.text[:SHOWN_OF_A_RESULT]}" for result in results]
        return "".join([" Its own tool calls so far:", *lines]) if lines else ""


@dataclass(frozen=True)
class _Answer:
    content: Any
    usage: Usage


class _Leftovers(SubgraphNode):
    """Salvages a subgraph's whole state, where a node would hand over only its writes."""

    def _hand_over(self, task: Task, updates: list[Update], values: Values, upward: Any) -> Handover:
        return Handover([values], [])


def total_usage(messages: Iterable[Any]) -> Usage:
    """The tokens behind these messages, with those of the agents that were called as tools, at any depth."""
    total = Usage()
    for message in messages:
        if isinstance(message, AIMessage):
            total += message.usage
        elif isinstance(message, ToolMessage) and (spent := message.response_metadata.get("usage")):
            total += to_usage(spent)
    return total


class Handoff(Tool):
    _plumbing = True

    def __init__(self, target: str, name: str | None, description: str | None) -> None:
        self.target = target

        def transfer(**remarks: Any) -> Any:  # Models like to add a reason, which is no cause to refuse.
            return self._transfer()

        super().__init__(
            transfer,
            name or legal_name(f"transfer_to_{target}"),
            description=description or f"Hand the conversation over to the agent {target}.",
        )

    def _transfer(self) -> list[Any]:
        own = require_task("A handoff").frame
        # An agent that was called as a tool has no siblings: its caller waits for its answer.
        frames = [own, own.parent.frame] if own.parent and not own.parent.key else [own]
        team = next((frame for frame in reversed(frames) if self.target in frame.program.nodes), None)
        if team is None:
            hint = did_you_mean(self.target, list(frames[1].program.nodes)[1:]) if frames[1:] else ""
            raise GraphDefinitionError(
                f"handoff({self.target!r}) found no agent of that name beside this one. Put both in "
                f"create_swarm([...]), or make both nodes of one graph. {hint}".strip()
            )
        update = {ACTIVE_AGENT: self.target} if ACTIVE_AGENT in team.program.channels.keys else None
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
        return Handoff(agent.name, name, description or getattr(agent, "description", None))
    return Handoff(agent, name, description)
