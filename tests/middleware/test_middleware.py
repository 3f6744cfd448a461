import pytest

from tests.support.agents import THREAD, calling, results, scripted, texts
from treadle import (
    Budget,
    Command,
    ConfigError,
    ModelError,
    StreamRestartEvent,
    TokenEvent,
    tool,
    wrap_model_call,
    wrap_tool_call,
)
from treadle.testing import ScriptedModel


@tool
def double(n: int):
    return 2 * n


DOUBLE = calling(("double", {"n": 2}))


def test_sync_and_async_hooks_nest_in_order_under_both_drivers(drive):
    log = []

    class Outer:
        def wrap_model_call(self, request, handler):
            log.append("outer")
            return handler(request.replace(system_prompt=f"{request.system_prompt} Outer."))

        def wrap_tool_call(self, request, handler):
            result = handler(request.replace(args={"n": request.args["n"] + 1}))
            return result.replace(content=f"<{result.text}>")

    @wrap_model_call
    async def inner_model(request, handler):
        log.append(f"inner saw {len(request.state['messages'])}")
        return await handler(request.replace(system_prompt=f"{request.system_prompt} Inner."))

    @wrap_tool_call
    async def inner_tool(request, handler):
        return await handler(request.replace(args={"n": request.args["n"] * 10}))

    agent, model = scripted(
        [DOUBLE, "ok"], [double], system_prompt="Base.", middleware=[Outer(), inner_model, inner_tool]
    )
    assert texts(results(drive(agent).invoke({"messages": "go"}, THREAD))) == ["<60>"]
    assert log == ["outer", "inner saw 1", "outer", "inner saw 3"]
    assert texts(model.requests[0]) == ["Base. Outer. Inner.", "go"]


def test_hooks_can_answer_by_themselves_at_no_cost(drive):
    canned = wrap_model_call(lambda request, handler: DOUBLE if len(request) == 1 else "canned")
    blocked = wrap_tool_call(lambda request, handler: f"{request.tool.name} is off")
    agent, model = scripted([], [double], middleware=[canned, blocked], budget=Budget(model_calls=0))
    events = drive(agent).events({"messages": "go"}, THREAD)
    assert texts(events[-1].values["messages"]) == ["go", "", "double is off", "canned"]
    assert [event.text for event in events if isinstance(event, TokenEvent)] == ["canned"]
    assert not model.requests


def test_a_hook_can_turn_to_another_model_and_other_tools(drive):
    spare = ScriptedModel(["spare"])

    @wrap_model_call
    def rescue(request, handler):
        try:
            return handler(request)
        except ModelError:
            return handler(request.replace(model=spare.bind(seed=1), tools=[double]))

    agent, _ = scripted([ModelError("down")], middleware=[rescue])
    assert drive(agent).invoke({"messages": "go"}, THREAD)["messages"][-1].text == "spare"
    assert (spare.requests[0].tools, spare.requests[0].settings) == ((double.spec,), {"seed": 1})


def test_a_rewritten_reply_voids_the_tokens_that_were_streamed(drive):
    redact = wrap_model_call(lambda request, handler: handler(request).replace(content="[hidden]"))
    events = drive(scripted(["secret"], middleware=[redact])[0]).events({"messages": "go"}, THREAD)
    first, void, second = [event for event in events if isinstance(event, TokenEvent | StreamRestartEvent)]
    assert first.message_id == void.message_id != second.message_id
    assert (second.text, second.message_id) == ("[hidden]", events[-1].values["messages"][-1].id)


async def capped(request, handler):
    return await handler(request.replace(args={"n": 1}))


@pytest.mark.parametrize("hook", [capped, lambda request, handler: handler(request.replace(args={"n": 1}))])
def test_a_person_approves_what_the_hooks_let_through(drive, hook):
    guarded = tool(double.func, needs_approval=True)
    agent = drive(scripted([DOUBLE, "ok"], [guarded], middleware=[wrap_tool_call(hook)])[0])
    assert agent.invoke({"messages": "go"}, THREAD)["__interrupt__"][0].value["args"] == {"n": 1}
    assert texts(results(agent.invoke(Command(resume=True), THREAD))) == ["2"]


def test_a_hook_can_retry_a_failed_tool(drive):
    outcomes = iter([0, 1])

    @wrap_tool_call
    def retry(request, handler):
        result = handler(request)
        return handler(request) if result.status == "error" else result

    agent, _ = scripted(
        [calling("flaky"), "ok"], [tool("flaky")(lambda: 1 // next(outcomes))], middleware=[retry]
    )
    assert texts(results(drive(agent).invoke({"messages": "go"}, THREAD))) == ["1"]


def test_a_hook_that_forgets_to_return_is_named(drive):
    def forgetful(request, handler):
        handler(request)

    with pytest.raises(ConfigError, match="forgetful returned None"):
        drive(scripted(["hi"], middleware=[wrap_model_call(forgetful)])[0]).invoke({"messages": "go"}, THREAD)
