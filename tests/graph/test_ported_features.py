"""The smaller features that programs written for LangGraph use, each compared with that package."""

import asyncio
import operator
from io import BytesIO
from typing import Annotated

import pytest
from PIL import Image
from pydantic import BaseModel
from typing_extensions import TypedDict

import treadle
from tests.support.twins import on_both
from treadle import END, START, AIMessage, ConfigError, InvalidUpdateError, MessagesState

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict):
    n: int
    log: Annotated[list[str], operator.add]


class Model(BaseModel):
    n: int = 0
    log: list[str] = []


def chain(lib, schema=State, saves=True, **nodes):
    builder = lib.StateGraph(schema).add_sequence([*nodes.items()]).add_edge(START, next(iter(nodes)))
    return builder.compile(lib.InMemorySaver() if saves else None)


def asking(lib, schema=State):
    return chain(lib, schema, a=lambda s: {"n": 1, "log": ["a"]}, b=lambda s: {"n": lib.interrupt("n?")})


@pytest.mark.parametrize("schema", [State, Model])
@pytest.mark.parametrize(
    "options", [{"version": "v2"}, {"output_keys": "n"}, {"output_keys": ["n"]}, {"checkpoint_during": False}]
)
@pytest.mark.filterwarnings("ignore:.*checkpoint_during")
def test_the_shapes_of_results_and_streams(schema, options):
    def scenario(lib):
        seen = []
        for method, modes in (("invoke", "values"), ("invoke", "updates"), ("stream", ["values", "updates"])):
            graph = asking(lib, schema)
            for given in ({"n": 0, "log": []}, lib.Command(resume=2)):
                result = getattr(graph, method)(given, THREAD, stream_mode=modes, **options)
                if isinstance(result, lib.GraphOutput):
                    result = result.value, result.interrupts
                seen.append([*result] if method == "stream" else result)
        return seen

    on_both(scenario)


def test_print_mode_prints_and_changes_nothing(capsys):
    assert chain(treadle, a=lambda s: {"n": 1}).invoke({}, THREAD, print_mode="updates") == {
        "n": 1,
        "log": [],
    }
    assert capsys.readouterr().out == "[updates] {'a': {'n': 1}}\n"


@pytest.mark.parametrize("options", [{"version": "v3"}, {"output_keys": "m"}, {"print_mode": "value"}])
def test_a_wrong_option_is_refused_before_anything_is_stored(options):
    graph = asking(treadle)
    with pytest.raises(ConfigError):
        graph.invoke({}, THREAD, **options)
    assert graph.checkpointer.get(THREAD) is None


def test_a_state_that_is_not_a_dict():
    def scenario(lib):
        graph = chain(lib, Annotated[list, operator.add], a=lambda s: [1], b=lambda s: None, c=lambda s: [])
        chunks = [*graph.stream([0], THREAD, stream_mode=["values", "updates", "tasks"])]
        return chunks, [[task.result for task in state.tasks] for state in graph.get_state_history(THREAD)]

    on_both(scenario)


def test_each_call_of_a_subgraph_has_its_own_stream_namespace():
    def scenario(lib):
        inner = chain(lib, saves=False, i=lambda s: {"n": s["n"] + 1})
        graph = chain(lib, a=lambda s: inner.invoke(inner.invoke(inner.invoke(s))))
        chunks = [*graph.stream({"n": 0}, THREAD, subgraphs=True)]
        addresses = [{"thread_id": "1", "checkpoint_ns": "|".join(path)} for path, _ in chunks]
        return chunks, [graph.get_state({"configurable": each}).values["n"] for each in addresses[:1]]

    assert [path[1:] for path, _ in on_both(scenario)[0]] == [(), ("1",), ("2",), ()]


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("is_called", [False, True])
def test_no_message_is_streamed_again_when_a_subgraph_resumes(subgraphs, is_called):
    def say(text):
        return lambda state: {"messages": [AIMessage(text)]}

    inner = chain(treadle, MessagesState, False, a=say("one"), b=lambda s: say(treadle.interrupt("?"))(s))
    graph = chain(treadle, MessagesState, inner=(lambda s: inner.invoke(s)) if is_called else inner)
    texts = []
    for given in ({"messages": ["hi"]}, treadle.Command(resume="two")):
        for chunk in graph.stream(given, THREAD, stream_mode="messages", subgraphs=subgraphs):
            texts.append((chunk[1] if subgraphs else chunk)[0].text)
    assert texts == ["one", "two"]


def test_no_message_from_a_paused_step_is_streamed_again():
    def ask(state):
        early = treadle.task(lambda: AIMessage("task", id="1"))().result()
        return {"messages": [early, AIMessage(treadle.interrupt("?"))]}

    inner = treadle.StateGraph(MessagesState).add_node(ask).add_entry("ask").add_entry("side")
    inner.add_node("side", lambda state: {"messages": [AIMessage("side")]})
    graph = chain(treadle, MessagesState, inner=inner.compile())
    runs = [
        sorted(
            chunk[0].text for _, chunk in graph.stream(given, THREAD, stream_mode="messages", subgraphs=True)
        )
        for given in ({"messages": ["hi"]}, treadle.Command(resume="answer"))
    ]
    assert runs == [["side", "task"], ["answer"]]


def test_a_tasks_chunks_in_a_node():
    def scenario(lib):
        graph = chain(lib, a=lambda s: {"n": lib.task(lambda n: n * 2, name="double")(2).result()})
        return [*graph.stream({"log": []}, THREAD, stream_mode=["updates", "tasks"])]

    assert ("updates", {"double": 4}) in on_both(scenario)


@pytest.mark.filterwarnings("ignore:.*NodeInterrupt")
def test_node_interrupt_pauses_until_the_state_is_mended():
    def scenario(lib):
        def check(state):
            if state["n"] > 5:
                raise lib.NodeInterrupt("too large")
            return {"log": ["passed"]}

        graph = chain(lib, a=lambda s: None, check=check)
        asked = [graph.invoke(given, THREAD)["__interrupt__"][0].value for given in ({"n": 9}, None)]
        graph.update_state(THREAD, {"n": 1})
        return asked, graph.invoke(None, THREAD)

    assert on_both(scenario) == (["too large"] * 2, {"n": 1, "log": ["passed"]})


def test_a_node_knows_its_checkpoint():
    def scenario(lib):
        def node(state, config, runtime):
            own, info = config["configurable"], runtime.execution_info
            seen.append([own[key] for key in ("checkpoint_id", "checkpoint_ns", "checkpoint_map")])
            seen.append([info.checkpoint_ns, info.thread_id, info.run_id, info.node_attempt, info.task_id])
            ids.append([info.checkpoint_id, own["checkpoint_map"][""]])

        seen, ids = [], []
        graph = chain(lib, a=node, inner=chain(lib, saves=False, i=node))
        graph.invoke({"n": 0}, THREAD)
        history = {state.next: state.config["configurable"] for state in graph.get_state_history(THREAD)}
        assert ids[0] == [history["a",]["checkpoint_id"]] * 2
        assert ids[1][1] == history["inner",]["checkpoint_id"] != ids[1][0]
        return seen

    on_both(scenario)


def test_a_saver_is_read_without_the_graph():
    def scenario(lib):
        def shown(found):
            values = {k: v for k, v in found.checkpoint["channel_values"].items() if k in ("n", "log") and v}
            writes = [write for write in found.pending_writes if write[1] in ("n", "__interrupt__")]
            is_input = found.metadata["source"] == "input"
            writes = [] if is_input else [(*each[:2], str(each[2])[1:20]) for each in writes]
            return found.config, values, found.metadata, found.parent_config, writes

        async def read():
            listed = [each async for each in saver.alist(THREAD, limit=2)]
            return shown(await saver.aget_tuple(THREAD)), (await saver.aget(THREAD))["id"], len(listed)

        graph = asking(lib)
        graph.invoke({"n": 7}, {**THREAD, "metadata": {"user": "u"}})
        saver, latest = graph.checkpointer, graph.get_state(THREAD)
        assert saver.get(THREAD)["id"] == latest.config["configurable"]["checkpoint_id"]
        listings = [saver.list(None), saver.list(THREAD, before=latest.config, limit=1)]
        listings += [saver.list(THREAD, filter={"step": 1}), [saver.get_tuple(latest.parent_config)]]
        missing = saver.get_tuple({"configurable": {"thread_id": "other"}})
        return [[*map(shown, listing)] for listing in listings], missing, asyncio.run(read())

    assert [*map(len, on_both(scenario)[0])] == [3, 1, 1, 1]


def test_bulk_update_state_makes_a_checkpoint_for_each_step():
    def scenario(lib):
        graph = chain(lib, **dict.fromkeys("abcd", lambda s: None))
        first = [lib.StateUpdate({"log": ["a"], "n": 1}, "a"), lib.StateUpdate({"log": ["c"]}, "c")]
        config = graph.bulk_update_state(THREAD, [first, [lib.StateUpdate({"n": 2}, "b")]])
        assert config == graph.get_state(THREAD).config
        with pytest.raises(lib.InvalidUpdateError):
            graph.bulk_update_state(THREAD, [[lib.StateUpdate({"n": 1}, name) for name in "ab"]])
        return [(state.values, state.next, state.metadata) for state in graph.get_state_history(THREAD)]

    assert [state[1] for state in on_both(scenario)] == [("c",), ("b", "d")]
    with pytest.raises(InvalidUpdateError, match="must be a node"):
        asking(treadle).bulk_update_state(THREAD, [[({}, "a"), ({}, "z")]])


def test_subgraphs_and_schemas():
    def scenario(lib):
        middle = chain(lib, saves=False, deep=chain(lib, saves=False, leaf=lambda s: None))
        graph = chain(lib, a=lambda s: None, middle=middle)
        assert dict(graph.get_subgraphs())["middle"] is middle
        names = [[name for name, _ in graph.get_subgraphs(recurse=deep)] for deep in (False, True)]
        builder = lib.StateGraph(State, Model).add_node("a", lambda s: None).add_edge(START, "a")
        schemas = graph.get_input_jsonschema(), graph.get_output_jsonschema()
        shapes = [(s["title"], s["required"], [p["type"] for p in s["properties"].values()]) for s in schemas]
        assert graph.get_input_schema().model_validate({"n": "1", "log": []}).model_dump()["n"] == 1
        return names, shapes, graph.get_context_jsonschema(), builder.compile().get_context_jsonschema()

    assert on_both(scenario)[0] == [["middle"], ["middle", "middle|deep"]]


def test_the_type_of_a_sends_argument_adds_no_key():
    builder = treadle.StateGraph(State).add_node("spell", lambda word: {"log": [*word]}, input_schema=str)
    builder.add_conditional_edges(START, lambda state: treadle.Send("spell", "ab"))
    assert builder.compile().invoke({"n": 1}) == {"n": 1, "log": ["a", "b"]}


def test_drawings_as_text_and_as_a_picture(tmp_path):
    builder = treadle.StateGraph(State).add_node("a", lambda s: None).add_node("b", lambda s: None)
    builder.add_conditional_edges("a", lambda s: "stop", {"stop": END, "again": "a", "on": "b"})
    drawing = builder.add_edge(START, "a").add_edge("b", "a").compile().get_graph()
    assert "| a |\n+---+\n  +..> __end__ (stop)\n  +..> a (again)\n  +..> b (on)\n" in drawing.draw_ascii()
    picture = drawing.draw_mermaid_png(output_file_path=tmp_path / "graph.png")
    assert picture == (tmp_path / "graph.png").read_bytes()
    image = Image.open(BytesIO(picture))
    assert (image.format, image.height) == ("PNG", 4 * 110) and len(image.getcolors(9999)) > 3
