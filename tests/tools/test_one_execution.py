"""One approval is one execution, whatever stops the run, and on whichever thread the tool is called."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, TypedDict

import pytest

from tests.support.agents import THREAD, calling, results, scripted, short_lived_saver, texts
from tests.support.forking import forking_with
from treadle import (
    START,
    Budget,
    BudgetExceededError,
    Command,
    GraphDefinitionError,
    InMemorySaver,
    MessagesState,
    RetryPolicy,
    RunnableConfig,
    StateGraph,
    ToolRuntime,
    add_messages,
    create_agent,
    interrupt,
    open_saver,
    tool,
    wrap_tool_call,
)
from treadle.testing import ScriptedModel, assert_replays, export_thread

PROCESSES = forking_with(__name__, "treadle.models.schema", "psycopg")
PAY = calling(("pay", {"amount": 5}))
YES, NO, GO = Command(resume=True), Command(resume=False), {"messages": "go"}


def one_node(action, saver=None, schema=MessagesState, **options):
    return StateGraph(schema).add_node("own", action, **options).add_edge(START, "own").compile(saver)


def pays_then_answers(request):
    return PAY if request[-1].text == "go" else "ok"


def payer(saver, ledger, dies=False):
    @tool(needs_approval=True)
    def pay(amount: int):
        with Path(ledger).open("a") as file:
            file.write(f"{amount}\n")
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return "paid"

    return create_agent(ScriptedModel(pays_then_answers), [pay], checkpointer=saver)


def approve_and_die(db, ledger):
    payer(short_lived_saver(db), ledger, dies=True).invoke(YES, THREAD)


@pytest.mark.parametrize(
    ("then", "payments", "words"),
    [(YES, 2, "paid"), (NO, 1, "may or may not"), ({"messages": "leave it"}, 1, "may or may not")],
    ids=["again", "not again", "new message"],
)
def test_a_call_that_a_kill_cut_off_asks_again_and_says_why(db, tmp_path, then, payments, words):
    ledger = tmp_path / "ledger"
    with open_saver(db) as saver:
        agent = payer(saver, ledger)
        agent.invoke(GO, THREAD)
        (child := PROCESSES.Process(target=approve_and_die, args=(db, ledger))).start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        for _ in range(2):
            (question,) = agent.invoke(None, THREAD)["__interrupt__"]
        assert "cut off" in question.value["reason"] and ledger.read_text() == "5\n"
        (result,) = results(agent.invoke(then, THREAD))
        assert words in result.text and "did not run" not in result.text
        assert ledger.read_text() == "5\n" * payments
        assert_replays(agent, export_thread(saver, "t"))


@pytest.mark.parametrize("then", [None, {"messages": "and?"}], ids=["continued", "new message"])
@pytest.mark.parametrize("is_very_late", [False, True], ids=["thread still held", "thread freed"])
def test_the_late_result_of_a_stopped_call_is_kept(saver, then, is_very_late, monkeypatch):
    began, release, paid = threading.Event(), threading.Event(), []

    @tool(needs_approval=True)
    def pay(amount: int):
        paid.append(amount)
        began.set()
        release.wait(30)
        return "paid late"

    agent = create_agent(ScriptedModel(pays_then_answers), [pay], checkpointer=saver)
    agent.invoke(GO, THREAD)

    async def stop_it():
        run = asyncio.create_task(agent.ainvoke(YES, THREAD))
        await asyncio.to_thread(began.wait, 30)
        run.cancel()
        await asyncio.wait([run], timeout=0.2)
        while is_very_late and saver.get_thread("t").status == "busy":
            await asyncio.sleep(0.01)
        release.set()
        await asyncio.wait([run])
        while is_very_late and not any(b"paid late" in record.body for record in saver.read("t")):
            await asyncio.sleep(0.01)

    monkeypatch.setattr("treadle.storage.log.hold.LINGER_SECONDS", 0 if is_very_late else 30)
    asyncio.run(stop_it())
    assert (texts(results(agent.invoke(then, THREAD))), paid) == (["paid late"], [5])
    assert_replays(agent, export_thread(saver, "t"))


def test_a_cancelled_async_call_asks_again_with_the_edited_arguments():
    paid = []

    @tool(needs_approval=True)
    async def pay(amount: int):
        paid.append(amount)
        if len(paid) == 1:
            run.cancel()
            await asyncio.sleep(30)
        return "paid"

    async def stop_it():
        nonlocal run
        run = asyncio.create_task(
            agent.ainvoke(Command(resume={"type": "edit", "args": {"amount": 3}}), THREAD)
        )
        await asyncio.wait([run])

    run, (agent, _) = None, scripted(pays_then_answers, [pay])
    agent.invoke(GO, THREAD)
    asyncio.run(stop_it())
    assert (agent.invoke(None, THREAD)["__interrupt__"][0].value["args"], paid) == ({"amount": 3}, [3])
    assert (agent.invoke(YES, THREAD)["messages"][1].tool_calls[0].args, paid) == ({"amount": 3}, [3, 3])


class Bank:
    def __init__(self, outcome=lambda: "paid"):
        self.paid = []

        @tool(needs_approval=True)
        def pay(amount: int):
            self.paid.append(amount)
            return outcome()

        self.pay = pay


def approve_all(graph, given):
    """Gives the questions that were asked on the way to the end."""
    asked = []
    while questions := graph.invoke(given, THREAD).get("__interrupt__"):
        asked += [each.value for each in questions]
        given = Command(resume={each.id: True for each in questions})
        assert len(asked) < 10
    return asked


@pytest.mark.parametrize("unstored", [False, True])
def test_a_node_that_runs_again_does_not_repeat_an_approved_call(drive, saver, unstored):
    first, bank, heard = Bank(), Bank(lambda: interrupt("From which account?") and "paid"), []

    def own(state):
        heard[:] = [first.pay.invoke({"amount": 1}), bank.pay.invoke({"amount": 2}), interrupt("Done?")]

    graph = one_node(one_node(own, False), saver) if unstored else one_node(own, saver)
    asked = approve_all(drive(graph), GO)
    assert [each if type(each) is str else each["args"]["amount"] for each in asked] == [
        1,
        2,
        "From which account?",
        "Done?",
    ]
    # The second tool starts twice, as any does that asks a question of its own.
    assert (first.paid, bank.paid, heard) == ([1], [2, 2], ["paid", "paid", True])


def test_a_retry_policy_does_not_repeat_an_approved_call_that_failed(drive):
    bank = Bank(lambda: 1 / 0)
    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=ZeroDivisionError)
    graph = drive(
        one_node(lambda state: bank.pay.invoke({"amount": 1}), InMemorySaver(), retry_policy=policy)
    )
    graph.invoke(GO, THREAD)
    assert "ZeroDivisionError" in graph.invoke(YES, THREAD)["__interrupt__"][0].value["reason"]
    assert bank.paid == [1]


def test_a_result_that_cannot_be_stored_is_given_once_and_then_asked_about(drive):
    bank, heard = Bank(threading.Lock), []

    def own(state):
        heard.append(bank.pay.invoke({"amount": 1}))
        interrupt("More?")

    graph = drive(one_node(own, InMemorySaver()))
    graph.invoke(GO, THREAD)
    assert graph.invoke(YES, THREAD)["__interrupt__"][0].value == "More?" and len(heard) == 1
    assert "could not be stored" in graph.invoke(YES, THREAD)["__interrupt__"][0].value["reason"]
    assert bank.paid == [1]


@pytest.mark.parametrize(("answer", "paid"), [(YES, [900]), (NO, [])], ids=["yes", "no"])
def test_an_approval_does_not_pass_to_other_arguments(drive, answer, paid):
    bank, amounts = Bank(), iter([5, 900, 900])
    changing = wrap_tool_call(
        lambda request, handler: handler(request.replace(args={"amount": next(amounts)}))
    )
    agent = drive(scripted([PAY, "ok"], [bank.pay], middleware=[changing])[0])
    agent.invoke(GO, THREAD)
    assert agent.invoke(YES, THREAD)["__interrupt__"][0].value["args"] == {"amount": 900}
    assert "__interrupt__" not in agent.invoke(answer, THREAD) and bank.paid == paid


@pytest.mark.parametrize("threaded", [False, True])
def test_calls_that_come_in_any_order_each_get_their_own_answer(drive, saver, threaded):
    bank, orders = Bank(), iter([(1, 2, 3), (1, 2, 3), (2, 1, 3), (3, 1, 2)])

    def own(state, config):
        with ThreadPoolExecutor(1) as pool:
            each = pool.map if threaded else map
            list(each(lambda amount: bank.pay.invoke({"amount": amount}, config), next(orders)))

    graph, given = drive(one_node(own, saver)), GO
    while questions := graph.invoke(given, THREAD).get("__interrupt__"):
        given = Command(resume=questions[0].value["args"] != {"amount": 2})
    assert sorted(bank.paid) == [1, 3]


def test_calls_on_a_tools_own_threads_are_replayed_and_not_run():
    bank, saver, model = Bank(), InMemorySaver(), ScriptedModel(lambda request: "fine")

    def both(config):
        return [model.invoke("Hi", config).text, bank.pay.invoke({"amount": 1}, {**config})]

    def fan_out(config: RunnableConfig):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(both, config).result()

    agent, _ = scripted([calling("fan_out"), "ok"], [fan_out], checkpointer=saver)
    assert len(approve_all(agent, GO)) == 1
    asked = len(model.requests)
    assert_replays(agent, export_thread(saver, "t"), run=["fan_out"])
    assert (bank.paid, len(model.requests)) == ([1], asked)


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, config: model.invoke("Hi", config),
        lambda model, config: list(model.stream("Hi", config)),
        lambda model, config: model.batch(["Hi"], config),
        lambda model, config: asyncio.run(model.ainvoke("Hi", config)),
        lambda model, config: model.with_config(config).with_fallbacks([model]).invoke("Hi"),
        lambda model, config: model.with_structured_output(int).invoke("Hi", config),
        lambda model, config: tool("relay")(lambda: model.invoke("Hi")).invoke({}, config),
        lambda model, config: create_agent(model).invoke({"messages": "Hi"}, config),
    ],
)
def test_a_budget_counts_calls_on_a_nodes_own_threads(ask):
    model = ScriptedModel(lambda request: "1")

    def own(state, config):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: ask(model, config), range(20)))

    builder = StateGraph(MessagesState).add_node(own).add_edge(START, "own")
    with pytest.raises(BudgetExceededError):
        builder.compile(middleware=[Budget(model_calls=3)]).invoke(GO)
    assert len(model.requests) == 3


def test_where_no_run_can_ask_the_tool_refuses(drive):
    bank, configs = Bank(), []

    def own(state, config):
        configs.append(config)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(bank.pay.invoke, {"amount": 1}).result()

    for attempt in (
        lambda: drive(bank.pay).invoke({"amount": 1}),
        lambda: drive(one_node(own, InMemorySaver())).invoke(GO, THREAD),
        lambda: drive(bank.pay).invoke({"amount": 1}, configs[0]),
    ):
        with pytest.raises(GraphDefinitionError, match="no run is here to ask"):
            attempt()
    small = tool(bank.pay, needs_approval=lambda amount: amount > 50)
    assert (drive(small).invoke({"amount": 2}), bank.pay(3), bank.paid) == ("paid", "paid", [2, 3])


def test_an_edit_reaches_the_transcript_through_a_wrapped_reducer(drive):
    class Chat(TypedDict):
        messages: Annotated[list, lambda old, new: add_messages(old, new)]

    agent = drive(scripted([PAY, "ok"], [Bank().pay], state_schema=Chat)[0])
    agent.invoke(GO, THREAD)
    _, reply, _, _ = agent.invoke(Command(resume={"type": "edit", "args": {"amount": 3}}), THREAD)["messages"]
    assert reply.tool_calls[0].args == {"amount": 3}


def test_a_retry_after_a_timeout_gets_the_same_key_in_any_later_turn(drive, saver, limits_count_from):
    keys, release = [], threading.Event()
    limits_count_from(lambda: keys)

    @tool(timeout=0.05)
    def pay(amount: float, runtime: ToolRuntime, currency: str = "EUR"):
        keys.append(runtime.idempotency_key)
        return release.wait(30)

    def turn(args):
        agent, _ = scripted([calling(("pay", args)), "ok"], [pay], checkpointer=saver)
        return results(drive(agent).invoke(GO, THREAD))[-1]

    try:
        assert "may have taken effect" in turn({"amount": 5}).text
    finally:
        release.set()
    pay.timeout = None
    for args in ({"amount": 6}, {"currency": "EUR", "amount": 5.0}, {"amount": 5}):
        turn(args)
    assert len(keys) == 4 and len(set(keys)) == 3 and keys[0] == keys[2]


def test_a_retry_of_a_call_that_was_cut_off_gets_the_same_key(saver):
    keys = []

    def pay(amount: int, runtime: ToolRuntime):
        keys.append(runtime.idempotency_key)
        if len(keys) == 1:
            raise KeyboardInterrupt

    agent, _ = scripted(
        [calling(("pay", {"amount": 5})) for _ in range(3)] + ["ok"], [pay], checkpointer=saver
    )
    with pytest.raises(KeyboardInterrupt):
        agent.invoke(GO, THREAD)
    agent.invoke({"messages": "try again"}, THREAD)
    assert keys[0] == keys[1] != keys[2]
