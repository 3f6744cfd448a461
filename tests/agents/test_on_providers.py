"""Through the real SDKs, against a provider that refuses invalid histories."""

import pytest
from pydantic import BaseModel

from tests.support.agents import THREAD, results
from tests.support.fake_provider import APIS, FakeProvider, Reply
from treadle import (
    START,
    AIMessage,
    Command,
    HumanMessage,
    ImagePart,
    InMemorySaver,
    MessagesState,
    StateGraph,
    create_agent,
    create_swarm,
    handoff,
    tool,
)

MODELS = [f"{api}:test-model" for api in APIS]


class Verdict(BaseModel):
    score: int


@pytest.fixture
def provider(httpx2_mock, monkeypatch):
    provider = FakeProvider().mock(httpx2_mock)
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    yield provider
    assert provider.refusals == []


@tool
def photo(path: str):
    return ["Here:", ImagePart.from_bytes(b"png")]


@tool(needs_approval=True)
def refund(amount: int):
    return amount


@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_result_leaves_a_history_that_all_providers_take(provider, model):
    calls = [
        ("photo", {"path": "a"}),
        ("photo", '{"path": "reports/'),
        ("no such.tool", {}),
        ("refund", {"amount": 9}),
    ]
    provider.script(Reply(calls=calls, reasoning="Hm."), Reply(calls=calls[-1:], reasoning="Again."))
    agent = create_agent(model, [photo, refund], checkpointer=InMemorySaver(), name="Ann's helper")
    agent.invoke({"messages": "go"}, THREAD)
    agent.invoke(Command(resume={"type": "edit", "args": {"amount": 1}}), THREAD)
    for other in MODELS:
        state = agent.invoke({"messages": "go on"}, {"thread_id": "t", "model": other})
    assert [each.status for each in results(state)] == ["success", "error", "error", "success", "error"]
    assert len(provider.requests) == 5


@pytest.mark.parametrize("model", MODELS)
def test_a_call_that_ran_out_of_tokens_never_runs(provider, model):
    provider.script(Reply(calls=[("photo", {"path": "reports/"})], out_of_tokens=True))
    (result,) = results(create_agent(model, [photo]).invoke({"messages": "go"}))
    assert result.status == "error"


@pytest.mark.parametrize("model", MODELS)
def test_a_typed_response_after_tools(provider, model):
    provider.script(Reply(calls=[("photo", {"path": "a"})]), '{"score": "?"}', '{"score": 4}')
    state = create_agent(model, [photo], response_format=Verdict).invoke({"messages": "rate"})
    assert state["structured_response"] == Verdict(score=4)


def test_a_swarm_mixes_providers(provider, drive):
    provider.script(
        *[Reply(calls=[(f"transfer_to_{name}", {})], reasoning="Not mine.") for name in "bc"], "Mine."
    )
    tools = [[handoff("b")], [handoff("c")], []]
    swarm = create_swarm([create_agent(m, t, name=n) for m, t, n in zip(MODELS, tools, "abc", strict=True)])
    assert drive(swarm).invoke({"messages": "go"})["messages"][-1].text == "Mine."
    assert tuple(request.api for request in provider.requests) == APIS


@pytest.mark.parametrize("model", MODELS)
def test_an_agent_can_follow_another_in_a_history_that_no_user_opened(provider, model):
    builder = StateGraph(MessagesState).add_sequence([create_agent(model, name=name) for name in "ab"])
    state = (
        builder.add_edge(START, "a")
        .compile()
        .invoke({"messages": [AIMessage("Hello."), HumanMessage("Hi.")]})
    )
    assert len(state["messages"]) == 4
