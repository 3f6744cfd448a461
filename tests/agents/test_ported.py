"""Agents and models, called in the ways that people who know LangChain try first."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.support.agents import THREAD, calling, member, results, scripted, texts
from treadle import (
    AnswerError,
    Budget,
    BudgetExceededError,
    Command,
    ConfigError,
    HumanMessage,
    LLMNode,
    MessagesState,
    ModelError,
    StateGraph,
    SystemMessage,
    ToolNode,
    create_agent,
    handoff,
    tool,
    wrap_model_call,
    wrap_tool_call,
)
from treadle.testing import ScriptedModel


def double(n: int):
    """Double a number."""
    return 2 * n


class Count(BaseModel):
    n: int


DOUBLE = calling(("double", {"n": 2}))
HI = {"messages": "Hi"}


def test_a_request_reads_by_attribute_key_and_place():
    agent, model = scripted(["Hello"], [double], system_prompt="Be kind.")
    question = agent.invoke(HI, THREAD)["messages"][0]
    (request,) = model.requests
    assert request.messages == request["messages"] == [SystemMessage("Be kind."), question]
    assert request[1:] == [request[-1]] == [question]
    assert request.system_prompt == request["system_prompt"] == "Be kind."
    assert [spec["name"] for spec in request["tools"]] == ["double"]
    with pytest.raises(KeyError):
        request["replace"]


@pytest.mark.parametrize(
    ("changes", "sent"),
    [
        (lambda request: {"messages": request.messages[-1:]}, ["Be kind.", "Hi"]),
        (lambda request: {"messages": ["Note"] + request.messages}, ["Be kind.", "Note", "Hi"]),  # noqa: RUF005
        (lambda request: {"messages": [SystemMessage("Also."), *request]}, ["Be kind.", "Also.", "Hi"]),
        (lambda request: {"messages": [SystemMessage("New."), "Yo"]}, ["New.", "Yo"]),
        (
            lambda request: {"system_message": SystemMessage(request.system_message.text * 2)},
            ["Be kind." * 2, "Hi"],
        ),
        (lambda request: {"system_prompt": None}, ["Hi"]),
    ],
)
def test_a_hook_loses_the_system_prompt_only_on_purpose(changes, sent):
    hook = wrap_model_call(lambda request, handler: handler(request.override(**changes(request))))
    agent, model = scripted(["Hello"], system_prompt="Be kind.", middleware=[hook])
    agent.invoke(HI, THREAD)
    assert texts(model.requests[0]) == sent


def test_hooks_override_settings_and_calls():
    class Ported:
        def wrap_model_call(self, request, handler):
            return handler(request.override(model_settings={**request.model_settings, "seed": 1}))

        def wrap_tool_call(self, request, handler):
            return handler(request.override(tool_call={**request.tool_call, "args": {"n": 5}}))

    agent, model = scripted([DOUBLE, "Done"], [double], middleware=[Ported()])
    assert texts(results(agent.invoke(HI, THREAD))) == ["10"]
    assert model.requests[0].settings == {"seed": 1}

    swap = wrap_tool_call(lambda request, handler: request.override(tool_call={"name": "halve", "args": {}}))
    with pytest.raises(ConfigError, match="not which tool"):
        create_agent(ScriptedModel([DOUBLE]), [double], middleware=[swap]).invoke(HI)


def test_a_hook_that_would_never_run_is_refused():
    class Guard:
        def before_model(self, state, runtime): ...

        def wrap_tool_call(self, request, handler): ...

    with pytest.raises(ConfigError, match=r"Guard\.before_model would never run"):
        create_agent(middleware=[Guard()])


@pytest.mark.parametrize(
    ("decision", "result"),
    [
        ({"type": "approve"}, "4"),
        ({"type": "reject", "message": "Too much."}, "Reason: Too much."),
        ({"type": "edit", "edited_action": {"name": "double", "args": {"n": 4}}}, "8"),
    ],
)
def test_a_list_of_one_decision_answers_an_approval(decision, result):
    agent, _ = scripted([DOUBLE, "Done"], [tool(double, needs_approval=True)])
    agent.invoke(HI, THREAD)
    other_tool = {"type": "edit", "edited_action": {"name": "halve", "args": {"n": 4}}}
    for doubtful in ([], [decision, {"type": "reject"}], [other_tool]):
        with pytest.raises(AnswerError):
            agent.invoke(Command(resume={"decisions": doubtful}), THREAD)
    assert results(agent.invoke(Command(resume={"decisions": [decision]}), THREAD))[0].text.endswith(result)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: tool(needs_aproval=True), TypeError, "Did you mean 'needs_approval'"),
        (lambda: tool(double, needs_approval="no"), ConfigError, "True, False or a function"),
        (lambda: tool(double, needs_approval=lambda n, user: True), ConfigError, "takes 'user'"),
        (lambda: LLMNode(tools=double), ConfigError, r"tools=\[double\]"),
        (lambda: ScriptedModel([]).bind_tools(double), ConfigError, r"tools=\[double\]"),
        (lambda: LLMNode(tools=[double, tool("double", lambda: 1)]), ConfigError, "Two tools are named"),
        (handoff, ConfigError, "an agent or its name"),
    ],
)
def test_a_slip_in_a_definition_is_named_at_once(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_other_spellings_of_tools():
    assert tool("twice", double).name == "twice"
    assert handoff(name="billing").name == "transfer_to_billing"
    assert handoff("billing", name="escalate").name == "escalate"


@pytest.mark.parametrize(
    ("given", "sent"),
    [(True, "required"), (False, None), ({"type": "function", "function": {"name": "double"}}, "double")],
)
def test_bind_tools_takes_agents_and_other_spellings_of_a_choice(given, sent):
    model = ScriptedModel(["Hello"])
    model.bind_tools([double, member("poet", [])], tool_choice=given).invoke("Hi")
    assert model.requests[0].tool_choice == sent
    assert [spec.name for spec in model.requests[0].tools] == ["double", "poet"]


def test_a_hand_built_graph_is_a_tool_too():
    builder = StateGraph(MessagesState).add_node(LLMNode(ScriptedModel(["Rain."]))).add_entry("llm")
    model = ScriptedModel([calling(("poet", {"task": "Oslo"})), "Done"])
    assert texts(results(create_agent(model, [builder.compile().as_tool("poet")]).invoke(HI))) == ["Rain."]


def test_nodes_can_be_called():
    assert texts(ToolNode([double])({"messages": [DOUBLE]})["messages"]) == ["4"]
    node = LLMNode(ScriptedModel(['{"n": 1}'] * 2), response_format=Count)
    assert node(HI)["structured_response"] == Count(n=1)
    assert texts(node([HumanMessage("Hi")])) == ['{"n": 1}']


def test_a_typed_answer_may_come_as_a_call_of_its_own_name():
    answer = calling(("Count", {"n": 3}))
    state = create_agent(ScriptedModel([DOUBLE, answer]), [double], response_format=Count).invoke(HI)
    assert state["structured_response"] == Count(n=3) and state["messages"][-1].tool_calls == []

    real = tool("Count", double)
    state = create_agent(ScriptedModel([answer, '{"n": 6}']), [real], response_format=Count).invoke(HI)
    assert texts(results(state)) == ["6"]


def test_include_raw_reports_a_bad_reply_but_raises_an_outage():
    typed = ScriptedModel(["a", "b", "c", ModelError("down")]).with_structured_output(Count, include_raw=True)
    got = typed.invoke("Hi")
    assert (got["raw"].text, got["parsed"], type(got["parsing_error"])) == ("c", None, ModelError)
    with pytest.raises(ModelError, match="down"):
        typed.invoke("Hi")


def test_typed_replies_in_a_batch():
    typed = ScriptedModel(lambda request: f'{{"n": {request[0].text}}}').with_structured_output(Count)
    assert typed.batch(["1", "2"]) == asyncio.run(typed.abatch(["1", "2"])) == [Count(n=1), Count(n=2)]


def test_any_failure_falls_back_but_a_spent_budget():
    def sturdy(**options):
        return ScriptedModel([RuntimeError("no memory")]).with_fallbacks(ScriptedModel(["Spare"]), **options)

    assert sturdy().invoke("Hi").text == "Spare"
    with pytest.raises(RuntimeError):
        sturdy(exceptions_to_handle=(ModelError,)).invoke("Hi")
    with pytest.raises(BudgetExceededError):
        create_agent(sturdy(), budget=Budget(model_calls=1)).invoke(HI)
