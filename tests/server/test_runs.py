"""Runs, through the real langgraph-sdk client."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph_sdk import get_client
from langgraph_sdk.errors import ConflictError, NotFoundError

from tests.support.server import eventually
from treadle.storage.savers import open_saver


def test_a_conversation_goes_on_in_langchain_shapes(api):
    thread = api.new_thread()
    api.client.runs.wait(thread, "chat", input={"messages": [{"type": "human", "content": "hi"}]})
    messages = api.client.runs.wait(thread, "chat", input={"messages": "weather"})["messages"]
    assert [message["type"] for message in messages] == ["human", "ai", "human", "ai", "tool", "ai"]
    [call], result = messages[3]["tool_calls"], messages[4]
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
    assert (result["tool_call_id"], result["status"], result["content"]) == (
        call["id"],
        "success",
        "rain in Oslo",
    )
    assert messages[5]["usage_metadata"]["total_tokens"] == 110


def test_the_async_client_streams(api):
    async def talk():
        async with get_client(url=api.url, api_key=None) as client:
            stream = client.runs.stream(None, "chat", input={"messages": "hi"}, version="v2")
            return [part async for part in stream]

    parts = asyncio.run(talk())
    assert [part["type"] for part in parts] == ["metadata", "values", "values"]
    assert parts[-1]["data"]["messages"][-1]["content"] == "You said hi"


def test_joining_an_old_run_gives_its_own_output(api):
    runs, thread = api.client.runs, api.new_thread()
    first = runs.create(thread, "job", input={"name": "a"}, metadata={"why": "test"})
    runs.wait(thread, "job", input={"name": "b"})
    assert runs.join(thread, first["run_id"])["log"] == ["a begun", "a done"]
    assert runs.get(thread, first["run_id"])["metadata"] == {"why": "test"}
    assert [run["status"] for run in runs.list(thread)] == ["success", "success"]
    assert runs.list(thread, offset=1, select=["run_id"]) == [{"run_id": first["run_id"]}]
    with open_saver(api.db) as saver:
        saver.prune(thread, keep_last=1)
    assert "pruned" in runs.join(thread, first["run_id"])["__error__"]["message"]
    runs.delete(thread, first["run_id"])
    with pytest.raises(NotFoundError):
        runs.get(thread, first["run_id"])


def test_enqueued_runs_go_one_at_a_time_in_order(api, jobs):
    runs, thread = api.client.runs, api.new_thread()
    created = [runs.create(thread, "job", input=jobs.input(name)) for name in "abc"]
    jobs.held("a")
    assert [run["status"] for run in runs.list(thread)] == ["pending", "pending", "running"]
    assert api.client.threads.get(thread)["status"] == "busy"
    jobs.release("c", "b", "a")
    runs.join(thread, created[-1]["run_id"])
    assert jobs.trace() == [f"{name} {step}" for name in "abc" for step in ("begin", "hold", "finish")]
    assert api.client.threads.get(thread)["status"] == "idle"


def test_of_simultaneous_rejecting_runs_one_is_accepted(api, jobs):
    body = {"assistant_id": "job", "input": jobs.input("a"), "multitask_strategy": "reject"}
    thread = api.new_thread()
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: api.http.post(f"/threads/{thread}/runs", json=body), range(6)))
    jobs.release("a")
    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 5


def test_an_interrupting_run_stops_those_before_it(api, jobs):
    runs, thread = api.client.runs, api.new_thread()
    for name in "ab":
        runs.create(thread, "job", input=jobs.input(name))
    jobs.held("a")
    jobs.release("c")
    output = runs.wait(thread, "job", input=jobs.input("c"), multitask_strategy="interrupt")
    assert output["log"] == ["a begun", "c begun", "c done"]
    assert [run["status"] for run in runs.list(thread)] == ["success", "interrupted", "interrupted"]


def test_a_cancelled_run_can_be_continued_and_a_cancelled_waiter_never_starts(api, jobs):
    runs, thread = api.client.runs, api.new_thread()
    first, second = (runs.create(thread, "job", input=jobs.input(name))["run_id"] for name in "ab")
    jobs.held("a")
    runs.cancel(thread, second, wait=True)
    assert [run["status"] for run in runs.list(thread)] == ["interrupted", "running"]
    runs.cancel(thread, first, wait=True)
    assert runs.get(thread, first)["status"] == "interrupted"
    jobs.release("a")
    assert runs.wait(thread, "job")["log"] == ["a begun", "a done"]
    assert jobs.trace() == ["a begin", "a hold", "a hold", "a finish"]


def test_the_next_run_waits_until_a_cancelled_sync_node_has_returned(api, jobs):
    runs, thread = api.client.runs, api.new_thread()
    first, second = (runs.create(thread, "stuck", input=jobs.input(name))["run_id"] for name in "ab")
    jobs.held("a")
    jobs.release("b")
    runs.cancel(thread, first, wait=True)
    time.sleep(0.3)
    assert [run["status"] for run in runs.list(thread)] == ["pending", "interrupted"]
    jobs.release("a")
    assert runs.join(thread, second)["log"] == ["b"]
    assert jobs.trace() == ["a hold", "a finish", "b hold", "b finish"]


def test_a_delayed_run_joins_the_line_when_it_is_due(api):
    runs, thread, began = api.client.runs, api.new_thread(), time.time()
    never = runs.create(thread, "job", input={"name": "never"}, after_seconds=3600)["run_id"]
    assert runs.wait(thread, "job", input={"name": "a"})["log"] == ["a begun", "a done"]
    assert runs.wait(thread, "job", input={"name": "b"}, after_seconds=1)["log"][2:] == ["b begun", "b done"]
    assert time.time() - began >= 1
    assert runs.get(thread, never)["status"] == "pending"
    runs.cancel(thread, never, wait=True)
    assert api.client.threads.get(thread)["status"] == "idle"


@pytest.mark.parametrize(("on_disconnect", "status"), [(None, "success"), ("cancel", "interrupted")])
def test_a_run_outlives_its_connection_unless_told_not_to(api, jobs, on_disconnect, status):
    runs, thread = api.client.runs, api.new_thread()
    stream = runs.stream(thread, "job", input=jobs.input("a"), on_disconnect=on_disconnect)
    run_id = next(stream).data["run_id"]
    jobs.held("a")
    stream.close()
    if on_disconnect is None:
        assert runs.get(thread, run_id)["status"] == "running"
        jobs.release("a")
    eventually(lambda: runs.get(thread, run_id)["status"] == status)


def test_questions_are_answered_in_turn(api):
    runs, thread = api.client.runs, api.new_thread()
    [first] = runs.wait(thread, "questions", input={})["__interrupt__"]
    with pytest.raises(ConflictError, match="waits at node 'ask'"):
        runs.create(thread, "counter", command={"resume": "to the wrong graph"})
    shown = api.client.threads.get(thread)
    assert (shown["status"], list(shown["interrupts"].values())) == ("interrupted", [[first]])
    [second] = runs.wait(thread, "questions", command={"resume": {first["id"]: False}})["__interrupt__"]
    assert second["response_schema"] == {"type": "string"}
    with pytest.raises(Exception, match=r"AnswerError.*does not fit"):
        runs.wait(thread, "questions", command={"resume": 5})
    assert runs.wait(thread, "questions", command={"resume": "two"})["log"] == [False, "two"]
    with pytest.raises(ConflictError, match="already answered"):
        runs.create(thread, "questions", command={"resume": "again"})


def test_a_queued_second_approval_does_not_answer_the_next_question(api):
    runs, thread = api.client.runs, api.new_thread()
    runs.wait(thread, "questions", input={})
    with open_saver(api.db) as saver:
        lease = saver.acquire(thread)
        _, second = (runs.create(thread, "questions", command={"resume": "yes"}) for _ in range(2))
        saver.release(lease, None)
    assert runs.join(thread, second["run_id"])["__error__"]["error"] == "AnswerError"
    assert [question["value"] for question in api.client.threads.get_state(thread)["interrupts"]] == [
        "second?"
    ]


def test_a_tool_waits_for_approval(api):
    runs, thread = api.client.runs, api.new_thread()
    assert runs.wait(thread, "nested", input={"messages": "refund"})["__interrupt__"]
    [task] = api.client.threads.get_state(thread, subgraphs=True)["tasks"]
    assert task["state"]["next"] == ["tools"]
    assert api.client.threads.get_state(thread, checkpoint=task["checkpoint"])["next"] == ["tools"]
    output = runs.wait(thread, "nested", command={"resume": True})
    assert output["messages"][-1]["content"] == "The tool said refunded Oslo"


def test_commands_gates_and_forks(api):
    runs, thread = api.client.runs, api.new_thread()
    assert runs.wait(thread, "job", input={"name": "a"}, interrupt_before=["finish"])["log"] == ["a begun"]
    gate = api.client.threads.get_state(thread)["checkpoint"]
    assert runs.wait(thread, "job", command={"update": [["name", "b"]]})["log"] == ["a begun", "b done"]
    sent = runs.wait(thread, "job", command={"goto": {"node": "finish", "input": {"name": "c"}}})
    assert sent["log"][-1] == "c done"
    fork = api.client.threads.update_state(thread, {"name": "d"}, checkpoint=gate)["checkpoint"]
    assert runs.wait(thread, "job", checkpoint_id=fork["checkpoint_id"])["log"] == ["a begun", "d done"]


@pytest.mark.parametrize(
    ("graph", "given", "kind"),
    [("chat", {"messages": "fail"}, "RuntimeError"), ("job", {"name": "exit"}, "SystemExit")],
)
def test_a_failure_ends_only_its_run_and_shows_no_traceback(api, graph, given, kind):
    thread = api.new_thread()
    *_, last = api.client.runs.stream(thread, graph, input=given)
    assert (last.event, last.data["error"], set(last.data)) == ("error", kind, {"error", "message"})
    assert "Traceback" not in last.data["message"]
    assert api.client.runs.list(thread)[0]["status"] == "error"
    assert api.client.runs.wait(thread, "plain", input={"messages": "hi"})


def test_a_stateless_run_leaves_no_thread_unless_it_is_kept_or_paused(api):
    runs = api.client.runs
    run = runs.create(None, "job", input={"name": "a"})
    assert runs.join(run["thread_id"], run["run_id"])["log"] == ["a begun", "a done"]
    with pytest.raises(NotFoundError):
        api.client.threads.get(run["thread_id"])
    with open_saver(api.db) as saver:
        eventually(lambda: saver.get_thread(run["thread_id"]) is None)
    for graph, completion, status in (("job", "keep", "idle"), ("questions", None, "interrupted")):
        made = []
        runs.wait(None, graph, input={"name": "a"}, on_completion=completion, on_run_created=made.append)
        assert api.client.threads.get(made[0]["thread_id"])["status"] == status


def test_a_missing_thread_is_made_only_on_request(api):
    with pytest.raises(NotFoundError):
        api.client.runs.create("brand new ø", "job", input={"name": "a"})
    assert api.client.runs.wait("brand new ø", "job", input={"name": "a"}, if_not_exists="create")["log"]


@pytest.mark.parametrize("model", ["loud", {"chat": "loud"}])
def test_an_allowed_model_can_be_chosen(api, model):
    output = api.client.runs.wait(
        None, "chat", input={"messages": "hi"}, config={"configurable": {"model": model}}
    )
    assert output["messages"][-1]["content"] == "HI"


def test_bad_requests_are_refused_before_anything_is_stored(api):
    thread, hi = api.new_thread(), {"messages": "hi"}

    def configured(**configurable):
        return {"input": hi, "config": {"configurable": configurable}}

    for body, status, words in [
        ({"assistant_id": "chta", "input": hi}, 404, "Did you mean 'chat'"),
        ({}, 422, "nothing to continue"),
        ({"inputs": hi}, 422, "Did you mean 'input'"),
        ({"input": [1]}, 422, "an object"),
        ({"input": {"messages": [{"role": "wizard", "content": ""}]}}, 422, "not a message role"),
        ({"assistant_id": "counter", "input": {"count": "many"}}, 422, "count"),
        ({"input": hi, "command": {"resume": 1}}, 422, "not both"),
        ({"command": {"resume": 1}}, 409, "not paused"),
        ({"command": {"goto": "tols"}}, 422, "'tools'"),
        ({"input": hi, "checkpoint_id": "nowhere"}, 422, "no checkpoint"),
        ({"input": hi, "interrupt_before": ["nowhere"]}, 422, "nowhere"),
        ({"input": hi, "after_seconds": -1}, 422, "after_seconds"),
        ({"input": hi, "stream_mode": "evens"}, 422, "stream_mode"),
        ({"input": hi, "multitask_strategy": "undo"}, 422, "'enqueue'"),
        ({"input": hi, "webhook": f"{api.url}/ok"}, 422, "'webhook' is not supported"),
        ({"input": hi, "config": {"recursion_limit": 10**6}}, 422, "at most"),
        ({"input": hi, "config": {"model": "openai:dear"}}, 422, "not supported"),
        ({"input": hi, "context": {"model": "openai:dear"}}, 422, "not allowed"),
        (configured(model="openai:dear"), 422, "Choose from: 'loud'"),
        (configured(model={"chat": {"model": "loud"}}), 422, "not allowed"),
        (configured(base_url=api.url), 422, "may not set"),
        (configured(settings=[{"OPENAI_API_KEY": "sk-secret"}]), 422, "may not set"),
        *(
            (configured(**{key: "x"}), 422, "may not set")
            for key in ("idempotency_key", "thread_id", "owner")
        ),
    ]:
        reply = api.http.post(f"/threads/{thread}/runs", json={"assistant_id": "chat", **body})
        assert (reply.status_code, words in reply.json()["detail"]) == (status, True), (body, reply.text)
        assert "sk-secret" not in reply.text
    assert api.client.runs.list(thread) == []
