"""Nothing that was typed is lost."""

from playwright.sync_api import expect

from tests.support.browsing import (
    chat,
    choose,
    draft,
    node,
    press,
    say,
    settles,
    start,
    visit,
)
from tests.support.server import eventually, serving


def test_a_message_that_cannot_be_sent_is_kept(page):
    expect(node(page, "model")).to_be_visible()
    page.context.set_offline(True)
    try:
        say(page, "precious words")
        expect(page.locator("#draft-problem")).to_contain_text("cannot be reached")
    finally:
        page.context.set_offline(False)
    page.keyboard.press("Enter")
    settles(page, "Idle", "heard:precious words")


def test_each_thread_keeps_its_draft_and_its_half_written_answer(page, server):
    paying, other = start(server, "clerk", "pay"), start(server, "clerk", "other")
    draft(page).fill("for a new thread")
    visit(page, paying)
    press(page, "Reject")
    page.get_by_label("Reason").fill("because")
    draft(page).fill("for the payer")
    visit(page, other)
    settles(page, "Idle", "other")
    expect(draft(page)).to_have_value("")
    visit(page, paying)
    expect(page.get_by_label("Reason")).to_have_value("because")
    page.reload()
    expect(draft(page)).to_have_value("for the payer")
    press(page, "New thread")
    expect(draft(page)).to_have_value("for a new thread")


def test_a_draft_stays_whole_when_its_thread_gets_an_id(page):
    held = []
    page.route("**/inspector/threads", lambda route: held.append(route), times=1)
    say(page, "one")
    page.keyboard.type("the next ")
    eventually(lambda: page.wait_for_timeout(10) or held)[0].continue_()
    settles(page, "Idle", "heard:one")
    page.keyboard.type("message")
    expect(draft(page)).to_have_value("the next message")
    press(page, "New thread")
    expect(draft(page)).to_have_value("")


def test_a_message_behind_a_run_outlives_stop(page, scene):
    say(page, "slowly")
    settles(page, "Running", "First words")
    say(page, "and then this")
    press(page, "Stop")
    settles(page, "Idle", "Paused before model")
    page.reload()
    expect(chat(page).get_by_label("Queued")).to_contain_text("and then this")
    press(page, "Continue")
    settles(page, "Idle", "heard:and then this")


def test_a_message_that_no_worker_has_taken_goes_back_into_the_box_on_stop(page, scene, postgres_url):
    with serving(scene.graphs, db=postgres_url, queue=True) as server:
        page.goto(server.url)
        say(page, "precious words")
        expect(chat(page).get_by_label("Queued")).to_contain_text("precious words")
        press(page, "Stop")
        expect(draft(page)).to_have_value("precious words")
        page.evaluate("sessionStorage.clear()")


def test_a_half_written_form_and_an_edit_that_back_has_closed_are_kept(page, server):
    choose(page, "orders")
    page.get_by_label("count").fill("12x")
    page.get_by_label("town").fill("Oslo")
    visit(page, start(server, "clerk", "first"))
    press(page, "Edit this message")
    page.get_by_label("New text").fill("reworded")
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)
    choose(page, "orders")
    expect(page.get_by_label("count")).to_have_value("12x")
    expect(page.get_by_label("town")).to_have_value("Oslo")
    page.go_forward()
    press(page, "Edit this message")
    expect(page.get_by_label("New text")).to_have_value("reworded")
