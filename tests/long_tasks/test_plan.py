import pytest

from tests.support.agents import THREAD, calling, results, scripted
from treadle import GraphDefinitionError, InvalidUpdateError, LLMNode, Plan, Summary, flows
from treadle.models.tokens import token_counter
from treadle.testing import ScriptedModel


def plan(**steps):
    return "update_plan", {"steps": [{"text": text, "status": status} for text, status in steps.items()]}


def fill():
    """Fill the window."""
    return "word " * 200


def test_the_last_plan_of_a_reply_counts_and_leaves_the_prompt_alone(drive):
    replies = [calling(plan(dig="pending"), plan(dig="done", sow="in_progress")), "Done."]
    agent, model = scripted(replies, middleware=[Plan()])
    state = drive(agent).invoke({"messages": "Go"}, THREAD)
    assert state["plan"] == [{"text": "dig", "status": "done"}, {"text": "sow", "status": "in_progress"}]
    assert results(state)[-1].text == "Your plan now has 2 steps.\n[x] dig\n[>] sow"
    assert [each.type for each in model.requests[1]] == ["system", "human", "ai", "tool", "tool"]


@pytest.mark.parametrize("how", ["window", "summarize", "middleware"])
def test_the_plan_is_in_every_request_however_much_is_cut(how):
    summarizer = ScriptedModel(lambda request: "Things happened.")
    options = {
        "window": {"max_context_tokens": 1200, "middleware": [Plan()]},
        "summarize": {"max_context_tokens": 1200, "summarize": summarizer, "middleware": [Plan()]},
        "middleware": {"middleware": [Plan(), Summary(1200, summarizer)]},
    }[how]
    replies = [calling(plan(dig="in_progress")), *(calling("fill") for _ in range(10)), "Done."]
    agent, model = scripted(replies, [fill], **options)
    agent.invoke({"messages": "Go"}, THREAD)
    shown = [[each.type for each in request if "[>] dig" in each.text] for request in model.requests[1:]]
    assert shown[0] == ["tool"] and shown[-1] == ["system"] and all(len(each) == 1 for each in shown)


@pytest.mark.parametrize("how", ["window", "summarize", "middleware"])
def test_a_long_plan_does_not_take_a_request_past_its_window(how):
    summarizer = ScriptedModel(lambda request: "Things happened.")
    options = {
        "window": {"max_context_tokens": 3000, "middleware": [Plan()]},
        "summarize": {"max_context_tokens": 3000, "summarize": summarizer, "middleware": [Plan()]},
        "middleware": {"middleware": [Plan(), Summary(3000, summarizer)]},
    }[how]
    agent, model = scripted([*(calling("fill") for _ in range(15)), "Done."], [fill], **options)
    agent.invoke({"messages": "Go", "plan": [{"text": "dig " * 50, "status": "pending"}] * 15}, THREAD)
    counter = flows.run(token_counter())
    sizes = [counter.schemas(each) + sum(map(counter.message, each)) for each in model.requests]
    assert 2000 < max(sizes) <= 3000


def test_a_plan_that_a_person_edits_is_shown():
    agent, model = scripted([calling(plan(dig="pending")), "Done.", "Yes."], middleware=[Plan()])
    agent.invoke({"messages": "Go"}, THREAD)
    agent.invoke({"messages": "See?", "plan": [{"text": "rest", "status": "pending"}]}, THREAD)
    assert "[ ] rest" in model.requests[-1][1].text


def test_a_bad_plan_is_refused():
    agent, _ = scripted([calling(plan(dig="soon")), "Done."], middleware=[Plan()])
    state = agent.invoke({"messages": "Go"}, THREAD)
    assert "in_progress" in results(state)[0].text and "plan" not in state
    with pytest.raises(InvalidUpdateError, match="list of steps"):
        agent.invoke({"messages": "Go", "plan": "Dig."}, THREAD)
    with pytest.raises(GraphDefinitionError, match="state key 'plan'"):
        LLMNode(ScriptedModel(["Hi"]), middleware=[Plan()]).invoke({"messages": ["Go"]})
