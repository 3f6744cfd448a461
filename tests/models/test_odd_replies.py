"""Replies that compatible servers give, and files that come under a misleading type."""

import json

import pytest

from tests.support.fake_provider import Raw, events
from treadle import FilePart, HumanMessage, init_chat_model

USAGE = {"prompt_tokens": 1, "completion_tokens": 2}
LAST = {"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"}


@pytest.fixture
def chat(fake):
    return init_chat_model("openai-chat:m")


@pytest.mark.parametrize(
    "event",
    [
        {"choices": [{**LAST, "usage": USAGE}]},
        {"choices": [LAST], "x_groq": {"usage": USAGE}},
        {"choices": [LAST], "usage": {"input_tokens": 1, "output_tokens": 2}},
    ],
)
def test_usage_is_counted_wherever_it_is_reported(fake, chat, event):
    fake.script(events(event))
    first, *rest = chat.stream("Go")
    usage = sum(rest, first).usage
    assert (usage.input_tokens, usage.output_tokens) == (1, 2)


def test_arguments_that_were_encoded_twice(fake, chat):
    call = {"id": "1", "function": {"name": "pay", "arguments": json.dumps('{"amount": 1}')}}
    fake.script(Raw({"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}))
    assert chat.invoke("Go").tool_calls[0].args == {"amount": 1}


def test_a_remark_after_a_typed_answer_is_passed_over_but_a_second_answer_is_not(fake, chat):
    fake.script('{"n": 1} or {"n": 2}', 'Sure: {"n": 3} I hope that helps!')
    assert chat.with_structured_output({"type": "object"}).invoke("Go") == {"n": 3}


@pytest.mark.parametrize("kind", ["application/octet-stream", "application/vnd.ms-excel", "application/yaml"])
def test_a_text_file_is_known_by_its_bytes(fake, chat, kind):
    files = [FilePart.from_bytes(data, kind, "a") for data in (b"price: 3", b"\xd0\xcf\x11\xe0\0\0")]
    chat.invoke([HumanMessage(files)])
    text, binary = fake.requests[0].body["messages"][0]["content"]
    assert (text["text"], binary["type"]) == ("[File: a]\nprice: 3", "file")
