"""Forks, edits and the timeline."""

from playwright.sync_api import expect

from tests.support.browsing import (
    also_with_a_worker,
    chat,
    node,
    on_postgres,
    open_step,
    press,
    run_json,
    say,
    settles,
    start,
    visit,
)


def test_a_subgraph_opens_and_forks_from_within(page, scene):
    say(page, "pay", graph="team")
    settles(page, "Waiting", "clerk wants to call pay")
    expect(chat(page).locator(".speaker strong")).to_have_text(["boss", "clerk"])
    expect(chat(page).locator(".human")).to_have_count(1)
    node(page, "clerk").press("Enter")
    expect(node(page, "clerk:tools")).to_have_accessible_name("tools, waiting")
    press(page, "Approve")
    settles(page, "Idle", "paid 5")
    expect(page.locator("#totals")).to_contain_text("1,200 tok")

    inner = open_step(open_step(page, "clerk").get_by_role("group", name="Steps inside clerk"), "tools")
    press(inner, "Edit and fork")
    editor = page.get_by_role("dialog").get_by_label("State")
    editor.fill(editor.input_value().replace("paid 5", "paid nothing"))
    press(page, "Run fork")
    settles(page, "Idle", "paid nothing")
    expect(page.locator("#branches")).to_have_text("Branch 2 of 2")
    assert scene.paid == [5]
    for branch, has_edit in (("2", True), ("1", False)):
        expect(page.locator("#branches")).to_have_text(f"Branch {branch} of 2")
        rows = (open_step(page, "clerk") if has_edit else page).locator(".inner-steps strong")
        expect(rows).to_have_text(["Input", "model", "tools", *["Edit"] * has_edit, "model"])
        if has_edit:
            press(page, "Previous branch")
            expect(chat(page)).not_to_contain_text("paid nothing")
            open_step(page, "clerk")


@also_with_a_worker
def test_a_message_is_edited_with_another_model_and_both_branches_go_on(page):
    say(page, "one")
    settles(page, "Idle", "parrot heard")
    expect(page.locator("#totals")).to_have_text("2 steps · 1,200 tok · $0.0045")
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


def test_a_fork_overwrites_a_reduced_key(page):
    run_json(page, "sums", '{"n": 2}')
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
    expect(page.locator("#branches")).to_have_text("Branch 2 of 2")


@on_postgres
def test_an_edit_of_the_newest_step_makes_a_branch(page, server):
    visit(page, start(server, "clerk", "one"))
    press(open_step(page, "model"), "Edit and fork")
    editor = page.get_by_role("dialog").get_by_label("State")
    editor.fill(editor.input_value().replace("parrot heard", "I heard"))
    press(page, "Run fork")
    settles(page, "Idle", "I heard")
    expect(page.locator("#branches")).to_have_text("Branch 2 of 2")
    expect(page.locator(".step strong")).to_have_text(["Input", "model", "Edit"])
    press(page, "Previous branch")
    expect(chat(page)).to_contain_text("parrot heard")
    expect(page.locator(".step strong")).to_have_text(["Input", "model"])


def test_each_call_of_a_subgraph_shows_with_its_own_steps_alone(page, server):
    thread = start(server, "nesting", {"n": 1})
    server.client.runs.wait(thread, "nesting", input={"n": 50})
    visit(page, thread)
    calls = open_step(page, "twice").locator(".inner-steps")
    expect(calls.locator(".gist")).to_have_text(["", "n: 2", "", "n: 3"])
    expect(open_step(page, "lasting").locator(".inner-steps .gist")).to_have_text(["", "n: 4"])


def test_an_edit_of_a_waiting_call_leaves_the_old_branch_with_the_old_call(page, server, scene):
    visit(page, start(server, "clerk", "pay"))
    press(open_step(page, "model"), "Edit and fork")
    editor = page.get_by_role("dialog").get_by_label("State")
    editor.fill(editor.input_value().replace('"amount": 5', '"amount": 9'))
    press(page, "Run fork")
    expect(page.get_by_label("Approval needed")).to_contain_text("amount9")
    press(page, "Previous branch")
    expect(chat(page).locator(".call .gist")).to_have_text(["amount: 5"])
    expect(page.get_by_label("Approval needed")).to_have_count(0)
    assert scene.paid == []
