"""A compiled graph as plain, read-only data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.engine.interface.config import Config


@dataclass(frozen=True, eq=False, repr=False)
class NodeInfo:
    """One node of a compiled graph."""

    name: str
    action: object
    """The function or FlowNode that it runs. None if the node is itself a graph."""
    subgraphs: "tuple[GraphInfo, ...]"
    """The graphs that it is, or is declared to call."""
    destinations: tuple[str, ...]
    """The nodes that it is declared to reach by Command."""
    metadata: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class GraphInfo:
    """What `graph.describe()` gives."""

    name: str | None
    description: str | None
    nodes: Mapping[str, NodeInfo]
    """In the order they were added, without START."""
    keys: tuple[str, ...]
    """Every key of the state, from all the graph's schemas. Empty if the state is one bare value."""
    state_keys: tuple[str, ...]
    input_keys: tuple[str, ...]
    output_keys: tuple[str, ...]
    reducers: Mapping[str, Callable[[Any, Any], Any]]
    state_schema: Any
    input_schema: Any
    output_schema: Any
    context_schema: Any
    classes: frozenset[type]
    """Every class that the schemas mention."""
    interrupt_before: frozenset[str]
    interrupt_after: frozenset[str]
    renamed: Mapping[str, str]
    parent_destinations: tuple[str, ...]
    """The nodes of a parent graph that it is declared to reach by Command."""
    middleware: tuple[object, ...]
    config: Config
    """The defaults that `with_config` gave it."""

    def walk(self) -> "Iterator[GraphInfo]":
        """This graph, then the graphs declared in it at any depth."""
        yield self
        for node in self.nodes.values():
            for inner in node.subgraphs:
                yield from inner.walk()
