"""Headless Chromium, and real servers for it to open."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.fleet import working
from tests.support.inspector import Scene
from tests.support.server import serving

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
expect.set_options(timeout=20_000)


# Playwright holds this thread's event loop while it is open, so it must not outlive the package.
@pytest.fixture(scope="package")
def browser():
    # The headless shell is the same engine without a window's furniture, and takes half the time.
    names = ("chromium-headless-shell", "chromium", "chromium-browser")
    chromium = next(filter(None, map(shutil.which, names)), None)
    if chromium is None:
        give_up = pytest.fail if os.environ.get("TREADLE_REQUIRE_SERVICES") == "1" else pytest.skip
        give_up("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--disable-gpu"])


@pytest.fixture(scope="package")
def tab(browser):
    return browser.new_page(reduced_motion="reduce")


@pytest.fixture(scope="package")
def scene(tmp_path_factory):
    return Scene(tmp_path_factory.mktemp("workspace"))


@pytest.fixture(scope="package")
def alone(scene, tmp_path_factory):
    db = tmp_path_factory.mktemp("inspector") / "threads.db"
    with serving(scene.graphs, db=db, models=scene.models) as server:
        yield server


@pytest.fixture(scope="package")
def with_a_worker(scene, postgres):
    db = postgres.create_database()
    with (
        serving(scene.graphs, db=db, models=scene.models, queue=True) as server,
        working(scene.graphs, db, scene.models),
    ):
        yield server


@pytest.fixture
def server(request):
    return request.getfixturevalue(getattr(request, "param", "alone"))


@pytest.fixture(scope="package")
def on_postgres(scene, postgres):
    with serving(scene.graphs, db=postgres.create_database(), models=scene.models) as server:
        yield server


@pytest.fixture(autouse=True)
def clean_slate(scene, server):
    scene.gate.clear()
    scene.paid.clear()
    yield
    scene.gate.set()
    for thread in server.client.threads.search(limit=100):
        server.client.threads.delete(thread["thread_id"])


@pytest.fixture
def page(tab, server):
    """The inspector, open. A script error or a breach of the content policy fails the test."""
    faults = []

    def logged(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    def raised(error):
        faults.append(error.stack)

    tab.on("console", logged)
    tab.on("pageerror", raised)
    tab.set_viewport_size({"width": 1300, "height": 800})
    tab.goto(server.url)
    yield tab
    tab.evaluate("localStorage.clear(), sessionStorage.clear()")
    tab.goto("about:blank")
    tab.remove_listener("console", logged)
    tab.remove_listener("pageerror", raised)
    assert faults == []
