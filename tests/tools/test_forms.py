"""The forms that tools, their arguments and their results come in."""

import copy
import functools
import inspect
import io
import json
import pickle
import sqlite3
import threading
import typing
from contextlib import closing
from types import MappingProxyType

import numpy
import pytest
from pydantic import BaseModel

import treadle.agents
import treadle.testing
import treadle.tracing
from tests.support.agents import THREAD, calling, member, results, scripted, texts
from treadle import (
    END,
    START,
    AIMessage,
    BaseTool,
    Command,
    ConfigError,
    InvalidUpdateError,
    LLMNode,
    MessagesState,
    StateGraph,
    ToolMessage,
    ToolNode,
    ToolRuntime,
    create_agent,
    create_supervisor,
    create_swarm,
    handoff,
    tool,
    tools_condition,
)
from treadle.testing import ScriptedModel

GO = {"messages": "go"}


def result_of(drive, given, args=None):
    node = ToolNode([given])
    (message,) = drive(node).invoke([calling((next(iter(node.tools_by_name)), args or {}))])
    return message


class Account:
    bank = "Nordic"

    def __init__(self, balance):
        self.balance = balance

    @tool
    def add(self, amount: int):
        return self.balance + amount

    @tool("add_later", needs_approval=lambda amount: amount > 50)
    async def later(self, amount: int, runtime: ToolRuntime):
        return self.balance + amount

    @tool
    @classmethod
    def of_bank(cls, amount: int):
        return f"{cls.bank} {amount}"

    @tool
    @staticmethod
    def twice(amount: int):
        return 2 * amount


def test_a_method_is_bound_to_its_instance(drive):
    rich, poor = Account(100), Account(1)
    tools = [rich.add, poor.add, rich.later, Account.of_bank, rich.twice]
    assert [list(each.args) for each in tools] == [["amount"]] * 5
    assert [result_of(drive, each, {"amount": 2}).text for each in tools] == [
        "102",
        "3",
        "102",
        "Nordic 2",
        "4",
    ]
    assert (rich.add(1), Account.add(poor, 1)) == (101, 2)
    with pytest.raises(ConfigError, match="from an instance"):
        ToolNode([Account.add])


def counting():
    yield 1
    yield "two"


async def counting_later():
    yield 1
    yield "two"


async def handing_on():
    return counting_later()


@pytest.mark.parametrize("fn", [counting, counting_later, handing_on, lambda: iter([1, "two"])])
def test_a_generator_runs_and_gives_its_items(drive, fn):
    assert result_of(drive, tool("count")(fn)).text == '[1, "two"]'


def test_a_generator_that_fails_gives_an_error(drive):
    async def failing():
        yield 1
        raise KeyError("gone")

    assert result_of(drive, failing).status == "error"


def test_tables_and_arrays_reach_the_model_whole():
    import pandas

    long, read = (
        "x" * 300,
        lambda value: json.loads(ToolNode([tool("get")(lambda: value)])([calling("get")])[0].text),
    )
    frame = pandas.DataFrame(
        {"note": [long, None], "n": [1, 2], "day": pandas.to_datetime(["2026-01-02", None])}
    )
    rows = [{"note": long, "n": 1, "day": "2026-01-02T00:00:00"}, {"note": None, "n": 2, "day": None}]
    assert read({"rows": frame}) == {"rows": rows}
    assert read(frame.groupby("note")["n"].sum()) == [{"note": long, "n": 1}]
    assert read(frame[["n", "n"]]) == {"columns": ["n", "n"], "rows": [[1, 1], [2, 2]]}
    assert read(pandas.Series([5, 5, 7]).value_counts()) == [
        {"index": 5, "count": 2},
        {"index": 7, "count": 1},
    ]
    assert read(numpy.array(["2026-01-02"], "datetime64[ns]"))[0].startswith("2026-01-02")
    assert len(read(pandas.DataFrame({"n": range(200)}))) == 200
    assert read([numpy.arange(2000), numpy.int64(3), {"a": 1}.keys()]) == [list(range(2000)), 3, ["a"]]


class Filter(BaseModel):
    tags: list[str] | None = None


def search(ids: list[int], where: Filter, text: str | list[int] = ""):
    return [ids, where.tags, text]


def test_json_text_is_read_where_no_text_is_wanted(drive):
    args = {"ids": "[1, 2]", "where": json.dumps({"tags": '["[3]"]'}), "text": "[4]"}
    assert (
        json.loads(result_of(drive, search, args).text)
        == drive(tool(search)).invoke(args)
        == [[1, 2], ["[3]"], "[4]"]
    )
    by_schema = tool("ids", lambda ids: ids, args_schema={"properties": {"ids": {"type": "array"}}})
    assert result_of(drive, by_schema, {"ids": "[1]"}).text == "[1]"
    for wrong in ("[1, 2", "5", '["a"]', "[" * 5000):
        assert result_of(drive, search, {"ids": wrong, "where": {}}).status == "error"
    assert "not a JSON object" in result_of(drive, tool("f")(lambda x: x), '{"x": NaN}').text


MESSAGE = AIMessage(
    tool_calls=[{"name": "pay", "args": {"amount": 5, "to": ["a"]}}], additional_kwargs={"k": 1}
)


@pytest.mark.parametrize(
    "change",
    [
        lambda call: call["args"].__setitem__("amount", 50),
        lambda call: call.args.update(amount=50),
        lambda call: call.get("args").pop("amount"),
        lambda call: call["args"]["to"].append("b"),
        lambda call: MESSAGE.additional_kwargs.__setitem__("k", 2),
        lambda call: MESSAGE.response_metadata.setdefault("k", 2),
        lambda call: ToolMessage("", "c", artifact=[1]).artifact.clear(),
    ],
)
def test_a_change_that_would_be_lost_is_refused(change):
    with pytest.raises(InvalidUpdateError, match="cannot be changed in place"):
        change(MESSAGE.tool_calls[0])


def test_copies_of_arguments_are_plain_data(saver):
    (call,) = MESSAGE.tool_calls
    graph = StateGraph(dict).add_node("keep", lambda state: {"args": call.args}).add_edge(START, "keep")
    stored = graph.compile(saver).invoke({}, THREAD)["args"]
    dumped = MESSAGE.model_dump()["tool_calls"][0]["args"]
    copies = [call.args.copy(), copy.deepcopy(call.args), pickle.loads(pickle.dumps(call.args))]
    for args in [*copies, dict(call)["args"], {**call}["args"], call.copy()["args"], stored, dumped]:
        args["to"].append("b")
        args["amount"] = 50
        assert args == {"amount": 50, "to": ["a", "b"]}


def finish():
    return ["Finished.", Command(goto=END)]


@pytest.mark.parametrize("in_team", [False, True])
def test_a_tool_ends_the_turn(drive, in_team):
    model = ScriptedModel([calling("finish", ("aide", {"task": "x"}))])
    aide = member("aide", ["done"])
    agent = (
        create_supervisor(model, [aide], tools=[finish]) if in_team else create_agent(model, [finish, aide])
    )
    assert texts(drive(agent).invoke(GO)["messages"]) == ["go", "", "Finished.", "done"]


class Text(MessagesState):
    text: str


def test_sequential_calls_see_the_state_that_earlier_ones_left(drive):
    @tool(sequential=True, needs_approval=lambda letter: letter == "b")
    def append(letter: str, runtime: ToolRuntime):
        return Command(update={"text": runtime.state["text"] + letter})

    agent, _ = scripted(
        [calling(*(("append", {"letter": c}) for c in "abc")), "ok"], [append], state_schema=Text
    )
    assert len(drive(agent).invoke(GO | {"text": ">"}, THREAD)["__interrupt__"]) == 1
    assert drive(agent).invoke(Command(resume=True), THREAD)["text"] == ">abc"


def test_a_rule_of_approval_that_is_falsy_is_still_asked(drive):
    class AllowList(set):
        def __call__(self, letter):
            return letter not in self

    @tool(needs_approval=AllowList())
    def send(letter: str):
        raise AssertionError

    agent, _ = scripted([calling(("send", {"letter": "a"}))], [send])
    assert len(drive(agent).invoke(GO, THREAD)["__interrupt__"]) == 1


def test_agents_with_names_in_any_script_get_tools_of_their_own(drive):
    names = ["销售", "客服", "Бухгалтер", "café", "x" * 70 + "1", "x" * 70 + "2"]
    tools = [handoff(name) for name in names]
    members = [member(name, ["Hello"]) for name in names]
    assert len({each.name for each in tools}) == len({each.as_tool().name for each in members}) == len(names)
    assert tools[3].name.startswith("transfer_to_cafe_")
    swarm = create_swarm([member("front", [calling(tools[1].name)], tools), *members])
    assert drive(swarm).invoke(GO)["messages"][-1].name == "客服"


def obedient(request):
    return calling("look") if request.tool_choice else "ok"


@pytest.mark.parametrize("choice", ["required", "look"])
@pytest.mark.parametrize("own_graph", [False, True])
def test_a_forced_call_is_forced_once_a_turn(drive, saver, choice, own_graph):
    look, model = tool("look")(lambda: "seen"), ScriptedModel(obedient)
    forced = model.bind_tools([look], tool_choice=choice)
    builder = (
        StateGraph(MessagesState).add_node(LLMNode(forced)).add_node(ToolNode([look])).add_edge(START, "llm")
    )
    builder.add_conditional_edges("llm", tools_condition).add_edge("tools", "llm")
    agent = builder.compile(saver) if own_graph else create_agent(forced, [look], checkpointer=saver)
    for _ in range(2):
        drive(agent).invoke(GO, THREAD | {"recursion_limit": 9})
    assert [request.tool_choice for request in model.requests] == [choice, None] * 2


def test_a_call_stays_forced_if_a_tool_leads_out():
    tools = [tool("look")(lambda: "seen"), tool("answer", return_direct=True)(lambda: "42")]
    model = ScriptedModel([calling("look"), calling("answer")])
    create_agent(model.bind_tools(tools, tool_choice="required"), tools).invoke(GO)
    assert [request.tool_choice for request in model.requests] == ["required"] * 2


def test_a_providers_own_tool_is_offered_as_it_is_and_never_run(drive):
    native = {"type": "web_search_20250305", "name": "web_search"}
    agent, model = scripted([calling("finish")], [native, finish])
    assert texts(results(drive(agent).invoke(GO, THREAD))) == ["Finished."]
    assert [spec.native for spec in model.requests[0].tools] == [native, None]
    assert list(ToolNode([native, finish]).tools_by_name) == ["finish"]


def test_a_tool_class_with_no_run_is_refused():
    with pytest.raises(ConfigError, match="Give it a method `run"):
        ToolNode([BaseTool("idle")])


def public_callables():
    for package in (
        treadle.models,
        treadle.tools,
        treadle.middleware,
        treadle.agents,
        treadle.tracing,
        treadle.testing,
    ):
        for value in (getattr(package, name) for name in package.__all__):
            if inspect.isclass(value):
                members = inspect.getmembers(value, inspect.isfunction)
                yield from (fn for name, fn in members if name in ("__init__", "__call__") or name[0] != "_")
            if inspect.isclass(value) or inspect.isfunction(value):
                yield value


def test_the_hints_of_public_callables_can_be_read():
    own = [each for each in public_callables() if not each.__module__.startswith("treadle.graph")]
    assert len([typing.get_type_hints(each) for each in own]) > 150


def test_rows_records_and_streams_reach_the_model_as_data(drive):
    class Pages:
        def __init__(self):
            self.left = [2, 1]

        def __aiter__(self):
            return self

        async def __anext__(self):
            if not self.left:
                raise StopAsyncIteration
            return self.left.pop()

    def steps():
        yield "Working."
        return "Paid."

    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("SELECT 1 AS id").fetchall()
    posts = [{"type": "text", "text": "Hello", "url": "https://a.example/1"}]
    for give, data in [
        (lambda: rows, [{"id": 1}]),
        (lambda: MappingProxyType({"a": 1}), {"a": 1}),
        (lambda: posts, posts),
        (lambda: Pages(), [1, 2]),
        (steps, ["Working.", "Paid."]),
    ]:
        assert json.loads(result_of(drive, tool("give")(give), {}).text) == data


def test_the_bytes_of_an_image_reach_the_model_as_one(drive):
    from PIL import Image

    image, file = Image.new("RGB", (2, 2)), io.BytesIO()
    image.save(file, "JPEG")
    [jpeg] = result_of(drive, tool("give")(lambda: file.getvalue()), {}).content
    [png] = result_of(drive, tool("give")(lambda: image), {}).content
    assert (jpeg.inline[0], png.inline[0]) == ("image/jpeg", "image/png")


def test_a_cached_method_is_a_tool_and_reads_scalars_sent_as_text(drive):
    class Shop:
        @tool
        @functools.cache  # noqa: B019
        def find(self, page: typing.Literal[1, 2], limit: int | None, code: str):
            return [page, limit, code]

    found = result_of(drive, Shop().find, {"page": "2", "limit": "null", "code": "null"})
    assert found.text == '[2, null, "null"]'


@pytest.mark.parametrize(("sequential", "amounts"), [(False, [5, 6]), (True, [5])])
def test_a_retry_does_not_run_beside_the_call_that_timed_out(drive, sequential, amounts, limits_count_from):
    paid, release = [], threading.Event()

    @tool(timeout=0.25, sequential=sequential)
    def pay(amount: int):
        paid.append(amount)
        release.wait(30)

    agent, model = scripted([*(calling(("pay", {"amount": each})) for each in (5, 5, 6)), "ok"], [pay])
    limits_count_from(lambda: len(paid) >= (1 if len(model.requests) < 3 else len(amounts)))
    try:
        assert "is still running" in results(drive(agent).invoke(GO, THREAD))[1].text
    finally:
        release.set()
    assert paid == amounts
