"""Crons, through the real langgraph-sdk client."""

from datetime import UTC, datetime, timedelta, timezone

import pytest
from langgraph_sdk.errors import NotFoundError, RateLimitError, UnprocessableEntityError

from tests.server.graphs import GRAPHS
from tests.support.server import Endpoint, eventually, serving
from treadle.server import Limits

EACH_SECOND = "* * * * * *"
FULL = {"note": "x" * 16_370}
"""Metadata that has no room left for the id of its cron."""
SCHEDULES = "SELECT schedule_name FROM treadle_queue.workflow_schedules"


def test_each_tick_starts_one_run_until_the_cron_or_its_thread_is_gone(fleet, servers, sql):
    client, thread = servers[0].client, servers[0].new_thread()
    threaded = client.crons.create_for_thread(
        thread, "job", schedule=EACH_SECOND, input={"name": "t"}, metadata=FULL
    )
    kept = client.crons.create("job", schedule=EACH_SECOND, input={"name": "k"}, on_run_completed="keep")
    fleet.workers(2)
    eventually(lambda: len(client.runs.list(thread, status="success")) >= 2)
    runs = client.runs.list(thread, limit=100)
    assert {run["metadata"]["cron_id"] for run in runs} == {threaded["cron_id"]}
    since = datetime.now(UTC) - datetime.fromisoformat(threaded["created_at"])
    assert len(runs) <= since.total_seconds() + 1
    eventually(
        lambda: {"name": "k", "log": ["k begun", "k done"]} in [t["values"] for t in client.threads.search()]
    )

    servers[1].client.crons.delete(kept["cron_id"])
    client.threads.delete(thread)
    assert client.crons.search() == []
    eventually(lambda: not sql(SCHEDULES))


def test_crons_are_listed_changed_and_checked(servers, sql):
    options = {"auth": lambda request: request.headers.get("x-user"), "limits": Limits(crons=2)}
    with serving(GRAPHS, db=servers[0].db, queue=True, **options) as server:
        ada, bob = (Endpoint(server.url, {"X-User": name}).client for name in ("ada", "bob"))
        crons, given, thread = ada.crons, {"name": "a"}, ada.threads.create()["thread_id"]
        for bad, words in [
            ({"schedule": "often"}, "no cron expression"),
            ({"schedule": "0 0 31 2 *"}, "never comes"),
            ({"timezone": "Mars/Olympus"}, "no time zone"),
            ({"timezone": "../zone"}, "no time zone"),
            ({"end_time": datetime.max.replace(tzinfo=timezone(timedelta(hours=-5)))}, "out of range"),
            ({"input": None}, "Give it an input"),
            ({"config": {"configurable": {"model": "openai:dear"}}}, "not allowed"),
        ]:
            with pytest.raises(UnprocessableEntityError, match=words):
                crons.create("job", **{"schedule": "0 0 * * *", "input": given, **bad})

        daily = crons.create(
            "job", schedule="30 9 * * *", timezone="Asia/Tokyo", input=given, metadata={"n": 1}
        )
        yearly = crons.create_for_thread(thread, "job", schedule="0 0 1 1 *", input=given, enabled=False)
        assert daily["next_run_date"][11:16] == "00:30" and yearly["next_run_date"] is None
        assert (daily["payload"]["input"], daily["user_id"]) == (given, "ada")
        assert sql(SCHEDULES) == [(daily["cron_id"],)]
        assert crons.search(sort_by="created_at", sort_order="asc") == [daily, yearly]
        assert crons.search(metadata={"n": 1}, select=["cron_id"]) == [{"cron_id": daily["cron_id"]}]
        assert crons.search(enabled=False) == crons.search(thread_id=thread) == [yearly]
        assert (crons.count(), crons.count(assistant_id="chat"), bob.crons.count()) == (2, 0, 0)
        with pytest.raises(RateLimitError):
            crons.create("job", schedule="0 0 * * *", input=given)
        for call in (
            lambda: bob.crons.delete(daily["cron_id"]),
            lambda: bob.crons.update(daily["cron_id"], enabled=False),
            lambda: bob.crons.create_for_thread(thread, "job", schedule="0 0 * * *", input=given),
        ):
            with pytest.raises(NotFoundError):
                call()

        ended = crons.update(daily["cron_id"], end_time=datetime.now(UTC) - timedelta(1))
        assert (ended["next_run_date"], sql(SCHEDULES)) == (None, [])
        revived = crons.update(daily["cron_id"], end_time=None, schedule="0 9 * * *", input={"name": "b"})
        assert (revived["next_run_date"][11:16], revived["payload"]["input"]) == ("00:00", {"name": "b"})
        for cron in (daily, yearly):
            crons.delete(cron["cron_id"])
        assert (crons.search(), sql(SCHEDULES)) == ([], [])


def test_without_the_queue_the_answer_says_what_crons_need(tmp_path):
    with (
        serving(GRAPHS, db=tmp_path / "db") as server,
        pytest.raises(UnprocessableEntityError, match="--queue"),
    ):
        server.client.crons.create("job", schedule=EACH_SECOND, input={"name": "a"})
