"""`treadle chat` and `treadle draw` through `main`, with their input on a pipe."""

import io
import json
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TypedDict

import pytest

from tests.support.fake_provider import FakeProvider, Reply, error
from tests.support.terminal import SETTINGS
from treadle import START, AIMessage, MessagesState, StateGraph, create_agent, interrupt, tool
from treadle.cli import main
from treadle.cli.chat import opening
from treadle.testing import ScriptedModel

MCP_SERVER = Path(__file__).parents[1] / "support" / "mcp_server.py"
REFUND = ("refund", {"order_id": 1001, "amount": 10, "reason": "dented"})


@pytest.fixture
def treadle(tmp_path, monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TREADLE_DB", str(tmp_path / ".threads.db"))
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr("treadle_tools.shop.user_data_path", lambda *args, **kwargs: tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def call(*args, typed=()):
        monkeypatch.setattr(sys, "argv", ["treadle", *args])
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in typed)))
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return call


@pytest.fixture
def provider(treadle, monkeypatch):
    with FakeProvider().serve() as provider:
        for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"):
            monkeypatch.setenv(name, provider.env[name])
        yield provider
    assert not provider.refusals


@pytest.fixture
def target(monkeypatch):
    def publish(graph):
        module = ModuleType("published")
        module.app = graph
        monkeypatch.setitem(sys.modules, "published", module)
        return "published:app"

    return publish


def one_node(node):
    return StateGraph(MessagesState).add_node("only", node).add_edge(START, "only")


def start_refund(provider):
    provider.script(Reply(calls=[("transfer_to_refunds", {})]), Reply("I can do that.", calls=[REFUND]))


def test_commands_change_the_model_and_the_thread(treadle, provider):
    typed = [
        "one",
        "/model nope:x",
        "/model openai-chat:b",
        "two",
        "/new",
        "three",
        "/hlep",
        "/help",
        "/a/b?",
    ]
    result = treadle("chat", typed=[*typed, "/exit", "never sent"])

    assert [(each.api, each.last_text) for each in provider.requests] == [
        ("openai", "one"),
        ("openai-chat", "two"),
        ("openai-chat", "three"),
        ("openai-chat", "/a/b?"),
    ]
    assert [len(each.body["messages"]) for each in provider.requests[1:3]] == [4, 2]
    assert "Unknown model provider 'nope'" in result.err and "Did you mean '/help'?" in result.err
    assert "Start a new thread" in result.out and "--model openai-chat:b --thread" in result.out


def test_a_reopened_thread_shows_its_recent_turns(treadle, provider):
    treadle("chat", "--thread", "t", typed=[f"turn {number}" for number in range(5)])
    out = treadle("chat", "--thread", "t").out
    assert "2 earlier turns" in out and "turn 1" not in out
    assert "> turn 2\n\nYou said: turn 2\n" in out and "You said: turn 4" in out


def test_a_failed_turn_keeps_the_message_and_can_be_continued(treadle, provider):
    provider.script(error(401))
    assert treadle("chat", "--thread", "t", typed=["keep me"]).status == 1
    result = treadle("chat", "--thread", "t", typed=["/continue"])
    assert result.status == 0 and "did not finish" in result.out and "You said: keep me" in result.out


def test_a_reply_that_restarts_is_shown_once(treadle, provider, monkeypatch):
    monkeypatch.setattr("treadle.models.providers.faults.FIRST_PAUSE", 0)
    provider.script(Reply("A false start", ends_early=True), "The real reply")
    out = treadle("chat", typed=["hi"]).out
    assert "false" not in out and out.count("The real reply") == 1


@pytest.mark.parametrize(
    ("typed", "outcome"),
    [
        (["", "maybe", "y"], "Refunded $10.00 on order 1001."),
        (["n", "Too old"], "The user rejected this call, so it did not run. Reason: Too old"),
        (["e", "{oops", json.dumps({**REFUND[1], "amount": 4})], "Refunded $4.00 on order 1001."),
    ],
)
def test_a_script_pauses_and_the_reopened_thread_asks(treadle, provider, typed, outcome):
    start_refund(provider)
    paused = treadle("chat", "support", "--thread", "t", "-m", "My kettle is dented")
    assert (paused.status, paused.out) == (3, "")
    assert "approval of refund(order_id=1001" in paused.err
    assert "To go on: treadle chat support --thread t" in paused.err

    out = treadle("chat", "--thread", "t", typed=typed).out
    assert out.count("refunds\nI can do that.") == out.count("I can do that.") == 1
    assert "refunds wants to run refund" in out
    assert provider.requests[-1].last_text == outcome


def test_an_edit_that_does_not_fit_is_asked_for_again(treadle, provider):
    start_refund(provider)
    result = treadle("chat", "support", typed=["Refund", "e", '{"order_id": "x"}', "y"])
    assert "do not fit 'refund'" in result.err and result.out.count("wants to run") == 2
    assert provider.requests[-1].last_text == "Refunded $10.00 on order 1001."


def test_an_approval_shows_all_of_each_call_and_each_gets_its_own_answer(treadle, target):
    sent = []

    @tool(needs_approval=True)
    def send(text: str) -> None:
        sent.append(text)

    long = "word " * 300 + "\n\x1b[2Kthe end"
    calls = [{"name": "send", "args": {"text": text}} for text in (long, "short")]
    agent = create_agent(ScriptedModel([AIMessage(tool_calls=calls), "Done"]), [send])
    out = treadle("chat", target(agent), typed=["Go", "n", "", "y"]).out
    assert sent == ["short"]
    assert "\\x1b[2Kthe end" in out and "\x1b" not in out


def test_other_pauses_are_asked_as_questions(treadle, target):
    def node(state):
        answers = interrupt("Which city?"), interrupt({"how": "many"}, response_schema=int)
        return {"messages": [("ai", repr(answers))]}

    name = target(one_node(node))
    result = treadle("chat", name, typed=["Book", "Oslo", "lots", "2"])
    assert "Which city?" in result.out and "does not fit" in result.err and "('Oslo', 2)" in result.out

    steps = [treadle("chat", name, "--thread", "t", "-m", text) for text in ("Book", "Rome", "3")]
    assert [(step.status, step.out) for step in steps] == [(3, ""), (3, ""), (0, "('Rome', 3)\n")]


def test_a_breakpoint_waits_for_continue(treadle, target):
    graph = one_node(lambda state: {"messages": [("ai", "Ran")]}).compile(interrupt_before=["only"])
    out = treadle("chat", target(graph), typed=["Go", "/continue", "/continue"]).out
    assert out.index("Paused before only") < out.index("Ran") < out.index("Nothing is unfinished")


def test_a_graph_keeps_its_own_model_and_one_without_gets_the_default(treadle, provider, target):
    own = target(create_agent(ScriptedModel(["My own"])))
    assert treadle("chat", own, "-m", "hi").out == "My own\n"
    assert treadle("chat", own, "--model", "openai:x", "-m", "hi").out == "You said: hi\n"
    assert (
        treadle("chat", target(create_agent()), "-m", "-", typed=["piped"]).out.strip() == "You said: piped"
    )


def test_another_graphs_thread_is_not_given_to_the_assistant(treadle, provider, target):
    treadle("chat", target(create_agent()), "--thread", "t", "-m", "hi")
    assert "belongs to the graph 'app'" in treadle("chat", "--thread", "t", "-m", "hi").err


def test_mcp_tools_reach_a_ready_made_agent(treadle, provider, tmp_path):
    servers = {"mcpServers": {"test": {"command": sys.executable, "args": [str(MCP_SERVER)]}}}
    (tmp_path / "mcp.json").write_text(json.dumps(servers))
    provider.script(Reply(calls=[("add", {"a": 2, "b": 40})]))
    assert treadle("chat", "--mcp", "mcp.json", "-m", "Add").out == "You said: 42\n"


def test_with_no_key_and_no_local_extra_it_says_what_to_do(treadle, monkeypatch):
    monkeypatch.setattr(opening, "find_spec", lambda name: None)
    result = treadle("chat", "-m", "hi")
    assert result.status == 1 and "OPENAI_API_KEY" in result.err and ".[local]" in result.err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["draw", "asistant"], "Did you mean 'assistant'?"),
        (["draw", "missing.py:app"], "There is no file missing.py"),
        (["draw", "no_such_module:app"], "There is no module 'no_such_module'"),
        (["draw", "broken.py"], "broken.py:attribute"),
        (["draw", "broken.py:app"], "No module named 'not_installed'. While loading"),
        (["draw", "json:nothing"], "It defines no graph."),
        (["draw", "os:sep"], "gives a str, not a Treadle graph"),
        (["draw", "json:loads"], "cannot call"),
        (["chat", "--model", "openai:x", "-m", " "], "The message is empty"),
        (["chat", "--model", "openai:x", "-m", "hi"], "OPENAI_API_KEY"),
        (["chat", "--model", "gemini:x"], "Unknown model provider"),
        (["chat", "--model", "openai:x", "--db", "broken.py"], "broken.py"),
        (["chat", "--mcp", "missing.json"], "missing.json"),
    ],
)
def test_a_mistake_is_one_line(treadle, tmp_path, args, message):
    (tmp_path / "broken.py").write_text("import not_installed\n" * 20)
    result = treadle(*args)
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("error: ") and result.err.count("\n") == 1 and message in result.err


def test_a_graph_without_messages_is_drawn_but_cannot_chat(treadle, target):
    class Counter(TypedDict):
        count: int

    name = target(lambda: StateGraph(Counter).add_node("add", dict).add_edge(START, "add"))
    assert "__start__ --> add;" in treadle("draw", name).out
    assert "has no 'messages'" in treadle("chat", name).err


def test_draw_opens_a_team_without_a_key(treadle):
    assert "triage -.-> refunds;" in treadle("draw", "support").out
    assert "subgraph reader" in treadle("draw", "researcher", "--xray").out


def test_a_file_target_imports_its_neighbours_and_hides_no_module(treadle, tmp_path):
    folder = tmp_path / "my app"
    folder.mkdir()
    (folder / "neighbour_of_json.py").write_text("from treadle import create_agent\napp = create_agent()\n")
    (folder / "json.py").write_text("from neighbour_of_json import app\n")
    assert "tools --> model;" in treadle("draw", "my app/json.py:app").out
    assert sys.modules["json"] is json


def test_the_coder_shows_its_plan_and_a_diff_and_edits_once_approved(treadle, provider):
    Path("a.py").write_text("x = 1\ny = 2\n")
    steps = [{"text": "Read [red]it", "status": "done"}, {"text": "Mend\x1b it", "status": "in_progress"}]
    edit = {"path": "a.py", "old_text": "y = 2", "new_text": "y = 3\x1b[2J"}
    provider.script(Reply(calls=[("update_plan", {"steps": steps}), ("edit_file", edit)]), "Mended.")
    out = treadle("chat", "coder", "--thread", "t", typed=["/plan", "Mend it", "y", "/plan"]).out
    plan = "Plan, 1 of 2 done\n  ✓ Read [red]it\n  ▸ Mend\\x1b it"
    assert "There is no plan." in out and out.count(plan) == 2 and "\x1b" not in out
    assert "│ -y = 2 " in out and "│ +y = 3\\x1b[2J " in out
    assert Path("a.py").read_text() == "x = 1\ny = 3\x1b[2J\n"
    assert plan in treadle("chat", "--thread", "t").out
