import copy
import dataclasses
import json
import pickle
from pathlib import Path
from typing import Annotated, TypedDict

import orjson
import pytest
from pydantic import BaseModel

from treadle import StateGraph, add_messages
from treadle.errors import InvalidUpdateError
from treadle.messages import (
    AIMessage,
    AnyMessage,
    FilePart,
    HumanMessage,
    ImagePart,
    RemoveMessage,
    SystemMessage,
    TextPart,
    ToolCall,
    ToolMessage,
    Usage,
    message_to_dict,
    to_message,
)
from treadle.storage.codec.decoding import decode
from treadle.storage.codec.trees import encode

SAMPLES = [
    HumanMessage(
        ["See", ImagePart("https://example.com/a.png", "low"), FilePart.from_bytes(b"%PDF")], name="ann"
    ),
    SystemMessage("Be brief.", id="s", additional_kwargs={"tag": [1]}),
    AIMessage("Hi", tool_calls=[ToolCall("f", {"a": "é"}), ToolCall("g", '{"cut')], usage=Usage(3, 2, 1)),
    ToolMessage("No", "c", status="error", artifact={"rows": 2}),
    RemoveMessage(id="x"),
]


@pytest.mark.parametrize("message", SAMPLES, ids=lambda message: message.type)
def test_messages_are_immutable_and_survive_round_trips(message):
    assert to_message(json.loads(json.dumps(message_to_dict(message)))) == message
    assert pickle.loads(pickle.dumps(message)) == copy.deepcopy(message) == message
    assert hash(message.replace()) == hash(message)
    for name in ("content", "role", "no_field"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(message, name, "changed")


@pytest.mark.parametrize("message", [AIMessage("Hi"), ToolMessage("No", "c")], ids=["ai", "tool"])
def test_orjson_gives_the_fields_that_hold_their_defaults_too(message):
    for each in (message, decode(encode(message))):
        assert orjson.loads(orjson.dumps(each, default=list)) == dataclasses.asdict(message)


def test_what_the_first_release_pickled_loads_whole():
    assert pickle.loads(Path(__file__).with_name("first-release.pickle").read_bytes()) == [
        HumanMessage(["See", ImagePart("https://example.com/a.png", "low")], id="h", name="ann"),
        AIMessage("Hi", tool_calls=[ToolCall("f", {"a": 1}, "c")], usage=Usage(3, 2, 1), model="m"),
        ToolMessage("No", "c", status="error", artifact={"rows": 2}),
        SystemMessage("Be brief."),
    ]


@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_may_extend_a_message(slots):
    @dataclasses.dataclass(frozen=True, slots=slots)
    class Scored(AIMessage):
        score: int = 0

    @dataclasses.dataclass(frozen=True, slots=slots, init=False)
    class Rated(AIMessage):
        stars: int = 5

        def __init__(self, content, **fields):
            AIMessage.__init__(self, content, **fields)
            object.__setattr__(self, "stars", 3)

    calls = [ToolCall("f", id="c")]
    for cls in (Scored, Rated):
        message = cls("Hi", tool_calls=calls)
        assert (message.content, message.name, message.tool_calls) == ("Hi", None, calls)
        assert message in {cls("Hi", tool_calls=calls)}


def test_a_subclass_of_add_messages_is_called_for_appends_too():
    class LastTwo(type(add_messages)):
        def __call__(self, left, right):
            return super().__call__(left, right)[-2:]

    class State(TypedDict):
        messages: Annotated[list, LastTwo()]

    graph = StateGraph(State).add_node("reply", lambda state: {"messages": "c"}).add_entry("reply").compile()
    assert [each.content for each in graph.invoke({"messages": ["a", "b"]})["messages"]] == ["b", "c"]


def test_tool_calls_read_as_objects_and_dicts():
    given = {"name": "f", "args": {"a": [1]}, "id": "c", "type": "tool_call"}
    [call] = AIMessage(content="", tool_calls=[given]).tool_calls
    call.args.copy()["a"].append(2)
    assert call == dict(call) == given and call["args"] == call.args == {"a": [1]}
    assert dataclasses.replace(call, args={"a": 2}).args == {"a": 2}
    wire = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
    assert to_message({"role": "assistant", "content": None, "tool_calls": [wire]}).tool_calls == (call,)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "data:image/gif;base64,AAAA"}},
        {"type": "input_image", "image_url": "data:image/gif;base64,AAAA"},
        {"type": "image", "base64": "AAAA", "mime_type": "image/gif"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": "AAAA"}},
    ],
)
def test_every_spelling_of_an_image(part):
    message = HumanMessage([{"type": "text", "text": "See"}, part])
    assert message.content == (TextPart("See"), ImagePart("data:image/gif;base64,AAAA"))
    assert message.text == "See"


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (5, "not a message"),
        (("usr", "Hi"), "Did you mean 'user'"),
        ({"role": "user", "text": "Hi"}, "no 'content'"),
        ({"role": "user", "content": 5}, "text or a list of parts"),
        ({"role": "user", "content": "Hi", "name": []}, "must be text"),
        ({"role": "user", "content": [{"type": "audio"}]}, "not a part"),
        (("user", [{"type": "image", "url": "photo.png"}]), "from_path"),
        (("user", [{"type": "file", "base64": "A"}]), "base64"),
        ({"role": "tool", "content": "Hi"}, "tool_call_id"),
        ({"role": "ai", "content": "", "tool_calls": [{"name": "f", "args": {"a": {1}}}]}, "JSON"),
        ({"role": "ai", "content": "", "tool_calls": 5}, "tool_calls"),
        ({"role": "ai", "content": "", "usage": {"input_tokens": []}}, "whole numbers"),
    ],
)
def test_bad_messages_say_what_is_wrong(value, problem):
    with pytest.raises(InvalidUpdateError, match=problem):
        to_message(value)


def test_usage_adds_up():
    assert sum([Usage(1, 2, 1), None, Usage(3, 4)], Usage()) == sum([Usage(4, 6, 1)]) == Usage(4, 6, 1)
    reply = AIMessage("", usage=Usage(4, 6, 1))
    assert reply.usage_metadata["total_tokens"] == 10
    assert AIMessage("", usage_metadata=reply.usage_metadata) == reply


def test_pydantic_models_hold_messages():
    class State(BaseModel):
        messages: list[AnyMessage]

    state = State(messages=["Hi", *SAMPLES[:4]])
    assert state.messages[0] == HumanMessage("Hi") and state.messages[3] is SAMPLES[2]
    assert State.model_validate_json(state.model_dump_json()) == state
    assert "messages" in State.model_json_schema()["properties"]


def test_pretty_print_keeps_text_as_text(capsys):
    AIMessage("Hi\x1b[2J", tool_calls=[ToolCall("f", {"a": 1}, "c")]).pretty_print()
    assert capsys.readouterr().out.splitlines()[1:] == ["Hi\\x1b[2J", 'Tool call c: f({"a":1})']


def test_a_calls_arguments_are_strict_and_compact_json():
    args = {"é\n": [1.5e-7, 2**70, None, True, ("ü", {})], 3: "\ud800"}
    assert ToolCall("f", args).arguments == json.dumps(args, ensure_ascii=False, separators=(",", ":"))
    cycle = []
    cycle.append(cycle)
    for bad, why in [(float("nan"), "Out of range"), (cycle, "Circular"), ({(1, 2): 3}, "keys must be")]:
        with pytest.raises(InvalidUpdateError, match=f"arguments for 'f' must be JSON data: {why}"):
            ToolCall("f", {"a": bad})
