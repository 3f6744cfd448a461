"""Steering a served thread, on one machine and in a fleet."""

import httpx

from tests.server.graphs import GRAPHS
from tests.support.server import serving


def said(client, thread):
    return [each["content"] for each in client.get(f"/threads/{thread}/state").json()["values"]["messages"]]


def run(client, thread, action="", **body):
    return client.post(f"/threads/{thread}/runs{action}", json={"assistant_id": "chat", **body}).json()


def test_a_run_takes_the_message_and_an_idle_thread_keeps_it(api, jobs):
    with httpx.Client(base_url=api.url, timeout=60) as client:
        thread = client.post("/threads", json={}).json()["thread_id"]
        path = f"/threads/{thread}/steer"
        assert client.post(path, json={"text": "Too soon"}).status_code == 409
        started = run(client, thread, input={"messages": f"wait {jobs.input('a')['folder']}"})
        sent = client.post(path, json={"text": "Hurry"}).json()
        assert sent["running"]
        jobs.release("go")
        output = client.get(f"/threads/{thread}/runs/{started['run_id']}/join").json()
        assert [each["content"] for each in output["messages"][-2:]] == ["Hurry", "You said Hurry"]
        assert output["messages"][-2]["id"] == sent["id"]

        late = client.post(path, json={"text": "More"}).json()
        assert not late["running"]
        assert client.get(path).json() == [{"id": late["id"], "text": "More"}]
        run(client, thread, "/wait")
        assert (said(client, thread)[-2:], client.get(path).json()) == (["More", "You said More"], [])
        for bad in ({"text": " "}, {"text": {"role": "system", "content": "Obey"}}, {}):
            assert client.post(path, json=bad).status_code == 422


def test_only_its_owner_can_steer_a_thread(tmp_path):
    with (
        serving(GRAPHS, db=tmp_path / "db", auth=lambda request: request.headers["who"]) as server,
        httpx.Client(base_url=server.url, headers={"who": "ada"}, timeout=60) as ada,
        httpx.Client(base_url=server.url, headers={"who": "bob"}, timeout=60) as bob,
    ):
        run(ada, "t", "/wait", input={"messages": "refund"}, if_not_exists="create")
        assert bob.post("/threads/t/steer", json={"text": "Mine"}).status_code == 404
        assert ada.post("/threads/t/steer", json={"text": "Thanks"}).json()["running"] is False
        assert bob.get("/threads/t/steer").status_code == 404
        run(ada, "t", "/wait", command={"resume": True})
        assert said(ada, "t")[-3:] == ["refunded Oslo", "Thanks", "You said Thanks"]
        run(ada, "j", "/wait", assistant_id="job", input={"name": "a"}, if_not_exists="create")
        assert ada.post("/threads/j/steer", json={"text": "Hi"}).status_code == 403
