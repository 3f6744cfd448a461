"""Which keys of a graph's state are open to end users, and which hold messages."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from treadle.graph import GraphInfo
from treadle.server.service.schemas import hints_of


@dataclass(frozen=True, slots=True)
class Outline:
    """For a state that is one bare value, the sets of keys are None."""

    writable: frozenset[str] | None
    readable: frozenset[str] | None
    message_keys: frozenset[str] = frozenset()
    reduced_keys: frozenset[str] = frozenset()
    hides_keys: bool = True
    shows_work: bool = False
    """Whether tokens and tool calls may be shown as they happen, before it is known which key they go to.

    They may if nothing is hidden, or if the graph keeps messages and hides none of them.
    """
    inner: Mapping[str, "Outline"] = field(default_factory=dict)
    """The outlines of its subgraphs, by node. A subgraph shows nothing that the graphs around it hide."""

    def at(self, path: Iterable[str]) -> "Outline":
        """The outline at a namespace or a path of nodes. A graph that is not declared gets its caller's."""
        outline = self
        for step in path:
            inner = outline.inner.get(step) or outline.inner.get(re.split("[:@]", step)[0])
            if inner is None:
                break
            outline = inner
        return outline


def outline_of(graph: GraphInfo, outer: Outline | None = None) -> Outline:
    readable = _shared(
        [frozenset(graph.output_keys) if graph.keys else None, outer.readable if outer else None]
    )
    hidden = frozenset() if readable is None else frozenset(graph.keys) - readable
    talk = _message_keys(graph)
    shows_work = not hidden or (bool(talk) and talk.isdisjoint(hidden))
    inner: dict[str, Outline] = {}
    outline = Outline(
        writable=frozenset(graph.input_keys) if graph.keys else None,
        readable=readable,
        message_keys=talk,
        reduced_keys=frozenset(graph.reducers),
        hides_keys=bool(hidden),
        shows_work=shows_work and (outer is None or outer.shows_work),
        inner=inner,
    )
    for name, node in graph.nodes.items():
        if len(node.subgraphs) == 1:
            inner[name] = outline_of(node.subgraphs[0], outline)
    return outline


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
