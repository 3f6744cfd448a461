from __future__ import annotations

import enum
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from tests.support.agents import THREAD, calling, results, scripted
from treadle import (
    ConfigError,
    ImagePart,
    InjectedState,
    InjectedStore,
    InjectedToolCallId,
    InMemoryStore,
    RunnableConfig,
    ToolMessage,
    ToolNode,
    ToolRuntime,
    tool,
)


class Colour(enum.Enum):
    RED = "red"


class Tree(BaseModel):
    colour: Colour
    children: list[Tree] = []


class Search(BaseModel):
    """Look something up."""

    query: str = Field(description="What to look for")
    limit: int = 3


@dataclass
class Point:
    x: int
    day: date


@tool
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def outcome(drive, fn, args=None, **options):
    made = tool(fn, **options)
    (message,) = drive(ToolNode([made])).invoke([calling((made.name, args or {}))])
    return message


def test_a_tool_describes_itself_and_is_still_a_function():
    assert (add.name, add.description, add(2, 3)) == ("add", "Add two numbers.", 5)
    assert add.args == {
        "a": {"description": "The first.", "type": "integer"},
        "b": {"default": 1, "type": "integer"},
    }
    assert add.args_schema.model_json_schema()["required"] == ["a"]
    assert tool("plus", description="Sum.")(add.func).spec.name == tool(name="plus")(add.func).name == "plus"


def test_invoke_takes_arguments_one_value_or_a_whole_call(drive):
    assert drive(add).invoke({"a": "2", "b": 3}) == 5
    assert drive(add).invoke("4") == 5
    answer = drive(add).invoke({"type": "tool_call", "name": "add", "args": {"a": 1}, "id": "c"})
    assert (answer.content, answer.tool_call_id, answer.name) == ("2", "c", "add")
    with pytest.raises(ValueError, match="a: Field required"):
        drive(add).invoke({})


def test_recursive_models_enums_and_reserved_names_just_work(drive):
    async def paint(tree: Tree, config: str, runtime: int = 7, self: str = "me"):
        return [tree.children[0].colour.name, config, runtime, self]

    tree = {"colour": "red", "children": [{"colour": "red"}]}
    assert outcome(drive, paint, {"tree": tree, "config": "matt"}).content == '["RED", "matt", 7, "me"]'


@pytest.mark.parametrize("schema", [Search, Search.model_json_schema()], ids=["class", "json"])
def test_args_schema_describes_and_checks(drive, schema):
    def search(query, run: ToolRuntime, limit=3):
        return f"{query} {limit} {bool(run.tool_call_id)}"

    made = tool(search, args_schema=schema)
    assert (made.description, list(made.args)) == ("Look something up.", ["query", "limit"])
    assert outcome(drive, search, {"query": "q", "run": "forged"}, args_schema=schema).content == "q 3 True"
    refused = outcome(drive, search, {"query": 5}, args_schema=schema)
    assert refused.status == "error" and "query" in refused.text


def test_parameters_are_injected_by_type_and_hidden_from_the_model(drive):
    seen = {}

    @tool
    def look(
        anything: ToolRuntime[None, dict],
        settings: RunnableConfig,
        state: Annotated[dict, InjectedState],
        history: Annotated[list, InjectedState("messages")],
        memory: Annotated[object, InjectedStore()],
        call_id: Annotated[str, InjectedToolCallId],
    ):
        seen.update(locals())
        anything.stream_writer("looking")

    store, reply = InMemoryStore(), calling("look")
    agent, _ = scripted([reply, "ok"], [look], store=store)
    config = {"configurable": {"thread_id": "t", "user": "ann"}}
    assert drive(agent).stream({"messages": "hi"}, config, stream_mode="custom", context=5) == ["looking"]
    runtime = seen["anything"]
    assert look.args == {}
    assert runtime.config["configurable"]["user"] == seen["settings"]["configurable"]["user"] == "ann"
    assert runtime.state["messages"] == seen["state"]["messages"] == seen["history"]
    assert runtime.store is seen["memory"] is store and runtime.context == 5
    assert runtime.tool_call_id == seen["call_id"] == reply.tool_calls[0].id


def test_a_model_cannot_supply_an_injected_parameter(drive):
    def whoami(runtime: ToolRuntime):
        raise AssertionError

    assert "Extra inputs" in outcome(drive, whoami, {"runtime": {"config": {}}}).text


def test_outside_a_graph_a_caller_may_supply_injected_parameters(drive):
    @tool
    def read(key: str, runtime: ToolRuntime):
        return runtime.state[key]

    args = {"key": "a", "runtime": ToolRuntime(state={"a": 1})}
    assert drive(read).invoke(args) == 1
    assert "Extra inputs" in outcome(drive, lambda: read.invoke(args), name="relay").text


def test_the_idempotency_key_survives_a_failure_and_differs_between_calls(drive):
    keys = []

    def pay(runtime: ToolRuntime):
        keys.append(runtime.idempotency_key)
        if len(keys) == 1:
            raise ConnectionError

    same = calling("pay")
    agent, _ = scripted([same, same.replace(id="again"), "ok"], [pay], handle_tool_errors=False)
    with pytest.raises(ConnectionError):
        drive(agent).invoke({"messages": "pay"}, THREAD)
    drive(agent).invoke(None, THREAD)
    drive(tool(pay)).invoke({})
    drive(tool(pay)).invoke({})
    assert keys[0] == keys[1] and len(set(keys)) == 4


PICTURE = ImagePart.from_bytes(b"png")


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, "null"),
        ({date(2020, 1, 2): {1}}, '{"2020-01-02": [1]}'),
        ([], "[]"),
        (["a", "b"], '["a", "b"]'),
        ({"é": 1.5}, '{"é": 1.5}'),
        (Point(1, date(2020, 1, 2)), '{"x": 1, "day": "2020-01-02"}'),
        (
            [{"type": "file", "url": "https://a.example/b", "size": 3}],
            '[{"type": "file", "url": "https://a.example/b", "size": 3}]',
        ),
        (b"\xff", "b'\\xff'"),
        (PICTURE, (PICTURE,)),
        ([{"type": "image", "url": PICTURE.url}], (PICTURE,)),
        (ToolMessage("own", "wrong id"), "own"),
    ],
    ids=str,
)
def test_what_a_tool_returns_becomes_content(drive, value, content):
    message = outcome(drive, lambda: value, name="give")
    assert (message.content, message.status) == (content, "success")
    assert message.tool_call_id.startswith("call_")


def test_text_that_is_not_unicode_does_not_block_a_thread(drive):
    agent, _ = scripted(
        [calling("name", "names"), "ok"],
        [tool("name")(lambda: "a\udcff"), tool("names")(lambda: ["a\udcff"])],
    )
    state = drive(agent).invoke({"messages": "ls"}, THREAD)
    assert [each.status for each in results(state)] == ["success", "success"]
    assert drive(agent).get_state(THREAD).values == state


def test_an_artifact_is_kept_from_the_model(drive):
    message = outcome(drive, lambda: ("2 rows", [1, 2]), name="rows", response_format="content_and_artifact")
    assert (message.content, message.artifact) == ("2 rows", [1, 2])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: ToolNode([add, tool("add")(lambda: 1)]), "Two tools are named 'add'"),
        (lambda: ToolNode(["add"]), "is not a tool"),
        (lambda: ToolNode(add), r"tools=\[add\]"),
        (lambda: tool("no spaces")(lambda: 1), "no_spaces"),
        (lambda: tool(add.func, timeout=0), "more than 0"),
        (lambda: ToolNode([add], handle_tool_errors=3), "handle_tool_errors"),
    ],
)
def test_a_wrong_definition_is_refused_at_once(build, words):
    with pytest.raises(ConfigError, match=words):
        build()
