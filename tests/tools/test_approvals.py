import subprocess
import sys

import pytest

from tests.support.agents import (
    THREAD,
    assert_every_call_is_answered,
    calling,
    member,
    results,
    scripted,
    texts,
)
from treadle import (
    START,
    AnswerError,
    Command,
    GraphDefinitionError,
    InMemorySaver,
    MessagesState,
    SqliteSaver,
    StateGraph,
    ToolStartEvent,
    create_supervisor,
    create_swarm,
    tool,
)
from treadle.testing import ScriptedModel

BOTH = calling("send_email", ("refund", {"amount": 100}))


class Shop:
    def __init__(self, rule=True):
        self.done = []

        def send_email():
            self.done.append("email")
            return "sent"

        def refund(amount: int, currency: str = "EUR"):
            self.done.append(amount)
            return f"refunded {amount}"

        self.refund = tool(refund, needs_approval=rule)
        self.tools = [send_email, self.refund]


def paused(drive, shop, reply=BOTH, **options):
    agent = drive(scripted([reply, "ok"], shop.tools, **options)[0])
    return agent, agent.invoke({"messages": "go"}, THREAD)["__interrupt__"]


@pytest.mark.parametrize(
    "answer", [True, "approve", {"type": "approve"}, {"action": "approve"}, {"approved": True}], ids=str
)
def test_the_email_goes_once_and_the_refund_when_approved(drive, answer):
    shop = Shop()
    agent, (question,) = paused(drive, shop, name="clerk")
    assert question.value == {
        "type": "approval",
        "tool": "refund",
        "args": {"amount": 100},
        "call_id": BOTH.tool_calls[1].id,
        "agent": "clerk",
    }
    assert shop.done == ["email"]
    assert texts(results(agent.invoke(Command(resume=answer), THREAD))) == ["sent", "refunded 100"]
    with pytest.raises(AnswerError):
        agent.invoke(Command(resume=answer), THREAD)
    assert shop.done == ["email", 100]


@pytest.mark.parametrize(
    "answer", [False, "reject", {"decision": "reject", "reason": "Too much."}, {"approved": False}], ids=str
)
def test_a_rejection_goes_to_the_model(drive, answer):
    shop = Shop()
    agent, _ = paused(drive, shop)
    result = results(agent.invoke(Command(resume=answer), THREAD))[1]
    assert (result.status, shop.done) == ("error", ["email"])
    assert "rejected" in result.text and ("Too much." in result.text) == ("reason" in str(answer))


def test_edited_arguments_run_and_the_transcript_says_so(drive):
    shop = Shop()
    agent, _ = paused(drive, shop)
    events = agent.events(Command(resume={"type": "edit", "args": {"amount": 40}}), THREAD)
    _, reply, _, result, _ = events[-1].values["messages"]
    assert [event.call.args for event in events if isinstance(event, ToolStartEvent)] == [{"amount": 40}]
    assert (shop.done, reply.tool_calls[1].args) == (["email", 40], {"amount": 40})
    assert result.response_metadata["proposed_args"] == {"amount": 100}


def test_a_malformed_answer_is_refused_and_the_question_stays_open(drive):
    shop = Shop()
    agent, questions = paused(drive, shop)
    for answer in [
        None,
        1,
        "maybe",
        "edit",
        [True],
        {},
        {"approved": "no"},
        {"type": "approve", "approved": False},
        {"type": "approve", "args": {"amount": 1}},
        {"type": "reject", "reason": 5},
        {"type": "edit"},
        {"type": "edit", "args": {"amount": "lots"}},
        {"type": "edit", "args": {"amount": 1, "to": "me"}},
    ]:
        with pytest.raises(AnswerError, match="still open"):
            agent.invoke(Command(resume=answer), THREAD)
        assert list(agent.get_state(THREAD).interrupts) == questions
    agent.invoke(Command(resume=True), THREAD)
    assert shop.done == ["email", 100]


def test_two_asking_tools_each_get_their_own_answer(drive):
    shop = Shop()
    agent, (first, second) = paused(
        drive, shop, calling(("refund", {"amount": 1}), ("refund", {"amount": 2}))
    )
    with pytest.raises(AnswerError, match="say which"):
        agent.invoke(Command(resume=True), THREAD)
    assert agent.invoke(Command(resume={second.id: True}), THREAD)["__interrupt__"] == [first]
    state = agent.invoke(Command(resume={first.id: False}), THREAD)
    assert ([each.status for each in results(state)], shop.done) == (["error", "success"], [2])


async def is_large(amount):
    return amount > 50


@pytest.mark.parametrize(
    "rule",
    [
        is_large,
        lambda args: args["amount"] > 50,
        lambda amount, currency: amount > 50,
        lambda **a: a["amount"] > 50,
    ],
)
def test_a_rule_decides_which_calls_ask(drive, rule):
    shop = Shop(rule)
    _, (question,) = paused(drive, shop, calling(("refund", {"amount": 5}), ("refund", {"amount": "99"})))
    assert (shop.done, question.value["args"]) == ([5], {"amount": "99"})


@pytest.mark.parametrize(("rule", "args"), [(lambda amount: 1 / 0, {"amount": 1}), (True, {"amount": "x"})])
def test_a_broken_rule_or_call_neither_runs_nor_asks(drive, rule, args):
    shop = Shop(rule)
    state = drive(scripted([calling(("refund", args)), "ok"], shop.tools)[0]).invoke(
        {"messages": "go"}, THREAD
    )
    assert (results(state)[0].status, shop.done) == ("error", [])


def test_a_rejection_holds_even_if_the_rule_has_since_been_lifted(drive):
    shop = Shop()
    agent, _ = paused(drive, shop)
    shop.refund.needs_approval = False
    agent.invoke(Command(resume=False), THREAD)
    assert shop.done == ["email"]


def test_a_new_message_declines_what_waits_and_keeps_what_finished(drive):
    shop = Shop()
    agent, _ = paused(drive, shop)
    state = agent.invoke({"messages": "forget it"}, THREAD)
    sent, declined = results(state)
    assert (sent.text, shop.done) == ("sent", ["email"]) and "declined and did not run" in declined.text
    assert texts(state["messages"][-2:]) == ["forget it", "ok"]
    assert_every_call_is_answered(state["messages"])


def test_without_a_checkpointer_the_call_is_an_error_and_never_runs(drive):
    shop = Shop()
    with pytest.raises(GraphDefinitionError, match="'refund' needs approval"):
        drive(member("a", [BOTH], shop.tools)).invoke({"messages": "go"})
    assert shop.done == ["email"]


def test_a_hand_written_tool_node_cannot_skip_approval(drive):
    shop = Shop()

    def own(state):
        return {"messages": [shop.refund.invoke(state["messages"][-1].tool_calls[1])]}

    graph = drive(StateGraph(MessagesState).add_node(own).add_edge(START, "own").compile(InMemorySaver()))
    assert graph.invoke({"messages": [BOTH]}, THREAD)["__interrupt__"] and shop.done == []
    assert texts(results(graph.invoke(Command(resume=True), THREAD))) == ["refunded 100"]


def deep_team(shop):
    """A swarm, holding a supervisor, holding an agent that calls the clerk as a tool."""
    clerk = member("clerk", [BOTH, "refunded"], shop.tools)
    desk = member("desk", [calling(("clerk", {"task": "refund"})), "desk done"], [clerk.as_tool()])
    boss = create_supervisor(ScriptedModel([calling(("desk", {"task": "help"})), "all done"]), [desk])
    return create_swarm([boss], checkpointer=InMemorySaver())


def test_approval_at_depth(drive):
    shop = Shop()
    team = drive(deep_team(shop))
    (question,) = team.invoke({"messages": "go"}, THREAD)["__interrupt__"]
    assert question.value["agent"] == "clerk"
    with pytest.raises(AnswerError):
        team.invoke(Command(resume="perhaps"), THREAD)
    state = team.invoke(Command(resume={"type": "edit", "args": {"amount": 7}}), THREAD)
    assert (texts(state["messages"]), shop.done) == (["go", "", "desk done", "all done"], ["email", 7])


def test_a_new_message_at_depth_tells_the_caller_what_was_already_done(drive):
    shop = Shop()
    team = drive(deep_team(shop))
    team.invoke({"messages": "go"}, THREAD)
    state = team.invoke({"messages": "stop"}, THREAD)
    (closed,) = results(state)
    assert "declined" in closed.text and "send_email: sent" in closed.text
    assert (shop.done, state["messages"][-1].text) == (["email"], "all done")
    assert_every_call_is_answered(state["messages"])


def test_another_process_can_answer(tmp_path):
    shop, path = Shop(), tmp_path / "threads.db"
    paused(lambda agent: agent, shop, checkpointer=SqliteSaver(path))
    script = """
import sys
from treadle import Command, SqliteSaver, create_agent, tool
from treadle.testing import ScriptedModel

def send_email(): print("email")
def refund(amount: int): print("refund", amount)

tools = [send_email, tool(refund, needs_approval=True)]
agent = create_agent(ScriptedModel(["ok"]), tools, checkpointer=SqliteSaver(sys.argv[1]))
print(agent.invoke(Command(resume=True), {"thread_id": "t"})["messages"][-1].text)
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "refund 100\nok\n"
