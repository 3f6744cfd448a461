"""`treadle chat -m`: the answer on stdout, and everything else on stderr."""

import sys
from contextlib import closing
from typing import Any

from treadle.cli.chat.conversation import Conversation, is_approval, messages_of
from treadle.cli.chat.wording import as_json, call_line, question_line, read_answer
from treadle.cli.text import safe
from treadle.errors import ConfigError
from treadle.graph import Command, DoneEvent
from treadle.messages import HumanMessage
from treadle.tools import ToolStartEvent

PAUSED = 3


def answer_once(conversation: Conversation, text: str) -> int:
    """Take one turn, and give the exit status."""
    text = sys.stdin.read() if text == "-" else text
    if not text.strip():
        raise ConfigError("The message is empty. Give -m some text.")
    given: Any = {"messages": [HumanMessage(text)]}
    match conversation.state().interrupts:
        case [question] if not is_approval(question):
            given = Command(resume={question.id: read_answer(text, question)})
    about = f"Thread {conversation.thread_id}."
    if conversation.why_model:
        about += f" Using {conversation.model}, as {conversation.why_model}."
    try:
        done = _run(conversation, given)
    except Exception as error:
        error.add_note(about)
        raise
    if done.interrupts or done.next:
        for question in filter(is_approval, done.interrupts):
            if diff := question.value.get("diff"):
                _remark(diff)
        waits = " and ".join(map(question_line, done.interrupts)) or f"leave to run {', '.join(done.next)}"
        _remark(f"Paused for {waits}\nTo go on: {conversation.reopening()}")
        return PAUSED
    print(safe(_answer(done.values)))
    _remark(about)
    return 0


def _run(conversation: Conversation, given: Any) -> DoneEvent:
    with closing(conversation.events(given)) as events:
        for event in events:
            if isinstance(event, ToolStartEvent):
                _remark(f"> {call_line(event.call.name, event.call.args)}")
    assert isinstance(event, DoneEvent)
    return event


def _answer(values: Any) -> str:
    """The last message, or the state of a graph that answers in some other key."""
    last = messages_of(values)[-1:]
    if last and last[0].type != "human":
        if getattr(last[0], "stop_reason", None) == "length":
            _remark("The reply was cut off at the model's token limit.")
        return last[0].text
    return as_json(
        {k: v for k, v in values.items() if k != "messages"} if isinstance(values, dict) else values
    )


def _remark(text: str) -> None:
    print(safe(text), file=sys.stderr)
