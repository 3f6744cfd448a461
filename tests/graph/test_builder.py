import enum
import subprocess
import sys
from functools import partial, wraps
from typing import Literal

import pytest

from tests.support.logs import THREAD, Logged, chain, logs, side_by_side
from treadle import (
    END,
    START,
    Command,
    ConfigError,
    GraphDefinitionError,
    InMemorySaver,
    InvalidUpdateError,
    Send,
    StateGraph,
)


@pytest.mark.parametrize(
    "enter",
    [
        lambda b: b.add_edge(START, "a"),
        lambda b: b.add_entry("a"),
        lambda b: b.set_entry_point("a").set_finish_point("a"),
        lambda b: b.add_conditional_edges(START, lambda state: "a"),
        lambda b: b.add_conditional_entry(START, lambda state: True, {True: "a"}),
        lambda b: b.set_conditional_entry_point(lambda state: ["a"], ["a"]),
        lambda b: b.add_edge(START, condition=lambda state: "go", path_map={"go": "a"}),
    ],
)
def test_every_spelling_of_an_entry(drive, enter):
    assert drive(enter(StateGraph(Logged).add_node("a", logs("a"))).compile()).invoke({}) == {"log": ["a"]}


def test_every_kind_of_callable(drive):
    class Name(enum.StrEnum):
        LAST = "last"

    class Counter:
        async def __call__(self, state, config):
            return {"log": [config["configurable"]["who"]]}

    async def later(state, word):
        return {"log": [word]}

    nodes = [
        Counter(),
        ("partial", partial(later, word="p")),
        (Name.LAST, lambda state: later(state, "lambda")),
    ]
    graph = drive(StateGraph(Logged).add_sequence(nodes).add_entry("Counter").compile())
    assert graph.invoke({}, {"configurable": {"who": "me"}}) == {"log": ["me", "p", "lambda"]}


def misspelt_hint(state) -> Command[Literal["secnod"]]: ...


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.add_edge("first", "secnod"), "'secnod'.*Did you mean 'second'"),
        (lambda b: b.add_edge(["frist", "second"], END), "'frist'.*Did you mean 'first'"),
        (lambda b: b.add_conditional_edges("first", len, {1: "secnod"}), "router after 'first'.*'second'"),
        (lambda b: b.add_node(misspelt_hint), "'misspelt_hint'.*Did you mean 'second'"),
        (lambda b: b.compile(interrupt_before=["secnod"]), "interrupt_before.*Did you mean 'second'"),
        (lambda b: b.compile(renamed={"old": "secnod"}), "renamed.*Did you mean 'second'"),
        (lambda b: b.compile(checkpointer="threads.db"), "SqliteSaver"),
        (lambda b: b.add_node("first", logs(1)), "'first' is already taken"),
        (lambda b: b.add_node("a:b", logs(1)), "'a:b'"),
        (lambda b: b.add_node("third", lambda state, db: None), "'third'.*'db'.*config"),
        (lambda b: b.add_node("third", chain(a=None)), "Compile it first"),
        (lambda b: b.add_edge(END, "first"), "leave END"),
        (lambda b: b.add_edge("first"), "needs one node"),
        (lambda b: StateGraph(Logged).add_node("a", logs(1)).compile(), r"no entry.*add_edge\(START, 'a'\)"),
        (lambda b: StateGraph({"a": int}), "TypedDict"),
    ],
)
def test_mistakes_in_building(mistake, message):
    with pytest.raises(GraphDefinitionError, match=message):
        mistake(chain(first=None, second=None)).compile()


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (chain(a=lambda state: {"lgo": []}), "Node 'a' wrote 'lgo'.*Did you mean 'log'"),
        (chain(a=lambda state: "text"), "Node 'a'.*str.*dict"),
        (chain(a=lambda state: Command(goto="secnod"), second=None), "Node 'a'.*Did you mean 'second'"),
        (chain(a=lambda state: Command(goto=Send("nope", 1))), "Node 'a' chose 'nope'"),
        (chain(a=lambda state: Command(graph=Command.PARENT)), "Node 'a'.*inside another"),
        (chain(a=None).add_conditional_edges("a", lambda state: None), "router after 'a' chose None"),
        (chain(a=None).add_conditional_edges("a", lambda state: "yse", {"yes": END}), "Did you mean 'yes'"),
        (
            side_by_side(a=lambda s: {"note": 1}, b=lambda s: {"note": 2}),
            "'a' and 'b' both set 'note'.*reducer",
        ),
    ],
)
def test_mistakes_in_running(drive, builder, message):
    with pytest.raises(InvalidUpdateError, match=message):
        drive(builder.compile()).invoke({})


def test_mistakes_in_calling(drive):
    graph = drive(chain(a=None).compile(InMemorySaver()))
    for call, message in [
        (lambda: graph.invoke({}), "thread_id"),
        (lambda: graph.invoke({}, {"configurable": {"thread_id": "a\0"}}), "valid text"),
        (lambda: graph.stream({}, THREAD, stream_mode="value"), "Did you mean 'values'"),
        (lambda: graph.invoke({}, {**THREAD, "recursion_limit": 0}), "recursion_limit"),
        (lambda: drive(chain(a=None).compile()).get_state(THREAD), "needs a checkpointer"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()


def test_a_compiled_graph_ignores_later_changes_to_its_builder():
    builder = chain(a=None)
    graph = builder.compile()
    builder.add_node("b", logs("b")).add_edge("a", "b")
    assert (graph.invoke({}), builder.compile().invoke({})) == ({"log": ["a"]}, {"log": ["a", "b"]})


def test_drawing():
    def jump(state) -> Command[Literal["end"]]: ...

    builder = chain(inner=chain(x=None).compile(), jump=jump).add_node("end", logs(1))
    builder.add_conditional_edges("end", len, {'say "no"': "jump", 0: END})
    graph = builder.compile()
    text = graph.get_graph().draw_mermaid()
    for line in (
        "__start__ --> inner;",
        "jump -.-> end_;",
        'end_ -.->|"say #34;no#34;"| jump;',
        'end_("end")',
    ):
        assert line in text
    opened = graph.get_graph(xray=True)
    assert ("inner:__start__", "inner:x", None, False) in opened.edges
    assert "subgraph inner [inner]" in opened.draw_mermaid()
    assert graph._repr_mimebundle_()["text/vnd.mermaid"] == text


def test_importing_and_building_loads_nothing_heavy():
    program = """
import sys
from treadle import InMemorySaver, MessagesState, PostgresSaver, StateGraph, create_agent
StateGraph(MessagesState)
print(*{"asyncio", "pydantic", "openai", "anthropic", "tiktoken", "sqlite3", "psycopg"} & sys.modules.keys())
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""
    )


def test_a_nodes_own_arguments_are_left_to_it():
    def inner(state, db):
        return {"log": [db]}

    def own(state, store: str = "shop"):
        return {"log": [store]}

    graph = chain(decorated=wraps(inner)(lambda state: inner(state, "db")), own=own).compile()
    assert graph.invoke({}) == {"log": ["db", "shop"]}


def test_what_ported_code_reads_and_sets(capsys):
    builder = chain(a=None, b=None)
    graph = builder.compile(debug=True)
    graph.name, graph.checkpointer = "mine", InMemorySaver()
    graph.invoke({}, THREAD)
    assert "updates {'b': {'log': ['b']}}" in capsys.readouterr().out
    assert graph.checkpointer.get_thread("t").graph == "mine"
    assert (graph.builder, list(graph.nodes), builder.edges) == (
        builder,
        [START, "a", "b"],
        {(START, "a"), ("a", "b")},
    )


@pytest.mark.parametrize(
    "give",
    [
        lambda builder, wrong: builder.compile(wrong),
        lambda builder, wrong: builder.compile().with_storage(wrong),
        lambda builder, wrong: setattr(builder.compile(), "checkpointer", wrong),
    ],
)
def test_what_is_no_saver_is_refused_however_it_is_given(give):
    with pytest.raises(GraphDefinitionError, match=r"Treadle saver.*not a builtins\.str") as refusal:
        give(chain(a=None), "postgresql://ada:secret@localhost/threads")
    assert "secret" not in str(refusal.value)
