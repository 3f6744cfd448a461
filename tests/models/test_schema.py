from __future__ import annotations

import enum
import functools
import socket
from dataclasses import dataclass
from typing import Annotated, Literal, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.support.fake_provider import Reply
from treadle import AIMessage, ConfigError, ModelError, Tool, ToolCall, ToolSpec, Usage, flows
from treadle.models.schema import ArgumentsError, FunctionSchema, to_output_format, to_tool_spec
from treadle.models.structured import ask_structured
from treadle.testing import ScriptedModel


class Colour(enum.Enum):
    RED = "red"


class Tree(BaseModel):
    """A tree."""

    name: str
    children: list[Tree] = []


class Point(TypedDict):
    x: int
    label: NotRequired[str]


class Injected:
    injected_into_tools = True


def plant(
    tree: Tree, colour: Colour = Colour.RED, at: list[Point] | None = None, run: Injected | None = None
):
    """Plant a tree.

    Args:
        tree: What to plant.
    """


def test_nested_recursive_and_injected_parameters():
    schema = FunctionSchema(plant)
    parameters = schema.spec.parameters
    assert (schema.spec.name, schema.spec.description) == ("plant", "Plant a tree.")
    assert list(parameters["properties"]) == ["tree", "colour", "at"] and parameters["required"] == ["tree"]
    assert parameters["properties"]["tree"]["description"] == "What to plant."
    assert schema.injected == {"run": Injected}
    arguments = {"tree": {"name": "a", "children": [{"name": "b"}]}, "colour": "red", "at": [{"x": 1}]}
    jsonschema.validate(arguments, parameters)
    expected = {"tree": Tree(name="a", children=[Tree(name="b")]), "colour": Colour.RED, "at": [{"x": 1}]}
    assert schema.parse(arguments) == schema.parse(ToolCall("plant", arguments).arguments) == expected


def test_any_argument_name_and_kind():
    def odd(first: int, /, config: str, schema: int, _x: bool, model_config, *, self: int = 5, **rest):
        return first, config, schema, _x, model_config, self, rest

    args = {"first": 1, "config": "c", "schema": "2", "_x": True, "model_config": [], "more": 0}
    assert Tool(odd).invoke(args) == (1, "c", 2, True, [], 5, {"more": 0})


def test_a_default_is_the_functions_own_object():
    seen = []

    def note(text: str, log: list = seen): ...

    assert FunctionSchema(note).parse({"text": "a"})["log"] is seen


def test_local_types_fields_partials_and_callable_objects():
    class Order(BaseModel):
        id: int

    def ship(db, order: Order, note: Annotated[str, "For the driver"] = "", boxes: int = Field(1, gt=0)):
        """Ship it."""

    class Counter:
        """Count."""

        def __call__(self, step: int): ...

    schema = FunctionSchema(functools.partial(ship, "db"))
    assert (schema.spec.name, schema.spec.description) == ("ship", "Ship it.")
    assert schema.spec.parameters["properties"]["note"]["description"] == "For the driver"
    assert schema.parse('{"order": {"id": 1}}') == {"order": Order(id=1), "note": "", "boxes": 1}
    with pytest.raises(ArgumentsError, match=r"order\.id: .*; boxes: .*greater than 0"):
        schema.parse({"order": {"id": "x"}, "boxes": 0})
    assert (to_tool_spec(Counter()).name, to_tool_spec(Counter()).description) == ("Counter", "Count.")


@pytest.mark.parametrize("text", ['{"path": "reports/', "[]", "null", '{"pth": "a"}'])
def test_bad_arguments_never_reach_a_tool_whose_parameters_are_all_optional(text):
    def delete(path: str = "."): ...

    for arguments in (text, ToolCall("delete", text).args):
        with pytest.raises(ArgumentsError):
            FunctionSchema(delete).parse(arguments)


def test_tools_that_cannot_work_say_why():
    def unknown(a: Missing): ...  # noqa: F821
    def unwritable(a: socket.socket): ...

    for tool, problem in [(unknown, "Missing"), (unwritable, "JSON"), (lambda: 1, "name"), (3, "not a tool")]:
        with pytest.raises(ConfigError, match=problem):
            to_tool_spec(tool)


def test_every_spelling_of_a_tool():
    schema = {"type": "object", "properties": {}}
    function = {"name": "f", "description": "d", "parameters": schema}
    spellings = [
        function,
        {"type": "function", "function": function},
        {"name": "f", "description": "d", "input_schema": schema},
        {"title": "f", "description": "d", **schema},
        type("Tool", (), {"spec": ToolSpec("f", "d")})(),
    ]
    assert list(map(to_tool_spec, spellings)) == [ToolSpec("f", "d", schema)] * 5
    tree = to_tool_spec(Tree)
    assert (tree.name, tree.description, tree.parameters["type"]) == ("Tree", "A tree.", "object")


@dataclass
class Verdict:
    label: Literal["good", "bad"]
    score: int = 0


@pytest.mark.parametrize(
    ("shape", "text", "value"),
    [
        (Verdict, '```json\n{"label": "bad"}\n```', Verdict("bad")),
        (Tree, '{"name": "a"}', Tree(name="a")),
        (Point, '{"x": 1}', {"x": 1}),
        (list[Verdict], '{"value": [{"label": "good"}]}', [Verdict("good")]),
        (dict[str, int], '{"a": 1}', {"a": 1}),
        ({"type": "object", "properties": {"a": {"type": "integer"}}}, '{"a": 1}', {"a": 1}),
    ],
)
def test_typed_replies_are_asked_for_again(fake, model, shape, text, value):
    fake.script("[1]", Reply(text))
    result = model.with_structured_output(shape, include_raw=True).invoke("Judge")
    assert result["parsed"] == value and result["raw"].usage == Usage(20, 10)
    assert "schema" in str(fake.requests[0].body) and "does not fit" in fake.requests[1].last_text
    assert not fake.refusals


def test_typed_replies_give_up_clearly_and_let_tool_calls_through(runner):
    with pytest.raises(ModelError, match=r"no valid Verdict in 3 attempts.*label"):
        runner.run(ScriptedModel(["{}"] * 3).with_structured_output(Verdict).ainvoke("Judge"))
    model = ScriptedModel([AIMessage(tool_calls=[{"name": "look"}])])
    request = model.request("Judge", response_format=to_output_format(Verdict))
    reply, value = flows.run(ask_structured(model.flow, request))
    assert reply.tool_calls and value is None
