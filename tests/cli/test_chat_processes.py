"""`treadle chat` as users start it, against a provider on loopback."""

import json
import os
import subprocess
import sys
from threading import Event

import pytest

from tests.support.fake_provider import FakeProvider, Reply, error
from tests.support.terminal import Terminal, run

QUESTION = "What is 1234 * 5678?"
CALCULATION = Reply(calls=[("calculate", {"expression": "1234 * 5678"})])


@pytest.fixture
def provider(tmp_path):
    """Its address and key are in `.env`, where the command has to find them."""
    with FakeProvider().serve() as provider:
        lines = [f"{name}={value}\r\n" for name, value in provider.env.items() if name.startswith("OPENAI_")]
        (tmp_path / ".env").write_text("".join(lines), encoding="utf-8-sig")
        yield provider


def test_a_script_gets_the_answer_alone_and_a_new_process_has_the_thread(provider, tmp_path):
    provider.script(CALCULATION, lambda request: f"It is {request.last_text}.", error(401, "Bad key."))

    first = run(tmp_path, "chat", "--thread", "t", "-m", QUESTION)
    assert (first.returncode, first.stdout) == (0, "It is 7006652.\n")
    assert "Using openai:gpt-6-luna, as OPENAI_API_KEY is set." in first.stderr

    second = run(tmp_path, "chat", "--thread", "t", "--model", "openai-chat:other", "-m", "And again?")
    assert (second.returncode, second.stdout) == (1, "")
    assert second.stderr.startswith("error: ") and second.stderr.count("\n") == 1
    assert "OPENAI_API_KEY" in second.stderr
    assert provider.requests[-1].api == "openai-chat"
    assert QUESTION in json.dumps(provider.requests[-1].body)


def test_at_a_terminal_ctrl_c_stops_the_turn_and_the_chat_goes_on(provider, tmp_path):
    endless = Reply("Once upon a time " * 5000, delay=0.02)
    provider.script(CALCULATION, "It is **large**.\x1b]0;title\x07", endless)
    with Terminal(tmp_path, "chat", "--thread", "t") as terminal:
        terminal.say("x\x7f1234 * 5678?\x01What is ")  # Backspace, and Ctrl-A for the start of the line.
        terminal.expect('● calculate(expression="1234 * 5678")')
        terminal.expect("7006652")
        terminal.expect("It is large.")
        terminal.expect("tokens in")
        terminal.say("A story")
        terminal.expect("Once upon")
        terminal.type("\x03")
        terminal.expect("Stopped.")
        assert provider.hung_up.wait(30)
        terminal.say("Still there?")
        terminal.expect("You said: Still there?")
        terminal.expect("tokens in")
        terminal.expect("\n>")
        terminal.type("\x04")
        terminal.expect("To go on later: treadle chat --thread t")
        assert terminal.process.wait(30) == 0
    assert provider.requests[0].last_text == QUESTION
    assert b"\x1b]0;" not in terminal.raw
    assert not provider.refusals


def test_at_a_terminal_ctrl_c_stops_a_tool_and_an_edit_starts_from_the_arguments(tmp_path):
    (tmp_path / "app.py").write_text(
        """
import time
from treadle import AIMessage, create_agent, tool
from treadle.testing import ScriptedModel

def nap() -> str:
    time.sleep(100)

@tool(needs_approval=True)
def pay(amount: int) -> str:
    return f"Paid {amount}."

calls = [AIMessage(tool_calls=[{"name": n, "args": a}]) for n, a in [("nap", {}), ("pay", {"amount": 5})]]
agent = create_agent(ScriptedModel([*calls, "Finished."]), [nap, pay])
"""
    )
    with Terminal(tmp_path, "chat", "app.py:agent") as terminal:
        terminal.say("Rest")
        terminal.expect("nap()")
        terminal.type("\x03")
        terminal.expect("Stopped.")
        terminal.say("Pay")
        terminal.expect("Approve?")
        terminal.type("\x03")
        terminal.expect("Left open.")
        terminal.say("/continue")
        terminal.expect("Approve?")
        terminal.type("e\r")
        terminal.expect('Run with: {"amount": 5}')
        terminal.type("\x7f0}\r")
        terminal.expect("Paid 50.")
        terminal.expect("Finished.")
        terminal.say("/exit")
        terminal.expect("To go on later")
        assert terminal.process.wait(30) == 0


def test_help_loads_nothing_heavy():
    heavy = ["treadle.graph", "rich", "prompt_toolkit", "pydantic", "openai", "anthropic", "sqlite3"]
    code = f"import sys, treadle.cli.app; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.skipif(not os.environ.get("TREADLE_TEST_LOCAL_CHAT"), reason="set TREADLE_TEST_LOCAL_CHAT=1")
@pytest.mark.timeout(3600)
def test_with_no_key_the_local_model_calculates_and_a_new_process_recalls_the_question(tmp_path):
    first = run(tmp_path, "chat", "--thread", "t", "-m", QUESTION, timeout=1800)
    assert "> calculate(" in first.stderr and "as no API key is set" in first.stderr
    assert "7006652" in first.stdout.replace(",", "")

    second = run(tmp_path, "chat", "--thread", "t", "-m", "What did I just ask you?", timeout=1800)
    assert "1234" in second.stdout and "5678" in second.stdout


def test_a_line_typed_during_a_turn_steers_it(provider, tmp_path):
    typed = Event()

    def once_typed(request):
        assert typed.wait(30)
        return CALCULATION

    provider.script(once_typed)
    with Terminal(tmp_path, "chat") as terminal:
        terminal.say(QUESTION)
        terminal.expect("1 s · Ctrl-C stops")
        terminal.type("In wordz\x7fs\rhalf a li")
        terminal.expect("Steering: In words")
        typed.set()
        terminal.expect("You said: In words")
        terminal.expect("\n> half a li")
