"""Teams of agents: a supervisor that gives out tasks, and a swarm that passes the conversation around."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Unpack

from treadle.agents.create import Agent, AgentOptions, budgeted, build_agent
from treadle.agents.handoffs import ACTIVE_AGENT
from treadle.agents.llm_node import Model
from treadle.agents.states import agent_state
from treadle.errors import GraphDefinitionError, did_you_mean
from treadle.graph import END, START, CompiledGraph, GraphInfo, StateGraph, never_blocks
from treadle.middleware import Budget, Middleware
from treadle.storage.saver import Saver
from treadle.storage.stores import BaseStore
from treadle.tools import ToolLike
from treadle.tools.graphs import AgentTool, SharedReducer
from treadle.tools.runtime import read_key

SUPERVISOR_PROMPT = (
    "You lead a team of agents, each of which is one of your tools. Give each task to the agent that suits "
    "it, with all that it needs to know, and give independent tasks at the same time. Then answer the user "
    "yourself from what they report."
)


def create_supervisor(
    model: Model | None,
    agents: Iterable[CompiledGraph],
    *,
    tools: Iterable[ToolLike] | None = None,
    **options: Unpack[AgentOptions],
) -> Agent:
    """An agent that gives tasks to others, several at once, and answers from their reports.

    Each member is a node, and a tool under its own name. The options are those of `create_agent`.
    """
    members = {name: AgentTool(agent) for name, agent in _by_name(agents, "create_supervisor").items()}
    options.setdefault("name", "supervisor")
    options.setdefault("system_prompt", SUPERVISOR_PROMPT)
    return build_agent(model, tools, members, options)


def create_swarm(
    agents: Iterable[CompiledGraph],
    *,
    default_active_agent: str | None = None,
    name: str | None = "swarm",
    description: str | None = None,
    checkpointer: Saver | bool | None = None,
    store: BaseStore | None = None,
    state_schema: Any = None,
    context_schema: Any = None,
    budget: Budget | None = None,
    middleware: Sequence[Middleware] = (),
) -> Agent:
    """Agents that pass one conversation on with `handoff`. The last to have it takes the next turn."""
    members = _by_name(agents, "create_swarm")
    first = default_active_agent or next(iter(members))
    _check_member(first, members, "default_active_agent")
    # Every member's keys are the swarm's too, so that they last from turn to turn.
    keys: dict[str, Any] = {key: Any for agent in members.values() for key in agent.describe().state_keys}
    for agent in members.values():
        reducers = agent.describe().reducers.items()
        keys |= {key: Annotated[Any, each] for key, each in reducers if isinstance(each, SharedReducer)}
    builder: StateGraph = StateGraph(agent_state(state_schema, keys | {ACTIVE_AGENT: str}), context_schema)
    for member, agent in members.items():
        for target in agent.describe().parent_destinations:
            _check_member(target, members, f"A handoff of {member!r}")
        builder.add_node(member, agent, input_schema=agent.describe().input_schema).add_edge(member, END)
    homes = {inner: member for member, agent in members.items() for inner in _swarmed(agent.describe())}
    homes |= {member: member for member in members}

    @never_blocks
    def resume(state: Any) -> str:
        active = state.get(ACTIVE_AGENT) if isinstance(state, dict) else read_key(state, ACTIVE_AGENT)
        return homes.get(active or first, first)

    builder.add_conditional_edges(START, resume, list(members))
    around = [*middleware, *budgeted(budget)]
    return Agent.of(
        builder.compile(checkpointer, store=store, name=name, description=description, middleware=around)
    )


def _swarmed(graph: GraphInfo) -> Iterator[str]:
    """The agents of a swarm, and of the swarms in it."""
    for name, node in graph.nodes.items() if ACTIVE_AGENT in graph.keys else ():
        if node.action is None:
            yield name
            yield from _swarmed(node.subgraphs[0])


def _by_name(agents: Iterable[CompiledGraph], maker: str) -> dict[str, CompiledGraph]:
    members: dict[str, CompiledGraph] = {}
    for agent in agents if isinstance(agents, Iterable) else [agents]:
        if not isinstance(agent, CompiledGraph):
            raise GraphDefinitionError(
                f"{maker} takes a list of agents or compiled graphs, not {agent!r:.80}."
            )
        if agent.describe().name is None or agent.name in members:
            problem = (
                f"Two agents are named {agent.name!r}" if agent.describe().name else "An agent has no name"
            )
            raise GraphDefinitionError(f"{problem}. In {maker}, each needs its own: create_agent(name=...).")
        members[agent.name] = agent
    if not members:
        raise GraphDefinitionError(f"{maker} needs at least one agent.")
    return members


def _check_member(name: str, members: Iterable[str], what: str) -> None:
    if name not in members:
        raise GraphDefinitionError(
            f"{what} names {name!r}, which is not in the swarm. {did_you_mean(name, members)}"
        )
