"""The Middleware class: what it brings, the order of its hooks, and what a hook may do."""

import operator
from dataclasses import dataclass, field
from typing import Annotated, NotRequired, TypedDict

import pytest
from pydantic import BaseModel

from tests.support.agents import (
    THREAD,
    assert_every_call_is_answered,
    calling,
    member,
    results,
    scripted,
    texts,
)
from treadle import (
    END,
    START,
    Budget,
    BudgetExceededError,
    Command,
    ConfigError,
    InMemorySaver,
    LLMNode,
    MessagesState,
    Middleware,
    ModelError,
    StateGraph,
    ToolNode,
    ToolRuntime,
    add_messages,
    create_agent,
    create_supervisor,
    interrupt,
    tool,
    tools_condition,
    wrap_model_call,
    wrap_tool_call,
)
from treadle.testing import ScriptedModel, assert_replays, export_thread

GO, YES = {"messages": "go"}, Command(resume=True)
DOUBLE = calling(("double", {"n": 2}))
BEFORE_AND_AFTER = [f"{when}_{what}" for when in ("before", "after") for what in ("turn", "model", "tool")]
WRAPS = ["wrap_turn", "wrap_model_call", "wrap_tool_call", "wrap_every_model_call", "wrap_every_tool_call"]


def double(n: int):
    return 2 * n


def having(name="Own", **members):
    """Middleware with these members. A function becomes a hook, and takes no `self`."""
    return type(
        name,
        (Middleware,),
        {k: staticmethod(v) if callable(v) and k != "state_schema" else v for k, v in members.items()},
    )()


def logging(name, log, forms):
    def hooks(hook, form):
        def plain(first, second=None):
            log.append((name, hook, form))
            return second(first) if hook in WRAPS else None

        async def awaited(first, second=None):
            log.append((name, hook, form))
            return await second(first) if hook in WRAPS else None

        def flow(first, second=None):
            log.append((name, hook, form))
            return (yield from second(first)) if hook in WRAPS else None

        return {
            "plain": (hook, plain),
            "async": (hook, awaited),
            "twin": (f"a{hook}", awaited),
            "flow": (hook, flow),
        }[form]

    return having(name, **dict(hooks(hook, form) for hook in BEFORE_AND_AFTER + WRAPS for form in forms))


@pytest.mark.parametrize("method", ["invoke", "events"])
@pytest.mark.parametrize("form", ["plain", "async", "twin", "flow"])
def test_hooks_of_every_form_run_in_order(drive, form, method):
    log = []
    agent, _ = scripted(
        [DOUBLE, "ok"], [double], middleware=[logging("A", log, [form]), logging("B", log, ["plain"])]
    )
    getattr(drive(agent), method)(GO, THREAD)
    model = (
        "A.before_model B.before_model A.wrap_model_call B.wrap_model_call "
        "A.wrap_every_model_call B.wrap_every_model_call B.after_model A.after_model"
    )
    assert " ".join(f"{name}.{hook}" for name, hook, _ in log) == (
        f"A.wrap_turn B.wrap_turn A.before_turn B.before_turn {model} "
        "A.before_tool A.wrap_tool_call B.before_tool B.wrap_tool_call "
        f"A.wrap_every_tool_call B.wrap_every_tool_call B.after_tool A.after_tool "
        f"{model} B.after_turn A.after_turn"
    )
    assert texts(agent.get_state(THREAD).values["messages"]) == ["go", "", "4", "ok"]


def test_of_two_forms_each_driver_takes_its_own(drive):
    class Plain:
        def wrap_model_call(self, request, handler):
            log.append(("Plain", "wrap_model_call", "plain"))
            return handler(request)

        async def awrap_model_call(self, request, handler):
            log.append(("Plain", "wrap_model_call", "twin"))
            return await handler(request)

    log = []
    agent, _ = scripted([DOUBLE, "ok"], [double], middleware=[logging("A", log, ["plain", "twin"]), Plain()])
    drive(agent).invoke(GO, THREAD)
    assert {form for *_, form in log} == {"twin" if "Async" in type(drive).__name__ else "plain"}
    assert len({hook for _, hook, _ in log}) == 11


class Todos(TypedDict):
    todos: NotRequired[Annotated[list[str], operator.add]]


class Planning(Middleware):
    state_schema = Todos
    instructions = "Keep a plan."

    def __init__(self):
        self.tools = [self.plan]

    @tool
    def plan(self, item: str):
        return Command(update={"todos": [item]})


class ModelState(BaseModel):
    messages: Annotated[list, add_messages]


@dataclass
class DataState:
    messages: Annotated[list, add_messages] = field(default_factory=list)


PLANS = calling(("plan", {"item": "a"}), ("plan", {"item": "b"}))


@pytest.mark.parametrize("schema", [None, ModelState, DataState])
def test_it_brings_tools_state_and_instructions(drive, schema):
    options = {"system_prompt": "Be brief.", "state_schema": schema, "middleware": [Planning()]}
    agent, model = scripted([PLANS, "ok"], [double], **options)
    assert drive(agent).invoke(GO, THREAD)["todos"] == ["a", "b"]
    assert model.requests[0].system_prompt == "Be brief.\n\nKeep a plan."
    assert [spec.name for spec in model.requests[0].tools] == ["double", "plan"]


def test_given_to_compile_it_acts_on_that_graphs_nodes_only(drive):
    class State(MessagesState, Todos): ...

    model, inner = ScriptedModel([PLANS, calling(("aide", {"task": "x"})), "ok"]), ScriptedModel(["done"])
    tools = [create_agent(inner, name="aide")]
    builder = (
        StateGraph(State).add_node(LLMNode(model, tools)).add_node(ToolNode(tools)).add_edge(START, "llm")
    )
    builder.add_conditional_edges("llm", tools_condition).add_edge("tools", "llm")
    assert drive(builder.compile(middleware=[Planning()])).invoke(GO)["todos"] == ["a", "b"]
    assert (model.requests[0].system_prompt, inner.requests[0].system_prompt) == ("Keep a plan.", None)


def test_before_model_adds_a_message_once_though_a_later_hook_asks(drive, saver):
    noting = having(
        "Noting", before_model=lambda state, runtime: {"messages": [f"Note for {runtime.context}"]}
    )
    asking = having(
        "Asking", before_model=lambda state, runtime: interrupt(state["messages"][-1].text) and None
    )
    agent, model = scripted(["ok"], middleware=[noting, asking], checkpointer=saver)
    assert drive(agent).invoke(GO, THREAD, context="ann")["__interrupt__"][0].value == "Note for ann"
    drive(agent).invoke(YES, THREAD, context="ann")
    assert texts(model.requests[0]) == ["go", "Note for ann"]
    assert_replays(agent, export_thread(saver, "t"), context="ann")


STOP = Command(goto=END, update={"messages": [("assistant", "Stopped.")]})


@pytest.mark.parametrize(
    ("hooks", "said"),
    [
        ({"before_turn": lambda state, runtime: STOP}, ["go", "Stopped."]),
        ({"before_model": lambda state, runtime: STOP}, ["go", "Stopped."]),
        ({"after_model": lambda state, runtime: STOP}, ["go", "", "Stopped."]),
        ({"wrap_model_call": lambda request, handler: [handler(request), STOP]}, ["go", "", "Stopped."]),
        (
            {"before_tool": lambda request: STOP},
            ["go", "", "This call was stopped before it ran.", "Stopped."],
        ),
        ({"after_tool": lambda request, result: STOP}, ["go", "", "4", "Stopped."]),
        ({"wrap_tool_call": lambda request, handler: ["No.", STOP]}, ["go", "", "No.", "Stopped."]),
        ({"before_tool": lambda request: "Cached."}, ["go", "", "Cached.", "ok"]),
        ({"after_tool": lambda request, result: f"<{result.text}>"}, ["go", "", "<4>", "ok"]),
        ({"before_tool": lambda request: {"messages": ["Aside"]}}, ["go", "", "4", "Aside", "ok"]),
    ],
    ids=lambda given: next(iter(given)) if isinstance(given, dict) else "",
)
@pytest.mark.parametrize("signs_off", [False, True])
def test_a_hook_updates_answers_or_ends_the_turn(drive, hooks, said, signs_off):
    last = [having("Last", after_turn=lambda state, runtime: {"messages": ["Bye"]})] * signs_off
    agent, _ = scripted([DOUBLE, "ok"], [double], middleware=[having(**hooks), *last])
    assert texts(drive(agent).invoke(GO, THREAD)["messages"]) == said + ["Bye"] * signs_off


@pytest.mark.parametrize("hook", ["after_model", "after_turn"])
def test_a_hook_sends_the_agent_back_to_its_model(drive, hook):
    def insist(state, runtime):
        return (
            None
            if state["messages"][-1].text == "yes"
            else Command(goto="model", update={"messages": "Again"})
        )

    seen = []
    counting = having("Counting", before_model=lambda state, runtime: seen.append(1))
    agent, _ = scripted(["no", "yes"], middleware=[counting, having(**{hook: insist})])
    assert (texts(drive(agent).invoke(GO, THREAD)["messages"]), seen) == (
        ["go", "no", "Again", "yes"],
        [1, 1],
    )


def test_a_hook_jumps_to_the_tools(drive):
    first = having(before_turn=lambda state, runtime: Command(goto="tools", update={"messages": [DOUBLE]}))
    agent, model = scripted(["ok"], [double], middleware=[first])
    drive(agent).invoke(GO, THREAD)
    assert texts(model.requests[0]) == ["go", "", "4"]


def test_a_question_after_the_handler_repeats_neither_model_nor_tool(drive, saver):
    ran = []

    def double(n: int):
        ran.append(interrupt("Really?"))
        return 2 * n

    def review(request, handler):
        reply = handler(request)
        return reply if reply.tool_calls else f"{reply.text} {interrupt(reply.text)}"

    checking = having(wrap_model_call=review, after_tool=lambda request, result: interrupt(result.text))
    agent, model = scripted([DOUBLE, "draft"], [double], middleware=[checking], checkpointer=saver)
    asked = [drive(agent).invoke(given, THREAD) for given in (GO, *(Command(resume=text) for text in "abc"))]
    assert [state["__interrupt__"][0].value for state in asked[:3]] == ["Really?", "4", "draft"]
    assert (texts(asked[3]["messages"]), ran, len(model.requests)) == (["go", "", "b", "draft c"], ["a"], 2)
    assert_replays(agent, export_thread(saver, "t"))


def test_a_new_message_does_not_pass_on_a_result_that_a_hook_holds_back():
    agent, _ = scripted(
        [DOUBLE, "ok"], [double], middleware=[having(after_tool=lambda *_: interrupt("Show?"))]
    )
    agent.invoke(GO, THREAD)
    (result,) = results(agent.invoke({"messages": "no"}, THREAD))
    assert "This call ran" in result.text and "4" not in result.text


def test_only_the_last_call_of_a_handler_updates_the_state(drive):
    twice = wrap_model_call(lambda request, handler: handler(request) and handler(request))
    noting = having(
        state_schema=Todos,
        wrap_model_call=lambda r, handler: [(m := handler(r)), Command(update={"todos": [m.text]})],
    )
    assert drive(scripted(["a", "b"], middleware=[twice, noting])[0]).invoke(GO, THREAD)["todos"] == ["b"]


def test_tools_can_be_offered_and_run_call_by_call(drive):
    late = having(
        wrap_model_call=lambda request, handler: handler(
            request.replace(tools=[double] * (len(request) == 1))
        ),
        wrap_tool_call=lambda request, handler: handler(request.replace(tool=double)),
    )
    agent, model = scripted([DOUBLE, "ok"], middleware=[late])
    assert texts(results(drive(agent).invoke(GO, THREAD))) == ["4"]
    assert [len(request.tools) for request in model.requests] == [1, 0]


def test_every_hooks_see_subagents_fallbacks_and_calls_inside_tools(drive):
    seen = []
    watching = having(
        wrap_every_model_call=lambda request, handler: seen.append(request.model.name) or handler(request),
        wrap_every_tool_call=lambda request, handler: seen.append(request.name) or handler(request),
        wrap_model_call=lambda request, handler: seen.append("own") or handler(request),
    )
    guess = tool("guess")(lambda: ScriptedModel(["1"], name="inside").invoke("Hi").text)
    aide = member("aide", [calling("guess"), "done"], [guess])
    boss = ScriptedModel([calling(("aide", {"task": "x"})), ModelError("down")], name="boss")
    sturdy = boss.with_fallbacks([ScriptedModel(["ok"], name="spare")])
    drive(create_supervisor(sturdy, [aide], middleware=[watching])).invoke(GO)
    assert seen == ["own", "boss", "aide", "scripted", "guess", "inside", "scripted", "own", "boss", "spare"]


def test_wrap_turn_sees_a_failure_and_cannot_hide_it(drive):
    seen = []

    def forgiving(request, handler):
        try:
            handler(request)
        except ModelError:
            seen.append(request.input)

    with pytest.raises(ModelError):
        drive(scripted([ModelError("down")], middleware=[having(wrap_turn=forgiving)])[0]).invoke(GO, THREAD)
    assert seen == [GO]


def plain_graph(*middleware):
    builder = StateGraph(MessagesState).add_node("own", lambda state: None).add_edge(START, "own")
    return builder.compile(middleware=middleware).invoke(GO)


def run_with(**hooks):
    return create_agent(ScriptedModel([DOUBLE]), [double], middleware=[having(**hooks)]).invoke(GO)


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda: plain_graph(having(before_model=print)), "only create_agent"),
        (lambda: plain_graph(Planning()), "has neither"),
        (lambda: LLMNode(middleware=[Budget()]), r"compile\(middleware"),
        (lambda: create_agent(middleware=[having(before_agent=print)]), "Name it before_turn"),
        (lambda: create_agent(middleware=[Planning]), "is not middleware"),
        (lambda: create_agent(middleware=[Planning(), Planning()]), "Two tools are named"),
        (lambda: run_with(wrap_turn=lambda request, handler: None), "must call its handler"),
        (
            lambda: run_with(wrap_every_tool_call=lambda r, handler: handler(r.replace(args={}))),
            "may not change",
        ),
    ],
)
def test_what_would_never_act_is_refused(slip, words):
    with pytest.raises(ConfigError, match=words):
        slip()


class Shop:
    """`each` calls other tools, as a sandbox for code would."""

    def __init__(self):
        self.refunded, self.seen = [], []
        self.watching = wrap_tool_call(
            lambda request, handler: self.seen.append(request.name) or handler(request)
        )
        self.tools = [self.each, self.orders, self.refund]

    @tool
    def orders(self):
        return [1, 2]

    @tool(needs_approval=True)
    def refund(self, id: int, runtime: ToolRuntime):
        self.refunded.append(id)
        return [f"refund {len(runtime.state['todos'])}", Command(update={"todos": [str(id)]})]

    @tool
    async def each(self, runtime: ToolRuntime):
        listed = await runtime.acall_tool("orders", {})
        assert (listed.text, listed.response_metadata, len(runtime.tools)) == ("[1, 2]", {"is_json": True}, 3)
        return [(await runtime.acall_tool("refund", {"id": id})).text for id in (1, 2)]

    def agent(self, **options):
        middleware = [self.watching, having(state_schema=Todos)]
        model = ScriptedModel(lambda request: calling("each") if request[-1].text == "go" else "ok")
        return create_agent(
            model, self.tools, middleware=middleware, **{"checkpointer": InMemorySaver(), **options}
        )


def test_inner_calls_pause_for_approval_and_are_made_once(drive, saver):
    shop = Shop()
    states = [drive(shop.agent(checkpointer=saver)).invoke(given, THREAD) for given in (GO, YES, YES)]
    assert [state["__interrupt__"][0].value["args"] for state in states[:2]] == [{"id": 1}, {"id": 2}]
    assert (texts(results(states[2])), states[2]["todos"]) == (['["refund 0", "refund 1"]'], ["1", "2"])
    assert shop.refunded == [1, 2] and shop.seen.count("orders") == 1
    for run in ([], ["each"]):
        assert_replays(shop.agent(), export_thread(saver, "t"), run=run)
    assert shop.refunded == [1, 2]


def test_a_new_message_keeps_and_reports_the_inner_calls_that_finished():
    agent = Shop().agent()
    *_, state = [agent.invoke(given, THREAD) for given in (GO, YES, {"messages": "enough"})]
    assert "orders: [1, 2]\n- refund: refund 0" in results(state)[0].text and state["todos"] == ["1"]
    assert_every_call_is_answered(state["messages"])


def test_a_budget_sees_inner_calls(drive):
    shop = Shop()
    shop.tools[2].needs_approval = False
    with pytest.raises(BudgetExceededError):
        drive(shop.agent(budget=Budget(tool_calls=3))).invoke(GO, THREAD)
    assert shop.refunded == [1]
