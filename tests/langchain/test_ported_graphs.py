"""Where a ported graph does as its code expects, and not as Treadle's own graphs do."""

import asyncio
import operator
from typing import Annotated, TypedDict

import aiosqlite
import langgraph.config
import langgraph.graph
import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool

import treadle
from tests.support.langchain import THREAD, Scripted, calling, one_node
from treadle.errors import AnswerError, GraphDefinitionError
from treadle.langchain import (
    CONFIG_KEY_READ,
    CONFIG_KEY_SEND,
    START,
    AsyncSqliteSaver,
    BinaryOperatorAggregate,
    Command,
    DeltaChannel,
    InMemorySaver,
    InMemoryStore,
    MessagesState,
    SqliteSaver,
    StateGraph,
    ToolNode,
    create_react_agent,
    delete_ui_message,
    get_config,
    interrupt,
    push_ui_message,
    ui_message_reducer,
)
from treadle.langchain.agents import create_agent
from treadle.langchain.middleware import PIIDetectionError, PIIMiddleware
from treadle.testing import ScriptedModel, export_thread


class Notes(MessagesState):
    notes: Annotated[list, operator.add]
    ui: Annotated[list, ui_message_reducer]


def texts(state):
    return [message.text for message in state["messages"]]


def test_a_subgraph_hands_over_its_output_so_its_removals_stay_its_own(drive):
    def forget(state):
        return {"messages": [RemoveMessage(state["messages"][0].id), AIMessage("c")], "notes": [2]}

    graph = one_node(one_node(forget, Notes), Notes, checkpointer=InMemorySaver())
    [chunk] = drive(graph).stream({"messages": ["a", "b"], "notes": [1]}, THREAD, stream_mode="updates")
    assert (texts(chunk["node"]), chunk["node"]["notes"]) == (["b", "c"], [1, 2])
    values = graph.get_state(THREAD).values
    assert (texts(values), values["notes"]) == (["a", "b", "c"], [1, 1, 2])


def test_the_history_that_a_subgraph_hands_back_is_shown_but_not_stored_again():
    graph = one_node(one_node(lambda state: {"messages": AIMessage("ok")}), checkpointer=InMemorySaver())
    graph.invoke({"messages": "first words"}, THREAD)
    copies = str(export_thread(graph.checkpointer, "1")).count("first words")
    for _ in range(3):
        [chunk] = graph.stream({"messages": "more"}, THREAD, stream_mode="updates")
    assert len(chunk["node"]["messages"]) == 8
    assert str(export_thread(graph.checkpointer, "1")).count("first words") == copies


def test_a_node_that_only_hands_off_has_no_update_of_its_own():
    child = one_node(lambda state: Command(graph=Command.PARENT, update={"notes": [1]}), Notes)
    assert [*one_node(child, Notes).stream({"notes": []}, subgraphs=True)] == [((), {"node": {"notes": [1]}})]


def test_an_answer_goes_on_from_a_gate_but_not_from_the_end(drive):
    graph = one_node(
        lambda state: {"notes": [1]}, Notes, checkpointer=InMemorySaver(), interrupt_before=["node"]
    )
    graph.invoke({"notes": []}, THREAD)
    with pytest.raises(AnswerError):
        [*graph.events(Command(resume=True), THREAD)]
    assert drive(graph).invoke(Command(resume=True), THREAD)["notes"] == [1]
    with pytest.raises(AnswerError):
        drive(graph).invoke(Command(resume=True), THREAD)


def test_a_tools_list_of_strings_reaches_the_model_as_json():
    @tool
    def cities():
        """List cities."""
        return ["Zürich", "Oslo"]

    result = one_node(ToolNode([cities])).invoke({"messages": calling(("cities", {}))})
    assert result["messages"][-1].content == '["Zürich", "Oslo"]'


def test_a_saver_takes_an_aiosqlite_connection(tmp_path):
    async def run():
        async with (
            aiosqlite.connect(tmp_path / "threads.db") as connection,
            AsyncSqliteSaver(connection) as saver,
        ):
            await one_node(lambda state: None, checkpointer=saver).ainvoke({"messages": "a"}, THREAD)

    asyncio.run(run())
    with SqliteSaver(tmp_path / "threads.db") as saver:
        assert texts(saver.get(THREAD)["channel_values"]) == ["a"]


def test_ui_messages_are_streamed_and_kept():
    def show(state):
        push_ui_message("map", {"a": 1}, id="1", message=AIMessage("", id="m"))
        push_ui_message("map", {"b": 2}, id="1", merge=True, message={"id": "m"})
        delete_ui_message(push_ui_message("spinner", {})["id"])
        return {"notes": [1]}

    *custom, (_, last) = one_node(show, Notes).stream({"messages": []}, stream_mode=["custom", "values"])
    assert [part["type"] for mode, part in custom if mode == "custom"] == ["ui", "ui", "ui", "remove-ui"]
    [shown] = last["ui"]
    assert (shown["props"], shown["metadata"]["message_id"], last["notes"]) == ({"a": 1, "b": 2}, "m", [1])


def test_a_tools_side_writes_count_once_though_another_call_pauses(drive):
    @tool
    def note():
        """Take a note."""
        offered = get_config()["configurable"]
        offered[CONFIG_KEY_SEND]([("notes", [2])])
        return f"{offered[CONFIG_KEY_READ]('notes')} {offered[CONFIG_KEY_READ]('notes', True)}"

    @tool
    def ask():
        """Ask."""
        return interrupt("Sure?")

    graph = drive(one_node(ToolNode([note, ask]), Notes, checkpointer=InMemorySaver()))
    graph.invoke({"messages": calling(("note", {}), ("ask", {})), "notes": [1]}, THREAD)
    result = graph.invoke(Command(resume="yes"), THREAD)
    assert (texts(result)[1:], result["notes"]) == (["[1] [1, 2]", "yes"], [1, 2])


def test_a_library_that_was_not_ported_finds_the_store_and_runs_its_own_graphs():
    def remember(state):
        langgraph.config.get_store().put(("seen",), str(len(store.search(("seen",)))), {})
        return {"n": 1}

    class Count(TypedDict):
        n: int

    theirs = langgraph.graph.StateGraph(Count).add_node(remember).add_edge(START, "remember").compile()
    graph = one_node(lambda state: theirs.invoke(remember(state)), Count, store=(store := InMemoryStore()))
    assert graph.invoke({"n": 0}) == {"n": 1}
    assert [item.key for item in store.search(("seen",))] == ["0", "1"]


def test_the_store_in_memory_gives_the_oldest_first_unless_it_has_an_index():
    plain, indexed = InMemoryStore(), InMemoryStore(index={"fields": ["text"]})
    for store in (plain, indexed):
        for path, key in ("u", "c"), ("uz", "x"), ("u", "a"), ("u", "c"):
            store.put(tuple(path), key, {"text": f"word{key}"})
    assert [item.key for item in plain.search(("u",))] == ["c", "a", "x"]
    assert [(item.key, item.score) for item in plain.search(("u",), query="worda", limit=1)] == [("c", None)]
    assert [item.key for item in indexed.search(("u",), query="worda")] == ["a"]


def test_a_ported_graph_finds_its_memories_in_a_store_that_it_is_served_with():
    class Found(TypedDict):
        keys: list

    def recall(state, store):
        return {"keys": [item.key for item in store.search(("u",), query="tea")]}

    store = treadle.InMemoryStore()
    for key in "tea", "dog":
        store.put(("u",), key, {"text": key})
    assert one_node(recall, Found).with_storage(store=store).invoke({}) == {"keys": ["tea", "dog"]}
    assert [item.key for item in store.search(("u",), query="tea")] == ["tea"]


def test_channels_in_annotations_reduce():
    class State(TypedDict):
        total: Annotated[int, BinaryOperatorAggregate(int, operator.add)]
        log: Annotated[list, DeltaChannel(lambda old, writes: [*old, *writes[0]], snapshot_frequency=5)]

    result = one_node(lambda state: {"total": 2, "log": [AIMessage("b")]}, State).invoke(
        {"total": 1, "log": ["a"]}
    )
    assert (result["total"], result["log"][0], bool(result["log"][1].id)) == (3, "a", True)


def test_a_builder_validates_and_a_graph_copies():
    builder = StateGraph(Notes).add_node("a", lambda state: None).add_edge(START, "a")
    graph = builder.validate().compile(interrupt_before=["a"]).validate()
    assert (graph.interrupt_before_nodes, graph.builder.input_schema) == (["a"], Notes)
    assert graph.copy({"checkpointer": InMemorySaver()}).checkpointer and graph.checkpointer is None
    with pytest.raises(GraphDefinitionError, match="nowhere"):
        builder.add_edge("a", "nowhere").validate()


@pytest.mark.parametrize("strategy", ["redact", "block"])
def test_personal_data_in_the_input_is_never_stored(strategy, tmp_path):
    with SqliteSaver(tmp_path / "threads.db") as saver:
        middleware = [PIIMiddleware("email", strategy=strategy)]
        agent = create_agent(Scripted(replies=["Noted."]), middleware=middleware, checkpointer=saver)
        given = {"messages": [{"role": "user", "content": "I am ada@example.com."}]}
        if strategy == "block":
            with pytest.raises(PIIDetectionError):
                agent.invoke(given, THREAD)
        else:
            agent.invoke(given, THREAD)
        assert texts(agent.invoke({"messages": "Hello."}, THREAD))[0] == "I am [REDACTED_EMAIL]."
        assert "ada@" not in str(export_thread(saver, "1"))


@pytest.mark.parametrize("create", [create_agent, create_react_agent])
def test_the_prebuilt_agents_take_treadles_own_models(create):
    [*_, reply] = create(ScriptedModel(["Hi."]), [], name="greeter").invoke({"messages": "Hello"})["messages"]
    assert (type(reply), reply.text, reply.name) == (AIMessage, "Hi.", "greeter")
