"""What LLMNode and ToolNode share."""

from abc import abstractmethod
from typing import Any

from treadle import flows
from treadle.engine.interface.control import START
from treadle.engine.interface.task import FlowNode
from treadle.engine.run.context import Task, current_task
from treadle.flows import Flow
from treadle.graph import StateGraph
from treadle.graph.compiled import AnyConfig
from treadle.middleware.budget import Budget, metered
from treadle.tools.runtime import read_key


class MessagesNode(FlowNode):
    """A node that reads messages and adds to them. It can also be called directly."""

    name: str
    messages_key: str
    _budget: Budget | None = None

    @abstractmethod
    def _work(self, state: Any, task: Task) -> Flow[Any]: ...

    def flow(self, state: Any, task: Any) -> Flow[Any]:
        return metered(self._budget, task, self._work(state, task))

    def invoke(self, state: Any, config: AnyConfig | None = None) -> Any:
        """Run on a state or a list of messages, from your own node or outside any graph. Gives the update."""
        return flows.run(self._invoke(state, config))

    __call__ = invoke

    async def ainvoke(self, state: Any, config: AnyConfig | None = None) -> Any:
        return await flows.arun(self._invoke(state, config))

    def _invoke(self, state: Any, config: AnyConfig | None) -> Flow[Any]:
        if (task := current_task()) is not None:
            key = f"{task.next_number('calls')}:{self.name}"
            return (yield from task.record(key, lambda inner: self.flow(state, inner)))
        lone = _Lone(self, state)
        graph = StateGraph(dict).add_node(self.name, lone).add_edge(START, self.name).compile()
        yield from graph._invoke({}, config, "values", False, {})
        return lone.update

    def _update(self, state: Any, messages: list[Any]) -> Any:
        return messages if isinstance(state, list) else {self.messages_key: messages}


class _Lone(FlowNode):
    """Gives a node the run that it needs, and keeps its update instead of applying it."""

    def __init__(self, node: FlowNode, state: Any) -> None:
        self._node = node
        self._state = state

    def flow(self, state: Any, task: Any) -> Flow[None]:
        self.update = yield from self._node.flow(self._state, task)


def messages_in(state: Any, key: str) -> list[Any]:
    messages = state if isinstance(state, list) else read_key(state, key)
    return (
        messages
        if type(messages) is list
        else list(messages)
        if isinstance(messages, list | tuple)
        else [messages]
    )
