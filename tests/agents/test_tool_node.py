import asyncio
import operator
import threading
from contextlib import aclosing
from typing import Annotated

import pytest
from pydantic import BaseModel

from tests.support.agents import THREAD, assert_every_call_is_answered, calling, results, scripted, texts
from treadle import (
    END,
    START,
    AIMessage,
    Command,
    HumanMessage,
    InMemorySaver,
    InvalidUpdateError,
    MessagesState,
    Overwrite,
    Send,
    StateGraph,
    ToolEndEvent,
    ToolMessage,
    ToolNode,
    ToolRuntime,
    ToolStartEvent,
    add_messages,
    interrupt,
    task,
    tool,
    tools_condition,
)


@tool
def echo(text: str):
    return text


@tool
def fail():
    raise KeyError("gone")


class Notes(MessagesState):
    notes: Annotated[list, operator.add]
    owner: str


def test_calls_run_side_by_side_and_results_keep_their_order(drive):
    second_ran = threading.Event()

    def first():
        return second_ran.wait(10)

    async def second():
        second_ran.set()
        return "second"

    update = drive(ToolNode([first, second])).invoke({"messages": [calling("first", "second")]})
    assert texts(update["messages"]) == ["true", "second"]


def test_max_concurrency_holds(drive):
    running = []

    async def work():
        running.append(1)
        await asyncio.sleep(0.005)
        count = len(running)
        running.pop()
        return count

    done = drive(ToolNode([work])).invoke([calling("work", "work", "work")], {"max_concurrency": 1})
    assert texts(done) == ["1", "1", "1"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (("echo", '{"text": "reports/'), "cut off"),
        (("echo", "[1]"), "not a JSON object"),
        (("echo", {}), "text: Field required"),
        (("echo", {"text": "a", "more": 1}), "more: Extra inputs"),
        (("ecko", {}), "Did you mean 'echo'?"),
        (("fail", {}), "KeyError: 'gone'"),
    ],
)
def test_a_bad_call_gets_an_error_result_and_the_loop_goes_on(drive, call, words):
    agent, _ = scripted([calling(call, ("echo", {"text": "fine"})), "sorry"], [echo, fail])
    state = drive(agent).invoke({"messages": "go"}, THREAD)
    bad, good = results(state)
    assert bad.status == "error" and words in bad.text
    assert (good.text, state["messages"][-1].text) == ("fine", "sorry")


def only_lookups(error: LookupError | OSError):
    return f"no {error}"


def only_values(error: ValueError):
    return "never"


@pytest.mark.parametrize(
    ("policy", "text"),
    [
        ("Try later.", "Try later."),
        (KeyError, "Error: KeyError: 'gone'"),
        ((OSError, KeyError), "Error: KeyError: 'gone'"),
        (lambda error: type(error).__name__, "KeyError"),
        (only_lookups, "no 'gone'"),
        (False, None),
        (OSError, None),
        (only_values, None),
    ],
)
def test_handle_tool_errors(drive, policy, text):
    node = drive(ToolNode([fail], handle_tool_errors=policy))
    if text is None:
        with pytest.raises(KeyError):
            node.invoke([calling("fail")])
    else:
        assert texts(node.invoke([calling("fail")])) == [text]


def test_a_tool_past_its_timeout_gets_an_error_result(drive):
    release = threading.Event()

    async def slow():
        await asyncio.sleep(30)

    tools = [tool(slow, timeout=0.01), tool("stuck", timeout=0.01)(lambda: release.wait(30))]
    try:
        done = drive(ToolNode(tools)).invoke([calling("slow", "stuck")])
    finally:
        release.set()
    assert all(each.status == "error" and "more than 0.01 s" in each.text for each in done)


def test_the_shapes_of_state(drive):
    class Chat(BaseModel):
        chat: Annotated[list, add_messages]

    reply = calling(("echo", {"text": "hi"}))
    state = Chat(chat=[reply])
    assert texts(drive(ToolNode([echo], messages_key="chat")).invoke(state)["chat"]) == ["hi"]
    assert texts(drive(ToolNode([echo])).invoke([dict(reply.tool_calls[0])])["messages"]) == ["hi"]
    assert tools_condition(state, "chat") == tools_condition([reply]) == "tools"
    assert tools_condition({"messages": [reply, AIMessage("done")]}) == END
    with pytest.raises(ValueError, match="no key 'messages'"):
        tools_condition(state)
    with pytest.raises(InvalidUpdateError, match="no AIMessage"):
        drive(ToolNode([echo])).invoke({"messages": [HumanMessage("hi")]})


def test_calls_can_be_sent_one_by_one(drive):
    builder = StateGraph(MessagesState).add_node(ToolNode([echo]))
    builder.add_conditional_edges(START, lambda s: [Send("tools", c) for c in s["messages"][-1].tool_calls])
    reply = calling(("echo", {"text": "a"}), ("echo", {"text": "b"}))
    assert texts(results(drive(builder.compile()).invoke({"messages": [reply]}))) == ["a", "b"]


def test_identical_calls_with_one_id_each_run(drive):
    count = iter(range(9))
    reply = AIMessage(tool_calls=[{"name": "next", "id": "same"}] * 2)
    done = drive(ToolNode([tool("next")(lambda: next(count))])).invoke([reply])
    assert sorted(texts(done)) == ["0", "1"]


def test_a_tool_updates_state_with_a_command(drive):
    def note(text: str):
        return Command(update={"notes": [text]})

    def claim(runtime: ToolRuntime):
        own = [HumanMessage("aside"), ToolMessage("claimed", runtime.tool_call_id)]
        return Command(update={"owner": "ann", "messages": own})

    agent, _ = scripted([calling("claim", ("note", {"text": "a"})), "ok"], [note, claim], state_schema=Notes)
    state = drive(agent).invoke({"messages": "go"}, THREAD)
    assert (state["notes"], state["owner"]) == (["a"], "ann")
    assert texts(state["messages"][2:]) == ["claimed", "Done.", "aside", "ok"]


def test_commands_that_set_one_key_apply_in_call_order(drive):
    def claim(who: str):
        return Command(update={"owner": who, "notes": Overwrite([who]) if who == "bob" else [who]})

    clash = calling(*(("claim", {"who": who}) for who in ("ann", "bob", "cy")))
    agent, _ = scripted([clash, "ok"], [claim], state_schema=Notes)
    state = drive(agent).invoke({"messages": "go"}, THREAD)
    assert (state["owner"], state["notes"]) == ("cy", ["bob", "cy"])
    assert_every_call_is_answered(state["messages"])


def test_a_command_that_the_state_refuses_does_not_block_the_thread(drive):
    def claim(key: str):
        return Command(update={key: 5 if key == "notes" else "ann"})

    both = calling(("claim", {"key": "notes"}), ("claim", {"key": "owner"}))
    agent, _ = scripted([both, "ok"], [claim], state_schema=Notes)
    with pytest.raises((TypeError, InvalidUpdateError)):
        drive(agent).invoke({"messages": "go"}, THREAD)
    state = drive(agent).invoke({"messages": "and now?"}, THREAD)
    assert state["owner"] == "ann"
    assert_every_call_is_answered(state["messages"])


def test_tools_ask_their_own_questions_and_their_tasks_are_recorded(drive):
    drafts = []

    @task
    def draft(topic):
        drafts.append(topic)
        return topic

    def ask(topic: str):
        return interrupt(draft(topic).result())

    agent, _ = scripted([calling(("ask", {"topic": "a"}), ("ask", {"topic": "b"})), "ok"], [ask])
    questions = drive(agent).invoke({"messages": "go"}, THREAD)["__interrupt__"]
    state = drive(agent).invoke(Command(resume={q.id: q.value * 2 for q in questions}), THREAD)
    assert (texts(results(state)), sorted(drafts)) == (["aa", "bb"], ["a", "b"])


@pytest.mark.parametrize("then", [None, {"messages": "never mind"}], ids=["continued", "new message"])
def test_a_finished_call_outlives_a_crash(drive, then):
    sent, faults = [], [OSError()]

    def flaky():
        if faults:
            raise faults.pop()
        return "worked"

    tools = [tool("send")(lambda: sent.append(1) or "sent"), flaky]
    agent, _ = scripted([calling("send", "flaky"), "ok"], tools, handle_tool_errors=False)
    with pytest.raises(OSError):
        drive(agent).invoke({"messages": "go"}, THREAD)
    state = drive(agent).invoke(then, THREAD)
    kept, other = results(state)
    assert (kept.text, sent) == ("sent", [1])
    assert ("may or may not" if then else "worked") in other.text
    assert_every_call_is_answered(state["messages"])


def test_ctrl_c_in_a_tool_leaves_the_thread_usable():
    def stop():
        raise KeyboardInterrupt

    agent, _ = scripted([calling("stop"), "ok"], [stop])
    with pytest.raises(KeyboardInterrupt):
        agent.invoke({"messages": "go"}, THREAD)
    assert_every_call_is_answered(agent.invoke({"messages": "again"}, THREAD)["messages"])


def test_a_cancelled_run_keeps_the_calls_that_finished():
    async def hang():
        await asyncio.sleep(60)

    agent, _ = scripted([calling(("echo", {"text": "kept"}), "hang"), "ok"], [echo, hang])

    async def leave_early():
        async with aclosing(agent.aevents({"messages": "go"}, THREAD)) as events:
            async for event in events:
                if isinstance(event, ToolEndEvent):
                    return

    asyncio.run(leave_early())
    kept, closed = results(agent.invoke({"messages": "again"}, THREAD))
    assert (kept.text, closed.status) == ("kept", "error")


def test_removing_one_call_during_a_pause_repeats_no_other(drive):
    sent = []
    tools = [tool("pay", needs_approval=True)(lambda: "paid"), tool("send")(lambda: sent.append(1))]
    agent = drive(scripted([calling("pay", "send"), "ok"], tools)[0])
    reply = agent.invoke({"messages": "go"}, THREAD)["messages"][-1]
    edit = {"messages": [reply.replace(tool_calls=reply.tool_calls[1:])]}
    state = agent.invoke(Command(update=edit), THREAD)
    assert (len(results(state)), sent) == (1, [1])


def test_at_a_gate_calls_can_be_edited_or_answered_by_hand(drive):
    replies = [calling(("echo", {"text": "old"})), "ok", calling("fail"), "ok"]
    agent = drive(scripted(replies, [echo, fail], interrupt_before=["tools"])[0])
    reply = agent.invoke({"messages": "go"}, THREAD)["messages"][-1]
    edited = reply.replace(tool_calls=[{**reply.tool_calls[0], "args": {"text": "new"}}])
    agent.update_state(THREAD, {"messages": [edited]})
    agent.invoke(None, THREAD)
    call = agent.invoke({"messages": "more"}, THREAD)["messages"][-1].tool_calls[0]
    state = agent.invoke({"messages": [ToolMessage("by hand", call.id)]}, THREAD)
    assert texts(results(state)) == ["new", "by hand"]


def test_called_from_a_node_it_still_runs_each_call_once(drive):
    sent = []
    tools = ToolNode([tool("send")(lambda: sent.append(1)), tool("pay", needs_approval=True)(lambda: "paid")])
    builder = (
        StateGraph(MessagesState).add_node("own", lambda state: tools.invoke(state)).add_edge(START, "own")
    )
    graph = drive(builder.compile(InMemorySaver()))
    graph.invoke({"messages": [calling("send", "pay")]}, THREAD)
    assert (results(graph.invoke(Command(resume=True), THREAD))[1].text, sent) == ("paid", [1])


def test_every_call_starts_and_ends_once_in_the_events(drive):
    agent, _ = scripted([calling(("echo", {"text": "a"}), "unknown"), "ok"], [echo], name="helper")
    events = [e for e in drive(agent).events({"messages": "go"}, THREAD) if hasattr(e, "call")]
    for name, status in [("echo", "success"), ("unknown", "error")]:
        start, end = [event for event in events if event.call.name == name]
        assert (type(start), type(end), end.result.status) == (ToolStartEvent, ToolEndEvent, status)
        assert (start.path, start.agent) == (("tools",), "helper")
