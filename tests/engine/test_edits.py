"""An edit reaches all that depends on it, and keeps all that does not."""

import gc
import operator
from typing import Annotated, TypedDict

import pytest

from tests.support.agents import calling, member, results, texts
from tests.support.logs import THREAD, Logged, chain, logs, side_by_side
from treadle import (
    END,
    START,
    AnswerError,
    Command,
    ConfigError,
    GraphDefinitionError,
    HumanMessage,
    InMemorySaver,
    MessagesState,
    Overwrite,
    Send,
    StateGraph,
    ThreadReader,
    create_agent,
    create_swarm,
    handoff,
    interrupt,
    tool,
)
from treadle.storage.log.export import export_thread
from treadle.testing import ScriptedModel


def ask(state):
    return {"log": [interrupt("q")]}


def paying_agent(paid):
    @tool(needs_approval=True)
    def pay(account: str) -> str:
        """Pay an account."""
        paid.append(account)
        return "Paid."

    def reply(request):
        last = request.messages[-1]
        return calling(("pay", {"account": last.text})) if last.type == "human" else "Done."

    return create_agent(ScriptedModel(reply), [pay])


def holding(agent, how):
    """A graph that runs the agent in one of the ways that a graph can."""
    nodes = {
        "as a node": agent,
        "called": lambda state: {"messages": agent.invoke(state)["messages"]},
        "called with new messages": lambda state: agent.invoke({"messages": state["messages"][0].text}),
        "two deep": StateGraph(MessagesState).add_node("inner", agent).add_entry("inner").compile(),
        "keeping its state": agent.with_settings(checkpointer=True),
    }
    return StateGraph(Noted).add_node("agent", nodes[how], input_schema=MessagesState).add_entry("agent")


class Noted(MessagesState, total=False):
    note: str


WAYS = ["as a node", "called", "called with new messages", "two deep", "keeping its state"]


@pytest.mark.parametrize("how", WAYS)
def test_an_edit_of_what_a_paused_subgraph_was_given_is_asked_about_afresh(drive, saver, how):
    paid = []
    graph = drive(holding(paying_agent(paid), how).compile(saver))
    graph.invoke({"messages": HumanMessage("A", id="order")}, THREAD)
    graph.update_state(THREAD, {"messages": HumanMessage("B", id="order")})
    [question] = graph.invoke(None, THREAD)["__interrupt__"]
    assert question.value["args"] == {"account": "B"}
    assert graph.invoke(Command(resume=True), THREAD)["messages"][0].text == "B"
    assert paid == ["B"]


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("together", [False, True])
def test_an_answer_to_the_question_from_before_an_edit_approves_nothing(how, together):
    paid, change = [], {"messages": HumanMessage("B", id="order")}
    graph = holding(paying_agent(paid), how).compile(InMemorySaver())
    graph.invoke({"messages": HumanMessage("A", id="order")}, THREAD)
    if not together:
        graph.update_state(THREAD, change)
    try:
        [question] = graph.invoke(Command(resume=True, update=change if together else None), THREAD)[
            "__interrupt__"
        ]
        assert question.value["args"] == {"account": "B"}
    except AnswerError:
        assert graph.get_state(THREAD).interrupts == ()
    assert paid == []


@pytest.mark.parametrize("how", WAYS)
def test_an_edit_of_something_else_keeps_the_question(how):
    paid = []
    graph = holding(paying_agent(paid), how).compile(InMemorySaver())
    questions = graph.invoke({"messages": "A", "note": "old"}, THREAD)["__interrupt__"]
    graph.update_state(THREAD, {"note": "new"})
    assert graph.invoke(None, THREAD)["__interrupt__"] == questions
    graph.invoke(Command(resume=True), THREAD)
    assert paid == ["A"]


@pytest.mark.parametrize("depth", [1, 2])
def test_an_addition_reaches_a_paused_subgraph_that_keeps_its_progress(drive, saver, depth):
    runs = []
    child = chain(
        first=lambda state: runs.append(1) or {"log": ["first"]},
        ask=ask,
        last=lambda state: {"log": [f"saw {state['log']} and {state.get('note')}"]},
    ).compile()
    graph = drive(chain(child=child if depth == 1 else chain(inner=child).compile()).compile(saver))
    graph.invoke({"log": ["in"]}, THREAD)
    graph.update_state(THREAD, {"log": ["edit"], "note": "new"})
    log = graph.invoke(Command(resume="yes"), THREAD)["log"]
    assert log == ["in", "edit", "first", "yes", "saw ['in', 'edit', 'first', 'yes'] and new"]
    assert runs == [1]


def test_an_addition_that_changes_the_question_has_it_asked_again(drive, saver):
    def confirm(state):
        return {"note": f"{interrupt(state['log'])} to {state['log']}"}

    graph = drive(chain(child=chain(confirm=confirm).compile()).compile(saver))
    graph.invoke({"log": ["a"]}, THREAD)
    graph.update_state(THREAD, {"log": ["b"]})
    assert graph.invoke(Command(resume="yes"), THREAD)["__interrupt__"][0].value == ["a", "b"]
    assert graph.invoke(Command(resume="no"), THREAD)["note"] == "no to ['a', 'b']"


class Items(TypedDict, total=False):
    items: Annotated[list, operator.add]
    number: int


@pytest.mark.parametrize(("start", "passed_on"), [([], False), (["old"], False), (["old"], True)])
def test_a_fork_inside_one_send_leaves_its_siblings_writes(drive, saver, start, passed_on):
    child = StateGraph(Items).add_sequence(
        [("add", lambda s: {"items": [s["number"]]}), ("rest", lambda s: None)]
    )
    builder = StateGraph(Items).add_node("child", child.add_entry("add").compile())
    builder.add_conditional_edges(
        START, lambda state: [Send("child", {**(state if passed_on else {}), "number": n}) for n in range(3)]
    )
    graph = drive(builder.compile(saver))
    graph.invoke({"items": start}, THREAD)
    second = next(s for s in graph.get_state_history(THREAD) if len(s.next) == 3).tasks[1].state
    inside = next(s for s in graph.get_state_history(second) if s.next == ("rest",))
    fixed = Overwrite([*(start if passed_on else []), "fixed"])
    assert graph.invoke(None, graph.update_state(inside.config, {"items": fixed}))["items"] == [
        *start,
        0,
        "fixed",
        2,
    ]


def test_a_fork_inside_an_agent_that_was_called_as_a_tool(drive, saver):
    clerk = create_agent(ScriptedModel(lambda request: f"Did {request.messages[-1].text}"), name="clerk")

    def lead(request):
        last = request.messages[-1]
        return calling(("clerk", {"task": "A"})) if last.type == "human" else last.text

    graph = drive(create_agent(ScriptedModel(lead), [clerk.as_tool()], checkpointer=saver))
    graph.invoke({"messages": "go"}, THREAD)
    call = next(s for s in graph.get_state_history(THREAD) if s.next == ("tools",)).tasks[0].state
    inside = next(s for s in graph.get_state_history(call) if s.next == ("model",))
    forked = graph.update_state(
        inside.config, {"messages": inside.values["messages"][0].replace(content="B")}
    )
    assert texts(graph.invoke(None, forked)["messages"][-2:]) == ["Did B", "Did B"]


@pytest.mark.parametrize("as_node", [None, "a"])
@pytest.mark.parametrize("goto", ["b", Send("b", {})])
def test_an_edit_of_the_step_after_a_goto_keeps_where_it_was_going(drive, as_node, goto):
    builder = chain(a=lambda state: Command(goto=goto)).add_node("b", logs("b"))
    graph = drive(builder.compile(InMemorySaver()))
    graph.invoke({}, THREAD)
    after_a = next(state for state in graph.get_state_history(THREAD) if state.next == ("b",))
    assert graph.invoke(None, graph.update_state(after_a.config, {"log": ["edit"]}, as_node))["log"] == [
        "edit",
        "b",
    ]


@pytest.mark.parametrize("inside", [False, True])
def test_an_edit_of_the_step_after_a_handoff_keeps_the_handoff(drive, saver, inside):
    front = member("front", [calling("transfer_to_back")], [handoff("back")])
    graph = drive(create_swarm([front, member("back", ["first", "second"])], checkpointer=saver))
    graph.invoke({"messages": "hi"}, THREAD)
    history = graph.get_state_history(THREAD)
    if inside:
        config = graph.get_state(next(s for s in history if s.next == ("front",)).tasks[0].state).config
    else:
        config = next(s for s in history if s.next == ("back",)).config
    forked = graph.update_state(config, {"messages": "edit"}, "tools" if inside else "front")
    assert texts(graph.invoke(None, forked)["messages"][-2:]) == ["edit", "second"]


def chooser(saver, named):
    """A node that picks its subgraph from a dict. The two differ only in what a router closes over."""

    def make(needs_approval):
        builder = (
            chain(draft=None).add_node("approve", ask).add_node("pay", logs("pay")).add_edge("approve", "pay")
        )
        builder.add_conditional_edges("draft", lambda state: "approve" if needs_approval else "pay")
        return builder.compile(name=f"needs {needs_approval}" if named else None)

    graphs = {"large": make(True), "small": make(False)}
    return chain(work=lambda state: {"log": graphs[state["note"]].invoke({})["log"]}).compile(saver)


@pytest.mark.parametrize("named", [True, False])
def test_a_subgraph_from_a_dict_is_shown_after_a_restart_and_never_edited_as_another(saver, named):
    chooser(saver, named).invoke({"note": "large"}, THREAD)
    graph = chooser(saver, named)
    graph.invoke({"note": "small"}, {"configurable": {"thread_id": "other"}})
    inside = graph.get_state(THREAD, subgraphs=True).tasks[0].state
    assert (inside.values, inside.next) == ({"log": ["draft"]}, ("approve",))
    if named:
        graph.update_state(inside.config, {"log": ["edit"]})
    else:
        with pytest.raises(ConfigError, match=r"Cannot tell which graph.*name="):
            graph.update_state(inside.config, {"log": ["edit"]})
    assert "__interrupt__" in graph.invoke(None, THREAD)
    assert graph.invoke(Command(resume="yes"), THREAD)["log"] == ["draft", *["edit"] * named, "yes", "pay"]


def test_a_subgraph_that_is_built_inside_its_node_is_shown_without_its_graph():
    def build_and_call(state):
        return (
            StateGraph(Items)
            .add_node("once", lambda s: interrupt("q"))
            .add_entry("once")
            .compile()
            .invoke({"number": 7})
        )

    graph = StateGraph(Items).add_node(build_and_call).add_entry("build_and_call").compile(InMemorySaver())
    graph.invoke({}, THREAD)
    gc.collect()
    inside = graph.get_state(THREAD, subgraphs=True).tasks[0].state
    assert (inside.values, inside.next) == ({"items": [], "number": 7}, ("once",))


def test_every_call_of_a_node_is_listed(saver):
    child = chain(a=None).compile()
    graph = chain(call=lambda state: [child.invoke({"note": note}) for note in "xy"] and None).compile(saver)
    graph.invoke({}, THREAD)
    [task] = list(graph.get_state_history(THREAD))[1].tasks
    assert [graph.get_state(call).values["note"] for call in task.calls] == ["x", "y"]


def test_an_edit_as_end_is_kept_and_ends_the_turn(drive, saver):
    graph = drive(chain(ask=ask).compile(saver))
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"log": ["edit"]}, END)
    assert graph.get_state(THREAD)[:2] == ({"log": ["edit"]}, ())


@pytest.mark.parametrize("stored", [False, True])
def test_a_command_that_begins_a_thread_goes_where_it_says_with_its_update(drive, stored):
    builder = chain(a=None).add_node("b", lambda state: {"log": [state["note"]]})
    graph = drive(builder.compile(InMemorySaver() if stored else None))
    assert graph.invoke(Command(update={"note": "given"}, goto="b"), THREAD)["log"] == ["a", "given"]


def test_going_to_end_closes_a_paused_turn_and_declines_its_calls(drive, saver):
    paid = []
    graph = drive(paying_agent(paid).with_storage(saver))
    graph.invoke({"messages": "A"}, THREAD)
    state = graph.invoke(Command(goto=END), graph.get_state(THREAD).config)
    assert ([each.status for each in results(state)], paid, graph.get_state(THREAD).next) == (
        ["error"],
        [],
        (),
    )
    assert saver.get_thread("t").status == "idle"


@pytest.mark.parametrize("other", [ask, lambda state: 1 / 0])
def test_a_half_done_step_reads_the_same_with_and_without_the_graph(saver, other):
    graph = side_by_side(done=None, other=other).compile(saver)
    graph.batch([{"log": ["in"]}], THREAD, return_exceptions=True)
    for _ in range(2):
        state, shown, bare = (
            graph.get_state(THREAD),
            export_thread(saver, "t"),
            ThreadReader(saver, "t").state(),
        )
        assert (
            state[:2]
            == bare[:2]
            == (shown["values"], tuple(shown["next"]))
            == ({"log": ["in", "done"]}, ("other",))
        )
        saver.prune(keep_last=1)


def nested(depth, called):
    graph = chain(leaf=ask).compile()
    for _ in range(depth):
        graph = chain(inner=(lambda state, graph=graph: graph.invoke({})) if called else graph).compile()
    return graph.with_storage(InMemorySaver())


@pytest.mark.parametrize("called", [False, True])
def test_subgraphs_nest_to_the_limit_and_no_further(drive, called):
    graph = drive(nested(100, called))
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume="deep"), THREAD) == {"log": ["deep"]}
    with pytest.raises(GraphDefinitionError, match="nested 100 deep"):
        drive(nested(101, called)).invoke({}, THREAD)


def test_a_keyed_answer_stays_with_its_question_when_a_deploy_adds_one_before_it(drive, saver):
    def old(state):
        return {"log": [interrupt("Email?", key="email")]}

    def new(state):
        return {"log": [interrupt("Name?"), interrupt("Email?", key="email")]}

    drive(chain(form=old).compile(saver)).invoke({}, THREAD)
    graph = drive(chain(form=new).compile(saver))
    assert graph.invoke(Command(resume="a@example.org"), THREAD)["__interrupt__"][0].value == "Name?"
    assert graph.invoke(Command(resume="Ada"), THREAD)["log"] == ["Ada", "a@example.org"]


@pytest.mark.parametrize("given", [Command(resume="yes"), None])
def test_going_on_without_the_context_that_a_turn_began_with_is_refused(drive, saver, given):
    def greet(state, runtime):
        return {"log": [interrupt("q"), runtime.context["user"]]}

    graph = drive(StateGraph(Logged, dict).add_node(greet).add_entry("greet").compile(saver))
    graph.invoke({}, THREAD, context={"user": "ada"})
    with pytest.raises(ConfigError, match=r"began with a context.*context=dict"):
        graph.invoke(given, THREAD)
    assert graph.invoke(Command(resume="yes"), THREAD, context={"user": "ada"})["log"] == ["yes", "ada"]
