"""Which keys of a graph's state are open to end users, and which hold messages."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from treadle.agents.roles import AsksModel, RunsTools
from treadle.graph import GraphInfo, NodeInfo
from treadle.graph.json_schemas import hints_of


@dataclass(frozen=True, slots=True)
class Outline:
    """For a state that is one bare value, the sets of keys are None."""

    writable: frozenset[str] | None
    readable: frozenset[str] | None
    message_keys: frozenset[str] = frozenset()
    reduced_keys: frozenset[str] = frozenset()
    hides_keys: bool = True
    closed_nodes: frozenset[str] = frozenset()
    """The nodes whose tokens, tool calls and inner graphs may be work for a hidden key."""
    tool_nodes: frozenset[str] = frozenset()
    inner: Mapping[str, "Outline"] = field(default_factory=dict)
    """The outlines of its subgraphs, by node. A subgraph shows nothing that the graphs around it hide."""

    def at(self, path: Iterable[str]) -> "Outline":
        """The outline of the graph at a namespace, or at a path of nodes."""
        outline = self
        for step in path:
            node = (
                step if step in outline.inner or step in outline.closed_nodes else re.split("[:@]", step)[0]
            )
            if node in outline.closed_nodes or outline.readable == frozenset():
                return _CLOSED
            # A graph that is not declared shows the keys that its caller does.
            outline = outline.inner.get(node) or replace(outline, closed_nodes=frozenset(), inner={})
        return outline

    def shows_work_of(self, node: str | None) -> bool:
        return self.readable != frozenset() and node not in self.closed_nodes


_CLOSED = Outline(frozenset(), frozenset())


def outline_of(graph: GraphInfo, outer_keys: frozenset[str] | None = None) -> Outline:
    readable = _shared([frozenset(graph.output_keys) if graph.keys else None, outer_keys])
    hidden = frozenset() if readable is None else frozenset(graph.keys) - readable
    talk = _message_keys(graph)
    shows_talk = bool(talk) and talk.isdisjoint(hidden)
    return Outline(
        writable=frozenset(graph.input_keys) - _prompt_keys(graph) if graph.keys else None,
        readable=readable,
        message_keys=talk,
        reduced_keys=frozenset(graph.reducers),
        hides_keys=bool(hidden),
        closed_nodes=frozenset(
            name for name, node in graph.nodes.items() if hidden and not _is_open(node, shows_talk)
        ),
        tool_nodes=frozenset(
            name for name, node in graph.nodes.items() if isinstance(node.action, RunsTools)
        ),
        inner={
            name: outline_of(node.subgraphs[0], readable)
            for name, node in graph.nodes.items()
            if len(node.subgraphs) == 1
        },
    )


def _prompt_keys(graph: GraphInfo) -> set[str]:
    """To write one of these, such as a summary, is to write a system message."""
    actions = (node.action for each in graph.walk() for node in each.nodes.values())
    return {key for action in actions if isinstance(action, AsksModel) for key in action.prompt_keys}


def _is_open(node: NodeInfo, shows_talk: bool) -> bool:
    """A subgraph has an outline of its own, and an agent's nodes are known to work for its messages."""
    is_an_agents = isinstance(node.action, AsksModel | RunsTools)
    return node.action is None or (is_an_agents and shows_talk) or bool(node.metadata.get("show_end_users"))


def strictest(outlines: Iterable[Outline]) -> Outline:
    """For a thread whose graph is not served: only what every graph that may have written it shows."""
    return Outline(frozenset(), _shared(outline.readable for outline in outlines) or frozenset())


def _shared(sets: Iterable[frozenset[str] | None]) -> frozenset[str] | None:
    given = [keys for keys in sets if keys is not None]
    return frozenset.intersection(*given) if given else None


def _message_keys(graph: GraphInfo) -> frozenset[str]:
    """Those whose name, type or reducer speaks of messages, in our classes or in another library's."""
    hints = {**hints_of(graph.input_schema), **hints_of(graph.state_schema)}
    return frozenset(
        key
        for key in graph.keys
        if key.lower().endswith("messages")
        or re.search(r"Message\b|add_messages", f"{hints.get(key)} {graph.reducers.get(key)}")
    )
