"""Who gets in, what they see, and how much they may send."""

import asyncio

import httpx
import pytest
from fastapi import FastAPI
from langgraph_sdk.errors import NotFoundError, RateLimitError

from tests.server.graphs import GRAPHS, Job, chat
from tests.support.server import Endpoint, running, serving
from treadle import START, CachePolicy, ConfigError, InMemoryCache, StateGraph, get_store, task
from treadle.server import Caller, Limits, create_app
from treadle.storage.savers import open_saver


def test_a_web_page_cannot_drive_the_server(api):
    for headers, status in [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": api.url}, 200),
        ({"Host": "rebound.test", "Origin": "http://rebound.test"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Host": "[oops"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        reply = api.http.post("/assistants/search", headers=headers)
        assert reply.status_code == status, headers
        assert "access-control-allow-origin" not in reply.headers
    policy = api.http.get("/").headers["content-security-policy"]
    assert "img-src 'self' data:;" in policy and "unsafe" not in policy


def test_a_token_guards_every_route_but_ok_and_the_static_files(tmp_path):
    options = {"token": "sesame", "cors_origins": ["https://app.test/"], "allowed_hosts": ["agents.test"]}
    app = create_app(GRAPHS, db=tmp_path / "db", **options)
    with running(app) as server:
        guarded = [(method, path) for path, methods in app.openapi()["paths"].items() for method in methods]
        guarded.remove(("get", "/ok"))
        assert len(guarded) > 30
        for method, path in guarded:
            reply = server.http.request(method, path, headers={"Authorization": "Bearer wrong"})
            assert reply.status_code == 401, path
        assert server.http.get("/ok").json() == {"ok": True}
        assert server.http.get("/", headers={"Host": "agents.test"}).status_code == 200
        for headers in ({"Authorization": "Bearer sesame"}, {"X-Api-Key": "sesame"}):
            assert server.http.get("/v1/models", headers=headers).status_code == 200
        preflight = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
        assert server.http.options("/threads", headers=preflight).headers["access-control-allow-origin"]


def test_without_a_token_other_machines_are_refused_however_it_is_hosted(tmp_path):
    app = create_app(GRAPHS, db=tmp_path / "db")

    async def status(peer):
        transport = httpx.ASGITransport(app, client=(peer, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return (await client.get("/v1/models")).status_code

    assert [asyncio.run(status(peer)) for peer in ("::ffff:127.0.0.1", "192.0.2.1")] == [200, 403]


@pytest.mark.parametrize("options", [{"token": ""}, {"cors_origins": ["*"]}])
def test_unsafe_settings_are_refused(tmp_path, options):
    with pytest.raises(ConfigError, match="token"):
        create_app(GRAPHS, db=tmp_path / "db", **options)


def test_owners_see_only_their_own(serve):
    with serve(auth=lambda request: request.headers.get("x-user")) as server:
        assert server.http.post("/threads").status_code == 401
        ada, bob = (Endpoint(server.url, {"X-User": name}) for name in ("ada", "bob"))
        with open_saver(server.db) as saver:
            chat.with_storage(saver).invoke({"messages": "private"}, {"thread_id": "outside"})
        thread, own = ada.new_thread(), bob.new_thread()
        run = ada.client.runs.create(thread, "memory", input={"name": "diary"})["run_id"]
        ada.client.runs.join(thread, run)

        for method, path in [
            *(("GET", path) for path in ("", "/state", "/history", "/runs")),
            *(("GET", f"/runs/{run}{path}") for path in ("", "/join", "/stream")),
            *(("POST", path) for path in ("/state", "/state/checkpoint", "/history", f"/runs/{run}/cancel")),
            *(("DELETE", path) for path in ("", f"/runs/{run}")),
            ("PATCH", ""),
        ]:
            assert bob.http.request(method, f"/threads/{thread}{path}").status_code == 404, path
        assert bob.http.get(f"/threads/{own}/runs/{run}").status_code == 404
        for taken in ("outside", thread):
            with pytest.raises(NotFoundError):
                bob.client.runs.create(taken, "memory", input={"name": "x"})
            assert bob.http.get(f"/inspector/threads/{taken}/timeline").status_code == 404
        assert [found["thread_id"] for found in bob.http.get("/inspector/threads").json()] == [own]
        assert (bob.client.threads.search(ids=[thread]), bob.client.threads.count()) == ([], 1)

        assert bob.client.store.search_items([])["items"] == []
        assert bob.client.runs.wait(own, "memory", input={"name": "list"})["log"] == ["list"]
        [item] = ada.client.store.search_items([])["items"]
        assert (item["namespace"], item["value"]) == (["notes"], {"owner": "ada"})


@pytest.mark.parametrize("cached", ["node", "task"])
def test_owners_share_no_cached_results(tmp_path, cached):
    policies, reads = {cached: CachePolicy()}, []

    @task(cache_policy=policies.get("task"))
    def notes():
        reads.append(1)
        return [item.key for item in get_store().search(("notes",))]

    builder = StateGraph(Job).add_edge(START, "recall")
    builder.add_node("recall", lambda state: {"log": notes().result()}, cache_policy=policies.get("node"))
    graphs = {"recall": builder.compile(cache=InMemoryCache())}
    with serving(graphs, db=tmp_path / "db", auth=lambda request: request.headers["x-user"]) as server:
        ada, bob = (Endpoint(server.url, {"X-User": name}).client for name in ("ada", "bob"))
        ada.store.put_item(["notes"], "diary", {})
        seen = [client.runs.wait(None, "recall", input={"name": "x"})["log"] for client in (ada, bob, ada)]
    assert (seen, len(reads)) == ([["diary"], [], ["diary"]], 2)


def test_a_router_knows_the_owner_when_the_state_is_edited(tmp_path):
    builder = StateGraph(Job).add_node("first", lambda state: {}).add_node("ada", lambda state: {})
    builder.add_edge(START, "first")
    builder.add_conditional_edges("first", lambda state, config: config["configurable"]["owner"], ["ada"])
    with serving(
        builder.compile(), db=tmp_path / "db", auth=lambda request: Caller("ada", ["steer"])
    ) as server:
        thread = server.new_thread()
        server.client.threads.update_state(thread, {"name": "x"}, as_node="first")
        assert server.client.threads.get_state(thread)["next"] == ["ada"]


def test_limits(serve, jobs):
    limits = Limits(
        body_bytes=5000, json_depth=8, queued_runs=3, queued_runs_per_thread=2, drain_seconds=0.05
    )
    with serve(limits=limits) as server:
        for content, status in [
            (b" " * 5001, 413),
            (iter([b" " * 3000] * 2), 413),
            (b'{"metadata":' + b'{"a":' * 7 + b"1" + b"}" * 8, 200),
            (b'{"metadata":' + b'{"a":' * 8 + b"1" + b"}" * 9, 422),
            (b"[" * 2000 + b"]" * 2000, 422),
            (b'{"metadata": {"a": NaN}}', 422),
            (b'{"thread_id": "a/b"}', 422),
            (b"\xff\xfe", 422),
            (b"[]", 422),
            (b"\xef\xbb\xbf{}\r\n", 200),
        ]:
            assert server.http.post("/threads", content=content).status_code == status, content
        assert server.http.get("/threads/a%00b").status_code == 422

        for thread, accepted in ((server.new_thread(), 2), (server.new_thread(), 1), (None, 0)):
            for _ in range(accepted):
                server.client.runs.create(thread, "job", input=jobs.input("a"))
            with pytest.raises(RateLimitError):
                server.client.runs.create(thread, "job", input=jobs.input("a"))


def test_what_is_not_covered_is_a_clear_404(api):
    with pytest.raises(NotFoundError, match="has no route POST"):
        api.client.http.post("/ui/chat", json={})
    assert api.http.get("/%2e%2e/app.py").status_code == 404


def test_a_fault_of_the_server_shows_nothing(tmp_path):
    async def broken(request):
        raise RuntimeError("sk-secret")

    with serving(GRAPHS, db=tmp_path / "db", auth=broken) as server:
        reply = server.http.post("/threads")
    assert (reply.status_code, reply.json()) == (500, {"detail": "The server failed. Its log says why."})
    assert reply.headers["x-content-type-options"] == "nosniff"


def test_a_failed_run_does_not_say_where_the_database_is(tmp_path):
    graph = StateGraph(Job).add_node("open", lambda state: open_saver(tmp_path)).add_edge(START, "open")
    with serving(graph.compile(), db=tmp_path / "db") as server:
        failure = server.client.runs.wait(None, "graph", input={}, raise_error=False)["__error__"]
    assert failure["message"] == "The server could not use its database. Its log says why."


def test_it_mounts_under_a_prefix(tmp_path):
    outer = FastAPI()
    outer.mount("/agents", create_app(GRAPHS, db=tmp_path / "db"))
    with running(outer, "/agents") as server:
        reply = server.http.post("/runs/stream", json={"assistant_id": "chat", "input": {"messages": "hi"}})
        assert "You said hi" in reply.text
        assert server.http.get(reply.headers["location"]).text.endswith(reply.text.partition("\n\n")[2])
        assert "error" in server.http.get("/v1/models/none").json()
        assert server.http.get("/").headers["content-type"].startswith("text/html")
