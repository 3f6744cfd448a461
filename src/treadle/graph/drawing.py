"""A graph's nodes and edges, as data and as a Mermaid flowchart."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from treadle.engine.interface.control import END, START
from treadle.engine.program.nodes import Node, Program
from treadle.graph import pictures


class DrawnNode(NamedTuple):
    id: str
    """Inside an opened subgraph, "outer:inner"."""
    name: str
    metadata: dict[str, Any] | None = None
    data: object = None
    """The function or FlowNode that it runs."""


class DrawnEdge(NamedTuple):
    source: str
    target: str
    data: str | None = None
    """Its label."""
    conditional: bool = False


@dataclass(frozen=True)
class Drawing:
    """A graph's nodes and edges, as `get_graph` gives them, with ways to draw them."""

    nodes: dict[str, DrawnNode]
    edges: list[DrawnEdge]

    def to_json(self) -> dict[str, Any]:
        """The nodes and edges as JSON data."""
        nodes = [
            {"id": node.id, "type": "runnable", "data": {"name": node.name}, "metadata": node.metadata or {}}
            for node in self.nodes.values()
        ]
        return {
            "nodes": nodes,
            "edges": [{k: v for k, v in edge._asdict().items() if v} for edge in self.edges],
        }

    def draw_mermaid(self, **styles: Any) -> str:
        """The flowchart. It has no styles of its own, and ignores those that ported code asks for."""
        lines = ["graph TD;"]
        opened: list[str] = []
        for node in self.nodes.values():
            groups = node.id.split(":")[:-1]
            while opened != groups[: len(opened)]:
                opened.pop()
                lines.append("\tend")
            for group in groups[len(opened) :]:
                opened.append(group)
                lines.append(f"\tsubgraph {_id(':'.join(opened))} [{_label(group)}]")
            shape = f'(["{node.name.strip("_")}"])' if node.name in (START, END) else f"({_label(node.name)})"
            lines.append(f"\t{_id(node.id)}{shape}")
        lines += ["\tend"] * len(opened)
        for edge in self.edges:
            arrow = ("-.->" if edge.conditional else "-->") + (f"|{_label(edge.data)}|" if edge.data else "")
            lines.append(f"\t{_id(edge.source)} {arrow} {_id(edge.target)};")
        return "\n".join(lines) + "\n"

    def draw_ascii(self) -> str:
        """A box for each node, with its edges under it."""
        return pictures.as_text([*self.nodes], self.edges)

    def print_ascii(self) -> None:
        """Print what `draw_ascii` gives."""
        print(self.draw_ascii())

    def draw_mermaid_png(
        self, *, output_file_path: str | None = None, background_color: str = "white", **styles: Any
    ) -> bytes:
        """A picture, which Pillow draws on this machine. It needs the `draw` extra."""
        picture = pictures.as_png([*self.nodes], self.edges, background_color)
        if output_file_path is not None:
            Path(output_file_path).write_bytes(picture)
        return picture

    def draw_png(self, output_file_path: str | None = None, **styles: Any) -> bytes:
        """The same picture as `draw_mermaid_png`."""
        return self.draw_mermaid_png(output_file_path=output_file_path)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        text = self.draw_mermaid()
        return {"text/vnd.mermaid": text, "text/markdown": f"```mermaid\n{text}```", "text/plain": text}


_KEYWORDS = {
    "end",
    "graph",
    "subgraph",
    "flowchart",
    "style",
    "class",
    "classDef",
    "click",
    "call",
    "direction",
}


def _id(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_]", lambda found: f"_{ord(found[0]):x}_", name)
    return f"{safe}_" if safe in _KEYWORDS else safe


def _label(text: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*", text) and text not in _KEYWORDS:
        return text
    return '"' + re.sub(r"[^\w .,:-]|(?<=_)_|_(?=_)", lambda found: f"#{ord(found[0])};", text) + '"'


def draw(program: Program, depth: float) -> Drawing:
    program = _with_delegates(program)
    nodes: dict[str, DrawnNode] = {}
    edges = list(
        dict.fromkeys(edge for node in program.nodes.values() for edge in _edges_from(program, node))
    )
    for name, node in program.nodes.items():
        graph = _drawn_graph(node)
        if graph is None or depth < 1:
            gates = {"before": program.interrupt_before, "after": program.interrupt_after}
            stops = ",".join(when for when, names in gates.items() if name in names)
            nodes[name] = DrawnNode(
                name, name, {**node.metadata, **({"__interrupt": stops} if stops else {})} or None, node.code
            )
            continue
        inner = draw(graph, depth - 1)
        nodes |= {f"{name}:{key}": drawn._replace(id=f"{name}:{key}") for key, drawn in inner.nodes.items()}
        edges = [
            edge._replace(
                source=f"{name}:{END}" if edge.source == name else edge.source,
                target=f"{name}:{START}" if edge.target == name else edge.target,
            )
            for edge in edges
        ]
        edges += [
            edge._replace(source=f"{name}:{edge.source}", target=f"{name}:{edge.target}")
            for edge in inner.edges
        ]
    nodes[END] = DrawnNode(END, END)
    return Drawing(nodes, edges)


def _drawn_graph(node: Node) -> Program | None:
    """The graph to draw in a node's place: the one that it is, or the only one it is declared to call."""
    return node.graph or (node.calls[0] if len(node.calls) == 1 else None)


def _with_delegates(program: Program) -> Program:
    """The graphs that a node calls as tools are drawn as nodes that it goes to and comes back from."""
    nodes = dict(program.nodes)
    for node in program.nodes.values():
        for label, graph in node.delegates.items():
            if graph is not _drawn_graph(node) and label not in nodes:
                nodes[label] = Node(label, None, node.view, graph=graph, destinations={node.name: None})
                nodes[node.name] = replace(node, destinations={**nodes[node.name].destinations, label: None})
    return replace(program, nodes=nodes)


def _edges_from(program: Program, node: Node) -> Iterator[DrawnEdge]:
    for target in (*node.edges, *(join.target for join in node.joins)):
        yield DrawnEdge(node.name, target)
    for router in node.routers:
        # A router that does not say where it goes could go anywhere.
        anywhere = router.hinted or [name for name in (*program.nodes, END) if name not in (START, node.name)]
        for label, target in (router.path_map or {name: name for name in anywhere}).items():
            yield DrawnEdge(node.name, target, None if label == target else str(label), True)
    for target, label in node.destinations.items():
        yield DrawnEdge(node.name, target, label, True)
    if node.ends or not (node.edges or node.joins or node.routers or node.destinations):
        yield DrawnEdge(node.name, END)
