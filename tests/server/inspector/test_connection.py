"""Outages, restarts and owners."""

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from tests.support.browsing import (
    chat,
    draft,
    press,
    say,
    settles,
    start,
    visit,
)
from tests.support.ports import reserved_port
from tests.support.server import running
from treadle.server import create_app


@pytest.fixture
def port():
    with reserved_port() as reserved:
        yield reserved


def test_a_thread_opened_in_an_outage_loads_afterwards_and_old_graphs_go(page, scene, tmp_path, port):
    page.set_viewport_size({"width": 700, "height": 700})
    graphs = {name: scene.graphs[name] for name in ("clerk", "team", "sums")}
    with running(create_app(graphs, db=tmp_path / "db"), port=port) as server:
        thread = start(server, "team", "before")
        page.goto(server.url)
        expect(page.locator("#graph-name option")).to_have_text(list(graphs))
    visit(page, thread)
    expect(page.get_by_text("Server unreachable")).to_be_in_viewport()
    draft(page).fill("after")
    page.keyboard.press("Enter")
    del graphs["sums"]
    with running(create_app(graphs, db=tmp_path / "db"), port=port) as server:
        settles(page, "Idle", "heard:before")
        expect(page.locator("#graph-name option")).to_have_text(["clerk", "team"])
        expect(page.get_by_text("Server unreachable")).to_be_hidden()
        press(page, "Send")
        settles(page, "Idle", "The clerk says: parrot heard:after")


def test_one_owner_sees_nothing_of_the_last_under_a_prefix(page, scene, tmp_path):
    owners = {"Bearer ada": "ada", "Bearer bob": "bob"}

    def sign_in(token, prompt):
        expect(page.get_by_text(prompt)).to_be_visible()
        page.keyboard.press("Escape")
        page.keyboard.type(token)
        page.keyboard.press("Enter")

    outer = FastAPI()
    app = create_app(
        scene.graphs, db=tmp_path / "db", auth=lambda it: owners.get(it.headers.get("authorization"))
    )
    outer.mount("/agents", app)
    with running(outer, "/agents") as server:
        page.goto(server.url)
        sign_in("wrong", "until you close this tab")
        sign_in("ada", "refused that token")
        say(page, "my secret")
        settles(page, "Idle", "heard:my secret")
        draft(page).fill("another secret")
        del owners["Bearer ada"]
        sign_in("bob", "refused that token")
        expect(chat(page)).to_contain_text("no such thread")
        assert "secret" not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")
        press(page, "Sign out")
        expect(page.get_by_text("until you close this tab")).to_be_visible()
