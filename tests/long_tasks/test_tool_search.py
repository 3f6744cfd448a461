import json
from itertools import pairwise

import pytest

from tests.long_tasks.test_plan import fill, plan
from tests.long_tasks.test_skills import read, saved
from tests.long_tasks.test_thread_files import write
from tests.support.agents import THREAD, calling, results, scripted, texts
from tests.support.fake_provider import APIS, FakeProvider, Reply
from treadle import (
    Command,
    ConfigError,
    InMemorySaver,
    Plan,
    Skills,
    ToolRuntime,
    ToolSearch,
    Workspace,
    create_agent,
    tool,
    wrap_tool_call,
)


@tool(needs_approval=True)
def refund_order(order: int) -> str:
    """Pay a customer's money back."""
    return f"Refunded {order}."


def named(name, description):
    return tool(name, lambda: name, description=description)


TOOLS = [
    refund_order,
    named("listInvoices", "Gives all invoices."),
    named("get_company", "Gives one company."),
    named("tenki", "今日の天気を調べる"),
    *(named(f"get_report_{n}", f"Gives the order report {n}.") for n in range(8)),
]


def search(query):
    return "search_tools", {"query": query}


def use(name, **arguments):
    return "use_tool", {"name": name, "arguments": arguments}


@pytest.mark.parametrize(
    ("query", "first", "count"),
    [
        ("refunding orders", "refund_order", 5),
        ("money", "refund_order", 1),
        ("list an invoice", "listInvoices", 1),
        ("companies", "get_company", 1),
        ("天気", "tenki", 1),
        ("get_report_7, tenki", "get_report_7", 2),
    ],
)
def test_a_search_puts_the_best_tool_first(query, first, count):
    found = ToolSearch(TOOLS).search_tools(query)[0].splitlines()
    assert (json.loads(found[0])["name"], len(found)) == (first, count)


def test_a_found_tool_is_approved_hooked_and_stored_under_its_own_name(drive):
    seen = []
    watch = wrap_tool_call(lambda request, handler: seen.append(request.name) or handler(request))
    replies = [calling(search("money")), calling(use("refund_order", order=7)), "Done."]
    agent, model = scripted(replies, middleware=[ToolSearch(TOOLS), watch], max_context_tokens=600)
    (question,) = drive(agent).invoke({"messages": "Go"}, THREAD)["__interrupt__"]
    assert (question.value["tool"], question.value["args"]) == ("refund_order", {"order": 7})
    state = drive(agent).invoke(Command(resume={"type": "edit", "args": {"order": 8}}), THREAD)
    assert (results(state)[-1].name, results(state)[-1].text) == ("refund_order", "Refunded 8.")
    assert state["loaded_tools"] == ["refund_order"] and "use_tool" not in seen
    assert model.requests[-1][-2].tool_calls[0].args == use("refund_order", order=8)[1]
    assert {tuple(each.name for each in sent.tools) for sent in model.requests} == {
        ("search_tools", "use_tool")
    }


def test_calls_that_go_wrong_or_astray_get_useful_results():
    def inner(runtime: ToolRuntime):
        """Call a tool."""
        return runtime.call_tool("tenki", {}).text

    as_text = "use_tool", {"name": "tenki", "arguments": "{}"}
    calls = (
        search("zebra"),
        use("nothing"),
        use("inner"),
        use("refund_order"),
        "use_tool",
        as_text,
        "tenki",
        "inner",
    )
    agent, _ = scripted([calling(*calls), "Done."], [inner], middleware=[ToolSearch(TOOLS)])
    expected = ["No tool fits", "There is no tool", "directly", "order", "name", "tenki", "tenki", "tenki"]
    for text, part in zip(texts(results(agent.invoke({"messages": "Go"}, THREAD))), expected, strict=True):
        assert part in text
    with pytest.raises(ConfigError, match="Two tools"):
        create_agent(None, [named("tenki", "Another.")], middleware=[ToolSearch(TOOLS)])


def test_what_was_loaded_outlasts_the_window():
    replies = [calling(search("money")), *(calling("fill") for _ in range(8)), "Done."]
    agent, model = scripted(replies, [fill], middleware=[ToolSearch(TOOLS)], max_context_tokens=1200)
    definition = results(agent.invoke({"messages": "Go"}, THREAD))[0].text
    assert all(sum(definition in each.text for each in sent) == 1 for sent in model.requests[1:])
    assert definition in model.requests[-1][1].text


@pytest.mark.parametrize("api", APIS)
def test_each_request_starts_with_the_whole_of_the_one_before(api, httpx2_mock, monkeypatch, tmp_path):
    provider = FakeProvider().mock(httpx2_mock)
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    steps = [plan(a="pending"), search("money"), use("refund_order", order=7), read(), search("invoices")]
    steps += [write("a", "x"), use("listInvoices"), plan(a="done")]
    provider.script(*(Reply(calls=[step], reasoning="Hm.") for step in steps), "Done.", "Again.")
    middleware = [Workspace(), Plan(), Skills(saved(tmp_path)), ToolSearch(TOOLS)]
    agent = create_agent(f"{api}:test-model", middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke({"messages": "Go"}, THREAD)
    agent.invoke(Command(resume=True), THREAD)
    state = agent.invoke({"messages": "More"}, THREAD)
    assert [each.status for each in results(state)] == ["success"] * len(steps) and not provider.refusals
    key = "input" if api == "openai" else "messages"
    bodies = [request.body for request in provider.requests]
    for before, after in pairwise(bodies):
        assert json.dumps({**after, key: after[key][: len(before[key])]}) == json.dumps(before)
    assert len(bodies) == len(steps) + 2
