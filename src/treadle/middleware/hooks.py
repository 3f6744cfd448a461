"""A middleware as plain data, and how its hooks are put in force for one call of a graph.

Hooks act at three levels. Some become nodes of an agent. Some are run by the graph's model and tool nodes.
The rest wrap the whole graph, or each model and tool beneath it, and the engine carries those down.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from treadle import flows
from treadle.errors import ConfigError
from treadle.flows import Flow, Parallel
from treadle.flows.methods import Method
from treadle.graph import FlowNode, GraphCall, Task, Wrapper
from treadle.messages import AIMessage
from treadle.middleware.requests import ModelCallRequest, ToolCallRequest, TurnRequest
from treadle.models import ChatModel, ModelRequest
from treadle.models.base import AskModel, ModelWrapper, resolve_model, to_reply
from treadle.tools import BaseTool, ToolLike
from treadle.tools.execution import Execution, Proceed, ToolWrapper

AS_NODES = ("before_turn", "before_model", "after_model", "after_turn")
IN_NODES = ("wrap_model_call", "before_tool", "wrap_tool_call", "after_tool")
AROUND_THE_GRAPH = ("wrap_turn", "wrap_every_model_call", "wrap_every_tool_call")
NAMES = (*AS_NODES, *IN_NODES, *AROUND_THE_GRAPH)


@dataclass(frozen=True, eq=False)
class Hooks(Wrapper):
    """What one middleware brings. As a Wrapper, it puts in force only the hooks around the graph."""

    name: str
    methods: Mapping[str, Method] = field(default_factory=dict)
    tools: tuple[ToolLike, ...] = ()
    state_schema: Any = None
    instructions: str = ""
    innermost: bool = False
    unlisted_tools: tuple[ToolLike, ...] = ()

    nested = True

    def among(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in self.methods]

    def bind(self, call: GraphCall) -> Wrapper:
        return _InForce(self, call)

    def given_to(self, call: GraphCall) -> Wrapper:
        """For middleware that is given to any graph, or to a run. What could not act there is refused."""
        for name in self.among(AS_NODES):
            raise ConfigError(
                f"{self.name}.{name} would never run: only create_agent makes nodes of such hooks. "
                "In a graph of your own, add a node that does its work."
            )
        if self.among(IN_NODES) or self.tools or self.unlisted_tools or self.instructions:
            if not any(isinstance(node.action, HookedNode) for node in call.graph.nodes.values()):
                raise ConfigError(
                    f"{self.name} acts on a graph's own LLMNode and ToolNode, and this graph has neither. "
                    "Give it to the agent, or use wrap_every_model_call and wrap_every_tool_call."
                )
            call.scratch[Hooks] = (self, *call.scratch.get(Hooks, ()))  # They are bound last to first.
        return self.bind(call)


class HookedNode(FlowNode):
    """A node that runs the hooks of `IN_NODES`, its own and those in its graph call's `scratch[Hooks]`."""


class _InForce(ModelWrapper, ToolWrapper):
    def __init__(self, hooks: Hooks, owner: GraphCall) -> None:
        self.innermost = hooks.innermost
        self.wraps_models = "wrap_every_model_call" in hooks.methods
        self._methods = hooks.methods
        self._owner = owner

    def wrap_graph(self, call: GraphCall, work: Flow[None]) -> Flow[None]:
        method = self._methods.get("wrap_turn")
        return work if method is None or call is not self._owner else _around_turn(method, call, work)

    def wrap_model(
        self, task: Task, ask: AskModel, model: ChatModel, request: ModelRequest
    ) -> Flow[AIMessage]:
        method = self._methods["wrap_every_model_call"]
        asked = ModelCallRequest.of(request, model, task.input, task, self._owner)

        def handler(passed: ModelCallRequest) -> Flow[AIMessage]:
            return (
                ask(model, request) if passed is asked else ask(resolve_model(passed.model), passed.plain())
            )

        return to_reply((yield from around(method, asked, handler)), method.name)

    def wrap_tool(self, task: Task, execution: Execution, proceed: Proceed) -> Flow[Any]:
        if (method := self._methods.get("wrap_every_tool_call")) is None:
            return proceed()
        asked = ToolCallRequest(
            execution.call, cast(BaseTool, execution.tool), execution.runtime(), task, self._owner
        )

        def handler(passed: ToolCallRequest) -> Flow[Any]:
            if passed.tool is not asked.tool or passed.tool_call != asked.tool_call:
                raise ConfigError(
                    f"{method.name} may not change a call that has been checked. Do it in wrap_tool_call."
                )
            return proceed()

        return around(method, asked, handler)


def around(method: Method, request: Any, inner: Callable[[Any], Flow[Any]]) -> Flow[Any]:
    """Call a wrap hook. Its handler blocks, is awaitable or is a flow, as the hook itself is."""
    if method.flow is not None:
        return (yield from method.flow(request, inner))
    blocking = request, lambda passed: flows.run(inner(passed))
    awaited = request, lambda passed: flows.arun(inner(passed))
    return (yield method.effect(blocking, awaited))


def _around_turn(method: Method, call: GraphCall, work: Flow[None]) -> Flow[None]:
    endings: list[BaseException | None] = []

    def handler(request: TurnRequest) -> Flow[None]:
        if endings:
            raise ConfigError(f"{method.name} may call its handler only once.")
        endings.append(None)
        try:
            yield from work
        except BaseException as error:
            endings[0] = error
            raise

    hook = around(method, TurnRequest(call), handler)
    if method.flow is None:
        yield Parallel([hook])  # A blocking hook must not hold up the thread that reads the stream.
    else:
        yield from hook
    if not endings:
        raise ConfigError(
            f"{method.name} must call its handler, or raise. To end a turn early, use before_turn."
        )
    if endings[0] is not None:
        raise endings[0]  # The turn did not finish, whatever the hook made of that.
