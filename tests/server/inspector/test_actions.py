"""An action does what was on screen, once, or nothing."""

from playwright.sync_api import expect

from tests.support.browsing import (
    also_with_a_worker,
    chat,
    draft,
    press,
    say,
    settles,
    start,
    visit,
    with_a_worker,
)
from tests.support.inspector import Scene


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
    expect(page.get_by_role("button", name="Run with these arguments")).to_be_enabled()
    page.keyboard.press("Control+Enter")
    settles(page, "Idle", "paid 7")

    say(page, "pay")
    press(page, "Reject")
    page.get_by_label("Reason").fill("too dear")
    press(page, "Reject the call")
    settles(page, "Idle", "too dear")
    expect(chat(page).locator(".call .mark")).to_have_text(["Done", "Done", "Failed"])
    assert scene.paid == [5, 7]


def test_a_delete_that_was_opened_on_one_thread_takes_no_other(page, server):
    first, second = start(server, "clerk", "first"), start(server, "clerk", "second")
    for thread, text in ((first, "first"), (second, "second")):
        visit(page, thread)
        settles(page, "Idle", text)
    press(page, "Delete thread")
    page.go_back()
    settles(page, "Idle", "first")
    expect(page.get_by_role("dialog")).to_have_count(0)

    press(page, "Delete thread")
    server.client.runs.wait(first, "clerk", input={"messages": "unseen"})
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("dialog")).to_contain_text("has changed since you saw it")
    assert server.client.threads.count() == 2


@with_a_worker
def test_a_double_click_approves_one_call(page, scene):
    say(page, "pay twice")
    approve = page.get_by_role("button", name="Approve")
    approve.dblclick(delay=100)
    expect(page.get_by_label("Approval needed")).to_contain_text("amount6")
    expect(approve).to_be_enabled()
    # This is the second half of a double click, however long the next question took to come.
    approve.dispatch_event("click", {"detail": 2})
    press(page, "Reject")
    press(page, "Reject the call")
    settles(page, "Idle", "rejected")
    assert scene.paid == [5]


def test_a_double_click_sends_one_message_and_stops_nothing(page, scene):
    draft(page).fill("slowly")
    page.get_by_role("button", name="Send").dblclick(delay=80)
    settles(page, "Running", "First words")
    scene.gate.set()
    settles(page, "Idle", "then the rest")
    expect(chat(page).locator(".human")).to_have_count(1)


@also_with_a_worker
def test_the_server_refuses_what_was_meant_for_an_earlier_picture(server, scene):
    thread = start(server, "clerk", "pay twice")
    here = f"/inspector/threads/{thread}"
    seen = server.http.get(here).json()
    server.client.runs.wait(thread, "clerk", command={"resume": True})
    now = server.http.get(here).json()

    def answer(picture, version, graph="clerk"):
        body = {"question_id": picture["questions"][0]["id"], "version": version, "answer": "true"}
        return server.http.post(f"{here}/answers", json={**body, "graph": graph}).status_code

    assert [answer(seen, seen["version"]), answer(seen, now["version"]), answer(now, seen["version"])] == [
        409
    ] * 3
    assert answer(now, now["version"], graph="team") == 409
    for version in (seen["version"], ""):
        message = {"graph": "clerk", "text": "hi", "version": version}
        assert server.http.post(f"{here}/runs", json=message).status_code == 409
    assert (scene.paid, server.http.get(here, params={"unless": now["tag"]}).json()) == ([5], None)


LONG, HUGE = Scene.NUMBERS


@with_a_worker
def test_long_numbers_keep_their_digits(page, scene):
    say(page, "wire")
    expect(page.get_by_label("Approval needed")).to_contain_text(f"account{LONG}ref{HUGE}rate1.0")
    press(page, "Edit")
    editor = page.get_by_label("Arguments")
    editor.fill(editor.input_value().replace("1.0", "3.1"))
    press(page, "Run with these arguments")
    settles(page, "Idle", "heard")
    assert scene.paid == [(LONG, HUGE, 3.1)]
    chat(page).locator(".call summary").click()
    expect(chat(page).locator(".call .leaf")).to_have_text([str(LONG), str(HUGE), "3.1", "3.10"])
