"""Messages, as code that was written for LangChain uses them."""

import json
import pickle

import pytest

from treadle import AIMessage, AIMessageChunk, HumanMessage, InvalidUpdateError, ToolCall, ToolMessage, Usage
from treadle.storage.codec.decoding import decode
from treadle.storage.codec.trees import FrozenTree, encode

CALL = {"name": "add", "args": {"a": 1}, "id": "c1"}


@pytest.mark.parametrize(
    "passed",
    [
        lambda message: message,
        lambda message: decode(json.loads(json.dumps(encode(message)))),
        lambda message: pickle.loads(pickle.dumps(message)),
        lambda message: AIMessage(**message.model_dump()),
        lambda message: AIMessage(**json.loads(message.model_dump_json(exclude_none=True))),
        lambda message: AIMessageChunk() + AIMessageChunk(tool_calls=message.tool_calls),
    ],
    ids=["new", "stored", "pickled", "dumped", "json", "streamed"],
)
def test_tool_calls_compare_and_add_like_a_list(passed):
    none, calls = passed(AIMessage("Hi")).tool_calls, passed(AIMessage(tool_calls=[CALL])).tool_calls
    assert none == [] and none == () and (none != []) is False
    assert calls == [CALL] == calls[:1] and calls == [{**CALL, "type": "tool_call"}]
    assert calls != [] and calls != [{**CALL, "args": {}}] and calls != "add"
    assert calls + [1] == [CALL, 1] and [1] + calls == [1, CALL]  # noqa: RUF005


def test_tool_calls_stay_immutable_and_small_in_storage():
    message = AIMessage(tool_calls=[CALL])
    message.tool_calls.copy().clear()
    message.tool_calls[0].copy()["args"]["a"] = 2
    with pytest.raises(AttributeError):
        message.tool_calls = []
    with pytest.raises(TypeError):
        message.tool_calls[0] = CALL
    assert message.tool_calls == [CALL] and hash(message) == hash(message.replace())
    assert type(encode(message)) is FrozenTree
    assert encode(message)["v"]["tool_calls"] == encode(tuple(message.tool_calls))
    assert "tool_calls" not in encode(decode(encode(message)).replace(tool_calls=iter([])))["v"]


def test_a_call_reads_as_a_dict():
    call = ToolCall(**CALL)
    assert dict(call.items()) == {key: call[key] for key in call} == {**CALL, "type": "tool_call"}


def test_other_views_of_a_message():
    broken = ToolCall("add", '{"a": ')
    assert AIMessage(tool_calls=[CALL, broken]).invalid_tool_calls == [broken]
    assert HumanMessage("Hi").content_blocks == [{"type": "text", "text": "Hi"}]
    assert AIMessage().content_blocks == []
    assert AIMessage(usage={"prompt_tokens": 3, "completion_tokens": 2}).usage == Usage(3, 2)
    assert repr(ToolMessage("4", "c1", artifact=[1])) == "ToolMessage('4', tool_call_id='c1', artifact=[1])"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": ["a"]}, "name must be text"),
        ({"reasoning": ["a"]}, "reasoning"),
        ({"provider_data": {}}, "provider_data"),
        ({"tool_calls": CALL}, "must be a list"),
        ({"role": "user"}, "cannot have the role 'user'"),
    ],
)
def test_a_field_of_the_wrong_kind_is_refused(fields, words):
    with pytest.raises(InvalidUpdateError, match=words):
        AIMessage(**fields)
