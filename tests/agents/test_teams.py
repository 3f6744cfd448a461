import threading

import pytest
from pydantic import BaseModel

from tests.support.agents import (
    THREAD,
    assert_every_call_is_answered,
    calling,
    member,
    results,
    texts,
)
from treadle import (
    START,
    AIMessage,
    Command,
    ConfigError,
    GraphDefinitionError,
    InMemorySaver,
    MessagesState,
    ModelError,
    SqliteSaver,
    StateGraph,
    TokenEvent,
    ToolMessage,
    ToolRuntime,
    Usage,
    UsageEvent,
    create_agent,
    create_supervisor,
    create_swarm,
    handoff,
    tool,
    total_usage,
)
from treadle.testing import ScriptedModel

lookup = tool("lookup")(lambda: "found")


class Count(BaseModel):
    n: int


def ask(*names):
    return calling(*[(name, {"task": f"task {number}"}) for number, name in enumerate(names)])


def speakers(state):
    return [message.name for message in state["messages"] if message.type == "ai"]


def edges(graph, **options):
    return {(edge.source, edge.target) for edge in graph.get_graph(**options).edges}


def test_agents_are_nodes(drive):
    builder = StateGraph(MessagesState).add_edge(START, "writer")
    builder.add_sequence(
        [member("writer", [calling("lookup"), "draft"], [lookup]), member("editor", ["final"])]
    )
    state = drive(builder.compile()).invoke({"messages": "write"})
    assert texts(state["messages"]) == ["write", "", "found", "draft", "final"]
    assert speakers(state) == ["writer", "writer", "editor"]


def test_agents_as_tools_run_in_parallel_each_in_its_own_context(drive):
    together = threading.Barrier(2)

    def think(request):
        return calling("meet") if len(request) == 1 else f"did {request[0].text}, {request[-1].status}"

    reader = member("reader", think, [tool("meet")(lambda: together.wait(10))], checkpointer=InMemorySaver())
    boss = member("boss", [ask("reader", "reader"), "done"], [reader.as_tool(description="Reads.")])
    state = drive(boss).invoke({"messages": "secret"})
    assert texts(state["messages"]) == ["secret", "", "did task 0, success", "did task 1, success", "done"]


def test_an_agent_tool_gives_its_typed_response_and_can_be_called_directly(drive):
    counter = create_agent(ScriptedModel(['```json\n{"n": 2}```']), response_format=Count).as_tool("count")
    assert drive(counter).invoke({"task": "count"}) == '{"n": 2}'
    with pytest.raises(ConfigError, match="no name"):
        create_agent().as_tool()


def test_a_supervisor_mixes_members_and_tools_and_is_drawn(drive):
    model = ScriptedModel([calling(("b", {"task": "x"}), "lookup", ("a", {"task": "y"})), "done"])
    team = create_supervisor(
        model, [member("a", ["from a"], description="Does a."), member("b", ["from b"])], tools=[lookup]
    )
    assert texts(drive(team).invoke({"messages": "go"})["messages"][2:]) == [
        "from b",
        "found",
        "from a",
        "done",
    ]
    assert {spec.name: spec.description for spec in model.requests[0].tools}["a"] == "Does a."
    assert {("model", "a"), ("a", "model"), ("model", "b")} <= edges(team)
    assert ("a:model", "a:tools") in edges(team, xray=True)


def test_an_agent_tool_is_drawn_once():
    assert {("tools", "a"), ("a", "tools")} <= edges(create_agent(None, [member("a", []).as_tool()]))
    assert len(create_supervisor(None, [member("a b", [])]).get_graph().nodes) == 5


def test_a_paused_members_state_can_be_read(drive):
    clerk = member("clerk", [calling("pay")], [tool("pay", needs_approval=True)(lambda: "paid")])
    team = drive(create_supervisor(ScriptedModel([ask("clerk")]), [clerk], checkpointer=InMemorySaver()))
    team.invoke({"messages": "go"}, THREAD)
    inner = team.get_state(THREAD, subgraphs=True).tasks[0].state
    assert (inner.values["messages"][0].text, inner.next) == ("task 0", ("tools",))


def test_a_members_outage_stops_the_run_where_it_can_go_on(drive):
    looked = []
    flaky = member(
        "a", [calling("look"), ModelError("down"), "from a"], [tool("look")(lambda: looked.append(1))]
    )
    members = [flaky, member("b", ["from b"]), member("c", [RuntimeError("bug")])]
    team = drive(
        create_supervisor(ScriptedModel([ask("a", "b", "c"), "done"]), members, checkpointer=InMemorySaver())
    )
    with pytest.raises(ModelError, match="down"):
        team.invoke({"messages": "go"}, THREAD)
    assert texts(results(team.invoke(None, THREAD))) == ["from a", "from b", "Error: RuntimeError: bug"]
    assert looked == [1]


def test_tokens_and_usage_come_up_from_any_depth(drive):
    spent = Usage(10, 1)
    leaf = member("leaf", [AIMessage("green", usage=spent)])
    branch = create_supervisor(
        ScriptedModel([ask("leaf").replace(usage=spent), "brown"]), [leaf], name="branch"
    )
    root = create_supervisor(ScriptedModel([ask("branch"), AIMessage("tall", usage=spent)]), [branch])
    events = drive(root).events({"messages": "go"})
    assert [(e.agent, e.path, e.text) for e in events if isinstance(e, TokenEvent)] == [
        ("leaf", ("branch", "leaf", "model"), "green"),
        ("branch", ("branch", "model"), "brown"),
        ("supervisor", ("model",), "tall"),
    ]
    assert sum(e.usage for e in events if isinstance(e, UsageEvent)) == Usage(30, 3)
    assert total_usage(events[-1].values["messages"]) == Usage(30, 3)


def test_the_config_sets_all_models_or_some_by_name(drive):
    def says(text):
        return ScriptedModel(lambda request: ask("a", "b") if request.tools and len(request) == 2 else text)

    team = drive(create_supervisor(says("own"), [create_agent(says("own"), name=name) for name in "ab"]))

    def run(model):
        return texts(team.invoke({"messages": "go"}, {"configurable": {"model": model}})["messages"][2:])

    assert run(says("all")) == ["all", "all", "all"]
    assert run({"b": says("b")}) == ["own", "b", "own"]
    assert run({"b": says("b"), "default": says("rest")}) == ["rest", "b", "rest"]
    assert run({"supervisor": says("boss")}) == ["own", "own", "boss"]
    with pytest.warns(
        UserWarning, match="'supervisr', which is not an agent here. Did you mean 'supervisor'"
    ):
        assert run({"supervisr": says("boss")}) == ["own", "own", "own"]


@pytest.mark.filterwarnings("error")
def test_agents_with_similar_names_are_no_misspelling():
    readers = [create_agent(ScriptedModel(["own"]), name=f"reader_{number}") for number in (1, 2)]
    team = create_supervisor(ScriptedModel([ask("reader_1"), "done"]), readers)
    state = team.invoke({"messages": "go"}, {"configurable": {"model": {"reader_2": ScriptedModel([])}}})
    assert texts(state["messages"][2:]) == ["own", "done"]


def test_a_swarm_remembers_who_is_active_across_a_restart(drive, tmp_path):
    def swarm(front, billing):
        agents = [
            member("front", front, [handoff("billing")]),
            member("billing", billing, [handoff("front")]),
        ]
        return create_swarm(agents, checkpointer=SqliteSaver(tmp_path / "threads.db"))

    drive(swarm([calling("transfer_to_billing")], ["hello"])).invoke({"messages": "bill"}, THREAD)
    again = swarm(["front again"], [calling(("transfer_to_front", {"reason": "not mine"}))])
    state = drive(again).invoke({"messages": "other"}, THREAD)
    assert (speakers(state), state["active_agent"]) == (["front", "billing", "billing", "front"], "front")
    assert {("front", "billing"), ("billing", "front")} <= edges(again)


def test_a_handoff_waits_for_the_calls_beside_it_and_only_one_is_taken(drive):
    pay = tool("pay", needs_approval=True)(lambda: "paid")
    reply = calling("transfer_to_b", "pay", "transfer_to_c", "lookup")
    agents = [
        member("a", [reply], [handoff("b"), handoff("c"), pay, lookup]),
        member("b", ["b here"]),
        member("c", []),
    ]
    swarm = drive(create_swarm(agents, checkpointer=InMemorySaver()))
    assert swarm.invoke({"messages": "go"}, THREAD)["__interrupt__"]
    state = swarm.invoke(Command(resume=True), THREAD)
    assert [each.status for each in results(state)] == ["success", "success", "error", "success"]
    assert speakers(state) == ["a", "b"]
    assert_every_call_is_answered(state["messages"])


def test_a_new_message_calls_off_a_handoff_that_was_waiting(drive):
    pay = tool("pay", needs_approval=True)(lambda: "paid")
    agents = [member("a", [calling("transfer_to_b", "pay"), "ok"], [handoff("b"), pay]), member("b", [])]
    swarm = drive(create_swarm(agents, checkpointer=InMemorySaver()))
    swarm.invoke({"messages": "go"}, THREAD)
    state = swarm.invoke({"messages": "do not pay"}, THREAD)
    assert_every_call_is_answered(state["messages"])
    assert speakers(state) == ["a", "a"] and "called off" in results(state)[0].text


def test_swarms_nest_and_remember_at_each_level(drive):
    inner = create_swarm(
        [member("x", [calling("transfer_to_y")], [handoff("y")]), member("y", ["1", "2"])], name="inner"
    )
    front = member("front", [calling("transfer_to_inner")], [handoff(inner)])
    outer = drive(create_swarm([front, inner], checkpointer=InMemorySaver()))
    outer.invoke({"messages": "go"}, THREAD)
    assert speakers(outer.invoke({"messages": "more"}, THREAD)) == ["front", "x", "y", "y"]


def test_a_swarm_keeps_its_members_keys(drive, tmp_path):
    def swarm():
        counter = member("counter", ['{"n": 1}'], response_format=Count)
        return drive(
            create_swarm(
                [member("a", []), counter],
                default_active_agent="counter",
                checkpointer=SqliteSaver(tmp_path / "db"),
            )
        )

    swarm().invoke({"messages": "count"}, THREAD)
    assert swarm().get_state(THREAD).values["structured_response"] == Count(n=1)


def test_a_hand_written_handoff_works_as_in_langgraph(drive):
    def to_b(runtime: ToolRuntime):
        messages = [*runtime.state["messages"], ToolMessage("moved", runtime.tool_call_id)]
        return Command(goto="b", graph=Command.PARENT, update={"messages": messages})

    builder = StateGraph(MessagesState).add_node(member("a", [calling("to_b", "lookup")], [to_b, lookup]))
    graph = builder.add_node(member("b", ["b here"])).add_edge(START, "a").compile()
    assert texts(drive(graph).invoke({"messages": "go"})["messages"]) == [
        "go",
        "",
        "moved",
        "found",
        "b here",
    ]


def test_a_handoff_with_nowhere_to_go_is_an_error(drive):
    def lost():
        return member("a", [calling("transfer_to_b")], [handoff("b")])

    team = create_supervisor(ScriptedModel([ask("a")]), [lost(), member("b", [])])
    for graph in (lost(), team):
        with pytest.raises(GraphDefinitionError, match="no agent of that name"):
            drive(graph).invoke({"messages": "go"})


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: create_swarm([]), "at least one"),
        (lambda: create_swarm([create_agent()]), "no name"),
        (lambda: create_swarm([member("a", []), member("a", [])]), "Two agents are named 'a'"),
        (
            lambda: create_swarm([member("a", [], [handoff("biling")]), member("billing", [])]),
            "mean 'billing'",
        ),
        (lambda: create_swarm([member("a", [])], default_active_agent="b"), "default_active_agent"),
        (lambda: create_supervisor(None, ["a"]), "list of agents"),
        (lambda: create_supervisor(None, [member("tools", [])]), "already taken"),
    ],
)
def test_a_wrong_team_is_refused_at_once(build, words):
    with pytest.raises(GraphDefinitionError, match=words):
        build()
