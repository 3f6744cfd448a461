"""Where the nodes of a graph are drawn."""

import json
import random
from itertools import combinations


def test_no_layout_has_overlapping_nodes_or_loses_an_edge(page):
    chance, graphs = random.Random(7), []
    for size in range(1, 30):
        nodes = [
            {"id": id, "width": chance.randint(50, 200), "height": chance.randint(22, 90)}
            for id in range(size)
        ]
        pairs = {(chance.randrange(size), chance.randrange(size)) for _ in range(2 * size)}
        edges = [{"source": a, "target": b, "labelWidth": chance.choice([0, 0, 40])} for a, b in pairs]
        graphs.append([nodes, edges])
    place = """async (graphs) => {
        const { layout } = await import("./js/layout.js");
        const fields = ["nodes", "edges", "x", "y", "width", "height", "source", "target", "path"];
        return JSON.stringify(JSON.parse(graphs).map((graph) => layout(...graph)), fields);
    }"""
    for (_, edges), placed in zip(graphs, json.loads(page.evaluate(place, json.dumps(graphs))), strict=True):
        for a, b in combinations(placed["nodes"], 2):
            sides = [("x", "width"), ("y", "height")]
            assert any(a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in sides)
        drawn = [(edge["source"], edge["target"]) for line in placed["edges"] for edge in line["edges"]]
        assert sorted(drawn) == sorted((edge["source"], edge["target"]) for edge in edges)
        assert not any("NaN" in line["path"] for line in placed["edges"])
