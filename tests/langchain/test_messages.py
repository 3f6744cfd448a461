import operator
import subprocess
import sys
from datetime import date
from typing import Annotated

import pytest
from langchain_core import messages as lc
from langchain_core.documents import Document
from pydantic import BaseModel
from typing_extensions import TypedDict

import treadle
from tests.support.langchain import THREAD, USAGE, one_node
from treadle.langchain import (
    REMOVE_ALL_MESSAGES,
    InMemorySaver,
    InvalidUpdateError,
    SqliteSaver,
    add_messages,
    to_langchain,
)
from treadle.langchain.storing import copy_message
from treadle.storage.codec.decoding import decode
from treadle.storage.codec.trees import encode


class Verdict(BaseModel):
    score: int


class Signed(lc.AIMessage):
    signer: str = ""


def of_every_kind():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "abc"}
    return [
        lc.SystemMessage("Be kind.", name="boss", mood="calm"),
        lc.HumanMessage([{"type": "image", "base64": "AAAA", "mime_type": "image/png"}, "What is it?"]),
        lc.AIMessage(
            [thinking, {"type": "text", "text": "Let me look."}],
            tool_calls=[{"name": "look", "args": {"at": [1, {"$": 2.0}]}, "id": "c1"}],
            invalid_tool_calls=[{"name": "look", "args": "{", "id": "c2", "error": "Cut off"}],
            additional_kwargs={"parsed": Verdict(score=1), 3: b"raw"},
            response_metadata={"day": date(2026, 1, 2)},
            usage_metadata=USAGE,
        ),
        lc.ToolMessage(
            "A cat.", tool_call_id="c1", status="error", artifact=[Document("cat", metadata={"n": 1})]
        ),
        lc.ChatMessage("Hello.", role="critic"),
        lc.FunctionMessage("3", name="add"),
        lc.AIMessageChunk("a", tool_call_chunks=[{"name": "f", "args": "{", "id": "c", "index": 0}]),
        Signed("Mine.", signer="me"),
    ]


class Log(TypedDict):
    messages: Annotated[list, operator.add]
    summary: str


def test_messages_come_back_from_a_saver_as_they_went_in(saver):
    given = of_every_kind()
    graph = one_node(lambda state: {"summary": state["messages"][0].text}, Log, checkpointer=saver)
    graph.invoke({"messages": given}, THREAD)
    values = graph.get_state(THREAD).values
    assert values["summary"] == "Be kind."
    assert [(type(m), dict(m)) for m in values["messages"]] == [(type(m), dict(m)) for m in given]


def test_the_stored_form_stays_as_it_is():
    call = {"name": "f", "args": {}, "id": "c", "type": "tool_call"}
    fields = {"content": "Hi.", "type": "ai", "id": "1", "tool_calls": [call], "mood": "calm"}
    stored = {"$": "object", "class": "langchain:ai", "v": fields}
    assert encode(lc.AIMessage(**fields)) == stored and decode(stored) == lc.AIMessage(**fields)


def test_a_cold_read_gives_equal_messages(tmp_path):
    given = of_every_kind()
    for turn in (given, []):
        with SqliteSaver(tmp_path / "threads.db") as saver:
            result = one_node(lambda state: None, Log, checkpointer=saver).invoke({"messages": turn}, THREAD)
    assert [(type(m), dict(m)) for m in result["messages"]] == [(type(m), dict(m)) for m in given]


@pytest.mark.parametrize("message", of_every_kind()[:-1], ids=lambda message: message.type)
def test_a_copy_shares_nothing_that_can_change(message):
    twin = copy_message(message)
    assert dict(twin) == dict(message) and twin.model_fields_set == message.model_fields_set
    assert not any(value is getattr(message, name) for name, value in twin if isinstance(value, list | dict))


def test_shorthands_and_treadles_own_messages_become_langchains():
    given = [
        "a",
        ("ai", "b"),
        {"role": "system", "content": "c"},
        treadle.ToolMessage("d", "c1"),
        lc.AIMessageChunk("e"),
    ]
    messages = one_node(lambda state: None).invoke({"messages": given})["messages"]
    assert [*map(type, messages)] == [
        lc.HumanMessage,
        lc.AIMessage,
        lc.SystemMessage,
        lc.ToolMessage,
        lc.AIMessage,
    ]
    assert len({message.id for message in messages} - {None}) == 5


@pytest.mark.parametrize("length", [2, 600])
def test_a_message_changed_in_place_is_stored_once_it_is_returned_and_history_keeps_the_old(length, drive):
    def sign(state):
        state["messages"][0].content = "not returned"
        last = state["messages"][-1]
        last.name, last.additional_kwargs["seen"] = "x", True
        return {"messages": [last]}

    graph = drive(one_node(sign, checkpointer=InMemorySaver()))
    graph.invoke({"messages": ["hi"] * length}, THREAD)["messages"][-1].content = "changed by the caller"
    after, before = (state.values["messages"] for state in graph.get_state_history(THREAD, limit=2))
    assert (after[-1].name, after[-1].additional_kwargs, len(after)) == ("x", {"seen": True}, length)
    assert (before[-1].name, before[-1].additional_kwargs) == (None, {})
    assert {message.content for message in after} == {"hi"}


def test_add_messages_replaces_removes_and_formats():
    a, b = lc.HumanMessage("a", id="1"), lc.AIMessage([{"type": "text", "text": "b"}], id="2")
    assert add_messages([a, b], lc.HumanMessage("c", id="1")) == [lc.HumanMessage("c", id="1"), b]
    assert add_messages([a, b], [lc.RemoveMessage(id="1")]) == [b]
    assert add_messages([a], [b, lc.RemoveMessage(id=REMOVE_ALL_MESSAGES), a]) == [a]
    assert add_messages(format="langchain-openai")([a], [b]) == [a, lc.AIMessage("b", id="2")]
    with pytest.raises(InvalidUpdateError, match="'9'"):
        add_messages([a], lc.RemoveMessage(id="9"))


def test_treadles_files_become_langchains_blocks():
    message = treadle.HumanMessage(["See", treadle.FilePart.from_bytes(b"%PDF", filename="a.pdf")])
    assert treadle.to_message(to_langchain(message)).content == message.content


def test_a_program_that_does_not_use_the_adapter_never_loads_it():
    program = "import sys, treadle.cli.app; from treadle import *; assert 'langchain_core' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
