"""Random graphs as plain data, and their construction with Treadle or with any package of the same names."""

import operator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, TypedDict

from hypothesis import strategies as st

START, END = "__start__", "__end__"
LONGEST_LOG = 7


def union(left, right):
    return sorted({*left, *right})


class Outer(TypedDict, total=False):
    log: Annotated[list, operator.add]
    # Adding a whole state to `seen` equals adding its writes, so both kinds of subgraph agree on it.
    seen: Annotated[list, union]
    last: str


class Middle(TypedDict, total=False):
    trail: Annotated[list, operator.add]
    seen: Annotated[list, union]


class Inner(TypedDict, total=False):
    steps: Annotated[list, operator.add]
    seen: Annotated[list, union]


LEVELS = [(Outer, "log"), (Middle, "trail"), (Inner, "steps")]


@dataclass(frozen=True)
class Hop:
    target: str
    sent: bool = False


@dataclass(frozen=True)
class NodeSpec:
    name: str
    questions: int
    sets_last: bool
    silent: bool
    defer: bool
    jumps: tuple
    """Lists of hops, of which the state picks one."""
    branches: tuple
    subgraph: "GraphSpec | None"
    called: bool


@dataclass(frozen=True)
class GraphSpec:
    nodes: tuple
    edges: tuple
    joins: tuple
    entry_branches: tuple
    before: tuple
    after: tuple

    def walk(self):
        for node in self.nodes:
            yield node
            yield from node.subgraph.walk() if node.subgraph else ()


# Hypothesis checks each new strategy, which costs more than drawing from it.
@cache
def one_in(n):
    return st.integers(1, n).map(lambda drawn: drawn == n)


@cache
def choices_among(names, sends):
    hops = st.builds(Hop, st.sampled_from(names), st.booleans() if sends else st.just(False))
    return st.lists(st.lists(hops, max_size=2).map(tuple), min_size=1, max_size=2).map(tuple)


@cache
def sources_among(names):
    return st.lists(st.sampled_from([START, *names]), min_size=1, max_size=2, unique=True)


@cache
@st.composite
def graph_specs(draw, depth=0, pauses=True, conflicts=True, defer_beside_sends=True):
    names = draw(st.permutations("abcde"))[: draw(st.integers(1, 5 if depth == 0 else 3))]
    names = tuple(name + str(depth or "") for name in names)
    sends = draw(st.booleans())
    defers = defer_beside_sends or not sends
    choices = choices_among(names, sends)
    inner_specs = graph_specs(depth + 1, pauses, conflicts, defer_beside_sends)
    nodes = []
    for name in names:
        subgraph = draw(inner_specs) if depth < 2 and draw(one_in(6)) else None
        called = subgraph is not None and draw(one_in(3))
        silent = subgraph is None and draw(one_in(10))
        # Only a node that lengthens the log may loop back, so that every graph ends.
        may_loop = not silent and (subgraph is None or called)
        nodes.append(
            NodeSpec(
                name,
                questions=draw(st.integers(1, 2)) if pauses and not subgraph and draw(one_in(5)) else 0,
                sets_last=conflicts and depth == 0 and draw(one_in(4)),
                silent=silent,
                defer=defers and draw(one_in(5)),
                jumps=draw(choices) if may_loop and draw(one_in(5)) else (),
                branches=draw(choices) if may_loop and draw(one_in(3)) else (),
                subgraph=subgraph,
                called=called,
            )
        )
    edges, joins = [(START, names[0])], []
    for place, name in enumerate(names[1:], 1):
        sources = draw(sources_among(names[:place]))
        if len(sources) == 2 and START not in sources and draw(st.booleans()):
            joins.append((tuple(sources), name))
        else:
            edges += [(source, name) for source in sources]
    gates = [tuple(name for name in names if pauses and draw(one_in(10))) for _ in range(2)]
    entry = draw(choices) if draw(one_in(6)) else ()
    return GraphSpec(tuple(draw(st.permutations(nodes))), tuple(edges), tuple(joins), entry, *gates)


def pick(lib, depth, choices, state):
    log_key = LEVELS[depth][1]
    log = state.get(log_key, [])
    if len(log) >= LONGEST_LOG - 2 * depth:
        return []
    return [
        lib.Send(hop.target, {log_key: [*log, "sent"], "seen": state["seen"]}) if hop.sent else hop.target
        for hop in choices[len(log) % len(choices)]
    ]


def action_of(lib, node, depth, on_run):
    log_key = LEVELS[depth][1]
    child = node.subgraph and build(lib, node.subgraph, None, depth + 1, on_run)
    if child and not node.called:
        return child

    def run(state):
        on_run(node.name)
        answers = [lib.interrupt(f"{node.name}?{number}") for number in range(node.questions)]
        if node.silent:
            return None
        mark = f"{node.name}{len(state[log_key])}{''.join(answers)}"
        update = {log_key: [mark], "seen": child.invoke({"seen": [mark]})["seen"] if child else [mark]}
        if node.sets_last:
            update["last"] = mark
        return lib.Command(update=update, goto=pick(lib, depth, node.jumps, state)) if node.jumps else update

    return run


def build(lib, spec, checkpointer=None, depth=0, on_run=lambda name: None):
    """`lib` has StateGraph, Command, Send and interrupt. `on_run` hears each node and router start."""

    def router(choices):
        def route(state):
            on_run("router")
            return pick(lib, depth, choices, state) or END

        return route

    builder = lib.StateGraph(LEVELS[depth][0])
    for node in spec.nodes:
        builder.add_node(node.name, action_of(lib, node, depth, on_run), defer=node.defer)
        if node.branches:
            builder.add_conditional_edges(node.name, router(node.branches))
    for source, target in spec.edges:
        builder.add_edge(source, target)
    for sources, target in spec.joins:
        builder.add_edge(list(sources), target)
    if spec.entry_branches:
        builder.add_conditional_edges(START, router(spec.entry_branches))
    return builder.compile(checkpointer, interrupt_before=list(spec.before), interrupt_after=list(spec.after))
