"""CodeMode: the model's code calls tools, through pauses, crashes and forks."""

import json
import os
import signal
from pathlib import Path
from typing import Literal

import pytest
from typing_extensions import TypedDict

from tests.support.agents import THREAD, calling, results, scripted, short_lived_saver
from tests.support.forking import forking_with
from treadle import (
    Budget,
    BudgetExceededError,
    CodeMode,
    Command,
    ConfigError,
    ImagePart,
    ToolSearch,
    ToolStartEvent,
    Workspace,
    open_saver,
    tool,
    wrap_tool_call,
)
from treadle.testing import assert_replays, export_thread

forking = forking_with(__name__)
REFUNDS = '[refund(id=o["id"]) for o in orders() if o["late"]]'


class Order(TypedDict):
    id: int
    late: bool


def shop(made):
    def orders(sort: Literal["id", "date"] = "id") -> list[Order]:
        """All orders.

        Args:
            sort: What to sort by.
        """
        made.append("orders")
        return [{"id": n, "late": n != 2} for n in (1, 2, 3)]

    @tool(needs_approval=True)
    def refund(id: int) -> str:
        """Refund one."""
        made.append(id)
        return f"refunded {id}"

    return [orders, refund]


def coder(code, tools=(), mode=None, middleware=(), **options):
    def reply(request):
        return "Done" if request.messages[-1].type == "tool" else calling(("run_code", {"code": code}))

    return scripted(reply, tools, middleware=[*middleware, mode or CodeMode()], **options)


def result_of(code, tools=(), **limits):
    (result,) = results(coder(code, tools, CodeMode(**limits))[0].invoke({"messages": "Go"}, THREAD))
    return result


def test_the_model_sees_functions_and_gets_what_was_printed_and_the_value(drive):
    @tool(return_direct=True)
    def finish():
        """End."""

    def note(text: str):
        """Note."""

    tools = [*shop([]), finish, note]
    code = "found = orders('date')\nprint(len(found))\n{o['id']: o['late'] for o in found}"
    agent, model = coder(code, tools, CodeMode(direct=["note"]), system_prompt="Be brief.")
    (result,) = results(drive(agent).invoke({"messages": "Go"}, THREAD))
    assert result.text == 'Printed:\n3\nValue:\n{"1": true, "2": false, "3": true}'
    first, second = model.requests
    assert [each.name for each in first.tools] == ["finish", "note", "run_code"]
    assert first.messages[0].text.startswith("Be brief.")
    assert (
        """def orders(sort: Literal['id', 'date'] = 'id') -> list[{"id": int, "late": bool}]:\n"""
        '    """All orders.\n    sort: What to sort by."""'
    ) in first.messages[0].text
    assert (first.tools, first.messages[0].text) == (second.tools, second.messages[0].text)


def test_each_approval_pauses_and_another_process_goes_on_and_a_fork_asks_again(db, drive):
    made, asked, given = [], [], {"messages": "Refund the late ones"}
    for _ in range(3):
        with open_saver(db) as saver:
            agent, _ = coder(REFUNDS, shop(made), checkpointer=saver, budget=Budget(tool_calls=4))
            state = drive(agent).invoke(given, THREAD)
            asked += [each.value["args"] for each in state.get("__interrupt__", ())]
            given = Command(resume=True)
    assert (made, asked) == (["orders", 1, 3], [{"id": 1}, {"id": 3}])
    assert json.loads(results(state)[0].text) == ["refunded 1", "refunded 3"]
    with open_saver(db) as saver:
        agent = agent.with_storage(saver)
        assert assert_replays(agent, export_thread(saver, "t")).tool_calls == 3
        before = next(each for each in agent.get_state_history(THREAD) if each.next == ("tools",))
        assert drive(agent).invoke(None, before.config)["__interrupt__"][0].value["args"] == {"id": 1}
        assert made == ["orders", 1, 3, "orders"]


def test_after_a_rejection_or_a_new_message_the_model_knows_what_was_done():
    for last in (Command(resume=False), {"messages": "Stop"}):
        agent, _ = coder(REFUNDS, shop([]))
        for given in ({"messages": "Go"}, Command(resume=True), last):
            state = agent.invoke(given, THREAD)
        result = results(state)[0]
        assert result.status == "error"
        assert "refunded 1" in result.text and "refunded 3" not in result.text


UNSTEADY = """
import asyncio, datetime, os, random, time
sent = []
for n in range(4):
    text = f"{random.random()} {time.time()} {datetime.datetime.now()} {os.urandom(2).hex()} {id([])}"
    time.sleep(0.001)
    await asyncio.sleep(0.001)
    send(text)
    sent.append(text)
    wait(n)
sent
"""


def sending(db, path, dies_at):
    def send(text: str):
        """Send."""
        with Path(path).open("a") as file:
            print(text, file=file)

    def wait(n: int):
        """Wait."""
        if n == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)

    with short_lived_saver(db) as saver:
        agent, _ = coder(UNSTEADY, [send, wait], checkpointer=saver)
        return agent.invoke(None if saver.get_thread("t") else {"messages": "Go"}, THREAD)


def test_code_that_reads_the_clock_and_draws_lots_repeats_no_call_after_kills(db, tmp_path):
    for dies_at in (0, 2):
        child = forking.Process(target=sending, args=(db, tmp_path / "sent", dies_at))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    (result,) = results(sending(db, tmp_path / "sent", None))
    sent = (tmp_path / "sent").read_text().splitlines()
    assert json.loads(result.text) == sent
    assert len({line.split()[0] for line in sent}) == 4


def test_budgets_middleware_and_events_see_the_inner_calls():
    made, seen = [], []

    @wrap_tool_call
    def watch(request, handler):
        seen.append(request.name)
        return handler(request)

    code = "len([orders() for _ in range(4)])"
    agent, _ = coder(code, shop(made), middleware=[watch], budget=Budget(tool_calls=3))
    with pytest.raises(BudgetExceededError):
        agent.invoke({"messages": "Go"}, THREAD)
    assert (len(made), seen[:3]) == (2, ["run_code", "orders", "orders"])
    started = [each.call.name for each in agent.events(None, THREAD) if isinstance(each, ToolStartEvent)]
    assert (len(made), started) == (4, ["run_code", "orders", "orders"])


BOMB = "a = [1]\nfor _ in range(60):\n    a = [a, a]\n"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("while True:\n    try:\n        pass\n    except BaseException:\n        pass", "time limit"),
        ("import time\nwhile True:\n    time.sleep(100)", "may sleep for only"),
        ("orders(float('nan'))", "The input of orders() cannot"),
        ("import time\nwhile True:\n    time.time()", "limit"),
        ("while True:\n    try:\n        orders()\n    except BaseException:\n        pass", "3 tool calls"),
        ("'x' * 10**10", "MemoryError"),
        ("'x' * 10**7", "20,000 characters"),
        ("print('x' * 10**7)", "20,000 characters"),
        ("raise ValueError('x' * 10**7)", "ValueError"),
        (BOMB + "a", "20,000 characters"),
        (BOMB + "orders(a)", "2,000,000 characters"),
        (BOMB + "class A:\n    pass\nb = A()\nb.a = a\nb", "20,000 characters"),
        ("a = []\nfor _ in range(5000):\n    a = [a]\na", "JSON"),
        ("7**6000", "JSON"),
        ("def f():\n    f()\nf()", "RecursionError"),
        ("open('notes.txt', 'w')", "PermissionError"),
        ("import subprocess", "ModuleNotFoundError"),
        ("def (", "SyntaxError"),
        ("run_code('1')", "NameError"),
        ("orders('id', 2)", "too many arguments"),
        ("orders('size')", "Fix its arguments"),
    ],
)
def test_bad_code_gives_a_short_error_result(code, cause):
    result = result_of(code, shop([]), timeout=0.2 if cause == "time limit" else 5, max_calls=3)
    assert (result.status, len(result.text) < 5000) == ("error", True)
    assert cause in result.text


def test_odd_names_awaits_images_and_updates():
    picture = ImagePart(url="https://example.com/a.png")
    tools = [
        tool("take-photo", description="Take one.")(lambda: ["Taken", picture]),
        tool("sum", description="Add.")(lambda a, b: a + b),
        tool("text", description="Text that looks like JSON.")(lambda: "[1]"),
    ]
    result = result_of("add = sum_\n[await take_photo(), add(1, b=2), sum([4]), text()]", tools)
    assert (json.loads(result.text), result.content[-1]) == (["Taken", 3, 4, "[1]"], picture)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"max_calls": 1.5}, {"direct": [print]}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        CodeMode(**options)


@pytest.mark.parametrize("order", [1, -1])
def test_code_calls_searchable_tools_and_edits_the_workspace(order):
    code = """
write_file('late.txt', 'ids:')
for each in orders():
    edit_file('late.txt', 'ids:', f"ids: {each['id']}")
"""
    middleware = [Workspace(), ToolSearch(shop([])), CodeMode()][::order]
    agent, model = scripted([calling(("run_code", {"code": code})), "Done"], middleware=middleware)
    assert agent.invoke({"messages": "Go"}, THREAD)["files"] == {"late.txt": "ids: 3 2 1"}
    assert {each.name for each in model.requests[0].tools} == {"run_code", "search_tools", "use_tool"}
    assert "def orders" not in model.requests[0].messages[0].text


def test_tools_that_stay_listed_can_be_called_from_code_too():
    agent, model = coder("len(orders())", shop([]), CodeMode(keep_listed=True))
    assert results(agent.invoke({"messages": "Go"}, THREAD))[0].text == "3"
    assert [each.name for each in model.requests[0].tools] == ["orders", "refund", "run_code"]
    assert "def orders" not in model.requests[0].messages[0].text


def test_a_comprehensions_variable_may_have_the_name_of_a_builtin():
    code = (
        "[id for id in [1]], {type: max for (type, max) in [('a', 2)]}, [input for input in [3]], max(4, 5)"
    )
    assert json.loads(result_of(code).text) == [[1], {"a": 2}, [3], 5]


@pytest.mark.parametrize(
    "code",
    [
        "import asyncio\n'é\\d'; await asyncio.gather(*[refund(id=n) for n in (1, 3)])",
        "from asyncio import gather as both\nawait (both(refund(1),\r\n refund(3), return_exceptions=True))",
        "import asyncio as aio\nasync def one(n):\n    await aio.sleep(0)\n    return await refund(n)\n"
        "async def main():\n    tasks = [aio.create_task(one(1)), one(3)]\n"
        "    return [await aio.gather(*tasks)][0]\naio.run(main())",
        "import asyncio\ndone = []\nasync def one(n):\n    done.append(refund(n))\n"
        "[asyncio.create_task(one(n)) for n in (1, 3)]\ndone",
        "calls = [refund(1), refund(3)]\n[f'{await each}' for each in calls]",
    ],
)
def test_code_may_take_tools_for_coroutines(code):
    agent, _ = coder(code, shop(made := []))
    for given in ({"messages": "Go"}, Command(resume=True), Command(resume=True)):
        state = agent.invoke(given, THREAD)
    assert (results(state)[0].text, made) == ('["refunded 1", "refunded 3"]', [1, 3])


@pytest.mark.parametrize("ending", ["time.time()", "raise ValueError(time.time())"])
def test_a_replay_has_the_recorded_clock_and_random_numbers(ending):
    code = f"import random, time\nrefund(int(time.time() * 1e6))\nrefund(random.randint(0, 10**9))\n{ending}"
    agent, _ = coder(code, shop([]))
    for given in ({"messages": "Go"}, Command(resume=True), Command(resume=True)):
        agent.invoke(given, THREAD)
    assert assert_replays(agent, export_thread(agent.checkpointer, "t")).tool_calls == 2
