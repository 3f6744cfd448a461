"""What the page shows is so."""

import pytest
from playwright.sync_api import expect

from tests.support.browsing import (
    chat,
    node,
    open_step,
    press,
    say,
    settles,
    start,
    visit,
    with_a_worker,
)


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


def test_a_reply_that_is_stored_under_another_id_shows_once(page, scene):
    say(page, "slowly", graph="rewrapping")
    expect(chat(page).locator(".reply")).to_have_text(["First words"])
    scene.gate.set()
    expect(node(page, "linger")).to_have_accessible_name("linger, running")
    for _ in ("sent", "reloaded"):
        expect(chat(page).locator(".activity")).to_have_text("linger")
        assert chat(page).locator(".reply").all_text_contents() == ["First words, then the rest"]
        page.reload()
    press(page, "Stop")
    settles(page, "Idle", "Paused before linger")


@pytest.mark.parametrize("graph", ["team", "ported"])
def test_a_finished_call_says_so_while_its_sibling_waits(page, server, graph):
    visit(page, start(server, graph, "pay and look"))
    marks = chat(page).locator(".call:has(code:text-matches('^(pay|look)$')) .mark")
    expect(marks).to_have_text(["Waiting", "Done"])


def test_totals_agree_with_the_messages_of_a_paused_subgraph_and_of_a_node_with_its_own_client(page, server):
    visit(page, start(server, "team", "pay and look"))
    expect(page.locator("#totals")).to_contain_text("15 tok")
    visit(page, start(server, "mixed", "hi"))
    expect(page.locator("#totals")).to_contain_text("1,215 tok")


@with_a_worker
def test_the_list_and_the_thread_agree_on_a_failure(page, server):
    for graph, given, error in (("endless", {"n": 0}, "imit"), ("picky", {"n": 13}, "unlucky")):
        visit(page, start(server, graph, given))
        settles(page, "Failed", error)
        expect(page.locator(".thread[aria-current] .pill")).to_have_text("Failed")


def test_a_thread_that_is_not_in_the_list_stays_fresh(page, server):
    visit(page, thread := start(server, "clerk", "one"))
    page.get_by_role("button", name="Failed").click()
    settles(page, "Idle", "heard:one")
    server.client.runs.wait(thread, "clerk", input={"messages": "two"})
    settles(page, "Idle", "heard:two")
    server.client.threads.delete(thread)
    expect(chat(page)).to_contain_text("no such thread")


def test_a_ported_thread_reads_as_well_as_ours(page, scene):
    say(page, "go", graph="reviewed")
    card = page.get_by_label("Approval needed")
    expect(page.locator(".thread")).to_contain_text("Approve refund?")
    expect(chat(page).locator(".reply strong")).to_have_text("Checking")
    card.get_by_label("Decision").select_option("Edit")
    card.get_by_label("Arguments").fill('{"euros": 7}')
    press(card, "Submit")
    settles(page, "Idle", "All done")
    expect(chat(page).locator(".call .mark")).to_have_text(["Done"])
    expect(page.locator("#totals")).to_contain_text("30 tok")
    assert scene.paid == [7]
    press(page, "Edit this message")
    page.get_by_label("New text").fill("again")
    press(page, "Run fork")
    expect(chat(page).locator("article")).to_have_text(["again", "All done"])
