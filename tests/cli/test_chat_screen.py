import io

import pytest
from rich.console import Console

from treadle.cli.chat.markdown import split_finished
from treadle.cli.chat.screen import Screen
from treadle.cli.chat.turn import Turn
from treadle.cli.text import one_line, safe
from treadle.engine.interface.events import NodeEndEvent
from treadle.graph import Interrupt
from treadle.models import TokenEvent


def shown(draw):
    console = Console(file=io.StringIO(), width=80)
    draw(Screen(console, console, "lead"))
    return console.file.getvalue().strip()


def token(agent, text):
    return TokenEvent(path=(), agent=agent, task_id=agent, text=text, message_id=agent)


@pytest.mark.parametrize(
    "text",
    ["2*3*4 and 2**3**2", "List<T> and <div>", "[red]x[/red] :smile:", "&#x202e;", "first\nsecond"],
)
def test_text_that_only_looks_like_markup_is_shown_as_written(text):
    assert shown(lambda screen: screen.reply(None, text)) == text


def test_a_link_shows_where_it_leads_and_cannot_smuggle_control_codes():
    text = shown(lambda screen: screen.reply(None, "[bank](http://evil.example) <http://a.example/%1B[2J>"))
    assert "bank (http://evil.example)" in text and "\x1b" not in text


def test_control_codes_are_spelt_out():
    assert safe("a\x1b[2J\x9b\r\u202e\ud800\r\n\té") == "a\\x1b[2J\\x9b\\r\\u202e\\ud800\n\té"
    assert one_line("one\n two three", 8) == "one two…"


def test_a_block_is_finished_only_once_the_next_has_begun():
    assert split_finished("a\n\n```\nb\n\nc\n") == ("a\n", "```\nb\n\nc\n")
    assert split_finished("1. a\n\n2") == ("", "1. a\n\n2")


def test_streaming_shows_what_the_whole_text_would():
    text = "Intro\n\n1. a\n2. b\n\n```python\nx = 1\n\ny = 2\n```\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\nEnd"
    streamed = shown(lambda screen: Turn(screen, []).follow(token("lead", each) for each in text))
    assert streamed.split() == shown(lambda screen: screen.reply(None, text)).split()


def test_agents_that_write_at_once_are_shown_one_after_the_other():
    end = NodeEndEvent(path=(), agent="b", task_id="b", step=1, update=None)
    events = [token("a", "A1 "), token("b", "B1 "), token("b", "B2"), end, token("a", "A2")]
    assert shown(lambda screen: Turn(screen, []).follow(events)) == "a\nA1 A2\n\nb\nB1 B2"


def test_an_approval_that_is_asked_again_says_why():
    value = {"type": "approval", "tool": "pay", "args": {"cents": 5}, "reason": "It was cut off."}
    text = shown(lambda screen: screen.question(Interrupt(value, id="1")))
    assert "It was cut off." in text and "cents: 5" in text


@pytest.mark.parametrize("plan", ["Dig.", ["Dig."], [{"text": "Dig.", "status": []}], [], None])
def test_a_key_that_is_only_named_plan_is_not_shown(plan):
    assert shown(lambda screen: screen.plan({"plan": plan})) == ""
