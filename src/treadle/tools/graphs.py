"""A graph as a tool: an agent that works on one task, in a conversation of its own."""

from collections.abc import Iterable
from typing import Any, Unpack

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.graph import CompiledGraph, GraphTool, Task, current_task
from treadle.messages import AIMessage, HumanMessage, ToolCall, ToolMessage, Usage, to_message
from treadle.messages.parts import to_usage
from treadle.tools.functions import Tool, ToolOptions
from treadle.tools.results import Result, to_content, to_result
from treadle.tools.runtime import ToolRuntime


class AgentTool(Tool):
    """It runs the graph as a subgraph of the call."""

    only_steers = True

    def __init__(self, agent: CompiledGraph, name: str | None = None, **options: Unpack[ToolOptions]) -> None:
        from treadle.models.schema import graph_spec

        info, spec = agent.describe(), graph_spec(GraphTool(agent, name, dict(options)))
        if "messages" not in info.input_keys or "messages" not in info.output_keys:
            raise ConfigError(f"The graph {agent.name!r} has no 'messages' key, so it cannot take a task.")
        # It is stored in its caller's thread, never in a thread of its own that every call would share.
        storage = agent.checkpointer if isinstance(agent.checkpointer, bool) else None
        self.agent = agent.with_settings(name=info.name or name, checkpointer=storage)
        options["description"] = spec.description

        def ask(task: str) -> Any:
            return self.invoke({"task": task})

        super().__init__(ask, spec.name, **options)
        if self.args_schema is not options.get("args_schema"):
            self.spec = spec

    def run(self, args: dict[str, Any], runtime: ToolRuntime) -> Flow[ToolMessage]:
        task = HumanMessage(args["task"] if list(args) == ["task"] else to_content(args))
        config = None if current_task() else runtime.config
        output = yield from self.agent.prepare({"messages": [task]}, config).flow()
        messages = list(map(to_message, output["messages"]))
        asked = max((place for place, each in enumerate(messages) if each.type == "human"), default=0)
        answer, usage = output.get("structured_response"), total_usage(messages[asked:])
        return ToolMessage(
            messages[-1].content if answer is None else to_content(answer),
            runtime.tool_call_id,
            response_metadata={"usage": dict(usage)} if usage.total_tokens else {},
        )

    def to_result(self, call: ToolCall, value: Any, messages_key: str = "messages") -> Result:
        return to_result(call, value, messages_key)

    def _plain_value(self, value: Any) -> Any:
        return value.content

    def results_so_far(self, task: Task, key: str) -> list[ToolMessage]:
        """The results that the agent's own tools had given in an unfinished call. It blocks."""
        left = self.agent.left_unfinished(task, key) or {}
        return [each for each in map(to_message, left.get("messages", ())) if isinstance(each, ToolMessage)]


def total_usage(messages: Iterable[Any]) -> Usage:
    """The tokens behind these messages, with those of the agents that were called as tools, at any depth."""
    total = Usage()
    for message in map(to_message, messages):
        if isinstance(message, AIMessage):
            total += message.usage
        elif isinstance(message, ToolMessage) and (spent := message.response_metadata.get("usage")):
            total += to_usage(spent)
    return total
