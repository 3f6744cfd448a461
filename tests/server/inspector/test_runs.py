"""Running graphs from the page, and watching them."""

from playwright.sync_api import expect

from tests.support.browsing import (
    also_with_a_worker,
    chat,
    node,
    press,
    run_json,
    say,
    settles,
)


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


@also_with_a_worker
def test_a_failure_shows_everywhere_and_can_be_retried(page, scene):
    run_json(page, "sums", '{"n": -1}')
    settles(page, "Failed", "<b>n</b> is negative")
    expect(node(page, "check")).to_have_accessible_name("check, failed")
    expect(page.locator("#timeline")).to_contain_text("<b>n</b> is negative")
    scene.gate.set()
    press(page, "Try again")
    settles(page, "Idle", "report on -1")


@also_with_a_worker
def test_a_message_steers_the_running_turn(page, scene):
    say(page, "slowly")
    settles(page, "Running", "First words")
    say(page, "in blue")
    expect(chat(page).get_by_label("Queued")).to_contain_text("in blue")
    scene.gate.set()
    settles(page, "Idle", "heard:in blue")
    said = ["slowly", "First words, then the rest", "in blue", "parrot heard:in blue"]
    expect(chat(page).locator("article")).to_have_text(said)


def test_a_plan_and_the_diff_of_a_file_are_shown(page, scene):
    say(page, "tidy", graph="coder")
    changes = page.get_by_role("group", name="Changes")
    expect(changes.locator("[data-line=removed]")).to_have_text(["--- old"])
    expect(changes.locator("[data-line=added]")).to_have_text(["+<b>new</b>"])
    expect(page.get_by_role("list", name="Plan").locator("li")).to_have_text(
        ["Done: Read", "In progress: Edit"]
    )
    press(page, "Approve")
    settles(page, "Idle", "Tidied")
    assert (scene.folder / "notes.txt").read_text() == "<b>new</b>\n"
