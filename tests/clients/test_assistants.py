"""Saved assistants, through the Python client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, PermissionDeniedError, UnprocessableEntityError

from tests.clients.chat_graphs import GRAPHS
from tests.support.server import eventually, serving
from treadle.server import Limits

OSLO = {"configurable": {"city": "Oslo", "language": "no"}, "tags": ["saved"]}


def test_a_run_gets_the_saved_config_under_its_own(ada):
    client, thread = ada.client, ada.new_thread()
    made = client.assistants.create("mirror", config=OSLO, context={"tone": "dry", "length": 1}, name="Guide")
    id = made["assistant_id"]
    assert (made["graph_id"], made["name"], made["version"], made["config"]) == ("mirror", "Guide", 1, OSLO)
    own = {"config": {"configurable": {"language": "en"}, "tags": ["own"]}, "context": {"length": 2}}
    assert client.runs.wait(thread, id, input={}, **own)["seen"] == {
        "city": "Oslo",
        "language": "en",
        "context": {"tone": "dry", "length": 2},
        "tags": ["saved", "own"],
    }
    assert client.runs.list(thread)[0]["assistant_id"] == id
    for metadata in ({"assistant_id": id}, {"graph_id": "mirror"}):
        [found] = client.threads.search(metadata=metadata)
        assert found["metadata"] == {"assistant_id": id, "graph_id": "mirror"}
    assert client.runs.wait(thread, "mirror", input={})["seen"]["city"] is None
    assert client.threads.search(metadata={"assistant_id": id}) == []


def test_versions(ada):
    assistants = ada.client.assistants
    assistants.create("mirror", assistant_id="guide", config=OSLO, metadata={"team": "a"})
    second = assistants.update("guide", config={"configurable": {"city": "Rome"}}, metadata={"draft": True})
    assert (second["version"], second["metadata"]) == (2, {"team": "a", "draft": True})
    assert ada.client.runs.wait(None, "guide", input={})["seen"]["city"] == "Rome"
    assert assistants.set_latest("guide", 1)["config"] == OSLO
    assert ada.client.runs.wait(None, "guide", input={})["seen"]["city"] == "Oslo"
    with pytest.raises(NotFoundError, match="no version 9"):
        assistants.set_latest("guide", 9)
    assert assistants.get("guide")["version"] == 1
    with ThreadPoolExecutor(4) as pool:
        saved = list(pool.map(lambda name: assistants.update("guide", name=name), "abcd"))
    assert sorted(each["version"] for each in saved) == [3, 4, 5, 6]
    assert [each["version"] for each in assistants.get_versions("guide", limit=3, offset=2)] == [4, 3, 2]
    [draft] = assistants.get_versions("guide", metadata={"draft": True})
    assert draft["config"] == second["config"]


def test_search_and_delete(ada):
    assistants, used, other = ada.client.assistants, ada.new_thread(), ada.new_thread()
    for name in ("Bea", "Abe", "Cy"):
        assistants.create("mirror", assistant_id=name, name=name, metadata={"mine": True})
    page = assistants.search(metadata={"mine": True}, sort_by="name", limit=2, response_format="object")
    assert ([each["name"] for each in page["assistants"]], page["next"]) == (["Abe", "Bea"], "2")
    assert assistants.count(name="be", metadata={"mine": True}) == 2
    assert assistants.create("chat", assistant_id="Cy", if_exists="do_nothing")["graph_id"] == "mirror"
    ada.client.runs.wait(used, "Cy", input={})
    ada.client.runs.wait(other, "Abe", input={})
    assistants.delete("Cy", delete_threads=True)
    assistants.delete("Abe")
    assert [thread["thread_id"] for thread in ada.client.threads.search()] == [other]
    with pytest.raises(NotFoundError):
        ada.client.runs.create(None, "Cy", input={})


def test_what_cannot_be_saved(ada):
    assistants = ada.client.assistants
    for settings in ({"owner": "bob"}, {"model": "openai:dear"}, {"api_key": "k"}, {"checkpoint_id": "c"}):
        with pytest.raises(UnprocessableEntityError):
            assistants.create("chat", config={"configurable": settings})
    with pytest.raises(NotFoundError, match="Did you mean 'chat'"):
        assistants.create("chta")
    with pytest.raises(ConflictError, match="taken"):
        assistants.create("mirror", assistant_id="chat")
    with pytest.raises(ConflictError, match="served graph"):
        assistants.delete("chat")
    assert (
        ada.http.post("/assistants", json={"graph_id": "chat", "description": "x" * 2**18}).status_code == 413
    )
    wordy = assistants.create("chat", config={"metadata": {"a": "x" * 10_000}})["assistant_id"]
    with pytest.raises(UnprocessableEntityError, match="metadata may take"):
        ada.client.runs.create(
            None, wordy, input={"messages": "hi"}, config={"metadata": {"b": "x" * 10_000}}
        )
    loud = assistants.create("chat", config={"configurable": {"model": "loud"}})["assistant_id"]
    with pytest.raises(UnprocessableEntityError, match="not allowed"):
        assistants.update(loud, context={"model": "openai:dear"})
    assert ada.client.runs.wait(None, loud, input={"messages": "hi"})["messages"][-1]["content"] == "HI"


def test_owners_share_only_the_operators_assistants(shared, ada):
    bob, operator = shared.user("bob").client, shared.user("operator").client
    secret = ada.client.assistants.create("mirror", config=OSLO, metadata={"test": "owners"})["assistant_id"]
    for use in (bob.assistants.get, bob.assistants.delete, bob.assistants.get_versions):
        with pytest.raises(NotFoundError):
            use(secret)
    with pytest.raises(NotFoundError):
        bob.runs.create(None, secret, input={})
    for client, city in ((ada.client, "Oslo"), (bob, "Rome")):
        client.assistants.create("mirror", assistant_id="same", config={"configurable": {"city": city}})
        assert client.runs.wait(None, "same", input={})["seen"]["city"] == city

    operator.assistants.create("mirror", assistant_id="house", config=OSLO, metadata={"test": "owners"})
    assert bob.runs.wait(None, "house", input={})["seen"]["city"] == "Oslo"
    [house] = bob.assistants.search(metadata={"test": "owners"})
    assert [house["config"], bob.assistants.get_versions("house")[0]["config"]] == [{}, {}]
    with pytest.raises(PermissionDeniedError):
        bob.assistants.update("house", name="Mine")
    assert [each["config"] for each in operator.assistants.search(metadata={"test": "owners"})] == [OSLO] * 2


def test_a_cron_runs_the_current_version(deployment):
    client = deployment("fleet").user("cron").client
    id, thread = client.assistants.create("mirror")["assistant_id"], client.threads.create()["thread_id"]
    cron = client.crons.create_for_thread(thread, id, schedule="* * * * * *", input={"seen": {}})
    client.assistants.update(id, config=OSLO)
    eventually(lambda: client.threads.get_state(thread)["values"].get("seen", {}).get("city") == "Oslo")
    client.crons.delete(cron["cron_id"])


def test_subgraphs(deployment):
    assistants = deployment("open").client.assistants
    assert list(assistants.get_subgraphs("outer")) == ["middle"]
    assert list(assistants.get_subgraphs("outer", recurse=True))[:2] == ["middle", "middle|inner"]
    [inner] = assistants.get_subgraphs("outer", namespace="middle|inner").values()
    assert "messages" in inner["input_schema"]["properties"]
    with pytest.raises(NotFoundError, match="no subgraph"):
        assistants.get_subgraphs("outer", namespace="inner")


def test_they_are_limited_and_outlast_the_server(tmp_path):
    options = {"db": tmp_path / "treadle.db", "limits": Limits(assistants=1)}
    with serving(GRAPHS, **options) as server:
        server.client.assistants.create("mirror", assistant_id="guide", config=OSLO)
        assert server.http.post("/assistants", json={"graph_id": "chat"}).status_code == 429
        assert server.http.patch("/assistants/guide", json={"name": "Two"}).status_code == 429
    with serving(GRAPHS, **options) as server:
        assert server.client.runs.wait(None, "guide", input={})["seen"]["city"] == "Oslo"
