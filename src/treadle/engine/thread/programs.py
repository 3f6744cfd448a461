"""Working out which graph wrote a subgraph's checkpoint, so that it can be shown and edited.

A graph that is a node is known from its parent. One that a node's code calls could be any, so each of its
checkpoints holds its signature, which is looked for among the node's declared graphs and then among all
that this process has compiled. Graphs from one factory share a signature, so there may be several answers.
"""

from collections.abc import Sequence

from treadle.engine.interface.control import START
from treadle.engine.program.nodes import Program, compiled_programs
from treadle.storage.log.entries import CheckpointEntry, node_path
from treadle.storage.log.reader import Log


def programs_at(log: Log, root: Program | None, entry: CheckpointEntry) -> list[Program]:
    """The graphs that may have written a checkpoint, the likeliest first."""
    if root is None or entry.caller is None:
        return [root] if root else []
    *above, name = node_path(entry.namespace)
    caller = log.get(entry.caller.origin)
    parents = programs_at(log, root, caller) if caller else _declared_at(root, above)
    found: list[Program] = []
    for parent in parents:
        if node := parent.nodes.get(parent.renamed.get(name, name)):
            inner = [node.graph] if node.graph else _fitting(log, parent, node.subgraphs, entry)
            found += (program.inside(parent) for program in inner)
    return list({id(program.nodes): program for program in reversed(found)}.values())[::-1]


def _declared_at(root: Program, path: list[str]) -> list[Program]:
    programs = [root]
    for name in path:
        nodes = filter(None, (program.nodes.get(program.renamed.get(name, name)) for program in programs))
        programs = [inner for node in nodes for inner in node.subgraphs]
    return programs


def _fitting(log: Log, parent: Program, declared: Sequence[Program], entry: CheckpointEntry) -> list[Program]:
    """Those with the stored signature. After a deploy none may have it, and then all that could go on."""
    signature = entry.body.get("graph")
    nodes = {*entry.body.get("ran", ()), *(job.node for job in entry.jobs)} - {START}

    def matching(programs: Sequence[Program]) -> list[Program]:
        able = [
            each for each in programs if all(each.renamed.get(name, name) in each.nodes for name in nodes)
        ]
        return [each for each in able if each.signature == signature] or able

    if found := matching(declared):
        return found
    keys = log.state(entry.seq).keys()

    def fits_state(program: Program) -> bool:
        will_migrate = len(program.inside(parent).migrations) > entry.body.get("migrations", 0)
        return will_migrate or program.signature == signature or keys <= program.channels.keys.keys()

    return matching([*filter(fits_state, compiled_programs())])
