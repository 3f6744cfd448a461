"""create_agent: a model and its tools in a loop, as an ordinary graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from treadle.agents.llm_node import STRUCTURED_RESPONSE, LLMNode, Model, Prompt
from treadle.agents.loop import AgentLoop
from treadle.agents.states import agent_state, keys_of
from treadle.agents.tool_node import ToolNode
from treadle.errors import ConfigError, did_you_mean
from treadle.graph import CompiledGraph, StateGraph
from treadle.middleware import Budget, Summary
from treadle.middleware.base import hooks_of
from treadle.middleware.hooks import AROUND_THE_GRAPH, Hooks
from treadle.models.request import provider_tool
from treadle.storage.saver import Saver
from treadle.storage.stores import BaseStore
from treadle.tools import Tool, ToolLike
from treadle.tools.convert import listed, to_tool
from treadle.tools.functions import ToolOptions
from treadle.tools.graphs import AgentTool
from treadle.tools.results import ErrorPolicy


class Agent(CompiledGraph):
    """A compiled graph that other agents can call."""

    @property
    def description(self) -> str | None:
        """What it is good for, as other agents are told."""
        return self.describe().description

    def as_tool(self, name: str | None = None, **options: Unpack[ToolOptions]) -> Tool:  # type: ignore[override]
        """A tool that gives this agent a task, in a conversation of its own, and returns its answer."""
        return AgentTool(self, name, **options)


class AgentOptions(TypedDict, total=False):
    system_prompt: Prompt
    name: str | None
    description: str | None
    checkpointer: Saver | bool | None
    store: BaseStore | None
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

    With no `model`, each run names one in `configurable.model`. Give it a `checkpointer` to keep threads.
    """
    return build_agent(model, tools, {}, options)


def build_agent(
    model: Model | None,
    tools: Iterable[ToolLike] | None,
    members: Mapping[str, AgentTool],
    options: AgentOptions,
) -> Agent:
    """The loop. `members` are tools that get nodes of their own, under these names."""
    for unknown in options.keys() - AgentOptions.__optional_keys__:
        raise TypeError(
            f"An agent has no option {unknown!r}. {did_you_mean(unknown, AgentOptions.__annotations__)}"
        )
    offered = [*_converted(tools), *members.values()]
    middleware = [
        replace(each, tools=_converted(each.tools), unlisted_tools=_converted(each.unlisted_tools))
        for each in hooks_of(options.get("middleware", ()))
    ]
    llm = LLMNode(
        model,
        offered,
        name="model",
        system_prompt=options.get("system_prompt"),
        max_context_tokens=options.get("max_context_tokens"),
        summarize=options.get("summarize", False),
        response_format=options.get("response_format"),
    ).in_agent(middleware)
    errors = options.get("handle_tool_errors", True)
    runners = [
        ToolNode(own, name=name, handle_tool_errors=errors).in_agent(middleware)
        for name, own in [("tools", offered), *((name, [member]) for name, member in members.items())]
    ]
    # A member is drawn as its own node.
    runners[0].graphs = {
        k: graph
        for k, graph in runners[0].graphs.items()
        if runners[0].tools_by_name[k] not in members.values()
    }
    builder: StateGraph = StateGraph(_state_schema(options, middleware), options.get("context_schema"))
    AgentLoop(builder, middleware, members).build(llm, runners)
    graph = builder.compile(
        options.get("checkpointer"),
        store=options.get("store"),
        name=options.get("name"),
        description=options.get("description"),
        middleware=[
            *(each for each in middleware if each.among(AROUND_THE_GRAPH)),
            *budgeted(options.get("budget")),
        ],
        interrupt_before=options.get("interrupt_before"),
        interrupt_after=options.get("interrupt_after"),
    )
    return Agent.of(graph)


def _converted(tools: Iterable[ToolLike] | None) -> tuple[Any, ...]:
    return tuple(provider_tool(each) or to_tool(each) for each in listed(tools))


def budgeted(budget: object) -> list[Hooks]:
    """The middleware for the option `budget`."""
    if not isinstance(budget, Budget | None):
        raise ConfigError(f"budget must be a Budget, such as Budget(model_calls=20), not {budget!r:.60}.")
    return [] if budget is None else [budget.hooks()]


def _state_schema(options: AgentOptions, middleware: Sequence[Hooks]) -> Any:
    schemas = [each.state_schema for each in middleware if each.state_schema is not None]
    if options.get("summarize"):
        schemas.append(Summary.state_schema)
    wanted = {key: hint for schema in schemas for key, hint in keys_of(schema).items()}
    if (shape := options.get("response_format")) is not None:
        # The schema must name the class, so that another process can read the value back.
        wanted[STRUCTURED_RESPONSE] = Any if isinstance(shape, Mapping) else shape
    return agent_state(options.get("state_schema"), wanted)
