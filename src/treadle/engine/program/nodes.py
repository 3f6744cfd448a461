"""A compiled graph, as the engine reads it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.engine.interface.config import Config
from treadle.engine.interface.control import START
from treadle.engine.interface.description import GraphInfo, NodeInfo
from treadle.engine.interface.observer import Observer
from treadle.engine.interface.task import FlowNode, Function, Wrapper
from treadle.engine.program.policies import CachePolicy, InMemoryCache, RetryPolicy
from treadle.engine.program.state import WHOLE, Channels, View

if TYPE_CHECKING:
    from treadle.storage.log.saver import Saver


@dataclass(eq=False, repr=False, slots=True)
class Router:
    """A conditional edge."""

    function: Function
    view: View | None
    """None: the graph's state schema."""
    path_map: dict[Hashable, str] | None
    hinted: tuple[str, ...] | None
    """The destinations that its return annotation lists."""
    inline: bool = False
    """It cannot block, so it needs no thread."""


class Join(NamedTuple):
    """An edge that waits for all its sources."""

    key: str
    sources: frozenset[str]
    target: str


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A node, with the edges that leave it."""

    name: str
    action: Function | FlowNode | None
    view: View
    edges: list[str] = field(default_factory=list)
    routers: list[Router] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    """Those that it is a source of."""
    ends: bool = False
    """It has an edge to END, which matters only to drawings."""
    retry: tuple[RetryPolicy, ...] = ()
    cache: CachePolicy | None = None
    timeout: float | None = None
    defer: bool = False
    destinations: dict[str, str | None] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    subgraph: "Program | None" = None
    """The graph that it is, or was seen to call."""
    calls_several: bool = False
    """It may call another graph instead."""
    delegates: "dict[str, Program]" = field(default_factory=dict)

    def describe(self) -> NodeInfo:
        subgraphs = dict.fromkeys(filter(None, (self.subgraph, *self.delegates.values())))
        action = self.action.fn if isinstance(self.action, Function) else self.action
        return NodeInfo(
            self.name,
            None if hasattr(action, "program") else action,
            tuple(graph.info for graph in subgraphs),
            tuple(self.destinations),
            self.metadata,
        )


@dataclass(eq=False, repr=False)
class Program:
    """Everything that `compile` was given or worked out."""

    name: str | None
    nodes: dict[str, Node]
    """In the order they were added, after START."""
    joins: dict[str, Join]
    deferred: frozenset[str]
    channels: Channels
    state: View
    input: View
    output: View
    context_schema: Any
    classes: frozenset[type]
    """Every class that its schemas mention."""
    checkpointer: "Saver | bool | None"
    store: Any
    cache: InMemoryCache | None
    interrupt_before: frozenset[str]
    interrupt_after: frozenset[str]
    renamed: dict[str, str]
    config: Config
    builder: Any
    debug: bool
    description: str | None
    middleware: tuple[Wrapper, ...]
    observers: tuple[Observer, ...]

    @cached_property
    def info(self) -> GraphInfo:
        def named(keys: Iterable[str]) -> tuple[str, ...]:
            return tuple(key for key in keys if key != WHOLE)

        actions = [node.action for node in self.nodes.values() if isinstance(node.action, FlowNode)]
        return GraphInfo(
            name=self.name,
            description=self.description,
            nodes={name: node.describe() for name, node in self.nodes.items() if name != START},
            keys=named(self.channels.keys),
            state_keys=named(self.state.keys),
            input_keys=named(self.input.keys),
            output_keys=named(self.output.keys),
            reducers=dict(self.channels.reducers),
            state_schema=self.state.schema,
            input_schema=self.input.schema,
            output_schema=self.output.schema,
            context_schema=self.context_schema,
            classes=self.classes,
            interrupt_before=self.interrupt_before,
            interrupt_after=self.interrupt_after,
            renamed=self.renamed,
            parent_destinations=tuple(
                name for action in actions for name in action.destinations if name not in self.nodes
            ),
            middleware=self.middleware,
            config=self.config,
        )

    def first_name_of(self, node: str) -> str:
        for old, new in self.renamed.items():
            if new == node:
                return old
        return node
