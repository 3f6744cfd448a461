import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.logs import THREAD, chain, logs, side_by_side
from treadle import Command, InMemorySaver, InvalidUpdateError, ThreadBusyError, interrupt, task


def ask(state):
    return {"log": [interrupt("q")]}


def test_history_limit_before_and_filter(drive, saver):
    graph = drive(chain(a=None, b=None).compile(saver))
    for who in ("me", "you"):
        graph.invoke({}, {**THREAD, "metadata": {"who": who}})

    def steps(**options):
        return [state.metadata["step"] for state in graph.get_state_history(THREAD, **options)]

    history = graph.get_state_history(THREAD)
    assert [state.parent_config for state in history] == [*(state.config for state in history[1:]), None]
    assert steps(limit=2, before=history[1].config) == [4, 3]
    assert steps(filter={"source": "input"}) == [3, -1]
    assert steps(filter={"who": "me"}) == [2, 1, 0, -1]
    assert graph.get_state(history[3].config) == history[3]


def test_history_is_read_lazily(monkeypatch):
    saver = InMemorySaver()
    graph, read, fetched = chain(a=None).compile(saver), saver.read, []
    for _ in range(100):
        graph.invoke({}, THREAD)
    monkeypatch.setattr(saver, "read", lambda *a, **k: fetched.extend(page := read(*a, **k)) or page)
    assert len(next(graph.get_state_history(THREAD)).values["log"]) == 100
    assert len(fetched) < 10


def test_replay_and_fork_leave_the_past_alone(drive, saver):
    graph = drive(chain(a=None, b=lambda state: {"log": [state["note"]]}).compile(saver))
    graph.invoke({"note": "old"}, THREAD)
    end, before_b, *_ = graph.get_state_history(THREAD)
    assert graph.invoke(None, before_b.config)["log"] == ["a", "old"]
    assert graph.invoke(None, graph.update_state(before_b.config, {"note": "new"}))["log"] == ["a", "new"]
    assert graph.invoke({"note": "x"}, end.config)["log"] == ["a", "old", "a", "x"]
    assert graph.get_state(end.config) == end


def test_an_edit_routes_anew_but_keeps_a_goto(drive):
    builder = chain(a=lambda state: Command(goto="jumped")).add_conditional_edges(
        "a", lambda state: state["note"]
    )
    for name in ("jumped", "left", "right"):
        builder.add_node(name, logs(name))
    graph = drive(builder.compile(InMemorySaver(), interrupt_after=["a"]))
    graph.invoke({"note": "left"}, THREAD)
    graph.update_state(THREAD, {"note": "right"})
    assert graph.invoke(None, THREAD)["log"] == ["jumped", "right"]
    with pytest.raises(InvalidUpdateError, match=r"ambiguous.*as_node"):
        graph.update_state(THREAD, {"note": "x"})
    with pytest.raises(InvalidUpdateError, match="Did you mean 'left'"):
        graph.update_state(THREAD, {"note": "x"}, as_node="lfet")


@pytest.mark.parametrize("sibling", [{}, {"sibling": None}])
def test_editing_a_paused_parent_keeps_its_childs_progress(drive, saver, sibling):
    runs = []
    child = chain(first=lambda state: runs.append(1) or {"log": ["first"]}, ask=ask).compile()
    graph = drive(side_by_side(child=child, **sibling).compile(saver))
    questions = tuple(graph.invoke({}, THREAD)["__interrupt__"])
    graph.update_state(THREAD, {"log": ["edit"]})
    state = graph.get_state(THREAD)
    assert (state.next, state.interrupts) == (("child",), questions)
    assert graph.invoke(Command(resume="yes"), THREAD)["log"] == [*sibling, "edit", "first", "yes"]
    assert runs == [1]


def nested(saver, runs):
    def first(state):
        runs.append(1)
        return {"log": ["first"]}

    inner = chain(first=first, ask=ask, last=lambda state: {"log": [state.get("note")]}).compile()
    return chain(middle=chain(inner=inner).compile(), after=None).compile(saver)


def innermost(graph):
    return graph.get_state(THREAD, subgraphs=True).tasks[0].state.tasks[0].state


def test_editing_inside_a_paused_subgraph(drive, saver):
    runs = []
    graph = drive(nested(saver, runs))
    graph.invoke({}, THREAD)
    state = innermost(graph)
    assert (state.values, state.next, len(state.metadata["parents"])) == ({"log": ["first"]}, ("ask",), 2)
    graph.update_state(state.config, {"note": "edited"})
    assert graph.get_state(THREAD).interrupts == state.interrupts
    graph.update_state(innermost(graph).config, {"log": ["by hand"]}, as_node="ask")
    assert graph.get_state(THREAD).interrupts == ()
    assert graph.invoke(None, THREAD) == {"log": ["first", "by hand", "edited", "after"], "note": "edited"}
    assert runs == [1]


def test_replay_and_fork_inside_a_subgraph_that_has_finished(drive, saver):
    runs = []
    graph = drive(nested(saver, runs))
    graph.invoke({}, THREAD)
    at_question = innermost(graph).config
    graph.invoke(Command(resume="one"), at_question)
    assert "__interrupt__" in graph.invoke(None, at_question)
    assert graph.invoke(Command(resume="two"), THREAD)["log"] == ["first", "two", None, "after"]
    inside = {"configurable": {**at_question["configurable"], "checkpoint_id": None}}
    before_last = next(state for state in graph.get_state_history(inside) if state.next == ("last",))
    forked = graph.update_state(before_last.config, {"note": "fork"})
    assert graph.invoke(None, forked)["log"] == ["first", "one", "fork", "after"]
    assert runs == [1]


def test_the_state_of_a_called_subgraph_is_found_before_it_runs_here(saver):
    def graph():
        child = chain(first=None, ask=ask).compile()
        return chain(call=lambda state: child.invoke({})).compile(saver)

    graph().invoke({}, THREAD)
    assert graph().get_state(THREAD, subgraphs=True).tasks[0].state.values == {"log": ["first"]}


def test_the_state_shown_is_that_of_the_call_that_waits(saver):
    done, waits = chain(first=None).compile(), chain(second=None, ask=ask).compile()
    graph = chain(call=lambda state: [done.invoke({}), task(waits.invoke)({}).result()]).compile(saver)
    graph.invoke({}, THREAD)
    assert graph.get_state(THREAD, subgraphs=True).tasks[0].state[:2] == ({"log": ["second"]}, ("ask",))


def test_durability_exit_stores_only_where_the_run_stops(drive, saver):
    def peek(state):
        return {"log": [len(saver.read("t"))]}

    graph = drive(chain(peek=peek, child=chain(first=None, ask=ask).compile()).compile(saver))
    graph.invoke({}, THREAD, durability="exit")
    assert [state.next for state in graph.get_state_history(THREAD)] == [("child",)]
    assert graph.invoke(Command(resume="a"), THREAD, durability="exit") == {"log": [0, "first", "a"]}


def test_runs_on_one_thread_take_turns(drive, saver):
    graph = drive(chain(a=lambda state: {"log": [-state["log"][-1]]}).compile(saver))
    log = max((r["log"] for r in graph.batch([{"log": [n]} for n in range(1, 21)], THREAD)), key=len)
    assert sorted(log[::2]) == list(range(1, 21))
    assert log[1::2] == [-n for n in log[::2]]


@pytest.mark.parametrize("impatience", [{"on_busy": "reject"}, {"busy_timeout": 0.01}])
def test_a_busy_thread(drive, saver, impatience):
    inside, release = threading.Event(), threading.Event()
    graph = chain(a=lambda state: inside.set() or {"log": [release.wait(20)]}).compile(saver)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(graph.invoke, {}, THREAD)
        inside.wait(20)
        assert saver.get_thread("t").status == "busy"
        with pytest.raises(ThreadBusyError, match="'t' is busy"):
            drive(graph).invoke({}, {"configurable": {"thread_id": "t", **impatience}})
        release.set()
    assert first.result() == {"log": [True]}


def test_an_idempotency_key_makes_a_call_safe_to_repeat(drive, saver):
    faults = [OSError()]

    def flaky(state):
        if faults:
            raise faults.pop()

    graph = drive(chain(a=None, flaky=flaky, gated=None).compile(saver, interrupt_before=["gated"]))
    config = {"configurable": {"thread_id": "t", "idempotency_key": "k"}}
    with pytest.raises(OSError):
        graph.invoke({"log": ["in"]}, config)
    for _ in range(2):
        assert graph.invoke({"log": ["in"]}, config) == {"log": ["in", "a"]}
        saver.prune(keep_last=1)


def test_a_repeated_call_does_not_open_a_gate_that_a_later_call_reached(drive, saver):
    graph = chain(a=lambda state: {"log": [1 / state["note"]]}, pay=None).compile(
        saver, interrupt_before=["pay"]
    )
    first = {"configurable": {"thread_id": "t", "idempotency_key": "first"}}
    with pytest.raises(ZeroDivisionError):
        drive(graph).invoke({"note": 0}, first)
    graph.invoke({"note": 1}, THREAD)
    assert drive(graph).invoke({"note": 0}, first)["log"] == [1]


def test_of_two_calls_that_open_a_gate_at_once_the_second_does_not_open_the_next():
    async def pay(state):
        await asyncio.sleep(0)
        return {"log": ["pay"]}

    graph = chain(pay=pay, wipe=None).compile(InMemorySaver(), interrupt_before="*")
    graph.invoke({}, THREAD)
    assert asyncio.run(graph.abatch([None, None], THREAD)) == [{"log": ["pay"]}] * 2


def test_a_replayed_question_can_be_answered_once_by_the_old_config(drive, saver):
    graph = drive(chain(first=None, ask=ask, again=ask).compile(saver))
    graph.invoke({}, THREAD)
    old = graph.get_state(THREAD).config
    graph.invoke(Command(resume="one"), old)
    graph.invoke(None, old)
    assert graph.invoke(Command(resume="two"), old)["log"] == ["first", "two"]
    with pytest.raises(InvalidUpdateError, match="already answered"):
        graph.invoke(Command(resume="three"), old)
