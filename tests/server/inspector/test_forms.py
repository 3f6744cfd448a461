"""Input and answers, in forms that are drawn from their schemas."""

import json

from playwright.sync_api import expect

from tests.support.browsing import (
    also_with_a_worker,
    choose,
    on_postgres,
    press,
    run_json,
    settles,
)


def test_input_of_the_wrong_type_is_refused_by_name_and_leaves_no_thread(page, server):
    run_json(page, "sums", "{n: 1}")
    expect(page.locator("#draft-problem")).to_contain_text("not valid JSON")
    page.get_by_label("Input as JSON").fill('{"n": "21"}')
    press(page, "Run")
    expect(page.locator("#draft-problem")).to_contain_text("n does not fit")
    assert server.client.threads.count() == 0
    page.get_by_label("Input as JSON").fill('{"n": 1}')
    press(page, "Form")
    page.get_by_label("n", exact=True).fill("9007199254740993")
    press(page, "Run")
    settles(page, "Idle", "got 18014398509481986")


@on_postgres
def test_a_prefill_fits_and_an_answer_is_a_form(page, scene):
    choose(page, "orders")
    press(page, "Run")
    card = page.get_by_label("Question")
    card.get_by_label("note").fill("two\nlines")
    press(card, "Answer")
    expect(card.get_by_role("alert")).to_contain_text("urgent: Field required")
    expect(card.get_by_role("alert")).to_be_in_viewport()
    card.get_by_label("urgent").select_option("No")
    press(card, "JSON")
    assert json.loads(card.get_by_label("as JSON").input_value()) == {
        "urgent": False,
        "note": "two\nlines",
        "days": 2,
    }
    press(card, "Answer")
    expect(page.locator("#status")).to_have_text("Idle")
    assert scene.paid == [{"urgent": False, "note": "two\nlines", "days": 2}]


def test_a_context_goes_with_a_run_and_with_its_answer(page):
    choose(page, "greeter")
    press(page, "Context")
    page.get_by_role("dialog").get_by_label("name").fill("Ada")
    press(page, "Use this context")
    press(page, "Run")
    page.get_by_label("Your answer").fill("Hello")
    press(page, "Answer")
    settles(page, "Idle", "Hello, Ada")


@also_with_a_worker
def test_input_and_a_fork_after_a_parallel_step_have_the_types_of_the_schema(server):
    def run(path, **body):
        started = server.http.post(f"/inspector/threads{path}", json={"graph": "billing", **body}).json()
        server.client.runs.join(started["thread_id"], started["run_id"])
        return server.http.get(f"/inspector/threads/{started['thread_id']}").json()

    given = {"price": "3.10", "due": "2030-01-02", "to": {"town": "Oslo"}, "lines": [{"count": "21"}]}
    wrong = {"graph": "billing", "input": json.dumps(given | {"due": "soon"})}
    assert "due does not fit" in server.http.post("/inspector/threads", json=wrong).json()["detail"]
    assert server.client.threads.count() == 0
    first = run("", input=json.dumps(given))
    assert first["state"]["total"] == "130.20 to Oslo in 2030"

    edited = json.dumps(given | {"price": "1.10", "to": {"town": "Bergen"}, "lines": [{"count": 1}]})
    at = first["steps"][-2]["checkpoint_id"]
    forked = run(f"/{first['thread_id']}/forks", checkpoint_id=at, state=edited, keeps_next=True)
    assert forked["state"]["total"] == "2.20 to Bergen in 2030"
    assert [step["title"] for step in forked["steps"]] == ["Input", "pack, weigh", "Edit", "add_up"]
    assert (forked["branches"]["count"], forked["steps"][1]["gist"]) == (2, "")


def test_a_decimal_is_typed_as_text_and_so_keeps_its_digits(server):
    form = server.http.get("/inspector/graph", params={"name": "billing"}).json()["input"]
    assert (form["field"]["fields"][0]["kind"], form["value"]["price"]) == ("text", "0")
