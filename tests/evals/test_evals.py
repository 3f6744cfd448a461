"""The bridge to pydantic-evals."""

import asyncio

import pytest
from pydantic import BaseModel
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import EqualsExpected

from tests.support.agents import THREAD, calling, member, scripted
from treadle import AIMessage, Command, ConfigError, Workspace, open_saver, tool
from treadle.evals import CalledTools, MaxCost, cases_from_threads, evaluate

PAID = {"usage": {"input_tokens": 1000, "output_tokens": 100}, "model": "openai:gpt-4o"}


@tool(needs_approval=True)
def refund(order: str, note: str = "") -> str:
    """Refund."""
    return f"refunded {order}"


def clerk(request):
    last = request.messages[-1]
    if last.type == "tool" or not last.text.isdigit():
        return AIMessage(last.text, **PAID)
    return calling(("refund", {"order": last.text}), **PAID)


def verdicts(report):
    return {case.name: [each.value for each in case.assertions.values()] for case in report.cases}


def test_answers_calls_and_cost_are_scored_and_printed(capsys):
    agent, _ = scripted(clerk, [refund])
    cases = [Case(name=name, inputs=name, expected_output="refunded 1") for name in ("1", "2", "hi")]
    scorers = [EqualsExpected(), CalledTools([{"name": "refund", "args": {"order": "1"}}]), MaxCost(0.005)]
    report = evaluate(agent, cases, scorers, answer=True)
    assert verdicts(report) == {"1": [True, True, False], "2": [False] * 3, "hi": [False, False, True]}
    assert report.cases[0].metrics == pytest.approx(
        {"model_calls": 2, "tool_calls": 1, "tokens_in": 2000, "tokens_out": 200, "usd": 0.007}
    )
    assert "Averages" in capsys.readouterr().out
    assert agent.checkpointer.list_threads() == []


def test_a_question_without_an_answer_fails_its_case_alone_even_inside_an_event_loop():
    async def main():
        cases = [Case(name=name, inputs=name) for name in ("1", "hi")]
        return evaluate(scripted(clerk, [refund])[0], cases, show=False)

    report = asyncio.run(main())
    assert [case.output for case in report.cases] == ["hi"]
    assert "answer=True" in report.failures[0].error_message


def test_a_subagents_calls_count_once_and_an_unknown_price_is_not_free():
    def boss(request):
        last, paid = request.messages[-1], {**PAID, "model": "own:boss"}
        return AIMessage("Done", **paid) if last.type == "tool" else calling(("clerk", {"task": "7"}), **paid)

    agent, _ = scripted(boss, [member("clerk", clerk, [refund], description="Refunds.")])
    scorers = [CalledTools(["refund", "clerk"], only=True), CalledTools(["clerk"], only=True), MaxCost(1)]
    options = {"show": False, "answer": lambda question: question.value["args"] == {"order": "7"}}
    cases = [Case(name="a", inputs="Go")]
    assert verdicts(evaluate(agent, cases, scorers, **options)) == {"a": [True, False, False]}
    (case,) = evaluate(agent, cases, prices={"own:boss": (1, 10)}, **options).cases
    assert (case.metrics["model_calls"], case.metrics["usd"]) == (4, pytest.approx(0.007 + 0.004))


def test_a_loose_expectation_does_not_take_the_call_that_a_strict_one_needs():
    agent, _ = scripted([calling(("refund", {"order": "1"}), ("refund", {"order": "2"})), "Done"], [refund])
    scorers = [CalledTools(["refund", {"name": "refund", "args": {"order": n}}]) for n in "12"]
    scorers.append(CalledTools(["refund"] * 3))
    report = evaluate(agent, [Case(name="a", inputs="Go")], scorers, answer=True, show=False)
    assert verdicts(report) == {"a": [True, True, False]}


def test_cases_come_from_threads_that_were_paused_reopened_and_forked(db, tmp_path):
    with open_saver(db) as saver:
        agent, _ = scripted(clerk, [refund], checkpointer=saver)
        agent.invoke({"messages": "hi"}, THREAD)
        greeted = agent.get_state(THREAD).config
        agent.invoke({"messages": "left behind"}, THREAD)
        agent.invoke({"messages": "1"}, greeted)
        assert [case.expected_output for case in cases_from_threads(saver)] == ["hi"]
    with open_saver(db) as saver:
        agent.with_storage(saver).invoke(Command(resume=True), THREAD)
        cases = cases_from_threads(saver, ["t"], every_turn=True)
        with pytest.raises(ConfigError, match="no thread 'u'"):
            cases_from_threads(saver, "u")
    Dataset[dict, str, dict](name="d", cases=cases, evaluators=[CalledTools(only=True)]).to_file(
        tmp_path / "d.yaml", custom_evaluator_types=[CalledTools]
    )
    dataset = Dataset[dict, str, dict].from_file(tmp_path / "d.yaml", custom_evaluator_types=[CalledTools])
    assert [each["content"] for each in dataset.cases[1].inputs["messages"]] == ["hi", "hi", "1"]
    same = evaluate(agent, dataset, [EqualsExpected()], answer=True, show=False)
    assert verdicts(same) == {"t #1": [True, True], "t #2": [True, True]}
    changed = evaluate(scripted(lambda _: "hi")[0], dataset, [EqualsExpected()], show=False)
    assert verdicts(changed) == {"t #1": [True, True], "t #2": [False, False]}


def test_a_case_has_the_files_that_its_turn_began_with(saver):
    def editor(request):
        last = request.messages[-1]
        edit = {"path": "a", "old_text": "!", "new_text": f"{last.text}!"}
        return (
            last.text if last.type == "tool" else calling(("edit_file", edit), ("read_file", {"path": "a"}))
        )

    agent, _ = scripted(editor, middleware=[Workspace()], checkpointer=saver)
    agent.invoke({"messages": "1", "files": {"a": "0!"}}, THREAD)
    agent.invoke({"messages": "2"}, THREAD)
    cases = cases_from_threads(saver, every_turn=True)
    assert [(each.inputs["files"]["a"], each.expected_output) for each in cases] == [
        ("0!", "01!"),
        ("01!", "012!"),
    ]
    assert evaluate(agent, cases, [EqualsExpected()], show=False).averages().assertions == 1


class Answer(BaseModel):
    total: int


def test_a_typed_answer_compares_with_the_stored_one(saver):
    agent, _ = scripted(lambda _: '{"total": 3}', response_format=Answer, checkpointer=saver)
    agent.invoke({"messages": "Add"}, THREAD)
    (case,) = evaluate(agent, cases_from_threads(saver), [EqualsExpected()], show=False).cases
    assert (case.output, case.assertions["EqualsExpected"].value) == ({"total": 3}, True)
