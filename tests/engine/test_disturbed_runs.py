"""A run that fails or is stopped at any point, and is then continued, ends as an undisturbed run does."""

import os
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import treadle
from tests.support.drivers import AsyncDriver, SyncDriver
from tests.support.random_graphs import build, graph_specs
from treadle import Command, InMemorySaver, StorageError
from treadle.engine.run import loop
from treadle.engine.run.frame import Frame
from treadle.storage.codec.trees import encode
from treadle.storage.log.entries import CheckpointEntry
from treadle.storage.log.reader import Log
from treadle.storage.savers import memory

THREAD = {"configurable": {"thread_id": "t"}}
INPUT = {"log": ["in"], "seen": ["in"]}
OF_THE_ENCODING = ("at", "chain", "data", "delta", "shared", "values")

cases = settings(
    max_examples=int(os.environ.get("TREADLE_CASES", 60)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
specs = graph_specs(conflicts=False)
drivers = st.sampled_from([SyncDriver(), AsyncDriver()])


class TripError(Exception):
    pass


class Stop(BaseException):
    """Like Ctrl-C, it is not an Exception."""


class FlakySaver(InMemorySaver):
    def __init__(self, failures):
        super().__init__()
        self.failures, self.appends = failures, count()

    def append(self, lease, records, *, sync=False):
        if next(self.appends) in self.failures:
            raise StorageError("The disk is full.")
        super().append(lease, records, sync=sync)


def finish(graph, after_each=lambda: None):
    """Answer every question and go on after every failure, until the thread has nothing left to do."""
    while True:
        state = graph.get_state(THREAD)
        if state.metadata and not state.tasks:
            return state.values, state.metadata["step"]
        answers = {question.id: question.value[0] for question in state.interrupts}
        with suppress(TripError, Stop, StorageError):
            graph.invoke(Command(resume=answers) if answers else None if state.metadata else INPUT, THREAD)
        after_each()


@seed(2)
@cases
@given(specs, st.sets(st.integers(0, 25), min_size=1), st.sampled_from([TripError, Stop]), drivers)
def test_failing_nodes_and_routers(spec, moments, failure, drive):
    calls = count()

    def trip(name):
        if next(calls) in moments:
            raise failure

    expected = finish(build(treadle, spec, InMemorySaver()))
    assert finish(drive(build(treadle, spec, InMemorySaver(), on_run=trip))) == expected


@seed(3)
@cases
@given(specs, st.sets(st.integers(0, 15), min_size=1), drivers)
def test_failing_appends(spec, moments, drive):
    expected = finish(build(treadle, spec, InMemorySaver()))
    assert finish(drive(build(treadle, spec, FlakySaver(moments)))) == expected


@seed(4)
@cases
@given(specs, drivers)
def test_pruning_and_forgetting_at_every_pause(spec, drive):
    saver = InMemorySaver()

    def prune():
        saver.prune(keep_last=1)
        saver.thread_cache.forget("t")

    expected = finish(build(treadle, spec, InMemorySaver()))
    assert finish(drive(build(treadle, spec, saver)), prune) == expected


@seed(5)
@cases
@given(specs)
def test_the_folded_log_equals_the_live_state_at_every_step(spec):
    live = {}

    def spy(frame, name, value):
        object.__setattr__(frame, name, value)
        if name == "checkpoint":
            live.setdefault(value.seq, encode(value.values))

    saver = InMemorySaver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Frame, "__setattr__", spy)
        finish(build(treadle, spec, saver))
    assert len(live) == sum(type(entry) is CheckpointEntry for entry in Log(saver, "t", "").scan())
    assert {seq: Log(saver, "t", "").state(seq) for seq in live} == live


@seed(6)
@cases
@given(specs)
def test_plain_steps_leave_the_entries_that_the_general_way_does(spec):
    def entries(patch):
        saver = InMemorySaver()
        patch.setattr(memory, "new_salt", lambda: "0" * 20)
        finish(build(treadle, spec, saver).with_config(max_concurrency=1, model="any"))
        log = Log(saver, "t", "")
        return [
            (
                (entry.seq, entry.scope, log.data(entry)),
                log.state(entry.seq) if type(entry) is CheckpointEntry else None,
                {name: value for name, value in entry.body.items() if name not in OF_THE_ENCODING},
            )
            for entry in log.scan()
        ]

    with pytest.MonkeyPatch.context() as patch:
        plain = entries(patch)
        patch.setattr(loop, "allows_plain_steps", lambda frame: False)
        assert entries(patch) == plain
