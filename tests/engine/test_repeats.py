"""Work that must not be done twice, and results that must not be used twice."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.support.logs import THREAD, Logged, chain
from treadle import (
    CachePolicy,
    Command,
    ConfigError,
    InMemoryCache,
    InMemorySaver,
    RetryPolicy,
    StateGraph,
    ThreadReader,
    interrupt,
    task,
)


def keyed(key):
    return {"configurable": {"thread_id": "t", "idempotency_key": key}}


def on(thread_id, **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def test_pruning_keeps_the_key_of_a_turn_that_was_cut_off(drive, saver):
    faults = [OSError()]

    def flaky(state):
        if faults:
            raise faults.pop()

    graph = drive(chain(a=None, b=None, flaky=flaky, c=None).compile(saver))
    with pytest.raises(OSError):
        graph.invoke({"log": ["in"]}, keyed("k"))
    assert saver.prune(keep_last=1)
    assert graph.invoke({"log": ["in"]}, keyed("k"))["log"] == ["in", "a", "b", "c"]


@pytest.mark.parametrize("key", ["first", "pruned"])
def test_pruning_keeps_old_keys_ended(drive, saver, key):
    graph = drive(
        chain(a=lambda state: {"log": [1 / state["note"]]}, pay=None).compile(saver, interrupt_before=["pay"])
    )
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"note": 0}, keyed(key))
    graph.invoke({"note": 1}, keyed("second"))
    saver.prune(keep_last=1)
    assert (
        graph.invoke({"note": 0}, keyed(key))["log"]
        == graph.invoke({"note": 1}, keyed("second"))["log"]
        == [1]
    )


@pytest.mark.parametrize("other", [{"log": ["two"]}, {"log": ["one"], "note": ""}, Command(resume="one")])
def test_a_key_that_is_used_again_with_other_input_is_refused(drive, saver, other):
    graph = drive(chain(a=None).compile(saver))
    graph.invoke({"log": ["one"]}, keyed("k"))
    for _ in range(2):
        with pytest.raises(ConfigError, match="'k' was used on thread 't' with other input"):
            graph.invoke(other, keyed("k"))
        saver.prune(keep_last=1)
    assert graph.invoke(None, keyed("k")) == {"log": ["one", "a"]}


def test_the_order_of_keys_and_of_a_set_is_not_other_input():
    graph = chain(a=None).compile(InMemorySaver())
    first = graph.invoke({"log": [{0, 8}], "note": "n"}, keyed("k"))
    assert graph.invoke({"note": "n", "log": [{8, 0}]}, keyed("k")) == first


READS = {
    "state": lambda graph, saver: len(graph.get_state(THREAD).values["log"]),
    "history": lambda graph, saver: max(len(each.values["log"]) for each in graph.get_state_history(THREAD)),
    "steps": lambda graph, saver: max(
        len(each.state.values["log"]) for each in ThreadReader(saver, "t").steps()
    ),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("moment", [1, 2, 3, 9])
def test_a_prune_in_the_middle_of_a_read_is_not_taken_for_damage(saver, monkeypatch, read, moment):
    graph, real, reads = chain(a=None).compile(saver), saver.read, []
    for _ in range(12):
        graph.invoke({}, THREAD)
    saver.thread_cache.forget("t")

    def pruning(*args, **kwargs):
        page = real(*args, **kwargs)
        reads.append(page)
        if len(reads) == moment:
            saver.prune(keep_last=2)
        return page

    monkeypatch.setattr(saver, "read", pruning)
    assert READS[read](graph, saver) == 12


def test_a_restored_backup_is_not_hidden_by_the_cache(saver):
    graph = chain(a=None).compile(saver)
    graph.invoke({"log": ["one"]}, THREAD)
    backup = saver.read("t")[::-1]
    graph.invoke({"log": ["gone"]}, THREAD)
    stale = saver.thread_cache.get("t", saver.get_thread("t").salt)
    lease = saver.acquire("t")
    saver.rewrite(lease, backup)
    saver.release(lease, None)
    graph.invoke({"log": ["kept"]}, THREAD)
    saver.thread_cache.put("t", stale)  # As another worker, which saw nothing of this, still has it.
    assert graph.invoke({}, THREAD)["log"] == ["one", "a", "kept", "a", "a"]


def test_renaming_a_node_works_on_a_warm_cache():
    saver = InMemorySaver()
    chain(old=None).compile(saver).invoke({}, THREAD)
    graph = chain(new=None, after=None).compile(saver, renamed={"old": "new"})
    graph.update_state(THREAD, {"note": "edit"})
    assert graph.get_state(THREAD).next == ("after",)


SQUARE = chain(square=lambda state: {"note": state["note"] ** 2}).compile()


def square(number, config=None):
    return SQUARE.invoke({"note": number}, config)["note"]


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
@pytest.mark.parametrize("passes_config", [False, True])
def test_a_graph_in_a_forked_process_is_no_subgraph_of_its_parents_run(saver, passes_config):
    def fan_out(state, config):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            squares = pool.starmap(square, [(n, config if passes_config else None) for n in range(4)])
        return {"log": [*squares, interrupt("q")]}

    graph = chain(fan_out=fan_out).compile(saver)
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume="ok"), THREAD)["log"] == [0, 1, 4, 9, "ok"]
    assert not any("fan_out" in record.scope for record in saver.read("t"))


def test_a_copy_of_a_nodes_config_carries_its_run_to_another_thread():
    child = chain(ask=lambda state: {"log": [interrupt("q")]}).compile()

    def call(state, config):
        copied = {"configurable": {**config["configurable"], "more": 1}}
        with ThreadPoolExecutor() as pool:
            return pool.submit(child.invoke, {}, copied).result()

    graph = chain(call=call).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["yes"]}


def cached(node, saver, context_schema=None):
    builder = StateGraph(Logged, context_schema).add_node("work", node, cache_policy=CachePolicy())
    return builder.add_entry("work").compile(saver, cache=InMemoryCache())


def asks(state):
    return {"log": [interrupt("Pay?")]}


@task(cache_policy=CachePolicy())
def asks_as_a_task():
    return interrupt("Pay?")


@pytest.mark.parametrize(
    "node",
    [
        asks,
        chain(asks=asks).compile(),
        chain(asks=asks).compile(False),
        lambda state: {"log": [asks_as_a_task().result()]},
    ],
    ids=["node", "subgraph", "unstored subgraph", "task"],
)
def test_a_result_that_a_person_had_a_say_in_is_not_cached(drive, saver, node):
    graph = drive(cached(node, saver))
    for thread_id in "ab":
        assert "__interrupt__" in graph.invoke({}, on(thread_id))
        assert graph.invoke(Command(resume=thread_id), on(thread_id)) == {"log": [thread_id]}


@dataclass
class User:
    name: str
    connection: object = None


class Session:
    def __init__(self, name):
        self.name = name


LOCK = threading.Lock()


@pytest.mark.parametrize(
    "settings",
    [
        lambda name: ({"user": name}, None),
        lambda name: ({"user": name, "connection": LOCK}, None),
        lambda name: ({}, User(name)),
        lambda name: ({}, User(name, LOCK)),
    ],
    ids=["config", "config with an object", "context", "context with an object"],
)
def test_cached_results_are_apart_for_each_config_and_context(drive, settings):
    runs = []

    def greet(state, config, runtime):
        runs.append(1)
        return {"note": config["configurable"].get("user") or runtime.context.name}

    graph, notes = drive(cached(greet, InMemorySaver())), []
    for thread_id, name in enumerate(["ada", "bob", "ada"]):
        configurable, context = settings(name)
        notes.append(graph.invoke({}, on(str(thread_id), **configurable), context=context)["note"])
    assert (notes, len(runs)) == (["ada", "bob", "ada"], 2)


def test_a_context_object_that_was_changed_is_another_context():
    graph, session = cached(lambda state, runtime: {"note": runtime.context.name}, None), Session("ada")
    graph.invoke({}, context=session)
    session.name = "bob"
    assert graph.invoke({}, context=session)["note"] == "bob"


def test_a_result_that_depends_on_the_thread_is_not_given_to_another():
    graph = cached(lambda state, config: {"note": config["configurable"]["thread_id"]}, InMemorySaver())
    assert [graph.invoke({}, on(thread_id))["note"] for thread_id in "ab"] == ["a", "b"]


def reads(how):
    return lambda state, config: {"log": [how(config)]}


@pytest.mark.parametrize(
    "node",
    [
        reads(lambda config: config["metadata"]["user"]),
        reads(lambda config: "{thread_id}".format(**config["configurable"])),
        reads(lambda config: dict(config["configurable"].items())["thread_id"]),
        chain(inner=reads(lambda config: config["configurable"]["thread_id"])).compile(),
        cached(reads(lambda config: config["metadata"].get("user")), None),
    ],
    ids=["metadata", "unpacked", "items", "subgraph", "cached subgraph"],
)
def test_a_result_that_depends_on_who_asks_is_not_cached(drive, node):
    graph = drive(cached(node, InMemorySaver()))
    for name in "ab":
        assert graph.invoke({}, on(name) | {"metadata": {"user": name}}) == {"log": [name]}


@pytest.mark.parametrize("as_task", [False, True])
def test_a_retry_waits_for_the_blocking_attempt_that_timed_out(drive, as_task, limits_count_from):
    happened, released = [], threading.Event()
    limits_count_from(lambda: happened and not released.is_set())

    def work(state):
        happened.append("began")
        if len(happened) == 1:
            assert released.wait(10)
        happened.append("ended")

    def release_soon(error):
        threading.Timer(0.05, released.set).start()
        return True

    policy = {
        "timeout": 0.1,
        "retry_policy": RetryPolicy(initial_interval=0, max_attempts=50, retry_on=release_soon),
    }
    node = (lambda state: task(**policy)(work)(state).result()) if as_task else work
    builder = StateGraph(Logged).add_node("work", node, **({} if as_task else policy))
    drive(builder.add_entry("work").compile()).invoke({})
    assert happened[:4] == ["began", "ended"] * 2


def test_a_retry_does_not_redo_a_called_graph_that_acted_on_an_answer(drive, saver):
    paid, faults = [], [ConnectionError()]
    child = chain(pay=lambda state: paid.append(interrupt("Pay?")), log=None).compile()

    def call(state):
        result = child.invoke({})
        if faults:
            raise faults.pop()
        return result

    builder = StateGraph(Logged).add_node(call, retry_policy=RetryPolicy(initial_interval=0))
    graph = drive(builder.add_entry("call").compile(saver))
    graph.invoke({}, THREAD)
    assert (graph.invoke(Command(resume="yes"), THREAD), paid) == ({"log": ["log"]}, ["yes"])
