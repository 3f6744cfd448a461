"""Databases and exports of each format. They never change, and every later version must open them whole.

For a new format version, add its files with `python -m tests.storage.test_old_databases N`.
"""

import json
import operator
import shutil
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypedDict
from unittest.mock import patch

import psycopg
import pydantic
import pytest

from treadle import (
    END,
    START,
    AIMessage,
    Budget,
    BudgetExceededError,
    Command,
    HumanMessage,
    ImagePart,
    MessagesState,
    Send,
    StateGraph,
    Usage,
    create_agent,
    interrupt,
    open_saver,
    open_store,
    register_type,
    task,
    tool,
)
from treadle.storage.log.backend import Record
from treadle.testing import ScriptedModel, assert_replays, export_thread

FIXTURES = Path(__file__).parent / "fixtures"


@dataclass
class Line:
    price: Decimal


class Invoice(pydantic.BaseModel):
    lines: list[Line]
    due: datetime


register_type(Line, name="line")
register_type(Invoice, name="invoice")
ODD = {
    1: (b"\0", {2**70}, "\ud800"),
    "$": Invoice(lines=[Line(Decimal("1.10"))], due=datetime(2026, 1, 2, tzinfo=UTC)),
}
PICTURE = HumanMessage(["Refund this.", ImagePart(url="https://example.com/a.png")], id="first")
CALLS = [{"name": "email", "args": {}, "id": "a"}, {"name": "refund", "args": {"amount": 5}, "id": "b"}]


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    odd: dict
    count: int


def thread(name, **more):
    return {"configurable": {"thread_id": name, **more}}


def shop(saver, effects, replies):
    @tool
    def email() -> str:
        """Send an email."""
        effects.append("email")
        return "sent"

    @tool(needs_approval=True)
    def refund(amount: int) -> str:
        """Pay back."""
        effects.append("refund")
        return "refunded"

    return create_agent(ScriptedModel(replies), [email, refund], name="shop", checkpointer=saver)


def workflow(saver, effects):
    @task
    def prepare(name):
        effects.append(name)
        return name

    def ask(state):
        return {"log": [(prepare(state["count"]).result(), interrupt("first?"), interrupt("second?"))]}

    child = (
        StateGraph(State).add_sequence([("begin", lambda state: {"log": ["begun"]}), ask]).add_entry("begin")
    )
    builder = StateGraph(State).add_node("child", child.compile()).add_edge(["child", "side"], "join")
    builder.add_node("side", lambda state: effects.append("side") or {"odd": ODD}).add_edge(START, "side")
    builder.add_node("join", lambda state: {"log": ["joined"]})
    return builder.add_conditional_edges(START, lambda state: Send("child", {"count": 7})).compile(saver)


def counter(saver):
    builder = StateGraph(State).add_node("up", lambda state: {"count": state["count"] + 1}).add_entry("up")
    return builder.add_edge("up", condition=lambda state: "up" if state["count"] < 150 else END).compile(
        saver
    )


def write(db):
    with open_saver(db) as saver, open_store(db) as store:
        asking = AIMessage("On it.", tool_calls=CALLS, usage=Usage(input_tokens=9, output_tokens=3))
        shop(saver, [], [asking]).invoke({"messages": PICTURE}, thread("chat"))
        graph = workflow(saver, [])
        graph.invoke({"log": ["in"]}, thread("workflow"))
        graph.invoke(Command(resume=None), thread("workflow"))
        graph.update_state(thread("workflow"), {"log": ["edited"]})
        counter(saver).invoke({"count": 0}, thread("counter"))
        saver.prune("counter", keep_last=20)
        store.put(("users", "1"), "likes", {"text": "walking in the rain", "since": Decimal(2020)})


class Draft(TypedDict, total=False):
    text: str
    records: list


DRAFT = {"text": " ".join(map(str, range(600))), "records": [{"id": n, "body": str(n) * 400} for n in (1, 2)]}


def editor(saver, migrations=()):
    def revise(state):
        first, second = state["records"]
        return {"text": state["text"].replace(" 300 ", " x "), "records": [first, second | {"seen": True}]}

    return StateGraph(Draft).add_node(revise).add_entry("revise").compile(saver, migrations=migrations)


def signed(values):
    return values | {"text": values["text"] + " signed"}


def helper(saver):
    budget = Budget(model_calls=3, per="thread")
    return create_agent(ScriptedModel(lambda request: "Yes."), [], budget=budget, checkpointer=saver)


LONG_CHAT = [text for turn in range(20) for text in (f"turn {turn}", f"TURN {turn}")]


def echo(saver):
    def shout(state):
        return {"messages": AIMessage(state["messages"][-1].text.upper())}

    return StateGraph(MessagesState).add_node(shout).add_entry("shout").compile(saver)


def write_what_format_2_adds(db):
    with open_saver(db) as saver:
        editor(saver).invoke(DRAFT, thread("draft"))
        editor(saver, [signed]).invoke({}, thread("draft"))
        helper(saver).invoke({"messages": "One?"}, thread("steered", idempotency_key="first"))
        helper(saver).steer(thread("steered"), "Two?")
        helper(saver).invoke(None, thread("steered"))
        helper(saver).steer(thread("steered"), "Three?")
        with patch("treadle.storage.log.appender._STRETCH", 4000):
            for text in LONG_CHAT[::2]:
                echo(saver).invoke({"messages": text}, thread("long"))


def databases(since):
    found = [path for path in sorted(FIXTURES.glob("format-*")) if int(path.stem.split("-")[1]) >= since]
    return pytest.mark.parametrize("old", found, ids=lambda path: path.name, indirect=True)


@pytest.fixture
def old(request, tmp_path):
    if request.param.suffix == ".sqlite":
        return shutil.copy(request.param, tmp_path / "old.db")
    url = request.getfixturevalue("postgres_url")
    with psycopg.connect(url) as connection:
        connection.execute(request.param.read_bytes())
    return url


@databases(since=1)
def test_an_old_database_opens_whole_and_its_threads_go_on(old):
    effects = []
    with open_saver(old) as saver, open_store(old) as store:
        statuses = {info.thread_id: info.status for info in saver.list_threads()}
        assert [statuses[name] for name in ("chat", "workflow", "counter")] == ["interrupted"] * 2 + ["idle"]

        messages = shop(saver, effects, ["Done."]).invoke(Command(resume=True), thread("chat"))["messages"]
        assert (messages[0], messages[1].usage.input_tokens) == (PICTURE, 9)
        assert [message.text for message in messages[1:]] == ["On it.", "sent", "refunded", "Done."]

        state = workflow(saver, effects).invoke(Command(resume="b"), thread("workflow"))
        assert state == {"log": ["in", "edited", "begun", (7, None, "b"), "joined"], "odd": ODD}
        assert effects == ["refund"]
        replayed = assert_replays(shop(None, effects, []), export_thread(saver, "chat"))
        assert (replayed.model_calls, replayed.tool_calls, effects) == (2, 2, ["refund"])

        history = counter(saver).get_state_history(thread("counter"))
        assert [state.values["count"] for state in history] == list(range(150, 130, -1))
        assert store.search(("users",), query="rain")[0].value["since"] == Decimal(2020)


@pytest.mark.parametrize("key", ["@turn:a", "@thread:letters taken", "@pruned", "@shortcut", "@key:a"])
def test_a_key_of_format_1_is_a_repeat_whatever_it_looks_like(tmp_path, key):
    with open_saver(shutil.copy(FIXTURES / "format-1.sqlite", tmp_path / "old.db")) as saver:
        lease = saver.acquire("counter")
        saver.release(lease, None, [Record(lease.head + 1, f"!{key}", b'{"ended":true}')])
        for _ in range(2):
            assert (
                counter(saver).invoke({"count": 200}, thread("counter", idempotency_key=key))["count"] == 150
            )
            counter(saver).invoke({"count": 149}, thread("counter"))
            assert saver.prune("counter", keep_last=1)


@databases(since=2)
def test_edits_migrations_budgets_keys_and_steers_are_kept(old):
    with open_saver(old) as saver:
        assert editor(saver, [signed]).get_state(thread("draft")).values == {
            "text": DRAFT["text"].replace(" 300 ", " x ") + " signed",
            "records": [DRAFT["records"][0], DRAFT["records"][1] | {"seen": True}],
        }
        agent, config = helper(saver), thread("steered")
        assert [each.text for each in agent.waiting_steers(config)] == ["Three?"]
        messages = agent.invoke(None, config)["messages"]
        assert [message.text for message in messages] == ["One?", "Yes.", "Two?", "Yes.", "Three?", "Yes."]
        repeated = agent.invoke({"messages": "One?"}, thread("steered", idempotency_key="first"))
        assert repeated["messages"] == messages
        with pytest.raises(BudgetExceededError):
            agent.invoke({"messages": "Four?"}, config)


@databases(since=2)
def test_a_long_thread_loads_by_its_shortcuts(old):
    with open_saver(old) as saver, patch.object(saver, "read_some", wraps=saver.read_some) as read_some:
        assert [each.text for each in echo(saver).get_state(thread("long")).values["messages"]] == LONG_CHAT
        assert read_some.called


@pytest.mark.parametrize("export", sorted(FIXTURES.glob("export-*")), ids=lambda path: path.name)
def test_an_old_export_replays(export):
    replayed = assert_replays(shop(None, effects := [], []), export)
    assert (replayed.model_calls, replayed.tool_calls, effects) == (2, 2, [])


def write_export(path):
    with open_saver(":memory:") as saver:
        agent = shop(saver, [], [AIMessage("On it.", tool_calls=CALLS), "Done."])
        agent.invoke({"messages": PICTURE}, thread("chat"))
        agent.invoke(Command(resume=True), thread("chat"))
        path.write_text(json.dumps(export_thread(saver, "chat")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    from tests.support.postgres import PostgresServer

    stem = FIXTURES / f"format-{sys.argv[1]}"
    write_export(FIXTURES / f"export-{sys.argv[1]}.json")
    with PostgresServer() as server:
        for db in stem.with_suffix(".sqlite"), (url := server.create_database()):
            write(db)
            write_what_format_2_adds(db)
        stem.with_suffix(".sql").write_bytes(server.dump(url))
