"""create_agent: a model and its tools in a loop, as an ordinary graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypedDict, Unpack

from treadle.agents.delegation import AgentTool
from treadle.agents.llm_node import STRUCTURED_RESPONSE, LLMNode, Model, Prompt
from treadle.agents.nodes import messages_in
from treadle.agents.states import agent_state
from treadle.agents.tool_node import ToolNode, tools_condition
from treadle.engine.program.nodes import Program
from treadle.errors import ConfigError, did_you_mean
from treadle.graph import END, START, CompiledGraph, Send, StateGraph
from treadle.graph.compiled import AnyConfig
from treadle.middleware import summary
from treadle.middleware.budget import Budget
from treadle.storage.log.saver import Saver
from treadle.tools.results import ErrorPolicy
from treadle.tools.tool import Tool, ToolLike, to_tools


class Agent(CompiledGraph):
    """A compiled graph that other agents can call."""

    def __init__(self, program: Program, description: str | None = None) -> None:
        super().__init__(program)
        self.description = description
        """What it is good for, as other agents are told."""

    def with_config(self, config: AnyConfig | None = None, **more: Any) -> "Agent":
        return Agent(super().with_config(config, **more)._program, self.description)

    def with_storage(
        self, checkpointer: Saver | None = None, store: Any = None, *, name: str | None = None
    ) -> "Agent":
        return Agent(super().with_storage(checkpointer, store, name=name)._program, self.description)


class AgentOptions(TypedDict, total=False):
    system_prompt: Prompt
    name: str | None
    description: str | None
    checkpointer: Saver | bool | None
    store: Any
    state_schema: Any
    context_schema: Any
    response_format: Any
    max_context_tokens: int | None
    summarize: bool | Model
    budget: Budget | None
    middleware: Sequence[object]
    handle_tool_errors: ErrorPolicy
    interrupt_before: Iterable[str] | None
    interrupt_after: Iterable[str] | None


def create_agent(
    model: Model | None = None, tools: Iterable[ToolLike] | None = None, **options: Unpack[AgentOptions]
) -> Agent:
    """A graph of two nodes, "model" and "tools", that runs until the model calls no tool.

    With no `model`, each run names one in `configurable.model`. The options are those of `AgentOptions`.
    """
    return build_agent(model, to_tools(tools), {}, options)


def build_agent(
    model: Model | None, tools: Mapping[str, Tool], members: Mapping[str, AgentTool], options: AgentOptions
) -> Agent:
    """The loop. `members` are tools that get nodes of their own, under these names."""
    for unknown in options.keys() - AgentOptions.__optional_keys__:
        raise TypeError(
            f"An agent has no option {unknown!r}. {did_you_mean(unknown, AgentOptions.__annotations__)}"
        )
    offered = to_tools([*tools.values(), *members.values()])
    middleware, errors = options.get("middleware", ()), options.get("handle_tool_errors", True)
    llm = LLMNode(
        model,
        offered.values(),
        name="model",
        system_prompt=options.get("system_prompt"),
        max_context_tokens=options.get("max_context_tokens"),
        summarize=options.get("summarize", False),
        response_format=options.get("response_format"),
        middleware=middleware,
    )
    runner = partial(ToolNode, handle_tool_errors=errors, middleware=middleware)
    runners = [runner(offered.values()), *(runner([member], name=name) for name, member in members.items())]
    for member in members.values():
        del runners[0].delegates[member.name]  # It is drawn as its own node.
    builder: StateGraph = StateGraph(_state_schema(options), options.get("context_schema"))
    for node in (llm, *runners):
        node._budget = checked_budget(options.get("budget"))
        builder.add_node(node)
    builder.add_edge(START, "model")
    names = [node.name for node in runners]
    builder.add_conditional_edges("model", _dispatch(members) if members else tools_condition, [*names, END])
    direct = {name for name, each in offered.items() if each.return_direct}
    for name in names:
        if direct:
            builder.add_conditional_edges(name, _unless_direct(direct), ["model", END])
        else:
            builder.add_edge(name, "model")
    program = builder.compile(
        options.get("checkpointer"),
        store=options.get("store"),
        name=options.get("name"),
        interrupt_before=options.get("interrupt_before"),
        interrupt_after=options.get("interrupt_after"),
    )._program
    for name, member in members.items():
        program.nodes[name].subgraph = member.agent._program
    return Agent(program, options.get("description"))


def checked_budget(budget: object) -> Budget | None:
    if not isinstance(budget, Budget | None):
        raise ConfigError(f"budget must be a Budget, such as Budget(model_calls=20), not {budget!r:.60}.")
    return budget


def _state_schema(options: AgentOptions) -> Any:
    wanted = dict(summary.KEYS) if options.get("summarize") else {}
    if (shape := options.get("response_format")) is not None:
        # The schema must name the class, so that another process can read the value back.
        wanted[STRUCTURED_RESPONSE] = Any if isinstance(shape, Mapping) else shape
    return agent_state(options.get("state_schema"), wanted)


def _dispatch(members: Mapping[str, AgentTool]) -> Callable[[Any], Any]:
    """A router that sends each call for a member to that member's node, and the rest to "tools"."""
    nodes = {member.name: name for name, member in members.items()}

    def route(state: Any) -> Any:
        sends: list[Send] = []
        own: list[Any] = []
        for call in getattr(messages_in(state, "messages")[-1], "tool_calls", ()):
            if call.name in nodes:
                sends.append(Send(nodes[call.name], [call]))
                continue
            if not own:
                sends.append(Send("tools", own))
            own.append(call)
        return sends or END

    route._never_blocks = True  # type: ignore[attr-defined]
    return route


def _unless_direct(direct: set[str]) -> Callable[[Any], str]:
    """A router that ends the run if every call of the last reply was a `return_direct` one that worked."""

    def route(state: Any) -> str:
        results = list(takewhile(lambda each: each.type == "tool", reversed(messages_in(state, "messages"))))
        is_final = results and all(each.name in direct and each.status == "success" for each in results)
        return END if is_final else "model"

    route._never_blocks = True  # type: ignore[attr-defined]
    return route
