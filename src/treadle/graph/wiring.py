"""Checking that every name in a graph is a node, and attaching edges to their sources."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.engine.interface.control import END, START
from treadle.engine.interface.task import FlowNode
from treadle.engine.program.nodes import Join, Node, Router, join_key
from treadle.errors import GraphDefinitionError, did_you_mean
from treadle.flows import is_async


def wire(
    added: dict[str, Node], edges: list[tuple[tuple[str, ...], str]], routers: list[tuple[str, Router]]
) -> tuple[dict[str, Node], dict[str, Join]]:
    nodes = {name: replace(node, edges=[], routers=[], joins=[]) for name, node in added.items()}
    joins = _add_edges(nodes, edges)
    _add_routers(nodes, routers)
    for node in nodes.values():
        for name in node.destinations:
            _check(nodes, name, f"Node {node.name!r}")
        if isinstance(node.action, FlowNode):
            node.destinations = {n: None for n in node.action.destinations if n in nodes} | node.destinations
    if not (nodes[START].edges or nodes[START].routers or nodes[START].ends):
        first = next((name for name in nodes if name != START), "first")
        raise GraphDefinitionError(f"The graph has no entry. Add one, as in add_edge(START, {first!r}).")
    return nodes, joins


def _add_edges(nodes: dict[str, Node], edges: list[tuple[tuple[str, ...], str]]) -> dict[str, Join]:
    joins: dict[str, Join] = {}
    for sources, target in dict.fromkeys(edges):
        for name in (*sources, target):
            _check(nodes, name, f"The edge from {' and '.join(map(repr, sources))} to {target!r}")
        if target == END:
            for source in sources:
                nodes[source].ends = True
        elif len(set(sources)) == 1:
            nodes[sources[0]].edges.append(target)
        elif (key := join_key(set(sources), target)) not in joins:
            joins[key] = Join(key, frozenset(sources), target)
            for source in joins[key].sources:
                nodes[source].joins.append(joins[key])
    return joins


def _add_routers(nodes: dict[str, Node], routers: list[tuple[str, Router]]) -> None:
    for source, router in routers:
        if source == END:
            raise GraphDefinitionError("No edge can leave END.")
        _check(nodes, source, "A conditional edge")
        for name in (router.hinted or ()) if router.path_map is None else router.path_map.values():
            _check(nodes, name, f"The router after {source!r}")
        nodes[source].routers.append(router)


def _check(nodes: dict[str, Node], name: str, what: str) -> None:
    if name not in nodes and name != END:
        raise GraphDefinitionError(
            f"{what} names {name!r}, which is not a node. {did_you_mean(name, list(nodes)[1:])}"
        ).for_lack_of(name)


def check_gates(nodes: dict[str, Node], option: str, names: Iterable[str] | None) -> frozenset[str]:
    if names == "*":
        return frozenset(nodes) - {START}
    gates = frozenset([names] if isinstance(names, str) else names or ())
    for name in gates:
        _check(nodes, name, option)
    return gates - {START}


def check_renamed(nodes: dict[str, Node], renamed: Mapping[str, str]) -> dict[str, str]:
    for old, new in renamed.items():
        _check(nodes, new, "renamed=")
        if old in nodes:
            raise GraphDefinitionError(f"renamed= lists {old!r} as an old name, but it is still a node.")
    return dict(renamed)


def check_migrations(migrations: Sequence[Callable[[Any], Any]]) -> tuple[Callable[[Any], Any], ...]:
    if not isinstance(migrations, list | tuple) or not all(
        callable(f) and not is_async(f) for f in migrations
    ):
        raise GraphDefinitionError(
            "migrations is a list of plain functions, oldest first, each from the old values to the new."
        )
    return tuple(migrations)
