"""A graph as a tool: an agent that works on one task, in a conversation of its own."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.graph import Command, CompiledGraph, GraphTool, Overwrite, Reducer, Task, current_task
from treadle.messages import AIMessage, HumanMessage, ToolCall, ToolMessage, Usage, to_message
from treadle.messages.parts import to_usage
from treadle.tools.functions import Tool, ToolOptions
from treadle.tools.results import Result, joined, message_of, to_content, to_result
from treadle.tools.runtime import ToolRuntime, read_key


class SharedReducer(Reducer):
    """An agent shares a key with the agents that it calls as tools, if both give it such a reducer.

    Each of those works on a value of its own, and what it did is written to its caller when it ends.
    """

    def lend(self, value: Any) -> Any:
        """The value that the called agent starts with, when its caller's key holds `value`."""
        raise NotImplementedError

    def take_back(self, value: Any) -> Any:
        """The write to the caller's key, or None, when the called agent's key ends as `value`."""
        raise NotImplementedError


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

    def run(self, args: dict[str, Any], runtime: ToolRuntime) -> Flow[Result]:
        task = HumanMessage(args["task"] if list(args) == ["task"] else to_content(args))
        caller = current_task()
        # Only a tool node can apply the update that comes back.
        shared = self._shared_with(caller) if caller and runtime.toolbox else {}
        lent = {key: each.lend(read_key(runtime.state, key)) for key, each in shared.items()}
        if self.agent.checkpointer is True:  # It still has the values of its last call.
            lent = {key: Overwrite(value) for key, value in lent.items()}
        output = yield from self.agent.prepare(
            {"messages": [task], **lent}, None if caller else runtime.config
        ).flow()
        messages = list(map(to_message, output["messages"]))
        asked = max((place for place, each in enumerate(messages) if each.type == "human"), default=0)
        answer, usage = output.get("structured_response"), total_usage(messages[asked:])
        report = ToolMessage(
            messages[-1].content if answer is None else to_content(answer),
            runtime.tool_call_id,
            response_metadata={"usage": dict(usage)} if usage.total_tokens else {},
        )
        return joined(report, _taken_back(shared, output))

    def _shared_with(self, caller: Task) -> dict[str, SharedReducer]:
        own, theirs = self.agent.describe(), caller.graph_call.graph.reducers
        return {
            key: reducer
            for key, reducer in own.reducers.items()
            if isinstance(reducer, SharedReducer)
            and type(theirs.get(key)) is type(reducer)
            and key in own.input_keys
        }

    def to_result(self, call: ToolCall, value: Any, messages_key: str = "messages") -> Result:
        return to_result(call, value, messages_key)

    def _plain_value(self, value: Any) -> Any:
        return message_of(value).content

    def work_so_far(self, task: Task, key: str) -> tuple[list[ToolMessage], list[Command[Any]]]:
        """Its own tools' results in an unfinished call, and what it did to shared keys. It blocks."""
        left = self.agent.left_unfinished(task, key) or {}
        done = [each for each in map(to_message, left.get("messages", ())) if isinstance(each, ToolMessage)]
        return done, _taken_back(self._shared_with(task), left)


def _taken_back(shared: Mapping[str, SharedReducer], values: Mapping[str, Any]) -> list[Command[Any]]:
    writes = {key: reducer.take_back(values[key]) for key, reducer in shared.items() if key in values}
    update = {key: write for key, write in writes.items() if write is not None}
    return [Command(update=update)] if update else []


def total_usage(messages: Iterable[Any]) -> Usage:
    """The tokens behind these messages, with those of the agents that were called as tools, at any depth."""
    total = Usage()
    for message in map(to_message, messages):
        if isinstance(message, AIMessage):
            total += message.usage
        elif isinstance(message, ToolMessage) and (spent := message.response_metadata.get("usage")):
            total += to_usage(spent)
    return total
