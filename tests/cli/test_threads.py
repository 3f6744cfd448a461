import json
import operator
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated, TypedDict

import pytest
from typer.testing import CliRunner

from treadle import (
    START,
    AIMessage,
    AnswerError,
    Command,
    ConfigError,
    MessagesState,
    SqliteSaver,
    StateGraph,
    StorageError,
    interrupt,
    open_saver,
    task,
)
from treadle.cli.app import app
from treadle.storage.codec.plain import plain
from treadle.storage.codec.trees import encode
from treadle.storage.log.export import read_export


class State(TypedDict):
    log: Annotated[list, operator.add]


@dataclass
class Order:
    total: int


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def chain(*nodes, saver=None, state=State):
    names = [(f"n{index}", node) for index, node in enumerate(nodes)]
    return StateGraph(state).add_sequence(names).add_edge(START, "n0").compile(checkpointer=saver)


def chat(saver):
    def reply(state):
        return {"messages": AIMessage(f"echo {state['messages'][-1].text}")}

    return chain(reply, saver=saver, state=MessagesState)


def ask(question):
    return lambda state: {"log": [interrupt(question)]}


class Threads:
    def __init__(self, db, saver):
        self.db, self.saver = db, saver

    def text(self, *args):
        return CliRunner().invoke(app, ["threads", *args, "--db", self.db], catch_exceptions=False).stdout

    def __call__(self, *args):
        return json.loads(self.text(*args, "--json"))


@pytest.fixture
def threads(tmp_path):
    with SqliteSaver(tmp_path / "threads.db") as saver:
        yield Threads(str(tmp_path / "threads.db"), saver)


def test_every_command_works_on_each_database(db):
    with open_saver(db) as saver:
        threads, graph = Threads(db, saver), chat(saver)
        for text in ("one", "two"):
            graph.invoke({"messages": text}, on("a"))
        chain(ask("sure?"), saver=saver).invoke({"log": []}, on("b"))

        assert [(t["thread_id"], t["status"]) for t in threads("list")] == [
            ("b", "interrupted"),
            ("a", "idle"),
        ]
        assert [t["thread_id"] for t in threads("list", "--status", "idle")] == ["a"]
        assert [question["value"] for question in threads("show", "b")["interrupts"]] == ["sure?"]
        assert "user: two\n  assistant: echo two" in threads.text("show", "a")

        threads("fork", "a", "c")
        assert len(graph.invoke({"messages": "three"}, on("c"))["messages"]) == 6
        assert len(threads("export", "a")["values"]["messages"]) == 4
        assert threads("prune", "c", "--keep-last", "1") == {"pruned": 8}
        assert threads("prune", "--older-than", "30d") == {"pruned": 0}
        assert threads("delete", "a", "b") == {"deleted": ["a", "b"]}
        assert [t["thread_id"] for t in threads("list")] == ["c"]
        assert len(graph.get_state(on("c")).values["messages"]) == 6


def test_a_fork_at_a_checkpoint_goes_on_from_there(threads):
    runs = []
    graph = chain(lambda s: {"log": ["a"]}, lambda s: runs.append(1) or {"log": ["b"]}, saver=threads.saver)
    graph.invoke({"log": []}, on("t"))
    middle = next(each for each in threads("show", "t", "--history")["history"] if each["next"] == ["n1"])
    assert threads("show", "t", "--checkpoint", middle["checkpoint_id"])["values"] == {"log": ["a"]}

    copy = threads("fork", "t", "--checkpoint", middle["checkpoint_id"])
    state = graph.get_state(on(copy["thread_id"]))
    assert (state.values, state.next) == ({"log": ["a"]}, ("n1",))
    assert state.config["configurable"]["checkpoint_id"] == copy["checkpoint_id"]
    assert graph.invoke(None, on(copy["thread_id"])) == {"log": ["a", "b"]}
    assert len(runs) == 2


@pytest.mark.parametrize("depth", [0, 2])
def test_a_paused_copy_has_its_own_question_and_repeats_nothing(threads, depth):
    sent = []

    def work(state):
        task(lambda: sent.append("email"))().result()
        return {"log": [task(lambda: interrupt("refund?"))().result()]}

    graph = chain(lambda s: sent.append("before"), work)
    for _ in range(depth):
        graph = chain(graph)
    graph = graph.with_storage(threads.saver)
    (question,) = graph.invoke({"log": []}, on("t"))["__interrupt__"]

    threads("fork", "t", "copy")
    assert threads("show", "copy")["status"] == "interrupted"
    with pytest.raises(AnswerError):
        graph.invoke(Command(resume={question.id: "yes"}), on("copy"))
    assert graph.invoke(Command(resume="no"), on("copy")) == {"log": ["no"]}
    assert graph.invoke(Command(resume="yes"), on("t")) == {"log": ["yes"]}
    assert sent == ["before", "email"]


def test_a_fork_never_inherits_an_answer(threads):
    graph = chain(lambda s: {"log": [interrupt("first"), interrupt("second")]}, saver=threads.saver)
    graph.invoke({"log": []}, on("t"))
    paused = graph.get_state(on("t")).config["configurable"]["checkpoint_id"]
    graph.invoke(Command(resume=1), on("t"))
    threads("fork", "t", "midway")
    graph.invoke(Command(resume=2), on("t"))
    threads("fork", "t", "afterwards", "--checkpoint", paused)

    for copy in ("midway", "afterwards"):
        assert [question.value for question in graph.get_state(on(copy)).interrupts] == ["first"]
        graph.invoke(Command(resume="x"), on(copy))
        assert graph.invoke(Command(resume="y"), on(copy)) == {"log": ["x", "y"]}


def test_a_fork_keeps_the_finished_steps_of_a_paused_subgraph(threads):
    graph = chain(chain(ask("first"), ask("second")), saver=threads.saver)
    graph.invoke({"log": []}, on("t"))
    graph.invoke(Command(resume=1), on("t"))
    threads("fork", "t", "copy")
    assert graph.invoke(Command(resume=2), on("copy")) == {"log": [1, 2]}


def test_mistakes_are_named_and_change_nothing(threads, tmp_path):
    for thread_id in ("alpha", "beta"):
        chat(threads.saver).invoke({"messages": thread_id}, on(thread_id))
    before = [threads("export", thread_id) for thread_id in ("alpha", "beta")]
    (tmp_path / "taken.json").write_text("mine")
    for args, message in [
        (["show", "alpah"], "Did you mean 'alpha'"),
        (["delete", "beta", "gamma"], "no thread 'gamma'"),
        (["fork", "alpha", "beta"], "already exists"),
        (["fork", "alpha", "new", "--checkpoint", "7"], "has no checkpoint '7'"),
        (["prune"], "--keep-last"),
        (["prune", "--older-than", "30"], "not an age"),
        (["list", "--status", "paused"], "not a thread status"),
        (["export", "alpha", "-o", str(tmp_path / "taken.json")], "File exists"),
    ]:
        with pytest.raises(ConfigError, match=message):
            threads(*args)
    assert [threads("export", each["thread_id"]) for each in threads("list")[::-1]] == before
    with pytest.raises(ConfigError, match="no database"):
        Threads(str(tmp_path / "typo.db"), None)("list")
    assert not (tmp_path / "typo.db").exists()


def test_a_thread_is_readable_in_a_process_without_its_classes(threads):
    text = "\x1b[2J\x9b[bold]Øst"
    chain(lambda s: {"log": [Order(3), text]}, saver=threads.saver).invoke({"log": []}, on("t"))
    for flags in ([], ["--json"]):
        command = [sys.executable, "-m", "treadle", "threads", "show", "t", "--db", threads.db, *flags]
        output = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
        assert "\x1b" not in output and "\x9b" not in output and "[bold]Øst" in output
    assert json.loads(output)["values"]["log"] == [{"type": f"{__name__}:Order", "total": 3}, text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_holds_every_record(threads, tmp_path, encoding):
    chain(chain(ask("sure?")), saver=threads.saver).invoke({"log": ["é\ud800", 2**70, b"\0"]}, on("t"))
    path = tmp_path / "t.json"
    threads("export", "t", "-o", str(path))
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text(path.read_text("utf-8"), encoding)
    copied, stored = (
        [(record.seq, record.scope, json.loads(record.body)) for record in saver.read("t")]
        for saver in (read_export(path).source, threads.saver)
    )
    assert copied == stored


def test_a_bad_export_is_refused(threads, tmp_path):
    chat(threads.saver).invoke({"messages": "hi"}, on("t"))
    exported = threads("export", "t")
    (tmp_path / "short.json").write_text(json.dumps(exported)[:-20])
    for source, message in [
        ({**exported, "version": 3}, "Upgrade"),
        ({**exported, "records": [{}]}, "damaged"),
        ({"messages": []}, "not an exported thread"),
        (tmp_path / "short.json", "cut short"),
    ]:
        with pytest.raises(StorageError, match=message):
            read_export(source)


def test_any_stored_value_reads_as_strict_json():
    value = {1: (date(2026, 1, 2), {3}), "$": [float("nan"), b"hi", "\ud800"]}
    assert plain(encode(value)) == {"1": ["2026-01-02", [3]], "$": ["nan", "aGk=", "\\ud800"]}
