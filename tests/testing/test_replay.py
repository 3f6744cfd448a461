import json
import operator
from typing import Annotated, TypedDict

import pytest
from typer.testing import CliRunner

from tests.support.drivers import SyncDriver
from treadle import (
    END,
    START,
    AIMessage,
    Budget,
    BudgetExceededError,
    Command,
    ConfigError,
    InMemorySaver,
    InMemoryStore,
    MessagesState,
    ModelError,
    Send,
    SqliteSaver,
    StateGraph,
    ToolMessage,
    ToolNode,
    create_agent,
    create_swarm,
    handoff,
    interrupt,
    task,
    tool,
    wrap_model_call,
    wrap_tool_call,
)
from treadle.cli.app import app
from treadle.testing import ScriptedModel, assert_replays, export_thread, replay

THREAD = {"configurable": {"thread_id": "t"}}
OFFLINE = ScriptedModel([])


class State(TypedDict):
    log: Annotated[list, operator.add]


def calls(*wanted):
    return AIMessage(tool_calls=[{"name": name, "args": args} for name, args in wanted])


def record(graph, *inputs, drive=None, **options):
    saver = InMemorySaver()
    for given in inputs:
        (drive or SyncDriver())(graph.with_storage(saver)).invoke(given, THREAD, **options)
    return json.loads(json.dumps(export_thread(saver, "t")))


def chain(*nodes, state=State, **options):
    names = [(f"n{index}", node) for index, node in enumerate(nodes)]
    return StateGraph(state).add_sequence(names).add_edge(START, "n0").compile(**options)


def shop(model, effects, *, asks=True, about="Refund an order.", **options):
    @tool
    def email(to: str) -> str:
        effects.append("email")
        return f"sent to {to}"

    @tool(needs_approval=asks, description=about)
    def refund(amount: int) -> str:
        effects.append("refund")
        return f"refunded {amount}"

    return create_agent(model, [email, refund], **{"system_prompt": "Be kind.", "name": "shop", **options})


def shop_thread(drive=None, **options):
    model = ScriptedModel(
        ["Hello.", calls(("email", {"to": "ada"}), ("refund", {"amount": 90})), "Done.", "Bye."]
    )
    edit = Command(resume={"type": "edit", "args": {"amount": 9}})
    inputs = {"messages": "Hi"}, {"messages": "Refund me"}, edit, {"messages": "Thanks"}
    return record(shop(model, [], **options), *inputs, drive=drive)


def test_an_unchanged_agent_replays_with_no_effect(drive):
    effects, saver = [], InMemorySaver()
    result = assert_replays(shop(OFFLINE, effects, checkpointer=saver), shop_thread(drive))
    assert (result.turns, result.model_calls, result.tool_calls) == (3, 4, 2)
    assert (effects, OFFLINE.requests, saver.list_threads()) == ([], [], [])


@wrap_model_call
def forgetful(request, handler):
    return handler(request.replace(messages=(request.messages[0], request.messages[-1])))


@wrap_tool_call
def exclaiming(request, handler):
    result = handler(request)
    return result.replace(content=result.text + "!")


@pytest.mark.parametrize(
    ("change", "kind", "turn", "words"),
    [
        ({"system_prompt": "Be brief."}, "request", 1, "system prompt has changed, to 'Be brief.'"),
        ({"about": "Pay back."}, "request", 1, "tools have changed"),
        (
            {"middleware": [forgetful]},
            "request",
            2,
            "history has 1 messages, where the recorded request had 3",
        ),
        ({"middleware": [exclaiming]}, "state", 2, "sent to ada!"),
        ({"asks": False}, "question", 2, "asked for approval"),
        ({"budget": Budget(model_calls=0)}, "error", 1, "BudgetExceededError"),
    ],
)
def test_the_first_difference_is_reported(change, kind, turn, words):
    effects = []
    difference = replay(shop(OFFLINE, effects, **change), shop_thread()).difference
    assert (difference.kind, difference.turn, effects) == (kind, turn, [])
    with pytest.raises(AssertionError, match=words):
        assert_replays(shop(OFFLINE, effects, **change), shop_thread())


def test_middleware_and_ignored_parts_raise_no_alarm():
    hooks = [forgetful, exclaiming]
    agent = shop(OFFLINE, [], middleware=hooks, system_prompt="New.")
    assert_replays(agent, shop_thread(middleware=hooks), ignore=["system_prompt"])


def test_teams_replay_at_any_depth(drive):
    def team(model, effects, prompt="Be kind."):
        clerk = shop(model, effects, system_prompt=prompt)
        front = create_agent(model, [handoff("back")], name="front", system_prompt="front")
        return create_swarm(
            [front, create_agent(model, [clerk.as_tool()], name="back", system_prompt="back")]
        )

    def respond(request):
        if request[0].text == "front":
            return calls(("transfer_to_back", {}))
        if request[0].text == "back":
            return "Sorted." if request[-1].name == "shop" else calls(*[("shop", {"task": t}) for t in "ab"])
        return "Done." if request[-1].type == "tool" else calls(("refund", {"amount": ord(request[-1].text)}))

    saver, effects = InMemorySaver(), []
    graph = drive(team(ScriptedModel(respond), []).with_storage(saver))
    for question in graph.invoke({"messages": "Refunds"}, THREAD)["__interrupt__"]:
        graph.invoke(Command(resume={question.id: True}), THREAD)
    thread = export_thread(saver, "t")

    result = assert_replays(team(OFFLINE, effects), thread)
    assert (result.model_calls, result.tool_calls, effects) == (7, 2, [])
    assert replay(team(OFFLINE, effects, "Be curt."), thread).difference.node == "back/tools/model"


@pytest.mark.parametrize("inner", [None, True, False])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_each_kind_of_subgraph(inner, durability):
    def graph(model, effects, **change):
        return chain(shop(model, effects, checkpointer=inner, **change), state=MessagesState)

    model, effects = ScriptedModel([calls(("email", {"to": "ada"})), "Sent.", "Bye."]), []
    thread = record(graph(model, []), {"messages": "Mail"}, {"messages": "Thanks"}, durability=durability)
    assert (assert_replays(graph(OFFLINE, effects), thread).model_calls, effects) == (3, [])
    assert replay(graph(OFFLINE, effects, system_prompt="New."), thread).difference.kind == "request"


def test_hand_written_nodes():
    effects = []

    @tool
    def lookup(key: str) -> dict:
        effects.append(key)
        return {"a": {"price": 3}}[key]

    def graph(model, keys="ab"):
        def work(state):
            results = [task(lambda: effects.append("task") or "paid")().result()]
            for key in keys:
                try:
                    results.append(lookup.invoke({"key": key}))
                except KeyError as error:
                    results.append(f"missing {error}")
            return {"log": [*results, model.invoke("Draft").text]}

        return chain(work, lambda state: {"log": [interrupt(model.invoke("Ask").text)]})

    thread = record(graph(ScriptedModel(["draft", "ok?", "ok again?"])), {"log": []}, Command(resume="yes"))
    effects.clear()
    assert (assert_replays(graph(OFFLINE), thread).model_calls, effects) == (3, [])
    assert 'lookup({"key": "c"})' in replay(graph(OFFLINE, "c"), thread).difference.detail
    assert "does not make the recorded call" in replay(graph(OFFLINE, "b"), thread).difference.detail
    assert_replays(graph(OFFLINE), thread, run=["lookup"])
    assert effects == ["a", "b"]


def test_a_tools_own_model_call_is_compared_only_if_the_tool_runs():
    def graph(model, prompt):
        consult = tool("consult")(lambda: model.invoke(prompt).text)
        return chain(lambda state: {"log": [consult.invoke({})]})

    thread = record(graph(ScriptedModel(["advice"]), "old"), {"log": []})
    assert_replays(graph(OFFLINE, "new"), thread)
    assert_replays(graph(OFFLINE, "old"), thread, run=["consult"])
    assert replay(graph(OFFLINE, "new"), thread, run=["consult"]).difference.kind == "request"


def test_a_tool_that_asks_is_not_run():
    effects = []

    def confirm() -> str:
        effects.append(1)
        return interrupt("Sure?")

    model = ScriptedModel([calls(("confirm", {})), "Done."])
    thread = record(create_agent(model, [confirm]), {"messages": "Go"}, Command(resume="yes"))
    assert assert_replays(create_agent(OFFLINE, [confirm]), thread).tool_calls == 1
    assert effects == [1, 1]


def test_routing_state_and_questions():
    ran = []

    def graph(route="b", word="x", question="ok?", arg=1):
        builder = StateGraph(State).add_node("a", lambda state: {"log": [word]}).add_edge(START, "a")
        builder.add_node("b", lambda n: {"log": [interrupt(question)]}).add_node("c", ran.append)
        return builder.add_conditional_edges(
            "a", lambda s: route if route == END else Send(route, arg)
        ).compile()

    thread = record(graph(), {"log": []}, Command(resume=None))
    assert_replays(graph(), thread)
    for change, kind, detail in [
        ({"route": "c"}, "routing", "what runs next\n  recorded: b\n  today:    c"),
        ({"route": END}, "routing", "what runs next\n  recorded: b\n  today:    END"),
        ({"arg": 2}, "routing", "the input of b\n  recorded: 1\n  today:    2"),
        ({"word": "y"}, "state", 'log[0]\n  recorded: "x"\n  today:    "y"'),
        ({"question": "no?"}, "question", 'questions[0]\n  recorded: "ok?"\n  today:    "no?"'),
    ]:
        difference = replay(graph(**change), thread).difference
        assert (difference.kind, difference.detail) == (kind, detail)
    assert ran == []
    assert_replays(graph(word="y"), thread, ignore=["log"])


def test_ids_that_are_new_in_each_run_raise_no_alarm():
    class Marked(MessagesState):
        mark: str

    def call(state):
        reply = calls(("x", {}))
        return {
            "messages": [reply, ToolMessage("r", reply.tool_calls[0].id)],
            "mark": state["messages"][0].id,
        }

    graph = chain(call, state=Marked)
    assert assert_replays(graph, record(graph, {"messages": "one"}, {"messages": "two"})).steps == 2


def test_calls_that_a_node_makes_up_find_their_results():
    effects = []

    def double(n: int) -> int:
        effects.append(n)
        return 2 * n

    def force(state):
        return {"messages": calls(("double", {"n": 1}), ("double", {"n": 2}))}

    graph = chain(force, ToolNode([double]), state=MessagesState)
    assert assert_replays(graph, record(graph, {"messages": "Go"})).tool_calls == 2
    assert sorted(effects) == [1, 2]


def test_edits_forks_gates_and_pruning():
    def graph(model, mark="!"):
        def say(state):
            return {"log": [model.invoke(str(state["log"])).text]}

        return chain(say, chain(say, say, interrupt_before=["n1"]), lambda state: {"log": [mark]})

    saver = InMemorySaver()
    live = graph(ScriptedModel(map(str, range(99)))).with_storage(saver)
    live.invoke({"log": []}, THREAD, interrupt_before=["n1"])
    live.update_state(THREAD, {"log": ["edit"]})
    live.invoke(None, THREAD)
    live.update_state(live.get_state(THREAD, subgraphs=True).tasks[0].state.config, {"log": ["inner"]})
    live.invoke(None, THREAD)
    live.invoke(None, list(live.get_state_history(THREAD))[-2].config)
    live.invoke(None, THREAD)
    assert assert_replays(graph(OFFLINE), export_thread(saver, "t")).model_calls == 6
    assert replay(graph(OFFLINE, "?"), export_thread(saver, "t")).difference.node == "n2"

    saver.prune("t", keep_last=3)
    assert assert_replays(graph(OFFLINE), export_thread(saver, "t")).model_calls == 2
    saver.prune("t", keep_last=1)
    with pytest.raises(ConfigError, match="nothing can replay"):
        replay(graph(OFFLINE), export_thread(saver, "t"))


def test_an_edit_that_skips_a_subgraphs_question():
    saver = InMemorySaver()
    inner = chain(
        lambda state: interrupt("?"), lambda state: None, lambda state: None, interrupt_before=["n2"]
    )
    graph = chain(inner, checkpointer=saver)
    graph.invoke({"log": []}, THREAD)
    graph.update_state(graph.get_state(THREAD).tasks[0].state, {"log": ["edit"]}, "n0")
    graph.invoke(None, THREAD)
    assert assert_replays(graph, export_thread(saver, "t")).steps == 1


def test_recorded_failures():
    first = ScriptedModel([ModelError("down")] * 9)
    second = ScriptedModel([ModelError("down"), calls(("email", {"to": "a"})), "Sent.", ModelError("down")])
    options = {"budget": Budget(model_calls=2)}
    saver = InMemorySaver()
    agent = shop(first.with_fallbacks([second]), [], checkpointer=saver, **options)
    for given, error in [({"messages": "Mail"}, ModelError), *[(None, BudgetExceededError)] * 2]:
        with pytest.raises(error):
            agent.invoke(given, THREAD)
    agent.invoke(None, THREAD)
    with pytest.raises(ModelError):
        agent.invoke({"messages": "More"}, THREAD)
    assert_replays(shop(OFFLINE, [], budget=Budget(model_calls=1)), export_thread(saver, "t"))


def test_nothing_of_the_graphs_own_is_written():
    store, other = InMemoryStore(), chain(lambda state: None, checkpointer=InMemorySaver())
    graph = chain(lambda state, store: store.put(("notes",), "k", {}), store=store)
    thread = record(graph, {"log": []})
    store.delete(("notes",), "k")
    assert_replays(graph, thread)
    assert store.search(("notes",)) == []
    with pytest.raises(ConfigError, match="thread of its own"):
        replay(chain(lambda state: other.invoke(state, {"configurable": {"thread_id": "u"}})), thread)
    assert other.checkpointer.list_threads() == []


@pytest.mark.parametrize("mode", ["updates", "messages"])
def test_notes_store_no_text_twice(mode):
    saver = InMemorySaver()
    model = ScriptedModel([calls(("email", {"to": "ada"})), "A reply of note."])
    list(shop(model, [], checkpointer=saver).stream({"messages": "Hi"}, THREAD, stream_mode=mode))
    stored = b"".join(each.body for each in saver.read("t"))
    assert [stored.count(text) for text in (b"A reply of note.", b"sent to ada", b"Be kind.")] == [1, 1, 0]


def test_the_command(tmp_path):
    db, source = str(tmp_path / "t.db"), tmp_path / "replayed_agents.py"
    source.write_text(
        "from treadle import create_agent\n"
        "same = create_agent('openai:gpt-6-luna', [], system_prompt='Old.')\n"
        "changed = create_agent('openai:gpt-6-luna', [], system_prompt='New.')\n"
    )
    with SqliteSaver(db) as saver:
        agent = create_agent(ScriptedModel(["Hello."]), [], system_prompt="Old.", checkpointer=saver)
        agent.invoke({"messages": "Hi"}, THREAD)

    def run(*args):
        return CliRunner().invoke(app, [*args, "--db", db], catch_exceptions=False)

    same = run("replay", f"{source}:same", "--thread", "t")
    assert same.exit_code == 0 and "no difference: 1 turn, 1 step, 1 model call" in same.stdout
    run("threads", "export", "t", "-o", str(tmp_path / "t.json"))
    changed = run("replay", f"{source}:changed", "--file", str(tmp_path / "t.json"), "--json")
    assert changed.exit_code == 1 and json.loads(changed.stdout)["difference"]["kind"] == "request"
