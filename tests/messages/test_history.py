import functools
from typing import Annotated, TypedDict

import pytest

from treadle import END, MessagesState, StateGraph
from treadle.errors import InvalidUpdateError
from treadle.messages import (
    REMOVE_ALL_MESSAGES,
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    RemoveMessage,
    ToolCall,
    ToolMessage,
    add_messages,
)
from treadle.messages.repair import NO_RESULT, repair_history, with_legal_calls

A, B = HumanMessage("a", id="a"), AIMessage("b", id="b")


@pytest.mark.parametrize(
    ("write", "texts"),
    [
        ("c", "abc"),
        (("assistant", "c"), "abc"),
        ([{"role": "user", "content": "c"}, ["ai", "d"]], "abcd"),
        (HumanMessage("c", id="a"), "cb"),
        ([HumanMessage("c", id="c"), HumanMessage("d", id="c")], "abd"),
        (RemoveMessage(id="a"), "b"),
        ([RemoveMessage(id="a"), A], "ab"),
        (["x", RemoveMessage(id=REMOVE_ALL_MESSAGES), "c"], "c"),
        ([], "ab"),
    ],
)
def test_add_messages(write, texts):
    history = [A, B]
    for merged in (add_messages(history, write), add_messages(history, add_messages.prepare(write))):
        assert "".join(message.text for message in merged) == texts
        assert all(message.id for message in merged) and merged is not history
        assert all(message is B for message in merged if message.id == "b")
    assert history == [A, B]


def test_both_sides_are_converted_and_given_ids():
    merged = add_messages(["a", HumanMessage("b")], AIMessageChunk("c"))
    assert list(map(type, merged)) == [HumanMessage, HumanMessage, AIMessage]
    assert len({message.id for message in merged} - {None}) == 3
    assert add_messages.prepare(A) is A and add_messages.prepare([A]) == [A]


def test_removing_an_unknown_id_is_an_error():
    with pytest.raises(InvalidUpdateError, match="'z'"):
        add_messages([A], RemoveMessage(id="z"))


def calling(*ids):
    return AIMessage(tool_calls=[ToolCall("f", id=id) for id in ids])


def test_finished_results_are_kept_the_rest_closed_and_orphans_dropped():
    calls, late = calling("1", "2"), ToolMessage("done", "2")
    repaired = repair_history([ToolMessage("orphan", "0"), calls, A, late, ToolMessage("twice", "2")])
    assert repaired == [calls, ToolMessage(NO_RESULT, "1", name="f", status="error"), late, A]
    assert all(new is old for new, old in zip(repair_history(repaired), repaired, strict=True))


def test_a_reused_id_pairs_with_its_own_call_and_is_made_unique():
    history = repair_history(
        [calling("0"), A, calling("0", "0"), ToolMessage("x", "0"), ToolMessage("y", "0")]
    )
    assert [message.text for message in history] == ["", NO_RESULT, "a", "", "x", "y"]
    legal = with_legal_calls(history)
    ids = [message.tool_call_id for message in legal if message.type == "tool"]
    assert len(set(ids)) == 3 and repair_history(legal) == legal
    assert with_legal_calls([*history, calling("0"), ToolMessage("z", "0")])[:-2] == legal


def test_a_wrapper_of_add_messages_may_work_in_place(drive):
    @functools.wraps(add_messages)
    def extend(left, right):
        left.extend(right)
        return left

    builder = StateGraph(TypedDict("Chat", {"messages": Annotated[list, extend]}))
    for name in "ab":
        builder.add_node(name, lambda state, name=name: {"messages": [name]}).add_entry(name)
        builder.add_conditional_edges(name, lambda state: END)
    state = drive(builder.compile()).invoke({"messages": ["in"]})
    assert [message.text for message in state["messages"]] == ["in", "a", "b"]


def test_a_subclass_of_list_is_stored_as_a_list(saver):
    class Transcript(list):
        pass

    builder = StateGraph(MessagesState).add_node("reply", lambda state: {"messages": Transcript([B])})
    graph = builder.add_entry("reply").compile(saver)
    assert graph.invoke({"messages": Transcript([A])}, {"thread_id": "t"}) == {"messages": [A, B]}
