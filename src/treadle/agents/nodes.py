"""What LLMNode and ToolNode share."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

from treadle import flows
from treadle.agents.updates import in_order, take_jump, without_jumps
from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.graph import END, START, AnyConfig, Command, FlowNode, StateGraph, Task, current_task
from treadle.messages import AIMessage, ToolCall, ToolMessage, to_message
from treadle.middleware.base import hooks_of
from treadle.middleware.hooks import AROUND_THE_GRAPH, AS_NODES, HookedNode, Hooks
from treadle.tools.runtime import digest, read_key


class MessagesNode(HookedNode):
    """A node that reads messages and adds to them. It can also be called directly."""

    name: str
    messages_key: str
    _loops_to: str | None = None
    _in_agent = False

    @abstractmethod
    def _work(self, state: Any, task: Task) -> Flow[Any]: ...

    @abstractmethod
    def _take_on(self, middleware: Sequence[Hooks]) -> None:
        """Add middleware, outside what the node has already. Replace attributes, and change none in place."""

    def _take_on_own(self, middleware: Sequence[object]) -> None:
        given = hooks_of(middleware)
        for each in given:
            for hook in each.among((*AS_NODES, *AROUND_THE_GRAPH)):
                home = "create_agent" if hook in AS_NODES else "compile(middleware=[...])"
                raise ConfigError(f"{each.name}.{hook} would never run in one node. Give it to {home}.")
        if given:
            self._take_on(given)

    def in_agent(self, middleware: Sequence[Hooks]) -> Self:
        """Mark this node as part of a `create_agent` loop, so that its middleware may jump to other nodes."""
        self._in_agent = True
        if middleware:
            self._take_on(middleware)
        return self

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        node = self._in_graph(task) if Hooks in task.graph_call.scratch else self
        return node._work(state, task)

    def _with_commands(self, update: Any, commands: Sequence[Command[Any]], task: Task) -> list[Any]:
        parts = in_order([Command(update=update), *commands], task)
        if self._in_agent:
            parts = without_jumps(parts, task)
        if self._loops_to is not None and take_jump(task) == END:
            task.skip_edge(self._loops_to)
        return parts

    def _in_graph(self, task: Task) -> Self:
        """This node with the middleware that its graph was compiled or run with."""
        scratch = task.graph_call.scratch
        if Hooks not in scratch:
            return self
        if (Hooks, self) not in scratch:
            extended = copy(self)
            extended._take_on(scratch[Hooks])
            scratch[Hooks, self] = extended
        node: Self = scratch[Hooks, self]
        return node

    def invoke(self, state: Any, config: AnyConfig | None = None) -> Any:
        """Run on a state or a list of messages, from your own node or outside any graph. Gives the update."""
        return flows.run(self._invoke(state, config))

    __call__ = invoke

    async def ainvoke(self, state: Any, config: AnyConfig | None = None) -> Any:
        return await flows.arun(self._invoke(state, config))

    def _invoke(self, state: Any, config: AnyConfig | None) -> Flow[Any]:
        if (task := current_task(config)) is not None:
            return (
                yield from task.record(self._record_key(state, task), lambda inner: self.flow(state, inner))
            )
        lone = _Lone(self, state)
        graph = StateGraph(dict).add_node(self.name, lone).add_edge(START, self.name).compile()
        yield from graph.prepare({}, config).flow()
        return lone.update

    def _record_key(self, state: Any, task: Task) -> str:
        """A node's own threads come in any order, so their calls are told apart by what they are given."""
        if task is current_task():
            return f"{task.next_number('calls')}:{self.name}"
        given = state if isinstance(state, ToolCall) else messages_in(state, self.messages_key)
        name = f"{self.name}-{digest(repr(given))[:12]}"
        return f"{task.next_number(name)}:{name}"

    def _update(self, state: Any, messages: list[Any]) -> Any:
        return messages if isinstance(state, list) else {self.messages_key: messages}


class _Lone(FlowNode):
    """Gives a node the run that it needs, and keeps its update instead of applying it."""

    def __init__(self, node: FlowNode, state: Any) -> None:
        self._node = node
        self._state = state

    def flow(self, state: Any, task: Task) -> Flow[None]:
        self.update = yield from self._node.flow(self._state, task)


def messages_in(state: Any, key: str) -> list[Any]:
    messages = state if isinstance(state, list) else read_key(state, key)
    if isinstance(messages, list):
        return messages
    return list(messages) if isinstance(messages, tuple) else [messages]


def last_results(messages: Sequence[Any]) -> list[ToolMessage]:
    """The tool results with which the messages end, newest first."""
    results = []
    for message in map(to_message, reversed(messages)):
        if not isinstance(message, ToolMessage):
            break
        results.append(message)
    return results


def open_calls(messages: Sequence[Any]) -> Sequence[ToolCall] | None:
    """The calls of the last reply that have no result yet, or None if there is no reply."""
    answered: set[str] = set()
    for message in map(to_message, reversed(messages)):
        if isinstance(message, AIMessage):
            calls = message.tool_calls
            return [call for call in calls if call.id not in answered] if answered else calls
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
    return None
