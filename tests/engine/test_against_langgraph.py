"""Random graphs and random uses of a thread, on Treadle and on the `langgraph` package.

TREADLE_CASES=10000 makes it a long run. Each place that avoids a comparison names the difference.
"""

import os
from itertools import groupby
from types import SimpleNamespace

from hypothesis import HealthCheck, Phase, event, given, seed, settings
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver as TheirSaver
from langgraph.graph import StateGraph
from langgraph.types import Command, Send, interrupt

import treadle
from tests.support.drivers import AsyncDriver, SyncDriver
from tests.support.random_graphs import build, graph_specs
from treadle.storage.log.reader import Log

THEIRS = SimpleNamespace(StateGraph=StateGraph, Command=Command, Send=Send, interrupt=interrupt)
THREAD = {"configurable": {"thread_id": "t"}, "recursion_limit": 40}
MODES = ["values", "updates", "tasks", "checkpoints"]

# In LangGraph a deferred node does not wait for Sends.
specs = graph_specs(defer_beside_sends=False)
moves = st.lists(
    st.tuples(
        st.sampled_from(["go on", "go on", "go on", "turn", "edit", "replay", "fork"]), st.integers(0, 30)
    ),
    min_size=1,
    max_size=6,
)


class Side:
    def __init__(self, lib, saver, spec, drive):
        self.lib, self.saver, self.spec = lib, saver, spec
        self.answered = set()
        self.graph = drive(build(lib, spec, saver))
        self.subgraphs = {node.name for node in spec.walk() if node.subgraph and not node.called}

    def run(self, given, config=THREAD):
        """A stream's chunks by namespace and mode. Parallel tasks end in any order, so theirs are sorted."""
        chunks = {}
        for path, mode, chunk in self.graph.stream(
            given, {**THREAD, **config}, stream_mode=MODES, subgraphs=True
        ):
            if (shown := self.plain(mode, chunk)) is not None:
                chunks.setdefault((tuple(part.split(":")[0] for part in path), mode), []).append(shown)
        for (path, mode), found in chunks.items():
            if path or mode in ("updates", "tasks"):
                found.sort(key=repr)
            if mode == "values" and self.subgraphs:  # A subgraph that wrote nothing hands over nothing.
                found[:] = [values for values, _ in groupby(found)]
        return chunks

    def plain(self, mode, chunk):
        if mode == "checkpoints":
            return (
                chunk["values"],
                sorted(chunk["next"]),
                chunk["metadata"]["step"],
                chunk["metadata"]["source"],
            )
        if mode == "tasks":
            if "input" in chunk:
                return chunk["name"], "start", sorted(chunk["input"].items())
            return chunk["name"], self.update(chunk["name"], chunk["result"]), len(chunk["interrupts"])
        if "__interrupt__" in chunk:
            return (
                sorted(question.value for question in chunk["__interrupt__"]) if mode == "updates" else None
            )
        if mode == "updates":
            return [(name, self.update(name, update)) for name, update in chunk.items()]
        return chunk

    def update(self, name, update):
        # A subgraph hands over its writes, not its state.
        return "subgraph" if name in self.subgraphs else update and sorted(update.items())

    def open_questions(self, state):
        # LangGraph goes on showing an answered question while its subgraph waits at a gate.
        return [
            question for question in state.interrupts if (question.id, question.value) not in self.answered
        ]

    def snapshot(self, state):
        asked = sorted(question.value for question in self.open_questions(state))
        return state.values, state.next, state.metadata["step"], state.metadata["source"], asked

    def look(self):
        history = self.history()
        ids = [state.config["configurable"]["checkpoint_id"] for state in history]
        parents = [
            s.parent_config and ids.index(s.parent_config["configurable"]["checkpoint_id"]) for s in history
        ]
        return self.snapshot(self.state()), [self.snapshot(state)[:4] for state in history], parents

    def state(self):
        return self.graph.get_state(THREAD)

    def history(self):
        return self.graph.get_state_history(THREAD)

    def as_node(self, number):
        return [None, *(node.name for node in self.spec.nodes)][number % (len(self.spec.nodes) + 1)]

    def make(self, move, number):
        if move == "turn":
            return self.run({"log": ["in"], "seen": ["in"]})
        if move == "go on":
            asked = self.open_questions(self.state())
            self.answered |= {(question.id, question.value) for question in asked}
            # In a subgraph, LangGraph may use an answer with no id a second time.
            bare = len(asked) == 1 and number % 2 and not any(node.subgraph for node in self.spec.nodes)
            answer = "!" if bare else {question.id: "!" for question in asked}
            return self.run(self.lib.Command(resume=answer) if asked else None)
        as_node = self.as_node(number)
        if move == "edit":
            self.graph.update_state(THREAD, {"log": ["edit"]}, as_node)
            return None
        past = (history := self.history())[number % len(history)].config
        return self.run(
            None, past if move == "replay" else self.graph.update_state(past, {"log": ["x"]}, as_node)
        )


def difference(ours, move, number):
    """The deliberate difference that this move would meet, if any."""
    log = Log(ours.saver, "t", ours.saver.get_thread("t").salt)
    history = [{"seq": entry.seq, **entry.body} for entry in log.history("")]
    entry = history[number % len(history) if move in ("replay", "fork") else 0]
    if move == "turn" and ("joins" in entry or "deferred" in entry):
        return "what a turn left half done does not carry into the next"
    origins = [
        entry["seq"],
        *(job["of"][0] for job in entry.get("next", ()) if type(job) is dict and "of" in job),
    ]
    if move in ("edit", "fork") and entry is history[0] and any(map(log.task_entries, origins)):
        return "an edit keeps the step's progress"
    if move == "replay" and entry is history[0] and entry["source"] in ("update", "fork"):
        return "going on from the latest edit keeps its progress"
    deferred = [node.name for node in ours.spec.nodes if node.defer]
    released = any(job in deferred for job in entry.get("next", ()))
    if move in ("edit", "fork") and (released or (deferred and "joins" in entry)):
        return "after an edit, a deferred node waits again"
    has_goto = any(type(job) is dict and "jumped" in job for job in entry.get("next", ()))
    if move in ("edit", "fork") and has_goto and ours.as_node(number) in entry.get("ran", ()):
        return "an edit as the node that ran keeps its goto"
    if move in ("edit", "fork") and ours.as_node(number) is None:
        if any(type(job) is dict for earlier in history for job in earlier.get("next", ())):
            return "with no as_node, a Send's node counts as having run, and a goto stands"
        if entry.get("ran", ["__start__"]) == ["__start__"] and entry["step"] > 0:
            return "with no as_node, an edit at the start of a later turn counts as its input"
    return None


def attempt(side, move, number):
    try:
        return side.make(move, number)
    except Exception as error:
        return type(error).__name__


@seed(int(os.environ.get("TREADLE_SEED", 1)))
@settings(
    max_examples=int(os.environ.get("TREADLE_CASES", 60)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
)
@given(specs, moves, st.sampled_from([SyncDriver(), AsyncDriver()]))
def test_same_results_streams_and_histories(spec, script, drive):
    ours = Side(treadle, treadle.InMemorySaver(), spec, drive)
    theirs = Side(THEIRS, TheirSaver(), spec, SyncDriver())
    for place, (move, number) in enumerate([("turn", 0), *script]):
        if place and (reason := difference(ours, move, number)):
            event(f"skipped a move: {reason}")
            continue
        result = attempt(ours, move, number)
        assert result == attempt(theirs, move, number)
        event(f"compared: {move}")
        if isinstance(result, str):
            event(f"both raised {result}")
            return
        assert ours.look() == theirs.look()
