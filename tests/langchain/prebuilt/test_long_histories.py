"""An agent reuses its copies of a long history, and nobody can tell."""

import sys
from collections import deque

import pytest
from langchain_core.messages import HumanMessage

from tests.support.langchain import THREAD, Scripted
from treadle import InMemorySaver
from treadle.langchain.agents import create_agent
from treadle.langchain.middleware import wrap_model_call
from treadle.langchain.react import create_react_agent
from treadle.langchain.storing import copy_message


def with_history(make, **options):
    model = Scripted(replies=["Yes."])
    agent = make(model, [], checkpointer=InMemorySaver(), **options)
    agent.invoke({"messages": [HumanMessage(str(n), id=str(n)) for n in range(600)]}, THREAD)
    return agent, model


@pytest.mark.parametrize("make", [create_agent, create_react_agent])
def test_a_turn_copies_only_its_new_messages(make):
    agent, model = with_history(make)
    model.asked = deque(maxlen=0)  # Copies that someone still holds are not lent again.
    agent.invoke({"messages": "Again?"}, THREAD)  # They are kept from the second time that they are made.
    called = []
    sys.setprofile(lambda frame, event, arg: event == "call" and called.append(frame.f_code))
    try:
        agent.invoke({"messages": "More?"}, THREAD)
    finally:
        sys.setprofile(None)
    assert 0 < called.count(copy_message.__code__) < 30
    model.asked = []
    agent.invoke({"messages": "Last?"}, THREAD)
    later = ["Yes.", "Again?", "Yes.", "More?", "Yes.", "Last?"]
    assert [message.content for message in model.asked[-1][0]] == [*map(str, range(600)), *later]


@pytest.mark.parametrize(
    "change",
    [
        lambda message: setattr(message, "content", "Changed"),
        lambda message: message.additional_kwargs.update(cache=True),
        lambda message: setattr(message, "extra", 1),
    ],
)
@pytest.mark.parametrize("make", [create_agent, create_react_agent])
def test_what_a_model_changes_reaches_neither_the_state_nor_the_next_request(make, change):
    agent, model = with_history(make)
    change(model.asked[-1][0][300])
    state = agent.invoke({"messages": "More?"}, THREAD)
    assert model.asked[-1][0][300] == state["messages"][300] == HumanMessage("300", id="300")


def test_a_replaced_message_is_sent_as_it_now_is():
    agent, model = with_history(create_agent)
    agent.invoke({"messages": [HumanMessage("New", id="300"), "More?"]}, THREAD)
    assert model.asked[-1][0][300].content == "New"


def test_middleware_finds_the_same_messages_in_the_request_and_in_the_state():
    same = []

    @wrap_model_call
    def compare(request, handler):
        same.append(request.messages[300] is request.state["messages"][300])
        return handler(request)

    agent, _ = with_history(create_agent, middleware=[compare])
    agent.invoke({"messages": "More?"}, THREAD)
    assert same == [True, True]
