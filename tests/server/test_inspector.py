"""The inspector in headless Chromium, against a real server."""

import json
import os
import random
import re
import shutil
from itertools import combinations

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from tests.support.fleet import working
from tests.support.inspector import Scene
from tests.support.server import running, serving
from treadle.server import create_app

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
expect.set_options(timeout=20_000)


# Playwright holds this thread's event loop while it is open, so it must not outlive the module.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        give_up = pytest.fail if os.environ.get("TREADLE_REQUIRE_SERVICES") == "1" else pytest.skip
        give_up("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--disable-gpu"])


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(reduced_motion="reduce")


@pytest.fixture(scope="module")
def scene():
    return Scene()


@pytest.fixture(scope="module")
def alone(scene, tmp_path_factory):
    db = tmp_path_factory.mktemp("inspector") / "threads.db"
    with serving(scene.graphs, db=db, models=scene.models) as server:
        yield server


@pytest.fixture(scope="module")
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


also_with_a_worker = pytest.mark.parametrize("server", ["alone", "with_a_worker"], indirect=True)


@pytest.fixture(autouse=True)
def clean_slate(scene, server):
    scene.gate.clear()
    scene.paid.clear()
    yield
    scene.gate.set()
    for thread in server.client.threads.search():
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
    tab.evaluate("localStorage.clear()")
    tab.remove_listener("console", logged)
    tab.remove_listener("pageerror", raised)
    assert faults == []


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def say(page, text, graph=None):
    if graph:
        page.get_by_role("combobox", name="Graph").select_option(graph)
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def run_sums(page, text):
    page.get_by_role("combobox", name="Graph").select_option("sums")
    page.get_by_label("Input as JSON").fill(text)
    press(page, "Run")


def chat(page):
    return page.get_by_role("region", name="Conversation")


def settles(page, status, text):
    expect(chat(page)).to_contain_text(text)
    expect(page.locator("#status")).to_have_text(status)


def open_step(within, title):
    step = within.locator(f"details.step:has(> summary > strong:text-is('{title}'))").first
    step.locator("summary").first.click()
    return step


def node(page, id):
    return page.locator(f'[data-node="{id}"]')


@also_with_a_worker
def test_a_reply_streams_lights_its_node_and_outlives_a_reload(page, scene):
    expect(page.get_by_text("No threads yet")).to_be_visible()
    say(page, "slowly")
    for _ in ("sent", "reloaded"):
        expect(chat(page).locator(".reply strong")).to_have_text("First")
        expect(node(page, "model")).to_have_accessible_name("model, running")
        expect(page.locator(".thread")).to_contain_text("Running")
        page.reload()
    expect(chat(page).locator(".reply")).to_have_text("First words")
    scene.gate.set()
    settles(page, "Idle", "then the rest")
    expect(chat(page).locator("article")).to_have_text(["slowly", "First words, then the rest"])
    expect(chat(page).locator(".speaker strong")).to_have_text("clerk")


@also_with_a_worker
def test_an_agent_called_as_a_tool_is_lit_and_stops_and_goes_on(page, scene):
    say(page, "slowly", graph="caller")
    expect(chat(page)).to_contain_text("First words")
    expect(node(page, "clerk")).to_have_accessible_name("clerk, running")
    press(page, "Stop")
    expect(chat(page)).to_contain_text("Paused before tools")
    scene.gate.set()
    press(page, "Continue")
    settles(page, "Idle", "then the rest")


def test_a_call_is_approved_edited_or_rejected(page, scene):
    say(page, "pay")
    press(page, "Approve")
    settles(page, "Idle", "paid 5")

    say(page, "pay")
    press(page, "Edit")
    for wrong, complaint in {"{oops": "not valid JSON", '{"amount": "lots"}': "do not fit"}.items():
        page.get_by_label("Arguments").fill(wrong)
        press(page, "Run with these arguments")
        settles(page, "Waiting", complaint)
        expect(page.get_by_label("Arguments")).to_have_value(wrong)
    page.get_by_label("Arguments").fill('{"amount": 7}')
    page.keyboard.press("Control+Enter")
    settles(page, "Idle", "paid 7")

    say(page, "pay")
    press(page, "Reject")
    page.get_by_label("Reason").fill("too dear")
    page.keyboard.press("Enter")
    settles(page, "Idle", "too dear")
    expect(chat(page).locator(".call .mark")).to_have_text(["Done", "Done", "Failed"])
    assert scene.paid == [5, 7]


def test_the_inbox_and_search_find_threads_of_other_clients(page, server, scene):
    for id, text in {"odd id?#": "about otters", "second": "pay"}.items():
        server.client.runs.wait(server.new_thread(thread_id=id), "clerk", input={"messages": text})
    titles = page.locator(".thread strong")
    page.get_by_role("button", name="Inbox").click()
    expect(titles).to_have_text(["pay"])
    page.get_by_role("link", name="Approve pay?").click()
    press(page, "Approve")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    assert scene.paid == [5]

    press(page, "All")
    page.keyboard.press("/")
    page.keyboard.type("otter")
    expect(titles).to_have_text(["about otters"])
    titles.click()
    settles(page, "Idle", "about otters")
    press(page, "Delete thread")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_text("No matches")).to_be_visible()


def test_a_subgraph_opens_and_forks_from_within(page, scene):
    say(page, "pay", graph="team")
    settles(page, "Waiting", "clerk wants to call pay")
    expect(chat(page).locator(".speaker strong")).to_have_text(["boss", "clerk"])
    expect(chat(page).locator(".human")).to_have_count(1)
    node(page, "clerk").press("Enter")
    expect(node(page, "clerk:tools")).to_have_accessible_name("tools, waiting")
    press(page, "Approve")
    settles(page, "Idle", "paid 5")
    expect(page.locator("#totals")).to_contain_text("1.2k tok")

    inner = open_step(open_step(page, "clerk").get_by_role("group", name="Steps inside clerk"), "tools")
    press(inner, "Edit and fork")
    editor = page.get_by_role("dialog").get_by_label("State")
    editor.fill(editor.input_value().replace("paid 5", "paid nothing"))
    press(page, "Run fork")
    settles(page, "Idle", "paid nothing")
    expect(page.locator("#branches")).to_have_text("Branch 2 of 2")
    assert scene.paid == [5]


@also_with_a_worker
def test_a_message_is_edited_with_another_model_and_both_branches_go_on(page):
    say(page, "one")
    settles(page, "Idle", "parrot heard")
    expect(page.locator("#totals")).to_have_text("2 steps · 1.2k tok · $0.0045")
    press(page, "Edit this message")
    page.get_by_label("New text").fill("two")
    page.get_by_label("Model for the fork").select_option("other")
    press(page, "Run fork")
    settles(page, "Idle", "other heard")
    page.reload()
    expect(chat(page).locator("article")).to_have_text(["two", "other heard:two"])
    expect(page.get_by_label("Model", exact=True)).to_have_value("other")

    press(page, "Previous branch")
    expect(chat(page).locator("article")).to_have_text(["one", "parrot heard:one"])
    page.get_by_label("Model", exact=True).select_option("")
    say(page, "three")
    settles(page, "Idle", "heard:three")
    expect(chat(page).locator("article")).to_have_text(
        ["one", "parrot heard:one", "three", "parrot heard:three"]
    )


def test_json_input_and_a_fork_that_overwrites_a_reduced_key(page):
    run_sums(page, "{n: 1}")
    expect(page.locator("#draft-problem")).to_contain_text("not valid JSON")
    run_sums(page, '{"n": 2}')
    settles(page, "Idle", "report on 2")
    expect(page.locator(".step strong")).to_have_text(["Input", "check", "double, triple", "report"])

    step = open_step(page, "double, triple")
    press(step, "View")
    expect(chat(page)).not_to_contain_text("report on")
    press(step, "Edit and fork")
    page.get_by_role("dialog").get_by_label("State").fill('{"n": 9, "log": ["fresh"]}')
    press(page, "Run fork")
    settles(page, "Idle", "report on 9")
    page.get_by_role("tab", name="State").click()
    expect(page.locator("#state .leaf")).to_have_text(["9", "fresh", "report on 9"])


def test_a_refused_answer_leaves_the_question_open(page):
    run_sums(page, '{"n": 0}')
    page.get_by_label("Your answer").fill('"many"')
    press(page, "Answer")
    settles(page, "Waiting", "does not fit")
    page.get_by_label("Your answer").fill("4")
    press(page, "Answer")
    settles(page, "Idle", "report on 4")


@also_with_a_worker
def test_a_failure_shows_everywhere_and_can_be_retried(page, scene):
    run_sums(page, '{"n": -1}')
    settles(page, "Failed", "<b>n</b> is negative")
    expect(node(page, "check")).to_have_accessible_name("check, failed")
    expect(page.locator("#timeline")).to_contain_text("<b>n</b> is negative")
    scene.gate.set()
    press(page, "Try again")
    settles(page, "Idle", "report on -1")


def test_a_message_that_cannot_be_sent_is_kept(page):
    page.get_by_label("Message", exact=True).wait_for()
    page.context.set_offline(True)
    try:
        say(page, "precious words")
        expect(page.locator("#draft-problem")).to_contain_text("cannot be reached")
    finally:
        page.context.set_offline(False)
    page.keyboard.press("Enter")
    settles(page, "Idle", "heard:precious words")


def test_text_is_never_markup_and_images_do_not_load(page, server):
    url = server.url
    text = f'<img src="{url}/raw.png"> <i>x</i> ![cat]({url}/cat.png) [run](javascript:alert(1)) [up](/ok)'
    say(page, text)
    settles(page, "Idle", "parrot heard")
    open_step(page, "model")
    expect(chat(page).locator(".human")).to_have_text(text)
    expect(chat(page).get_by_role("link")).to_have_text([f"{url}/raw.png", "Image: cat"])
    expect(page.locator("#app :is(i, img:not([src='logo.svg']))")).to_have_count(0)
    loaded = page.evaluate("performance.getEntriesByType('resource').map(each => each.name)")
    assert [name for name in loaded if name.endswith(".png") or not name.startswith(url)] == []


def test_a_narrow_window_folds_the_panes_and_the_theme_is_kept(page):
    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "wide" * 60)
    settles(page, "Idle", "parrot heard")
    assert chat(page).evaluate("pane => [pane.scrollWidth, document.body.scrollWidth]") == [360, 360]
    expect(node(page, "model")).to_be_hidden()
    press(page, "Inspect")
    expect(node(page, "model")).to_be_visible()
    press(page, "Threads")
    press(page, "Switch between light and dark")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_it_asks_for_a_token_and_works_under_a_prefix(tab, scene, tmp_path):
    outer = FastAPI()
    outer.mount("/agents", create_app(scene.graphs, db=tmp_path / "threads.db", token="open-sesame"))
    with running(outer, "/agents") as server:
        tab.goto(server.url)
        for token, prompt in {
            "wrong": "until you close this tab",
            "open-sesame": "refused that token",
        }.items():
            expect(tab.get_by_role("dialog")).to_contain_text(prompt)
            tab.get_by_label("Bearer token").fill(token)
            tab.keyboard.press("Enter")
        say(tab, "hello")
        settles(tab, "Idle", "heard:hello")
        tab.goto("about:blank")


MARKDOWN = {
    "a **b *c*** ~~d~~ `<e>`": "<p>a <strong>b <em>c</em></strong> <del>d</del> <code>&lt;e&gt;</code></p>",
    r"snake_case_name, 2 * 3 * 4, \*x\*, **open": "<p>snake_case_name, 2 * 3 * 4, *x*, **open</p>",
    "# A\r\n\r\n> b\r\n\r\n---": "<h2>A</h2><blockquote><p>b</p></blockquote><hr>",
    "- a\n  - b\n\n- [x] c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>☑ c</p></li></ul>",
    "Steps:\n3. a\n\t- b": '<p>Steps:</p><ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li></ol>',
    "```py\n\tif **a**:\n\n# open": "<figure><pre><code>\tif **a**:\n\n# open</code></pre></figure>",
    "a | b\n--|--:\n1 \\| 2 | 3": '<div class="table"><table><thead><tr><th>a</th>'
    '<th data-align="right">b</th></tr></thead>'
    '<tbody><tr><td>1 | 2</td><td data-align="right">3</td></tr></tbody></table></div>',
}


def test_markdown(page):
    render = """async (texts) => {
        const { markdown } = await import("./js/markdown.js");
        return texts.map((text) => markdown(text).innerHTML);
    }"""
    rendered = [
        re.sub("<figcaption>.*</figcaption>", "", html) for html in page.evaluate(render, list(MARKDOWN))
    ]
    assert rendered == list(MARKDOWN.values())
    for deep in page.evaluate(render, [">" * 20_000 + " end", "- " * 20_000 + "end", "[*a " * 5_000 + "end"]):
        assert "end" in deep


def test_no_layout_has_overlapping_nodes_or_loses_an_edge(page):
    chance, graphs = random.Random(7), []
    for size in range(1, 30):
        nodes = [
            {"id": id, "width": chance.randint(50, 200), "height": chance.randint(22, 90)}
            for id in range(size)
        ]
        pairs = {(chance.randrange(size), chance.randrange(size)) for _ in range(2 * size)}
        edges = [{"source": a, "target": b, "labelWidth": chance.choice([0, 0, 40])} for a, b in pairs]
        graphs.append([nodes, edges])
    place = """async (graphs) => {
        const { layout } = await import("./js/layout.js");
        const fields = ["nodes", "edges", "x", "y", "width", "height", "source", "target", "path"];
        return JSON.stringify(JSON.parse(graphs).map((graph) => layout(...graph)), fields);
    }"""
    for (_, edges), placed in zip(graphs, json.loads(page.evaluate(place, json.dumps(graphs))), strict=True):
        for a, b in combinations(placed["nodes"], 2):
            sides = [("x", "width"), ("y", "height")]
            assert any(a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in sides)
        drawn = [(edge["source"], edge["target"]) for line in placed["edges"] for edge in line["edges"]]
        assert sorted(drawn) == sorted((edge["source"], edge["target"]) for edge in edges)
        assert not any("NaN" in line["path"] for line in placed["edges"])
