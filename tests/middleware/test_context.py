import pytest

from tests.support.agents import THREAD, calling, member, scripted, texts
from treadle import (
    REMOVE_ALL_MESSAGES,
    AIMessage,
    Budget,
    BudgetExceededError,
    ConfigError,
    InMemorySaver,
    ModelError,
    RemoveMessage,
    TokenEvent,
    Usage,
    create_agent,
    create_supervisor,
    create_swarm,
    flows,
    handoff,
    tool,
)
from treadle.messages.repair import repair_history
from treadle.models import tokens
from treadle.testing import ScriptedModel

LIMIT = 400
read = tool("read")(lambda: "word " * 30)


@pytest.fixture(autouse=True)
def counter(monkeypatch):
    """Tokens are words here, so that no encoding is downloaded."""
    counter = tokens.TokenCounter(lambda text: len(text.split()))
    loader = tokens._Loader()
    monkeypatch.setattr(loader, "_load", lambda: loader._loaded.settle(counter))
    monkeypatch.setattr(tokens, "_loader", loader)
    return flows.run(tokens.token_counter())


def reads_then_answers(request):
    return calling("read") if request[-1].type == "human" else "answer " * 10


def chat(agent, turns, start=0):
    for turn in range(start, start + turns):
        state = agent.invoke({"messages": f"question{turn} " + "pad " * 10}, THREAD)
    return state


def assert_all_fit(model, counter):
    for request in model.requests:
        assert counter.schemas(request) + sum(map(counter.message, request)) <= LIMIT
        assert request[0].text == "Be brief." and repair_history(request.messages) == list(request)
        assert any(message.type == "human" for message in request)


def test_the_window_cuts_requests_in_blocks_and_never_the_transcript(drive, counter):
    agent, model = scripted(reads_then_answers, [read], system_prompt="Be brief.", max_context_tokens=LIMIT)
    assert len(chat(drive(agent), 20)["messages"]) == 80
    assert_all_fit(model, counter)
    assert 1 < len({request[1].id for request in model.requests}) < len(model.requests) / 3


def test_an_oversized_result_is_shortened_only_in_the_request(drive, counter):
    huge = tool("read")(lambda: "word " * 5000)
    agent, model = scripted(reads_then_answers, [huge], system_prompt="Be brief.", max_context_tokens=LIMIT)
    assert chat(drive(agent), 1)["messages"][2].text == "word " * 5000
    assert_all_fit(model, counter)


def note_taker():
    """It keeps the names of the questions that it is shown, as often as it is shown them."""
    return ScriptedModel(
        lambda request: " ".join(w for w in request[-1].text.split() if "question" in w) or "-"
    )


def summarizing(replies, summarizer, **options):
    options |= {"system_prompt": "Be brief.", "max_context_tokens": LIMIT, "summarize": summarizer}
    return scripted(replies, [read], **options)


@pytest.mark.parametrize("in_swarm", [False, True])
def test_what_falls_out_is_summarized_once_and_stored(drive, counter, in_swarm):
    summarizer = note_taker()
    agent, model = summarizing(reads_then_answers, summarizer, name="a")
    state = chat(drive(create_swarm([agent], checkpointer=InMemorySaver()) if in_swarm else agent), 20)
    seen = [word for message in model.requests[-1] for word in message.text.split() if "question" in word]
    assert seen == [f"question{turn}" for turn in range(20)]
    assert state["summary"].startswith("question0 question1") and len(state["messages"]) == 80
    assert len(summarizer.requests) < 10
    assert_all_fit(model, counter)


def test_one_long_turn_keeps_its_question_and_a_wordy_summary_is_clipped(drive, counter):
    replies = [*(calling("read") for _ in range(30)), "done"]
    agent, model = summarizing(replies, ScriptedModel(lambda request: "blah " * 1000))
    events = drive(agent).events({"messages": "question"}, THREAD)
    assert [event.text for event in events if isinstance(event, TokenEvent)] == ["done"]
    assert "blah" in model.requests[-1][1].text and model.requests[-1][2].text == "question"
    assert_all_fit(model, counter)


def test_a_long_backlog_is_summarized_in_pieces_that_a_failure_does_not_repeat(drive):
    summarizer = note_taker()
    agent, _ = summarizing([ModelError("down"), "ok"], summarizer)
    with pytest.raises(ModelError):
        drive(agent).invoke({"messages": [f"question{n} " + "pad " * 100 for n in range(20)]}, THREAD)
    asked = len(summarizer.requests)
    assert "question0 " in drive(agent).invoke(None, THREAD)["summary"]
    assert len(summarizer.requests) == asked > 1


def test_clearing_the_transcript_clears_what_the_model_is_told(drive):
    agent, model = summarizing(reads_then_answers, note_taker())
    chat(drive(agent), 8)
    drive(agent).invoke({"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), "fresh"]}, THREAD)
    assert texts(model.requests[-2]) == ["Be brief.", "fresh"]


def endless(**fields):
    return lambda request: (
        AIMessage("stopped", **fields) if request[-1].text == "stop" else calling("read", **fields)
    )


@pytest.mark.parametrize(
    ("budget", "fields", "calls"),
    [
        (Budget(), {}, 50),
        (Budget(model_calls=3), {}, 3),
        (Budget(tokens=250), {"usage": Usage(90, 10)}, 3),
        (Budget(tokens=10), {}, 1),
        (Budget(usd=4), {"usage": Usage(1_000_000, 0), "model": "openai:gpt-4o"}, 2),
        (Budget(usd=2.5, prices={"scripted": (0.5, 5)}), {"usage": Usage(1_000_000, 100_000)}, 3),
    ],
)
def test_a_budget_stops_the_run_and_leaves_the_thread_usable(drive, budget, fields, calls):
    agent, model = scripted(endless(**fields), [read], budget=budget)
    with pytest.raises(BudgetExceededError, match="reached its Budget"):
        drive(agent).invoke({"messages": "go"}, THREAD)
    assert len(model.requests) == calls
    state = drive(agent).invoke({"messages": "stop"}, THREAD)
    assert (len(state["messages"]), state["messages"][-1].text) == (2 * calls + 3, "stopped")


@pytest.mark.parametrize(("name", "calls"), [("openai-chat:home-made", 0), ("scripted", 1)])
def test_an_unknown_price_is_not_zero(drive, name, calls):
    model = ScriptedModel([AIMessage("hi", usage=Usage(1, 1))], name=name)
    with pytest.raises(BudgetExceededError, match=r"price of .* is unknown"):
        drive(create_agent(model, budget=Budget(usd=1))).invoke({"messages": "go"})
    assert len(model.requests) == calls


def test_a_budget_spans_parallel_subagents_and_models_inside_tools(drive):
    inner = ScriptedModel(endless())
    boss = ScriptedModel([calling(("a", {"task": "x"}), ("b", {"task": "y"}), "guess")])
    team = create_supervisor(
        boss,
        [create_agent(inner, [read], name=name) for name in "ab"],
        tools=[tool("guess")(lambda: [inner.invoke("stop").text for _ in range(20)])],
        budget=Budget(model_calls=9),
    )
    with pytest.raises(BudgetExceededError):
        drive(team).invoke({"messages": "go"})
    assert len(inner.requests) == 8


def test_a_subagent_goes_on_from_where_the_budget_stopped_it(drive):
    worker = member("worker", [calling("read"), calling("read"), "read twice"], [read])
    agent, _ = scripted([calling(("worker", {"task": "x"})), "done"], [worker], budget=Budget(model_calls=3))
    with pytest.raises(BudgetExceededError):
        drive(agent).invoke({"messages": "go"}, THREAD)
    assert texts(drive(agent).invoke(None, THREAD)["messages"][-2:]) == ["read twice", "done"]


def test_a_budget_ends_a_swarm_that_only_passes_the_buck(drive):
    model = ScriptedModel(lambda request: calling(request.tools[0].name))
    agents = [create_agent(model, [handoff(other)], name=name) for name, other in ("ab", "ba")]
    with pytest.raises(BudgetExceededError):
        drive(create_swarm(agents, budget=Budget(model_calls=5))).invoke({"messages": "go"})
    assert len(model.requests) == 5


@pytest.mark.parametrize("limit", [-1, "5", float("nan")])
def test_a_wrong_limit_is_refused(limit):
    with pytest.raises(ConfigError, match="usd"):
        Budget(usd=limit)


@pytest.mark.parametrize("useless", ["", " \n", AIMessage("I cannot.", stop_reason="refusal")], ids=repr)
@pytest.mark.parametrize("fails_at", [0, 1])
def test_an_empty_summary_covers_nothing(drive, useless, fails_at):
    notes, numbers = note_taker(), iter(range(99))
    summarizer = ScriptedModel(
        lambda request: useless if next(numbers) == fails_at else notes.invoke(request.messages)
    )
    agent, model = summarizing(["ok", "ok"], summarizer)
    drive(agent).invoke({"messages": [f"question{n} " + "pad " * 100 for n in range(20)]}, THREAD)
    drive(agent).invoke({"messages": "more"}, THREAD)
    seen = [word for message in model.requests[-1] for word in message.text.split() if "question" in word]
    assert seen == [f"question{n}" for n in range(20)]
