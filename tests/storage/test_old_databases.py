"""Databases that released versions wrote. They never change, and every later version must open them whole.

For a new format version, add its files with `python -m tests.storage.test_old_databases N`.
"""

import operator
import shutil
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypedDict

import psycopg
import pydantic
import pytest

from treadle import (
    END,
    START,
    AIMessage,
    Command,
    HumanMessage,
    ImagePart,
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


def thread(name):
    return {"configurable": {"thread_id": name}}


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


@pytest.fixture(params=sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def old(request, tmp_path):
    if request.param.suffix == ".sqlite":
        return shutil.copy(request.param, tmp_path / "old.db")
    url = request.getfixturevalue("postgres_url")
    with psycopg.connect(url) as connection:
        connection.execute(request.param.read_bytes())
    return url


def test_an_old_database_opens_whole_and_its_threads_go_on(old):
    effects = []
    with open_saver(old) as saver, open_store(old) as store:
        statuses = {info.thread_id: info.status for info in saver.list_threads()}
        assert statuses == {"chat": "interrupted", "workflow": "interrupted", "counter": "idle"}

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


if __name__ == "__main__":
    from tests.support.postgres import PostgresServer

    stem = FIXTURES / f"format-{sys.argv[1]}"
    write(stem.with_suffix(".sqlite"))
    with PostgresServer() as server:
        write(url := server.create_database())
        stem.with_suffix(".sql").write_bytes(server.dump(url))
