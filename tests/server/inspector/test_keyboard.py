"""The page by keyboard alone, and at a phone's width."""

from playwright.sync_api import expect

from tests.support.browsing import (
    chat,
    draft,
    node,
    press,
    say,
    settles,
)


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
    page.keyboard.press("Tab")
    expect(page.get_by_role("navigation", name="Threads")).to_be_hidden()
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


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


def tab_to(page, name):
    target = page.get_by_role("button", name=name, exact=True).last
    expect(target).to_be_enabled()
    for _ in range(60):
        if target.evaluate("button => button === document.activeElement"):
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {name}")


def test_the_focus_is_never_lost(page, scene):
    page.set_viewport_size({"width": 360, "height": 700})
    expect(draft(page)).to_be_focused()
    page.keyboard.type("pay twice")
    page.keyboard.press("Enter")
    for verdict in (["Approve"], ["Reject", "Reject the call"]):
        for name in verdict:
            tab_to(page, name)
        expect(chat(page)).to_contain_text("amount: 6")
    settles(page, "Idle", "rejected")
    expect(draft(page)).to_be_focused()

    tab_to(page, "Delete thread")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Delete thread")).to_be_focused()
    page.keyboard.press("Enter")
    tab_to(page, "Delete")
    expect(page.locator("#title")).to_have_text("New thread")
    expect(draft(page)).to_be_focused()
    assert scene.paid == [5]
