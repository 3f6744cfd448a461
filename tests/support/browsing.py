"""What a person does in the inspector, and where they look."""

import pytest
from playwright.sync_api import expect

also_with_a_worker = pytest.mark.parametrize("server", ["alone", "with_a_worker"], indirect=True)
on_postgres = pytest.mark.parametrize("server", ["on_postgres"], indirect=True)
with_a_worker = pytest.mark.parametrize("server", ["with_a_worker"], indirect=True)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def choose(page, graph):
    page.get_by_role("combobox", name="Graph").select_option(graph)


def draft(page):
    return page.get_by_label("Message", exact=True)


def say(page, text, graph=None):
    if graph:
        choose(page, graph)
    expect(page.locator("#send")).to_be_enabled()
    draft(page).fill(text)
    page.keyboard.press("Enter")


def run_json(page, graph, text):
    choose(page, graph)
    press(page.locator("#composer"), "JSON")
    page.get_by_label("Input as JSON").fill(text)
    press(page, "Run")


def start(server, graph, given, **options):
    """The id of a thread on which another client has made a run."""
    thread = server.new_thread(**options)
    given = {"messages": given} if isinstance(given, str) else given
    server.client.runs.wait(thread, graph, input=given, raise_error=False)
    return thread


def visit(page, thread):
    page.evaluate("id => { location.hash = new URLSearchParams({thread: id}) }", thread)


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
