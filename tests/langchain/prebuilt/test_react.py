"""Where `create_react_agent` refuses its arguments, or does better than LangGraph's."""

from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from pydantic import BaseModel

from tests.support.langchain import THREAD, Scripted, calling
from treadle.errors import ConfigError
from treadle.langchain import (
    InMemorySaver,
    MessagesState,
    SqliteSaver,
    add_messages,
    create_react_agent,
    interrupt,
)
from treadle.langchain.react import AgentStatePydantic


@tool
def ping() -> str:
    """Answer."""
    return "pong"


@tool
def ask() -> str:
    """Ask the user."""
    return interrupt("Well?")


@dataclass
class AsDataclass:
    messages: Annotated[list, add_messages] = field(default_factory=list)


def texts(request):
    return [message.text for message in request[0]]


@pytest.mark.parametrize("schema", [None, MessagesState, AgentStatePydantic, AsDataclass])
def test_what_the_hook_chose_for_one_call_is_not_sent_again(drive, schema):
    chosen = [{"llm_input_messages": [("user", "short")]}, None]
    model = Scripted(replies=[calling(("ping", {})), "Done."])
    agent = create_react_agent(model, [ping], pre_model_hook=lambda state: chosen.pop(0), state_schema=schema)
    drive(agent).invoke({"messages": "long"})
    assert [*map(texts, model.asked)] == [["short"], ["long", "", "pong"]]


def test_an_open_call_is_closed_in_the_request_and_not_in_the_state():
    model = Scripted(replies=["Done."])
    history = [HumanMessage("one"), calling(("ping", {})), HumanMessage("two")]
    result = create_react_agent(model, [ping]).invoke({"messages": history})
    assert [message.type for message in model.asked[0][0]] == ["human", "ai", "tool", "human"]
    assert [message.type for message in result["messages"]] == ["human", "ai", "human", "ai"]


def test_new_input_at_a_pause_keeps_the_result_of_the_call_that_finished(drive):
    model = Scripted(replies=[calling(("ping", {}), ("ask", {})), "Done."])
    agent = drive(create_react_agent(model, [ping, ask], checkpointer=InMemorySaver()))
    agent.invoke({"messages": "one"}, THREAD)
    messages = agent.invoke({"messages": "two"}, THREAD)["messages"]
    assert [(m.name, m.status) for m in messages if isinstance(m, ToolMessage)] == [
        ("ping", "success"),
        ("ask", "error"),
    ]


def test_a_structured_response_of_a_local_class_comes_back_from_storage(tmp_path):
    class Verdict(BaseModel):
        fine: bool

    def agent(saver):
        model = Scripted(replies=["Done.", calling(("Verdict", {"fine": True}))])
        return create_react_agent(model, [], response_format=Verdict, checkpointer=saver)

    with SqliteSaver(tmp_path / "db") as saver:
        agent(saver).invoke({"messages": "Well?"}, THREAD)
    with SqliteSaver(tmp_path / "db") as saver:
        assert agent(saver).get_state(THREAD).values["structured_response"] == Verdict(fine=True)


class NoMessages(TypedDict):
    text: str


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"model": Scripted(replies=[]).bind_tools([ask])}, "left out ping"),
        ({"model": RunnableLambda(print)}, "cannot be given tools"),
        ({"prompt": 3}, "prompt cannot be 3"),
        ({"version": "v3"}, "'v1' or 'v2'"),
        ({"state_schema": NoMessages}, "needs the key 'messages'"),
        ({"state_schema": MessagesState, "response_format": {}}, "needs the key 'structured_response'"),
    ],
)
def test_bad_arguments_are_refused(options, problem):
    with pytest.raises(ConfigError, match=problem):
        create_react_agent(**{"model": Scripted(replies=[]), "tools": [ping], **options})
