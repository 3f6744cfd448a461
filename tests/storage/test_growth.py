"""A step's work and bytes follow what it changed, not what the state holds."""

import asyncio
import operator
import sys
import tracemalloc
from collections import deque
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pydantic
import pytest

from tests.support.collector import collecting_as_usual
from tests.support.logs import count_fetched
from treadle import END, START, AIMessage, InMemorySaver, Send, SqliteSaver, StateGraph, create_agent
from treadle.messages import HumanMessage
from treadle.messages.repair import repair_history
from treadle.storage.codec import trees
from treadle.storage.log import delta
from treadle.testing import ScriptedModel, assert_replays, export_thread

THREAD = {"configurable": {"thread_id": "t"}, "recursion_limit": 10_000}
STEPS = (3, 3, 13)
"""A warm-up, and two runs that differ by ten steps. Copies are kept from the second step that reads them."""


class Document(pydantic.BaseModel):
    text: str
    metadata: dict = {}


def loop(schema, node, steps, saver):
    builder = StateGraph(schema).add_node("step", node).add_entry("step")
    return builder.add_conditional_edges(
        "step", lambda state: END if dict(state)["n"] >= steps else "step"
    ).compile(saver)


def calls_in(work, module=None):
    """How many Python functions run, in all or in one module."""
    calls = 0

    def note(frame, event, arg):
        nonlocal calls
        calls += event == "call" and (module is None or frame.f_globals is vars(module))

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def extra_calls(graphs, given, module=None):
    """Given a graph for each of STEPS, how many calls the last ten steps make."""
    graphs[0].invoke(given, THREAD)
    short, long = (calls_in(lambda graph=graph: graph.invoke(given, THREAD), module) for graph in graphs[1:])
    return long - short


def bytes_in(saver):
    return sum(len(record.body) for record in saver.read("t"))


def typed(hint):
    return TypedDict("State", {"n": int, "items": hint})


@pytest.mark.parametrize("make", [lambda n: {"n": n, "tags": ["a"]}, lambda n: Document(text=str(n))])
@pytest.mark.parametrize(
    ("schema", "write"),
    [
        (typed(Annotated[list, operator.add]), lambda items, new: [new]),
        (typed(Annotated[list, lambda old, new: old + new]), lambda items, new: [new]),
        (typed(Annotated[list, lambda old, new: [*(old or []), *new]]), lambda items, new: [new]),
        (typed(Annotated[list, lambda old, new: old.extend(new) or old]), lambda items, new: [new]),
        (typed(list), lambda items, new: items[-1] and items + [new]),  # noqa: RUF005
        (typed(list), lambda items, new: items.append(new) or items),
        (
            pydantic.create_model("Model", n=int, items=Annotated[list, operator.add]),
            lambda items, new: [new],
        ),
    ],
)
def test_an_append_costs_the_same_on_a_list_ten_times_as_long(schema, write, make):
    def step(state):
        state = dict(state)
        return {"n": state["n"] + 1, "items": write(state["items"], make(state["n"]))}

    def cost(length):
        graphs = [loop(schema, step, steps, InMemorySaver()) for steps in STEPS]
        given = {"n": 0, "items": [*map(make, range(length))]}
        return extra_calls(graphs, given)

    assert cost(700) < 1.2 * cost(70)


@pytest.mark.parametrize("merge", [operator.or_, lambda old, new: {**old, **new}, operator.ior])
def test_a_merge_costs_the_same_on_a_dict_ten_times_as_large(merge):
    def step(state):
        return {"n": state["n"] + 1, "items": {f"new {state['n']}": {"size": len(state["items"])}}}

    def cost(length):
        graphs = [loop(typed(Annotated[dict, merge]), step, steps, InMemorySaver()) for steps in STEPS]
        given = {"n": 0, "items": {str(n): {"n": n} for n in range(length)}}
        return extra_calls(graphs, given)

    assert cost(700) < 1.2 * cost(70)


@dataclass
class Record:
    id: int
    rows: list
    status: str = "new"


def upsert(old, new):
    return [*({record.id: record for record in old + new}).values()]


@pytest.mark.parametrize("how", ["whole list", "reordered", "reducer"])
def test_changing_one_field_of_a_big_record_in_a_list_costs_bytes(tmp_path, how):
    def step(state):
        record = next(record for record in state["items"] if record.id == 3)
        record.status = "done"
        return {
            "n": 1,
            "items": {"whole list": state["items"], "reordered": state["items"][::-1], "reducer": [record]}[
                how
            ],
        }

    schema = typed(Annotated[list, upsert] if how == "reducer" else list)
    records = [Record(id, [f"row {n} of {id}" for n in range(1000)]) for id in range(6)]
    with SqliteSaver(tmp_path / "db") as saver:
        loop(schema, lambda state: None, 0, saver).invoke({"n": 0, "items": records}, THREAD)
        before = bytes_in(saver)
        result = loop(schema, step, 1, saver).invoke({}, THREAD)
        assert bytes_in(saver) - before < 1500
    with SqliteSaver(tmp_path / "db") as saver:
        assert loop(schema, step, 1, saver).get_state(THREAD).values == result
    assert [record.id for record in result["items"] if record.status == "done"] == [3]


@collecting_as_usual()
def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make", [str, lambda n: {"n": n}])
def test_sending_the_whole_state_to_each_item_costs_what_the_items_do(tmp_path, make):
    class Map(TypedDict):
        items: list
        done: Annotated[list, operator.add]

    def cost(count):
        builder = StateGraph(Map).add_node("split", lambda state: {"items": [*map(make, range(count))]})
        builder.add_node("work", lambda state: {"done": [state["items"][state["i"]]]}).add_edge(
            START, "split"
        )
        builder.add_conditional_edges(
            "split", lambda state: [Send("work", {**state, "i": i}) for i in range(count)]
        )
        path, results, config = tmp_path / str(count), [], THREAD | {"max_concurrency": 2}
        with SqliteSaver(path) as saver:
            planning = peak_of(lambda: builder.compile(saver, interrupt_before=["work"]).invoke({}, config))
        with SqliteSaver(path) as saver:
            working = peak_of(lambda: results.append(builder.compile(saver).invoke(None, config)))
            assert results[0]["done"] == results[0]["items"] == [*map(make, range(count))]
            return planning, working, bytes_in(saver)

    for small, large in zip(cost(100), cost(600), strict=True):
        assert large < 8 * small


def test_sends_that_read_one_item_and_wait_do_not_each_hold_the_list():
    async def work(state):
        item = state["items"][state["i"]]
        await asyncio.sleep(0)
        return {"n": item["n"]} if state["i"] == 0 else None

    def peak(length):
        builder = StateGraph(typed(list)).add_node(work)
        builder.add_conditional_edges(
            START, lambda state: [Send("work", {**state, "i": i}) for i in range(600)]
        )
        given = {"items": [{"n": n} for n in range(length)]}
        return peak_of(lambda: asyncio.run(builder.compile().ainvoke(given)))

    assert peak(3000) - peak(600) < 600 * 2400 * 8 / 4


def test_a_node_pays_only_for_what_it_reads_of_a_big_object():
    def cost(length):
        def step(state):
            return {"n": state["n"] + state["items"].rows[-1]["add"]}

        graphs = [loop(typed(Record), step, steps, InMemorySaver()) for steps in STEPS]
        given = {"n": 0, "items": Record(1, [{"add": 1} for _ in range(length)])}
        return extra_calls(graphs, given)

    assert cost(700) < 1.2 * cost(70)


@pytest.mark.parametrize("wrap", [str, lambda text: Frozen(text)])
def test_a_loop_that_replaces_a_big_string_lets_the_old_ones_go(tmp_path, wrap):
    def step(state):
        return {"n": state["n"] + 1, "items": wrap(f"{state['n']:04}" * 2**18)}

    with SqliteSaver(tmp_path / "db") as saver:
        assert peak_of(lambda: loop(typed(object), step, 50, saver).invoke({"n": 0}, THREAD)) < 28 * 2**20


@dataclass(frozen=True)
class Frozen:
    text: str


class Folder(pydantic.BaseModel):
    record: Record


def cost_of_ten_steps(hint, write, items, module=None):
    def step(state):
        return {"n": state["n"] + 1, "items": write(state["items"], {"n": -state["n"]})}

    graphs = [loop(typed(hint), step, steps, InMemorySaver()) for steps in STEPS]
    given = {"n": 0, "items": items}
    calls = extra_calls(graphs, given, module)
    graphs[-1].checkpointer.thread_cache.forget("t")
    assert graphs[-1].get_state(THREAD).values == loop(typed(hint), step, STEPS[-1], None).invoke(given)
    return calls


def rows(count):
    return [{"n": n} for n in range(count)]


@pytest.mark.parametrize(
    ("hold", "rows_in"),
    [
        (lambda rows: {"rows": rows}, lambda held: held["rows"]),
        (lambda rows: {7: rows}, lambda held: held[7]),
        (lambda rows: [{"rows": rows}], lambda held: held[0]["rows"]),
        (lambda rows: Record(1, rows), lambda held: held.rows),
        (lambda rows: [Record(1, rows)], lambda held: held[0].rows),
        (lambda rows: Folder(record=Record(1, rows)), lambda held: held.record.rows),
        (lambda rows: Document(text="", metadata={"rows": rows}), lambda held: held.metadata["rows"]),
    ],
)
def test_an_append_costs_the_same_on_a_long_list_inside_another_value(hold, rows_in):
    def write(held, new):
        rows_in(held).append(new)
        return held

    short, long = (cost_of_ten_steps(object, write, hold(rows(length))) for length in (300, 900))
    assert long < 1.2 * short


@pytest.mark.parametrize(
    ("hint", "hold", "write"),
    [
        (Annotated[tuple, operator.add], tuple, lambda old, new: (new,)),
        (Annotated[dict, operator.or_], lambda rows: dict(enumerate(rows)), lambda old, new: {new["n"]: new}),
        (list, list, lambda old, new: [*old, new]),
        (dict, lambda rows: {str(row): row for row in rows}, lambda old, new: {**old, f"+{new}": new}),
    ],
)
def test_only_what_a_collection_gains_is_encoded(hint, hold, write):
    short, long = (cost_of_ten_steps(hint, write, hold(rows(length)), trees) for length in (70, 210))
    assert long < 1.2 * short


@dataclass
class Boxed:
    row: dict


def documents(rows):
    return [Document(text="text", metadata=row) for row in rows]


def boxes(rows):
    return [*map(Boxed, rows)]


@pytest.mark.parametrize("hold", [documents, boxes])
def test_copies_of_stored_objects_are_not_encoded_again(hold):
    def write(old, new):
        return [*old, *hold([new])]

    short, long = (cost_of_ten_steps(list, write, hold(rows(length)), trees) for length in (70, 210))
    assert long < 1.2 * short


def test_a_copy_of_a_model_with_other_fields_set_is_stored_as_it_is():
    before = [Document(text="text") for _ in range(40)]
    after = [*before[:20], Document(text="text", metadata={}), *before[21:]]
    graph = loop(typed(object), lambda state: {"n": 1, "items": after}, 1, InMemorySaver())
    graph.invoke({"n": 0, "items": before}, THREAD)
    graph.checkpointer.thread_cache.forget("t")
    assert graph.get_state(THREAD).values["items"][20].model_fields_set == {"text", "metadata"}


@pytest.mark.parametrize(
    "hold", [list, documents, boxes, lambda rows: {str(n): row for n, row in enumerate(rows)}]
)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (1, True),
        (1, 1.0),
        (0.0, -0.0),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (b"a", bytearray(b"a")),
        ((1,), {"$": "tuple", "v": [1]}),
    ],
)
def test_a_copy_that_is_nearly_its_original_is_stored_as_it_is(hold, old, new):
    before, after = (hold([*rows(40), {"n": middle}, *rows(40)]) for middle in (old, new))
    graph = loop(typed(object), lambda state: {"n": 1, "items": after}, 1, InMemorySaver())
    graph.invoke({"n": 0, "items": before}, THREAD)
    graph.checkpointer.thread_cache.forget("t")
    assert repr(graph.get_state(THREAD).values["items"]) == repr(after)


def test_a_subgraph_does_not_encode_its_parents_list_again():
    schema = typed(Annotated[list, operator.add])
    child = loop(schema, lambda state: {"n": state["n"] + 1, "items": [{"n": -1}]}, 0, None)

    def cost(length):
        graphs = [loop(schema, child, steps, InMemorySaver()) for steps in STEPS]
        given = {"n": 0, "items": rows(length)}
        return extra_calls(graphs, given)

    assert cost(700) < 1.2 * cost(70)


@pytest.mark.parametrize("is_one_turn", [False, True])
def test_replaying_four_times_the_tool_calls_is_four_times_the_work(is_one_turn):
    def look() -> str:
        """Look around."""
        return "Nothing."

    def cost(calls):
        def reply(request):
            is_over = (
                len(request.messages) > 2 * calls if is_one_turn else request.messages[-1].type == "tool"
            )
            return "Done." if is_over else AIMessage(tool_calls=[{"name": "look", "args": {}}])

        agent = create_agent(ScriptedModel(reply), [look], checkpointer=InMemorySaver())
        for _ in range(1 if is_one_turn else calls):
            agent.invoke({"messages": "Look."}, THREAD)
        exported = export_thread(agent.checkpointer, "t")
        return calls_in(lambda: assert_replays(agent, exported, THREAD))

    assert cost(80) < 4.4 * cost(20)


def test_adding_a_long_list_of_the_state_to_another_in_place_extends_that_one_with_copies():
    def collect(found, more):
        found += more

    def step(state):
        found = []
        for _ in range(20):  # Python specializes code that runs often.
            collect(found, state["items"])
        found[0]["n"] = "changed"
        return {"n": len(found)}

    assert loop(typed(list), step, 1, None).invoke({"items": rows(600)}) == {"n": 12_000, "items": rows(600)}


@pytest.mark.parametrize(
    "write",
    [
        lambda old, new: old[1:],
        lambda old, new: old[1:] + [new],  # noqa: RUF005
        lambda old, new: old.extend([old.pop(100), new]) or old,
    ],
)
def test_a_sliding_window_is_stored_without_a_look_at_each_item(write):
    def step(state):
        return {"n": state["n"] + 1, "items": write(state["items"], {"n": -state["n"]})}

    def cost(length):
        graph, lines = loop(typed(list), step, 10, InMemorySaver()), []
        graph.invoke({"n": 0, "items": rows(length)}, THREAD)

        def note(frame, event, arg):
            lines.append(event)
            return note if frame.f_globals is vars(delta) else None

        tracer = sys.gettrace()
        sys.settrace(note)
        try:
            result = graph.invoke({"n": 0}, THREAD)
        finally:
            sys.settrace(tracer)
        graph.checkpointer.thread_cache.forget("t")
        assert graph.get_state(THREAD).values == result
        return len(lines)

    assert cost(1200) < 1.2 * cost(600)


def test_a_long_history_that_was_sound_is_repaired_wherever_it_breaks():
    history = [HumanMessage(str(n)) for n in range(300)]
    asking = AIMessage(tool_calls=[{"name": "look", "args": {}}])
    for place in (300, 299, 150):
        assert repair_history(history) == history
        broken = [*history[:place], asking, *history[place + 1 :]]
        assert repair_history(broken)[place + 1].status == "error"


@pytest.mark.parametrize(
    ("hold", "write"),
    [
        (list, lambda old, new: [new, *old]),
        (list, lambda old, new: [*old[:9], new, *old[9:]]),
        (deque, lambda old, new: deque([*old, new], maxlen=1000)),
        (lambda rows: {*map(str, rows)}, lambda old, new: old | {str(new)}),
        (lambda rows: {*range(len(rows))}, lambda old, new: old | {new["n"] * 7 - 1}),
    ],
)
def test_only_what_is_put_into_a_list_a_deque_or_a_set_is_encoded(hold, write):
    short, long = (cost_of_ten_steps(object, write, hold(rows(length)), trees) for length in (70, 210))
    assert long < 1.2 * short


def test_a_set_whose_number_changed_its_type_is_stored_as_it_is():
    before, after = {*range(40)}, {True, 0, *range(2, 41)}
    graph = loop(typed(object), lambda state: {"n": 1, "items": after}, 1, InMemorySaver())
    graph.invoke({"n": 0, "items": before}, THREAD)
    graph.checkpointer.thread_cache.forget("t")
    assert sorted(map(repr, graph.get_state(THREAD).values["items"])) == sorted(map(repr, after))


@pytest.mark.parametrize("how", ["written", "reduced", "beside another node", "in a subgraph"])
def test_a_load_does_not_read_every_value_that_a_key_has_had(how, monkeypatch):
    def rewrite(state):
        return {"items": f"{state['n']:05}" * (1 if how == "reduced" else 2000)}

    schema = typed(Annotated[str, lambda old, new: new * 2000] if how == "reduced" else str)
    builder = StateGraph(schema).add_node("rewrite", rewrite).add_entry("rewrite")
    if how == "beside another node":
        builder.add_node("idle", lambda state: None).add_entry("idle")
    elif how == "in a subgraph":
        builder = StateGraph(schema).add_node("inner", builder.compile()).add_entry("inner")
    graph = builder.compile(saver := InMemorySaver())
    for turn in range(150):
        state = graph.invoke({"n": turn}, THREAD)
    saver.thread_cache.forget("t")
    fetched = count_fetched(saver, monkeypatch)
    assert graph.get_state(THREAD).values == state
    assert sum(len(record.body) for record in fetched) < 90 * len(state["items"])


def test_a_subgraph_that_keeps_its_state_does_not_read_its_past_at_each_turn(monkeypatch):
    schema = typed(Annotated[list, operator.add])
    inner = StateGraph(schema).add_node("note", lambda state: {"items": [state["n"]]}).add_entry("note")
    kept = inner.compile(checkpointer=True)
    builder = StateGraph(typed(list)).add_node("call", lambda state: kept.invoke({"n": state["n"]}))
    graph = builder.add_entry("call").compile(saver := InMemorySaver())
    for turn in range(60):
        graph.invoke({"n": turn}, THREAD)
    fetched = count_fetched(saver, monkeypatch)
    assert graph.invoke({"n": 60}, THREAD)["items"] == [*range(61)]
    assert len(fetched) < 30
