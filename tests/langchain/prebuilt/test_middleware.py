"""The ready-made middleware: its refusals, and what the differential programs do not reach."""

import pytest
from langchain_core.exceptions import ContextOverflowError, ModelRefusalError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool

from tests.support.langchain import THREAD, Scripted, calling
from treadle.errors import AnswerError, ConfigError, ModelError
from treadle.langchain import Command, InMemorySaver, ToolRuntime, interrupt
from treadle.langchain import middleware as made
from treadle.langchain.agents import create_agent

ASKED = {"messages": "Well?"}
APPROVE = {"type": "approve"}


@tool
def pay(euros: int) -> str:
    """Pay."""
    return f"Paid {euros}."


def agent_with(*middleware, tools=(pay,), model=None):
    model = model or Scripted(replies=[calling(("pay", {"euros": 5})), "Done."])
    return create_agent(model, tools, middleware=middleware, checkpointer=InMemorySaver())


class Failing(Scripted):
    """It raises the replies that are errors."""

    def _next(self, messages, options):
        if isinstance(reply := super()._next(messages, options), Exception):
            raise reply
        return reply


@pytest.mark.parametrize(
    "bad",
    [
        "yes",
        {"decisions": []},
        {"decisions": [APPROVE, APPROVE]},
        {"decisions": [{"type": "reject"}]},
        {"decisions": [{"type": "edit"}]},
    ],
)
def test_a_bad_decision_is_refused_and_the_question_stays_open(bad):
    agent = agent_with(made.HumanInTheLoopMiddleware({"pay": {"allowed_decisions": ["approve", "edit"]}}))
    agent.invoke(ASKED, THREAD)
    with pytest.raises(AnswerError):
        agent.invoke(Command(resume=bad), THREAD)
    assert agent.invoke(Command(resume={"decisions": [APPROVE]}), THREAD)["messages"][2].text == "Paid 5."


def test_an_edit_is_told_to_the_model_and_does_not_outlive_its_reply(drive):
    same_id = [calling(("pay", {"euros": 5})), calling(("pay", {"euros": 1})), "Done."]
    rule = {"allowed_decisions": ["edit"], "when": lambda request: request.tool_call["args"]["euros"] > 1}
    agent = drive(agent_with(made.HumanInTheLoopMiddleware({"pay": rule}), model=Scripted(replies=same_id)))
    agent.invoke(ASKED, THREAD)
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"euros": 2}}}
    messages = agent.invoke(Command(resume={"decisions": [edit]}), THREAD)["messages"]
    assert messages[2].text.endswith('What ran: pay with {"euros": 2}.\n\nPaid 2.')
    assert messages[4].text == "Paid 1."


def test_new_input_in_place_of_a_decision_runs_no_tool_and_leaves_the_thread_usable():
    model = Scripted(replies=[calling(("pay", {"euros": 5})), "Done."])
    agent = agent_with(made.HumanInTheLoopMiddleware({"pay": True}), model=model)
    agent.invoke(ASKED, THREAD)
    assert agent.invoke({"messages": "Never mind."}, THREAD)["messages"][-1].text == "Done."
    assert [(m.type, getattr(m, "status", "")) for m in model.asked[1][0]][2:] == [
        ("tool", "error"),
        ("human", ""),
    ]


def test_a_subclass_may_call_either_form_of_a_ready_made_hook(drive):
    class Noted(made.HumanInTheLoopMiddleware):
        async def aafter_model(self, state, runtime):
            return await super().aafter_model(state, runtime)

    assert "__interrupt__" in drive(agent_with(Noted({"pay": True}))).invoke(ASKED, THREAD)


def test_a_pause_passes_through_retries_and_error_handlers(drive):
    @tool("pay")
    def asking(euros: int) -> str:
        """Pay."""
        return interrupt("Sure?")

    agent = drive(
        agent_with(made.ToolErrorMiddleware(lambda *_: "no"), made.ToolRetryMiddleware(), tools=[asking])
    )
    assert agent.invoke(ASKED, THREAD)["__interrupt__"][0].value == "Sure?"


def test_a_model_that_keeps_failing_ends_the_turn_with_a_message(drive):
    model = Failing(replies=[TimeoutError("slow")])
    result = drive(agent_with(made.ModelRetryMiddleware(initial_delay=0), model=model)).invoke(ASKED, THREAD)
    assert len(model.asked) == 3 and result["messages"][-1].text.endswith("TimeoutError: slow")


def test_a_fallback_is_not_sent_another_providers_cache_marks():
    spare = Scripted(replies=["Done."])
    prompt = SystemMessage([{"type": "text", "text": "Help.", "cache_control": {"type": "ephemeral"}}])
    middleware = [made.ModelFallbackMiddleware(spare)]
    create_agent(Failing(replies=[TimeoutError()]), system_prompt=prompt, middleware=middleware).invoke(ASKED)
    assert spare.asked[0][0][0].content == [{"type": "text", "text": "Help."}]


def test_a_refusal_is_raised():
    model = Scripted(replies=[AIMessage([{"type": "refusal", "text": "No."}])])
    with pytest.raises(ModelRefusalError):
        agent_with(made.ModelRefusalMiddleware(), model=model).invoke(ASKED, THREAD)


def test_limits_can_be_errors():
    with pytest.raises(made.ModelCallLimitExceededError, match=r"run limit \(1/1\)"):
        agent_with(made.ModelCallLimitMiddleware(run_limit=1, exit_behavior="error")).invoke(ASKED, THREAD)
    with pytest.raises(made.ToolCallLimitExceededError, match=r"thread limit exceeded \(1/0"):
        agent_with(made.ToolCallLimitMiddleware(thread_limit=0, exit_behavior="error")).invoke(ASKED, THREAD)


def test_a_summary_keeps_a_number_of_tokens_and_no_result_without_its_call(drive):
    history = [
        HumanMessage("old " * 99),
        calling(("pay", {"euros": 1})),
        ToolMessage("ok", tool_call_id="call_0"),
    ]
    model = Scripted(replies=["Done."], profile={"max_input_tokens": 100})
    summary = made.SummarizationMiddleware(
        model,
        trigger={"fraction": 0.5, "messages": 3},
        keep=("tokens", 12),
        summarizer=lambda old: str(len(old)),
    )
    messages = drive(agent_with(summary, model=model)).invoke({"messages": history}, THREAD)["messages"]
    assert [m.type for m in messages] == ["human", "ai", "tool", "ai"] and messages[0].text.endswith("\n1")


def test_a_long_turn_is_summarized_though_it_passes_the_trim_and_the_window():
    writer = Failing(replies=[ContextOverflowError("long"), "Short."])
    history = [HumanMessage("Pay."), AIMessage("word " * 2000), HumanMessage("Again.")]
    summary = made.SummarizationMiddleware(
        writer, trigger=("messages", 3), keep=("messages", 1), trim_tokens_to_summarize=50
    )
    result = agent_with(summary, model=Scripted(replies=["Done."])).invoke({"messages": history}, THREAD)
    whole, shorter = (request[0][0].text for request in writer.asked)
    assert (
        result["messages"][0].text.endswith("Short.")
        and "Pay." in shorter
        and len(shorter) < 0.6 * len(whole)
    )


def test_a_failed_summary_loses_no_message():
    summary = made.SummarizationMiddleware(
        Scripted(replies=[]), trigger=("messages", 2), keep=("messages", 1), summarizer=lambda old: None
    )
    agent = agent_with(summary)
    with pytest.raises(TypeError, match="must give text"):
        agent.invoke({"messages": ["one", "two"]}, THREAD)
    assert len(agent.get_state(THREAD).values["messages"]) == 2


@pytest.mark.parametrize(
    ("kind", "text", "hidden"),
    [
        ("email", "<a.b+c@d.example>, é:x@y.org.", "<#>, é:#."),
        (
            "credit_card",
            "3782 822463 10005 and 4111111111111111, not 1234567812345678",
            "# and #, not 1234567812345678",
        ),
        (
            "ip",
            "192.0.2.1:80, [::1], ::ffff:192.0.2.1, 12:30:45, std::vector",
            "#:80, [#], #, 12:30:45, std::vector",
        ),
        ("mac_address", "00-1A-2B-3C-4D-5E!", "#!"),
        ("url", "see shop.example/a or http://a.example, not file.txt", "see # or # not file.txt"),
    ],
)
def test_personal_data_is_found(kind, text, hidden):
    assert made.RedactionRule(kind).apply(text)[0] == hidden.replace("#", f"[REDACTED_{kind.upper()}]")


@pytest.mark.timeout(30)
@pytest.mark.parametrize("kind", ["email", "credit_card", "ip", "mac_address", "url"])
def test_detection_does_not_take_the_square_of_the_texts_length(kind):
    for piece in ("a", "a.", "a-", "1", ":", "a@"):
        assert made.RedactionRule(kind, "block").apply(piece * 100_000)[1] == []


def test_a_hash_is_not_hashed_again_at_the_next_call():
    model = Scripted(replies=[calling(("pay", {"euros": 5})), "Done."])
    pii = made.PIIMiddleware("number", detector=r"\d+", strategy="hash")
    agent_with(pii, model=model).invoke(
        {"messages": [("user", [{"type": "text", "text": "I am 42."}])]}, THREAD
    )
    assert {request[0][0].text for request in model.asked} == {"I am <number_hash:73475cb4>."}


def test_personal_data_in_replies_and_results_reaches_no_stream_and_no_checkpoint(drive):
    @tool("pay")
    def telling(euros: int, runtime: ToolRuntime) -> Command:
        """Pay."""
        return Command(
            update={"messages": [ToolMessage("To a@b.example", tool_call_id=runtime.tool_call_id)]}
        )

    model = Scripted(replies=[calling(("pay", {"euros": 5})), "Write to a@b.example now"])
    pii = made.PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True)
    agent = drive(agent_with(pii, tools=[telling], model=model))
    shown = repr(
        [agent.stream(ASKED, THREAD, stream_mode=["messages", "updates"]), agent.get_state_history(THREAD)]
    )
    assert "a@b" not in shown and "To [REDACTED_EMAIL]" in shown and "to [REDACTED_EMAIL] now" in shown


def test_blocked_data_never_reaches_the_model_or_the_error():
    model = Scripted(replies=["Done."])
    agent = agent_with(made.PIIMiddleware("email", strategy="block"), model=model)
    with pytest.raises(made.PIIDetectionError) as raised:
        agent.invoke({"messages": "I am a@b.example"}, THREAD)
    assert not model.asked and "a@b" not in str(raised.value)
    assert agent.invoke({"messages": "Hello."}, THREAD)["messages"][0].text == "I am [REDACTED_EMAIL]"
    assert "a@b" not in repr(model.asked)


def test_a_detector_reads_each_clean_message_once():
    read = []
    agent = agent_with(made.PIIMiddleware("name", detector=lambda text: read.append(text) or []))
    for text in ("one", "two"):
        agent.invoke({"messages": text}, THREAD)
    assert read == ["one", "two"]


def test_two_plans_in_one_reply_are_both_refused():
    model = Scripted(replies=[calling(*[("write_todos", {"todos": []})] * 2), "Done."])
    result = agent_with(made.TodoListMiddleware(), model=model).invoke(ASKED, THREAD)
    assert [m.status for m in result["messages"][2:4]] == ["error", "error"] and "todos" not in result


def test_an_unreadable_selection_is_asked_again_and_then_falls_back():
    picker, model = Scripted(replies=["I cannot say."]), Scripted(replies=["Done."])
    agent_with(made.LLMToolSelectorMiddleware(model=picker, on_parsing_failure="all"), model=model).invoke(
        ASKED, THREAD
    )
    assert len(picker.asked) == 2 and len(model.asked[0][1]["tools"]) == 1
    with pytest.raises(ModelError, match="on_parsing_failure"):
        agent_with(made.LLMToolSelectorMiddleware(model=picker)).invoke(ASKED, THREAD)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: made.HumanInTheLoopMiddleware({"pay": {}}), "must be True, False or"),
        (lambda: made.HumanInTheLoopMiddleware({"pay": {"allowed_decisions": ["aprove"]}}), "'approve'"),
        (made.ModelCallLimitMiddleware, "needs a thread_limit"),
        (lambda: made.ToolCallLimitMiddleware(run_limit=1, exit_behavior="stop"), "exit_behavior"),
        (lambda: made.ToolRetryMiddleware(max_retries=-1), "negative"),
        (lambda: made.PIIMiddleware("emial"), "'email'"),
        (lambda: made.PIIMiddleware("email", strategy="drop"), "strategy"),
        (lambda: made.SummarizationMiddleware(Scripted(replies=[]), trigger=("fraction", 0.5)), "window"),
        (lambda: made.SummarizationMiddleware(Scripted(replies=[]), keep=("words", 5)), "not a size"),
    ],
)
def test_bad_settings_are_refused(make, problem):
    with pytest.raises(ConfigError, match=problem):
        make()
