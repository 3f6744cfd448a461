"""A compiled graph, as the engine reads it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.engine.program.config import Config
from treadle.engine.program.policies import CachePolicy, InMemoryCache, RetryPolicy
from treadle.engine.program.state import Channels, View
from treadle.flows import Await, Call, Flow

if TYPE_CHECKING:
    from treadle.engine.run.context import Task
    from treadle.storage.log.saver import Saver


class FlowNode(ABC):
    """A node that is written as a flow, and so runs natively on both drivers."""

    destinations: Sequence[str] = ()
    """Nodes that it may go to by Command. They are drawn if the graph has them."""

    _salvages = False
    """Whether it has a `_salvage`."""

    @abstractmethod
    def _flow(self, state: Any, task: "Task") -> Flow[Any]:
        """Return what a node's function would."""

    def _salvage(self, state: Any, recorded: dict[str, Any], task: "Task") -> Any:
        """The update that keeps what an unfinished job has recorded, when new input takes its place."""
        return None


@dataclass(eq=False, repr=False)
class Function:
    """A user's node or router."""

    fn: Callable[..., Any]
    effect: type[Call] | type[Await]
    wants: tuple[str, ...]
    """Which of config, runtime, writer and store it takes."""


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

    def first_name_of(self, node: str) -> str:
        for old, new in self.renamed.items():
            if new == node:
                return old
        return node
