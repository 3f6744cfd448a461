"""OpenAI's chat API, through the real openai client."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import openai
import pytest

from tests.server.graphs import GRAPHS
from tests.support.server import eventually, serving
from treadle import START, MessagesState, StateGraph, SystemMessage, create_agent
from treadle.errors import StorageError
from treadle.server import Limits
from treadle.server.service.access.runs import RunAccess
from treadle.server.service.tables.schema import SCHEMA
from treadle.server.service.tables.sql import Database
from treadle.testing import ScriptedModel

MINE = {"type": "function", "function": {"name": "mine"}}


@pytest.fixture(scope="module")
def client(api):
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="unused") as made:
        yield made


def ask(client, model, text, **options):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, temperature=0, **options)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_graphs_that_chat_are_the_models(client):
    assert [model.id for model in client.models.list()] == ["chat", "nested", "plain"]
    assert client.models.retrieve("chat").owned_by == "treadle"


def test_a_whole_reply_is_the_last_message_with_all_usage(client):
    reply = ask(client, "chat", "weather")
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("The tool said rain in Oslo", "stop")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("chat", 300, 330)


def test_a_stream_has_what_the_agent_says_but_not_what_its_tools_do(client):
    chunks = list(ask(client, "nested", "weather", stream=True, stream_options={"include_usage": True}))
    assert text_of(chunks) == "One moment.\n\nThe tool said rain in Oslo"
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens) == ("stop", 330)
    assert text_of(ask(client, "plain", "hi", stream=True)) == "No model wrote this."


def test_a_pause_names_a_thread_that_can_be_answered(api, client):
    text = ask(client, "chat", "refund").choices[0].message.content
    thread = text.partition("thread ")[2].partition(".")[0]
    output = api.client.runs.wait(thread, "chat", command={"resume": True})
    assert output["messages"][-1]["content"] == "The tool said refunded Oslo"


def test_errors_are_openais_and_a_failed_run_is_not_repeated(client):
    with pytest.raises(openai.NotFoundError, match="Did you mean 'chat'"):
        ask(client, "chta", "hi")
    with pytest.raises(openai.UnprocessableEntityError, match="cannot chat"):
        ask(client, "job", "hi")
    with pytest.raises(openai.UnprocessableEntityError, match="own tools"):
        ask(client, "chat", "hi", tools=[MINE], tool_choice="required")
    with pytest.raises(openai.InternalServerError, match="the model is down") as failure:
        ask(client, "chat", "fail")
    assert failure.value.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(openai.APIError, match="the model is down"):
        list(ask(client, "chat", "fail", stream=True))


def test_a_request_with_the_front_ends_own_tools_is_answered(client):
    reply = ask(client, "chat", "weather", tools=[MINE], tool_choice="auto").choices[0]
    assert (reply.message.content, reply.message.tool_calls) == ("The tool said rain in Oslo", None)


def roles(request):
    return json.dumps([[message.type, message.text] for message in request.messages])


def by_hand(state):
    return {"messages": ScriptedModel(roles).invoke([SystemMessage("Be kind."), *state["messages"]])}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A client of graphs that note in `client.trace` what they do."""
    trace = []

    async def act(state):
        trace.append("began")
        if state["messages"][-1].text == "fail":
            raise RuntimeError("it broke")
        try:
            await asyncio.sleep(60 if state["messages"][-1].text == "wait" else 0)
        except asyncio.CancelledError:
            trace.append("stopped")
            raise

    graphs = {
        node.__name__: StateGraph(MessagesState).add_node(node).add_edge(START, node.__name__).compile()
        for node in (act, by_hand)
    }
    graphs["agent"] = create_agent(ScriptedModel(roles), [], system_prompt="Be kind.")
    with (
        serving(graphs, db=tmp_path_factory.mktemp("own") / "treadle.db") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as made,
    ):
        made.trace = trace
        yield made


@pytest.mark.parametrize("model", ["agent", "by_hand"])
def test_the_clients_system_message_joins_the_agents(own, model):
    seen = json.loads(ask(own, model, "hi").choices[0].message.content)
    assert seen == [["system", "Be kind.\n\nBe brief."], ["human", "hi"]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_stops_when_its_client_hangs_up(own, stream):
    own.trace.clear()
    body = json.dumps({"model": "act", "stream": stream, "messages": [{"role": "user", "content": "wait"}]})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection((own.base_url.host, own.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: own.trace)
    eventually(lambda: own.trace == ["began", "stopped"])
    if not stream:  # The SDK numbers its retries, and sends one after a timeout.
        headers = {"x-stainless-retry-count": "1"}
        again = httpx.post(f"{own.base_url}chat/completions", content=body, headers=headers, trust_env=False)
        assert (again.status_code, again.headers["x-should-retry"]) == (409, "false")


def test_a_retry_after_a_restart_gets_the_first_trys_reply(db, tmp_path):
    body = {"model": "chat", "messages": [{"role": "user", "content": f"wait {tmp_path}"}]}
    retry = {"x-stainless-retry-count": "1"}
    with ThreadPoolExecutor(1) as pool, httpx.Client(trust_env=False, timeout=60) as http:
        with serving(GRAPHS, db=db, limits=Limits(drain_seconds=0.05)) as first:
            url = f"{first.url}/v1/chat/completions"
            pool.submit(http.post, url, json=body)
            eventually(lambda: run_ids(db, "running"))
        (tmp_path / "go").touch()
    with closing(Database(db, SCHEMA)) as database:
        if not database.is_sqlite:  # The tool still held the thread, whose lease would take seconds to lapse.
            database.query("UPDATE treadle_threads SET expires_at = 'epoch' WHERE holder IS NOT NULL", {})
    with serving(GRAPHS, db=db) as second:
        again = second.http.post("/v1/chat/completions", json=body, headers=retry).json()
        assert again["choices"][0]["message"]["content"].startswith("The tool said rain")
        assert [again["id"]] == [f"chatcmpl-{id}" for id in run_ids(db, "success")]
        for headers in ({}, retry):  # Neither a new request, nor its retry after a refusal, is that one.
            second.http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()
        assert len(run_ids(db, "success")) == 3


def run_ids(db, status):
    with closing(Database(db, SCHEMA)) as database:
        rows = database.query("SELECT run_id FROM treadle_runs WHERE status = :status", {"status": status})
    return [run_id for (run_id,) in rows]


@pytest.mark.parametrize("trouble", [None, StorageError("the disk is full"), RuntimeError("a bug")])
def test_no_failure_makes_the_client_repeat_a_run(own, monkeypatch, trouble):
    async def broken(self, run):
        raise trouble

    if trouble:
        monkeypatch.setattr(RunAccess, "result", broken)
    own.trace.clear()
    with pytest.raises(openai.InternalServerError):
        ask(own, "act", "hi" if trouble else "fail")
    assert own.trace == ["began"]
