"""Searching the text of conversations."""

from pathlib import Path
from typing import TypedDict

import pytest

from tests.server import test_old_databases as old
from tests.server.graphs import GRAPHS
from tests.server.test_retention import stored
from tests.support.server import Endpoint, eventually, serving
from treadle import MessagesState, StateGraph, open_saver
from treadle.server.service import search
from treadle.server.service.tables import passages


class Answer(TypedDict):
    answer: str


class Private(MessagesState, Answer):
    pass


def think(state):
    return {"messages": [("assistant", "a private thought")], "answer": "an open answer 4711"}


SERVED = {
    **GRAPHS,
    "private": StateGraph(Private, output_schema=Answer).add_node(think).add_entry("think").compile(),
}


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    return tmp_path / "db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def brisk_tidying(monkeypatch):
    monkeypatch.setattr("treadle.server.service.service._PURGE_SECONDS", 0.2)


def found(endpoint, text, **params):
    rows = endpoint.http.get("/inspector/threads", params={"q": text, **params}).raise_for_status().json()
    return [row["thread_id"] for row in rows]


def say(endpoint, thread, text, graph="plain"):
    endpoint.client.runs.wait(thread, graph, input={"messages": text}, if_not_exists="create")


def test_any_part_of_any_message_is_found_until_it_is_removed(db, monkeypatch):
    with serving(SERVED, db=db) as server:
        # The number lies across the end of the message's first passage.
        say(server, "long", "word " * 399 + 'INV-2024/0042 for "Straße"\n 請求書 ' + "word " * 500)
        say(server, "other", "refund", graph="chat")
        say(server, "long", "Thanks.")
        for many_matches in (2000, 1):
            monkeypatch.setattr(passages, "_MANY_MATCHES", many_matches)
            for text in ("inv-2024/0042", "4/004", 'for "STRASSE" 請', "請求", "thanks", "LONG"):
                assert found(server, text) == ["long"], text
            assert (found(server, "oslo"), found(server, "0043")) == (["other"], [])
            assert found(server, "r", status="interrupted") == ["other"]
        [row] = server.http.get("/inspector/threads", params={"q": "0042"}).json()
        assert "inv-2024/0042" in row["preview"]
        server.client.threads.update_state("long", {"messages": {"__overwrite__": ["Gone."]}})
        assert (found(server, "0042"), found(server, "gone")) == ([], ["long"])


def test_an_owner_finds_only_what_that_owner_may_read(db):
    with serving(SERVED, db=db, auth=lambda request: request.headers["x-owner"]) as server:
        ada, bob = (Endpoint(server.url, {"X-Owner": owner}) for owner in ("ada", "bob"))
        with ada.http, bob.http:
            say(ada, "hers", "hello", graph="private")
            say(bob, "his", "about 4711")
            assert (found(ada, "4711"), found(bob, "4711")) == (["hers"], ["his"])
            assert found(ada, "private thought") == found(ada, "hello") == found(ada, "ada") == []


def test_a_deleted_thread_leaves_nothing_in_the_index(db, brisk_tidying):
    with serving(SERVED, db=db) as server:
        say(server, "kept", "hello")
        for thread in ("by the server", "by a program"):
            say(server, thread, "hello " * 50 + "ǆǉǌ")
        assert len(found(server, "ǆǉǌ")) == 2
        server.client.threads.delete("by the server")
        with open_saver(db) as saver:
            saver.delete_thread("by a program")
        assert (found(server, "ǆǉǌ"), found(server, "hello")) == ([], ["kept"])
        if isinstance(db, Path):  # The word is one trigram, which the index stores after what it shares.
            eventually(lambda: "ǉǌ".encode() not in stored(db))
        else:
            assert "ǆǉǌ".encode() not in stored(db)


def test_a_search_does_not_wait_for_a_backlog_and_says_so(tmp_path, monkeypatch, brisk_tidying):
    monkeypatch.setattr(search, "_BEFORE_A_SEARCH", 0)
    monkeypatch.setattr(search, "_IN_THE_BACKGROUND", 0)
    with open_saver(tmp_path / "db") as saver:
        GRAPHS["plain"].with_storage(saver, name="plain").invoke(
            {"messages": "x " * 200 + "needle"}, {"thread_id": "t"}
        )
    with serving(SERVED, db=tmp_path / "db") as server:
        reply = server.http.get("/inspector/threads", params={"q": "needle"})
        assert (reply.json(), reply.headers["X-Unindexed"]) == ([], "1")
        monkeypatch.setattr(search, "_IN_THE_BACKGROUND", 16)
        eventually(lambda: found(server, "needle") == ["t"])


@pytest.mark.parametrize("fixture", sorted(old.FIXTURES.glob("server-1.*")), ids=lambda path: path.name)
def test_the_threads_of_a_released_server_are_indexed(fixture, request):
    with old.owners(old.copy_of(fixture, request)) as (one, two):
        # These words are in neither the first message nor the last.
        asked = {"q": "heard: hello"}
        assert [row["thread_id"] for row in one.http.get("/inspector/threads", params=asked)] == ["chat"]
        assert two.http.get("/inspector/threads", params=asked) == []
