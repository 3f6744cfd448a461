"""graph.steer: a message from outside joins a running turn, exactly once."""

import operator
import os
import signal
import threading
from typing import Annotated, TypedDict

import pytest

from tests.support.agents import THREAD, calling, member, scripted, short_lived_saver, texts
from tests.support.forking import forking_with
from treadle import (
    END,
    START,
    Command,
    ConfigError,
    InMemorySaver,
    InvalidUpdateError,
    MessagesState,
    Middleware,
    Saver,
    StateGraph,
    ThreadBusyError,
    ToolNode,
    create_agent,
    create_swarm,
    open_saver,
    tool,
)
from treadle.testing import ScriptedModel, assert_replays, export_thread

forking = forking_with(__name__)


def said(graph, config=THREAD):
    return [each.text or each.type for each in graph.get_state(config).values["messages"]]


def steering(get_graph, *messages):
    """A tool during which these messages arrive."""

    def work():
        """Work."""
        assert all(get_graph().steer(THREAD, each).is_running for each in messages)
        return "worked"

    return work


@tool(needs_approval=True)
def pay():
    """Pay."""
    return "paid"


@pytest.mark.parametrize("options", [{}, {"durability": "exit"}])
def test_the_next_model_call_sees_it_after_the_tool_results(saver, drive, options):
    work = steering(lambda: agent, "Use blue", "and red")
    agent, model = scripted([calling("work"), "Done"], [work], checkpointer=saver)
    drive(agent).invoke({"messages": "Paint"}, THREAD, **options)
    assert texts(model.requests[1].messages)[-3:] == ["worked", "Use blue", "and red"]
    assert said(agent) == ["Paint", "ai", "worked", "Use blue", "and red", "Done"]
    assert saver.inbox("t") == drive(agent).waiting_steers(THREAD) == []


def test_it_does_not_push_the_task_out_of_the_window():
    def fill():
        """Fill the window."""
        return "word " * 200

    replies = [calling("work"), *(calling("fill") for _ in range(8)), "Done", "Yes"]
    agent, model = scripted(replies, [steering(lambda: agent, "Blue", "Matt"), fill], max_context_tokens=1000)
    agent.invoke({"messages": "Paint the shed"}, THREAD)
    agent.invoke({"messages": "Thanks"}, THREAD)
    *during, after = [[each.text for each in sent if each.type == "human"] for sent in model.requests[1:]]
    assert during == [["Paint the shed", "Blue", "Matt"]] * 9 and len(model.requests[-2]) < 12
    assert after == ["Thanks"]


def test_a_reader_of_the_stream_can_steer_the_very_next_call(saver):
    agent, _ = scripted([calling("work"), "Done"], [steering(None)], checkpointer=saver)
    seen = []
    for values in agent.stream({"messages": "Paint"}, THREAD, stream_mode="values"):
        seen.append(values["messages"][-1])
        if seen[-1].type == "tool":
            sent = agent.steer(THREAD, "Use blue")
    assert texts(seen)[-3:] == ["worked", "Use blue", "Done"]
    assert seen[-2].id == sent.id


def test_one_that_comes_during_the_last_reply_is_answered_by_the_same_run(saver, drive):
    config = {"configurable": {"thread_id": "t", "idempotency_key": "k"}}
    replies = [lambda _: agent.steer(THREAD, "And?") and "One", RuntimeError("down"), "Two"]
    agent, _ = scripted(replies, checkpointer=saver)
    with pytest.raises(RuntimeError):
        drive(agent).invoke({"messages": "Count"}, config)
    for _ in range(2):  # The retry finishes the call, and a repeat of it does nothing.
        assert texts(drive(agent).invoke({"messages": "Count"}, config)["messages"]) == said(agent)
        assert said(agent) == ["Count", "One", "And?", "Two"]
    assert saver.inbox("t") == []


def test_with_no_run_it_waits_in_sight_for_the_next(saver, drive):
    agent, _ = scripted(["One", "Two", "Three"], checkpointer=saver)
    agent.invoke({"messages": "Count"}, THREAD)
    sent = drive(agent).steer(THREAD, "On")
    assert not sent.is_running
    assert agent.waiting_steers(THREAD) == [sent]
    drive(agent).invoke(None, THREAD)
    agent.steer(THREAD, "Earlier")
    with pytest.raises(InvalidUpdateError):
        agent.invoke({"messages": 5}, THREAD)
    drive(agent).invoke({"messages": "Later"}, THREAD)
    assert said(agent) == ["Count", "One", "On", "Two", "Earlier", "Later", "Three"]
    assert saver.inbox("t") == []


def test_through_a_pause_a_restart_and_a_fork(db):
    with open_saver(db) as saver:
        agent, _ = scripted([calling("pay")], [pay], checkpointer=saver)
        agent.invoke({"messages": "Buy"}, THREAD)
        paused = agent.get_state(THREAD)
        assert not agent.steer(THREAD, "Then rest").is_running
        assert agent.invoke(None, THREAD)["__interrupt__"]
    with open_saver(db) as saver:
        agent, _ = scripted(["Resting", "Again", "Anew"], [pay], checkpointer=saver)
        agent.invoke(Command(resume=True), THREAD)
        assert said(agent) == ["Buy", "ai", "paid", "Then rest", "Resting"]
        assert_replays(agent, export_thread(saver, "t"))
        _, steered, before, *_ = agent.get_state_history(THREAD)
        assert before.parent_config == paused.config
        agent.invoke(None, steered.config)
        assert said(agent)[3:] == ["Then rest", "Again"]
        agent.invoke(None, before.config)
        assert said(agent)[3:] == ["Anew"]


class Log(TypedDict):
    """Its reducer would show a message that came twice."""

    messages: Annotated[list, operator.add]


def answering(request):
    return "Done" if len(request.messages) > 1 else calling("work")


def dying_at(db, method, is_after):
    saver = short_lived_saver(db)
    real = getattr(saver, method)

    def die(*args):
        if is_after:
            real(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        """Work."""
        agent.steer(THREAD, "Use blue")
        setattr(saver, method, die)
        return "worked"

    agent = create_agent(ScriptedModel(answering), [work], checkpointer=saver, state_schema=Log)
    agent.invoke({"messages": [{"role": "user", "content": "Paint"}]}, THREAD)


@pytest.mark.parametrize(("method", "is_after"), [("inbox", True), ("discard", False), ("discard", True)])
def test_it_is_stored_once_wherever_the_process_dies(db, method, is_after):
    child = forking.Process(target=dying_at, args=(db, method, is_after))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    with short_lived_saver(db) as saver:
        agent, model = scripted(answering, [steering(None)], checkpointer=saver, state_schema=Log)
        assert len(agent.waiting_steers(THREAD)) == (method == "inbox")
        agent.invoke(None, THREAD)
        assert [texts(each.messages) for each in model.requests] == [["Paint", "", "worked", "Use blue"]]
        assert saver.inbox("t") == []


def test_none_is_lost_or_doubled_in_a_race_with_the_ends_of_runs(db):
    with open_saver(db) as saver, open_saver(db) as other:
        agent, _ = scripted(lambda _: "Yes", checkpointer=saver)
        sender, sent = agent.with_storage(other), []
        agent.invoke({"messages": "Go"}, THREAD)
        thread = threading.Thread(target=lambda: sent.extend(sender.steer(THREAD, f"{n}") for n in range(40)))
        thread.start()
        while thread.is_alive():
            agent.invoke({"messages": "Go"}, THREAD)
            thread.join(0.002)
        waiting = [each.id for each in agent.waiting_steers(THREAD)]
        assert not [each for each in sent if each.is_running and each.id in waiting]
        assert said(agent)[-1] == "Yes"
        agent.invoke(None, THREAD)
        assert [text for text in said(agent) if text.isdigit()] == [each.text for each in sent]


def test_a_swarms_member_takes_it_and_a_subagent_does_not(saver):
    work = steering(lambda: swarm, "Use blue")
    helper = member("helper", [calling("work"), "Helped"], [work], description="Helps.")
    painter = member(
        "painter", [calling(("helper", {"task": "Help"})), calling("pay"), "Done"], [helper, pay]
    )
    swarm = create_swarm([painter], checkpointer=saver)
    swarm.invoke({"messages": "Paint"}, THREAD)
    swarm.invoke(Command(resume=True), THREAD)
    assert said(swarm) == ["Paint", "ai", "Helped", "Use blue", "ai", "paid", "Done"]


def test_before_model_hooks_see_it():
    class Guard(Middleware):
        def before_model(self, state, runtime):
            return Command(goto=END) if "secret" in state["messages"][-1].text else None

    agent, model = scripted([calling("work")], [steering(lambda: agent, "A secret")], middleware=[Guard()])
    agent.invoke({"messages": "Paint"}, THREAD)
    assert (said(agent)[-1], len(model.requests)) == ("A secret", 1)


def test_a_loop_written_by_hand_takes_it_where_the_results_go_back():
    model = ScriptedModel([calling("work"), "Done"])
    builder = StateGraph(MessagesState).add_node(ToolNode([steering(lambda: graph, "Use blue")]))
    builder.add_node("ask", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_conditional_edges("ask", lambda state: "tools" if state["messages"][-1].tool_calls else END)
    graph = builder.add_edge(START, "ask").add_edge("tools", "ask").compile(InMemorySaver())
    graph.invoke({"messages": "Paint"}, THREAD)
    assert said(graph) == ["Paint", "ai", "worked", "Use blue", "Done"]


def test_a_run_that_is_not_steered_never_reads_the_inbox(saver, monkeypatch):
    monkeypatch.setattr(saver, "inbox", None)
    agent, _ = scripted([calling("work"), "Done"], [steering(None)], checkpointer=saver)
    assert agent.invoke({"messages": "Paint"}, THREAD)["messages"][-1].text == "Done"


def test_an_older_database_gets_an_inbox_and_deleting_a_thread_empties_it(db):
    with open_saver(db) as saver:
        saver._db.execute("DROP TABLE IF EXISTS treadle_inbox")
        agent, _ = scripted(["One"], checkpointer=saver)
        agent.invoke({"messages": "Count"}, THREAD)
        agent.steer(THREAD, "A secret")
        assert len(saver.inbox("t")) == 1
        saver.delete_thread("t")
        assert saver._db.execute("SELECT count(*) FROM treadle_inbox") == [(0,)]


def test_what_cannot_be_steered_is_refused_with_its_cause():
    class Plain(InMemorySaver):
        post, inbox, has_seen_letters = Saver.post, Saver.inbox, Saver.has_seen_letters

    agent, _ = scripted(lambda _: "Yes")
    with pytest.raises(ConfigError, match="no thread 't'"):
        agent.steer(THREAD, "Hi")
    agent.invoke({"messages": "Hi"}, THREAD)
    for text in (" ", None, "x" * 100_001, "\ud800"):
        with pytest.raises(InvalidUpdateError):
            agent.steer(THREAD, text)
    with pytest.raises(ThreadBusyError, match="100 messages"):
        for _ in range(101):
            agent.steer(THREAD, "Hi")
    plain = agent.with_storage(Plain())
    assert list(plain.stream({"messages": "Hi"}, THREAD))
    with pytest.raises(ConfigError, match="Plain has no inbox"):
        plain.steer(THREAD, "Hi")
    counter = StateGraph(dict).add_node("a", lambda state: {}).add_edge(START, "a").compile(InMemorySaver())
    with pytest.raises(ConfigError, match="'messages' with a reducer"):
        counter.steer(THREAD, "Hi")
