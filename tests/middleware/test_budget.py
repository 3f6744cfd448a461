"""A budget covers a whole turn or thread, across visits, pauses and restarts."""

import pytest

from tests.support.agents import THREAD, calling, scripted
from treadle import (
    START,
    AIMessage,
    Budget,
    BudgetExceededError,
    Command,
    ConfigError,
    InMemorySaver,
    MessagesState,
    ModelRequest,
    ReportedCall,
    StateGraph,
    Usage,
    create_agent,
    current_task,
    interrupt,
    tool,
)
from treadle.testing import ScriptedModel

GO = {"messages": "go"}


def looping(node):
    return (
        StateGraph(MessagesState).add_node("again", node).add_edge(START, "again").add_edge("again", "again")
    )


def test_an_approval_gives_no_new_budget(drive, saver):
    asks = tool("read", needs_approval=True)(lambda: "")
    agent, model = scripted(
        lambda _: calling("read"), [asks], budget=Budget(model_calls=2), checkpointer=saver
    )
    for turn in (1, 2):
        drive(agent).invoke(GO, THREAD)
        drive(agent).invoke(Command(resume=True), THREAD)
        with pytest.raises(BudgetExceededError):
            drive(agent).invoke(Command(resume=True), THREAD)
        assert len(model.requests) == 2 * turn


def test_a_gate_gives_no_new_budget(drive):
    options = {"budget": Budget(model_calls=2), "interrupt_before": ["tools"]}
    agent, model = scripted(lambda _: calling("read"), [tool("read")(lambda: "")], **options)
    with pytest.raises(BudgetExceededError):
        for given in (GO, None, None):
            drive(agent).invoke(given, THREAD)
    assert len(model.requests) == 2


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("called", [False, True], ids=["as a node", "from a node"])
def test_visits_to_an_agent_share_its_budget(drive, stored, called):
    model = ScriptedModel(lambda request: "ok")
    agent = create_agent(model, budget=Budget(model_calls=2))
    graph = looping((lambda state: agent.invoke(state)) if called else agent).compile(
        InMemorySaver() if stored else None
    )
    with pytest.raises(BudgetExceededError):
        drive(graph).invoke(GO, THREAD | {"recursion_limit": 20})
    assert len(model.requests) == 2


def test_a_refusal_that_a_node_swallows_gives_no_new_budget_at_the_next_answer():
    model = ScriptedModel(lambda request: "ok")

    def stubborn(state):
        try:
            model.invoke("Hi")
        except BudgetExceededError:
            interrupt("Go on?")

    graph = looping(stubborn).compile(InMemorySaver(), middleware=[Budget(model_calls=2)])
    for given in (GO, Command(resume=True), Command(resume=True)):
        graph.invoke(given, THREAD)
    assert len(model.requests) == 2


def test_each_agent_has_its_own_budget_within_the_graphs(drive):
    model, budget = ScriptedModel(lambda request: "ok"), Budget(model_calls=1)
    builder = StateGraph(MessagesState).add_sequence([(n, create_agent(model, budget=budget)) for n in "abc"])
    with pytest.raises(BudgetExceededError, match="model_calls=2"):
        drive(builder.add_edge(START, "a").compile(middleware=[Budget(model_calls=2)])).invoke(GO)
    assert len(model.requests) == 2


def test_a_thread_cap_outlasts_turns_forks_and_pruning_until_it_is_raised(saver):
    model = ScriptedModel(lambda request: AIMessage("ok", usage=Usage(90, 10)))

    def capped(tokens):
        middleware = [Budget(tokens=tokens, per="thread")]
        return create_agent(model, budget=Budget(model_calls=1), middleware=middleware, checkpointer=saver)

    for _ in range(3):
        capped(300).invoke(GO, THREAD)
    early = list(capped(300).get_state_history(THREAD))[-2].config
    for given, config in [(GO, THREAD), (None, THREAD), (None, early)]:
        with pytest.raises(BudgetExceededError, match="The thread reached"):
            capped(300).invoke(given, config)
    saver.prune("t", keep_last=1)
    capped(400).invoke(GO, THREAD)
    with pytest.raises(BudgetExceededError, match="having used 400"):
        capped(400).invoke(GO, THREAD)
    capped(300).invoke(GO, {"configurable": {"thread_id": "other"}})
    assert len(model.requests) == 5


def test_two_budgets_on_one_graph_each_count_a_call_once(drive):
    middleware = [Budget(model_calls=3), Budget(model_calls=None, tool_calls=2)]
    ran = []
    agent, model = scripted(
        lambda _: calling("read"), [tool("read")(lambda: ran.append(1))], middleware=middleware
    )
    with pytest.raises(BudgetExceededError, match="tool_calls=2"):
        drive(agent).invoke(GO, THREAD)
    assert (len(model.requests), len(ran)) == (3, 2)


def test_calls_that_another_library_reports_are_counted(drive):
    def own(state):
        call = ReportedCall(current_task(), "other:model", ModelRequest)
        made.append(call.answer)
        call.end(AIMessage("ok", usage=Usage(50, 10)))

    made = []
    with pytest.raises(BudgetExceededError, match="having used 120"):
        drive(looping(own).compile(middleware=[Budget(tokens=100)])).invoke(GO)
    assert made == [None, None]


def test_the_default_limit_is_for_a_turn_only():
    assert (Budget().model_calls, Budget(usd=1, per="thread").model_calls) == (50, None)
    with pytest.raises(ConfigError, match="per='day'"):
        Budget(per="day")
