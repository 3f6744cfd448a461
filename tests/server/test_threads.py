"""Threads, assistants and the store, and the routes that the inspector adds."""

from uuid import uuid4

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from tests.server.graphs import chat, memory, questions
from tests.support.server import serving
from treadle import InMemorySaver, InMemoryStore
from treadle.storage.savers import open_saver


def ids(threads):
    return [thread["thread_id"] for thread in threads]


def test_a_thread_is_created_patched_and_deleted(api, jobs):
    threads, name = api.client.threads, str(uuid4())
    made = threads.create(thread_id=name, metadata={"a": 1})
    assert (made["status"], made["values"], threads.get_history(name)) == ("idle", None, [])
    assert threads.get_state(name)["values"] == {}
    with pytest.raises(ConflictError):
        threads.create(thread_id=name)
    assert threads.create(thread_id=name, if_exists="do_nothing") == made
    assert threads.update(name, metadata={"b": "\0"})["metadata"] == {"a": 1, "b": "\0"}
    api.client.runs.create(name, "job", input=jobs.input("a"))
    jobs.held("a")
    with pytest.raises(ConflictError):
        threads.update_state(name, {"name": "b"})
    threads.delete(name)
    with pytest.raises(NotFoundError):
        threads.get(name)
    assert threads.create(thread_id=name)["values"] is None
    assert api.client.runs.list(name) == []


def test_search(api, jobs):
    threads, mine = api.client.threads, {"test": str(uuid4())}
    made = {}
    for status, graph, given in [
        ("idle", "chat", {"messages": "hi"}),
        ("error", "chat", {"messages": "fail"}),
        ("interrupted", "questions", {}),
    ]:
        made[status] = api.new_thread(metadata={**mine, "about": {"status": status, "n": 1}})
        api.client.runs.wait(made[status], graph, input=given, raise_error=False)
    made["busy"] = api.new_thread(metadata=mine)
    api.client.runs.create(made["busy"], "job", input=jobs.input("a"))
    for status, thread in made.items():
        assert ids(threads.search(metadata=mine, status=status)) == [thread]
    jobs.release("a")
    assert ids(threads.search(metadata=mine, limit=2, offset=1)) == [made["interrupted"], made["error"]]
    assert ids(threads.search(metadata=mine, sort_by="created_at", sort_order="asc")) == list(made.values())
    assert ids(threads.search(metadata={**mine, "about": {"status": "error"}})) == [made["error"]]
    assert threads.count(metadata={**mine, "graph_id": "chat"}) == 2
    assert threads.count(metadata={**mine, "about": {"n": "1"}}) == 0
    assert threads.search(ids=[made["idle"]], select=["status"]) == [{"status": "idle"}]


def test_history_and_edits(api):
    threads, thread = api.client.threads, api.new_thread()
    messages = api.client.runs.wait(thread, "chat", input={"messages": "weather"})["messages"]
    history = threads.get_history(thread)
    assert [state["next"] for state in history] == [[], ["model"], ["tools"], ["model"], ["__start__"]]
    assert history[0]["parent_checkpoint"] == history[1]["checkpoint"]
    for before in (history[1]["checkpoint"], history[1]["checkpoint"]["checkpoint_id"]):
        assert threads.get_history(thread, before=before, limit=2) == history[2:4]
    assert threads.get_history(thread, metadata={"source": "input"}) == history[-1:]
    assert threads.get_state(thread, checkpoint_id=history[2]["checkpoint"]["checkpoint_id"]) == history[2]
    assert threads.get_state(thread, select=["next"]) == {"next": []}

    messages[-1]["content"] = "edited"
    threads.update_state(thread, {"messages": messages})
    assert threads.get_state(thread)["values"]["messages"] == messages
    with pytest.raises(UnprocessableEntityError, match="Did you mean 'messages'"):
        threads.update_state(thread, {"mesages": []})


def test_a_new_thread_can_be_edited_once_it_has_a_graph(api):
    with pytest.raises(UnprocessableEntityError, match="graph_id"):
        api.client.threads.update_state(api.new_thread(), {"name": "a"})
    thread = api.new_thread(graph_id="job")
    api.client.threads.update_state(thread, {"name": "a"}, as_node="hold")
    assert api.client.runs.wait(thread, "job")["log"] == ["a done"]


def test_threads_made_outside_show_and_follow_outside_changes(api):
    name = str(uuid4())
    config = {"configurable": {"thread_id": name}}

    def listed(**params):
        rows = api.http.get("/inspector/threads", params=params).json()
        found = ids(api.http.get("/inspector/threads", params={"q": name, **params}).json())
        return [row for row in rows if row["thread_id"] in found]

    assert listed() == []
    with open_saver(api.db) as saver:
        outside = chat.with_storage(saver, name="not served here")
        outside.invoke({"messages": "First  words\n" + "x" * 500}, config)
        [row] = listed()
        assert (row["graph"], row["title"][:13], len(row["title"])) == (
            "not served here",
            "First words x",
            80,
        )
        assert api.client.threads.get_history(name)[0]["values"]["messages"][0]["type"] == "human"
        assert len(api.http.get(f"/inspector/threads/{name}/timeline").json()) == 2
        outside.invoke({"messages": "refund"}, config)
        assert [len(row["interrupts"]) for row in listed(status="interrupted")] == [1]
        api.client.runs.wait(name, "chat", command={"resume": True})
        assert listed()[0]["preview"] == "The tool said refunded Oslo"
        saver.delete_thread(name)
    assert listed() == []


def test_a_graph_keeps_its_own_saver_and_store(serve):
    saver, store = InMemorySaver(), InMemoryStore()
    with serve({"own": memory.with_storage(saver, store), "other": questions}) as server:
        thread = server.new_thread()
        server.client.runs.wait(thread, "own", input={"name": "a"})
        assert saver.get_thread(thread) and store.get(("notes",), "a")
        assert server.client.store.get_item(["notes"], "a")["key"] == "a"
        assert server.client.threads.search()[0]["values"]["log"] == ["a"]
        with pytest.raises(ConflictError, match="elsewhere"):
            server.client.runs.create(thread, "other", input={})


def test_text_search_takes_wildcards_literally(api):
    mark, thread = uuid4().hex, api.new_thread()
    api.client.runs.wait(thread, "chat", input={"messages": f"{mark} ÆØ 100% \0"})
    for text, found in (
        (f"{mark} æø 100%", [thread]),
        (f"{mark}%100", []),
        (f"{mark}_", []),
        ("' OR 1=1 --", []),
    ):
        assert ids(api.http.get("/inspector/threads", params={"q": text}).json()) == found


def test_timeline(api):
    thread = api.new_thread()

    def timeline(**params):
        return api.http.get(f"/inspector/threads/{thread}/timeline", params=params).json()

    api.client.runs.wait(thread, "nested", input={"messages": "refund"})
    [pending] = timeline()[0]["pending"]
    assert (pending["node"], len(pending["interrupts"])) == ("inner", 1)
    api.client.runs.wait(thread, "nested", command={"resume": True})
    assert timeline()[0]["usage"] == {"input_tokens": 200, "output_tokens": 20, "cost_usd": None}
    answered, refunded, asked, *_ = inner = timeline(checkpoint_ns=pending["calls"][0])
    assert answered["ran"][0]["update"]["messages"][0]["content"] == "The tool said refunded Oslo"
    assert answered["usage"]["cost_usd"] == pytest.approx(0.00035)
    assert (answered["model"], answered["parent_id"]) == ("openai:gpt-4o", refunded["checkpoint_id"])
    assert asked["duration_ms"] > 0 and refunded["duration_ms"] is None
    assert (
        timeline(checkpoint_ns=pending["calls"][0], before=answered["checkpoint_id"], limit=2) == inner[1:3]
    )

    api.client.threads.update_state(thread, {"messages": "a note"})
    assert [message["content"] for message in timeline()[0]["ran"][0]["update"]["messages"]] == ["a note"]
    api.client.runs.wait(thread, "nested", input={"messages": "fail"}, raise_error=False)
    assert "the model is down" in timeline()[0]["pending"][0]["error"]


def test_the_timeline_counts_model_calls_inside_tools_once(api):
    thread = api.new_thread()
    for _ in range(2):
        api.client.runs.wait(thread, "chat", input={"messages": "weather"})
    steps = api.http.get(f"/inspector/threads/{thread}/timeline").json()
    counted = [(step["ran"][0]["node"], step["usage"]["input_tokens"]) for step in steps if step["usage"]]
    assert counted == [("model", 100), ("tools", 100), ("model", 100)] * 2


def test_assistants(api):
    assistants = api.client.assistants
    page = assistants.search(limit=2, response_format="object")
    assert ([found["assistant_id"] for found in page["assistants"]], page["next"]) == (["chat", "job"], "2")
    assert assistants.search(graph_id="job") == [assistants.get("job")]
    assert assistants.count(name="O") == 4
    assert "inner:tools" in [node["id"] for node in assistants.get_graph("nested", xray=True)["nodes"]]
    assert "inner" in [node["id"] for node in assistants.get_graph("nested")["nodes"]]
    assert assistants.get_schemas("job")["input_schema"]["properties"]["log"]["type"] == "array"
    assert assistants.get_schemas("counter")["state_schema"]["required"] == ["count"]
    assert "messages" in assistants.get_schemas("chat")["output_schema"]["properties"]
    info = api.http.get("/inspector/info").json()
    assert info["models"] == ["loud"]
    assert {"name": "counter", "has_messages": False} in info["graphs"]
    form = api.http.get("/inspector/graph", params={"name": "counter"}).json()["input"]
    assert form["value"] == {"count": 0, "size": 1}


def test_store(api):
    store, home = api.client.store, uuid4().hex
    store.put_item([home, "a"], "tea", {"text": "likes green tea", "n": 1})
    store.put_item([home, "b"], "cat", {"text": "has a cat", "n": 2})
    assert store.get_item([home, "a"], "tea")["value"]["n"] == 1
    assert [item["key"] for item in store.search_items([home], query="cats")["items"]] == ["cat"]
    assert [item["key"] for item in store.search_items([home], filter={"n": {"$lt": 2}})["items"]] == ["tea"]
    assert store.list_namespaces(prefix=[home])["namespaces"] == [[home, "a"], [home, "b"]]
    store.delete_item([home, "a"], "tea")
    with pytest.raises(NotFoundError):
        store.get_item([home, "a"], "tea")
    with pytest.raises(UnprocessableEntityError, match="namespace"):
        store.put_item([], "key", {})


@pytest.mark.parametrize("name", [None, "own", "served under another"])
def test_earlier_threads_go_on_when_a_graphs_own_saver_is_on_the_servers_database(tmp_path, name):
    with open_saver(tmp_path / "db") as saver:
        own = chat.with_storage(saver, name=name)
        own.invoke({"messages": "before"}, {"thread_id": "old"})
        with serving({"own": own}, db=tmp_path / "db") as server:
            assert server.client.threads.get("old")["metadata"]["graph_id"] == "own"
            assert len(server.client.runs.wait("old", "own", input={"messages": "after"})["messages"]) == 4
