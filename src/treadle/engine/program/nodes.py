"""A compiled graph, as the engine reads it: a Program of Nodes, each with the edges that leave it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary
from zlib import crc32

from treadle.engine.interface.config import Config
from treadle.engine.interface.control import START
from treadle.engine.interface.observer import Observer
from treadle.engine.interface.task import FlowNode, Function, Wrapper
from treadle.engine.program.policies import CachePolicy, InMemoryCache, RetryPolicy
from treadle.engine.program.state import WHOLE, Channels, View
from treadle.errors import GraphDefinitionError
from treadle.storage.saver import Saver

if TYPE_CHECKING:
    from treadle.engine.interface.description import GraphInfo

MOST_NESTING = 100
"""How many graphs deep a subgraph may be."""


@dataclass(eq=False, repr=False, slots=True)
class Router:
    """A conditional edge."""

    function: Function
    view: View | None
    """What it sees of the state. None stands for the graph's state schema."""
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


def join_key(sources: Iterable[str], target: str) -> str:
    return "|".join([*sorted(sources), target])


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """What a node runs, under which policies, and the edges that leave it."""

    name: str
    action: Function | FlowNode | None
    """START has none."""
    view: View
    edges: list[str] = field(default_factory=list)
    routers: list[Router] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    """The joins that it is a source of."""
    ends: bool = False
    """It has an edge to END, which matters only to drawings."""
    retry: tuple[RetryPolicy, ...] = ()
    cache: CachePolicy | None = None
    timeout: float | None = None
    handler: "Node | None" = None
    """What runs in its place when it has failed. It has the same name, and no edges."""
    defer: bool = False
    destinations: dict[str, str | None] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    graph: "Program | None" = None
    """The graph that the node is, if it is one."""
    calls: "tuple[Program, ...]" = ()
    """The graphs that `add_node` was told its code calls."""
    delegates: "dict[str, Program]" = field(default_factory=dict)
    """The graphs that its FlowNode may call, by label."""

    @property
    def subgraphs(self) -> "tuple[Program, ...]":
        return (self.graph,) if self.graph else (*self.calls, *self.delegates.values())

    @property
    def code(self) -> object:
        """What the user gave to run, unless that was a graph."""
        return None if self.graph else self.action.fn if isinstance(self.action, Function) else self.action


class _WithCachedProperties:
    """Gives a class with slots a `__dict__` for those. Python reads a slot faster than a key of that dict."""


@dataclass(eq=False, repr=False, slots=True)
class Program(_WithCachedProperties):
    """Everything that `compile` was given or worked out."""

    name: str | None
    description: str | None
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
    checkpointer: Saver | bool | None
    store: Any
    cache: InMemoryCache | None
    interrupt_before: frozenset[str]
    interrupt_after: frozenset[str]
    renamed: dict[str, str]
    migrations: tuple[Callable[[Any], Any], ...]
    middleware: tuple[Wrapper, ...]
    observers: tuple[Observer, ...]
    config: Config
    builder: Any
    debug: bool
    is_function: bool = False
    """It is an @entrypoint."""

    def __post_init__(self) -> None:
        if not isinstance(self.checkpointer, Saver | bool | None):
            # An address may hold a password, so only its type is shown.
            raise GraphDefinitionError(
                "checkpointer must be a Treadle saver, such as SqliteSaver(path), "
                f"not a {type(self.checkpointer).__module__}.{type(self.checkpointer).__name__}."
            )
        _compiled[next(_serials)] = self

    def first_name_of(self, node: str) -> str:
        for old, new in self.renamed.items():
            if new == node:
                return old
        return node

    def inside(self, parent: "Program") -> "Program":
        """This graph as a subgraph. With its parent's schema and no migrations, it takes the parent's."""
        inherits = parent.migrations and not self.migrations and self.state.schema is parent.state.schema
        return replace(self, migrations=parent.migrations) if inherits else self

    @cached_property
    def depth(self) -> int:
        """How many graphs deep its declared subgraphs go."""
        return max((1 + inner.depth for node in self.nodes.values() for inner in node.subgraphs), default=0)

    @cached_property
    def signature(self) -> str:
        """A checksum of its shape, by which the log says which graph a node called."""
        shape = [
            [
                node.name,
                _name_of(node.code),
                node.edges,
                [_name_of(each.function.fn) for each in node.routers],
            ]
            for node in self.nodes.values()
        ]
        return f"{crc32(ascii([self.name, shape, list(self.joins), list(self.channels.keys)]).encode()):08x}"

    @cached_property
    def marks(self) -> dict[str, Any]:
        """What each of its checkpoints says of how the values were made."""
        marks = {
            "migrations": len(self.migrations),
            "validated": bool(self.channels.model or self.channels.input),
        }
        return {name: mark for name, mark in marks.items() if mark}

    @cached_property
    def parent_destinations(self) -> tuple[str, ...]:
        actions = [node.action for node in self.nodes.values() if isinstance(node.action, FlowNode)]
        return tuple(name for action in actions for name in action.destinations if name not in self.nodes)

    @cached_property
    def info(self) -> "GraphInfo":
        from treadle.engine.interface.description import GraphInfo, NodeInfo

        def named(keys: Iterable[str]) -> tuple[str, ...]:
            return tuple(key for key in keys if WHOLE not in self.channels.keys and key in self.channels.keys)

        def describe(node: Node) -> NodeInfo:
            subgraphs = tuple(graph.info for graph in dict.fromkeys(node.subgraphs))
            return NodeInfo(node.name, node.code, subgraphs, tuple(node.destinations), node.metadata)

        return GraphInfo(
            name=self.name,
            description=self.description,
            nodes={name: describe(node) for name, node in self.nodes.items() if name != START},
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
            parent_destinations=self.parent_destinations,
            middleware=self.middleware,
            config=self.config,
        )


_compiled: "WeakValueDictionary[int, Program]" = WeakValueDictionary()
_serials = count()


def compiled_programs() -> list[Program]:
    """Every graph that this process holds, newest first."""
    return [program for reference in reversed(_compiled.valuerefs()) if (program := reference()) is not None]


def _name_of(code: object) -> str:
    return str(getattr(code, "__qualname__", type(code).__qualname__))
