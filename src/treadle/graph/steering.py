"""Sending a message to a thread that may be running. `engine/run/steering.py` is the receiving end."""

import os
from typing import NamedTuple

from treadle.engine.interface.control import START
from treadle.engine.program.nodes import Program
from treadle.engine.run.steering import MESSAGES, as_update, can_be_steered, taken_ids
from treadle.errors import ConfigError, InvalidUpdateError, ThreadBusyError
from treadle.storage.log.backend import Letter
from treadle.storage.log.reader import steadily
from treadle.storage.saver import Saver

STEER_ID = "steer_"
"""How the id of a steered message starts."""
LONGEST_STEER = 100_000
MOST_WAITING = 100


class Steered(NamedTuple):
    """A message that was sent to a thread with `steer`."""

    id: str
    """The id that it has in the thread, once it is there."""
    text: str
    is_running: bool
    """Whether a run was under way to take it. If none was, it waits for the thread's next run."""


def send(program: Program, saver: Saver, thread_id: str, text: str) -> Steered:
    """It blocks on the saver."""
    if not can_be_steered(program):
        raise ConfigError(
            f"steer needs a graph whose input has the key {MESSAGES!r} with a reducer, as MessagesState has."
        )
    letter = Letter(f"{STEER_ID}{os.urandom(12).hex()}", _checked(text))
    # One that the reducer refuses would fail every run of the thread.
    program.channels.apply(program.channels.initial(), [(START, [as_update([letter])])])
    if len(saver.inbox(thread_id)) >= MOST_WAITING:
        raise ThreadBusyError(
            f"{MOST_WAITING} messages already wait for this thread, so this one was not kept. "
            "Send it again once a run has taken them."
        )
    status = saver.post(thread_id, letter)
    if status is None:
        raise ConfigError(f"There is no thread {thread_id!r} to steer. Start it with invoke or stream.")
    return Steered(letter.id, text, status == "busy")


def waiting(saver: Saver, thread_id: str) -> list[Steered]:
    """It blocks on the saver."""
    letters = saver.inbox(thread_id)
    if not letters or (info := saver.get_thread(thread_id)) is None:
        return []
    taken = steadily(saver, thread_id, taken_ids)
    return [Steered(id, body.decode(), info.status == "busy") for id, body in letters if id not in taken]


def _checked(text: object) -> bytes:
    if not isinstance(text, str) or not text.strip():
        raise InvalidUpdateError(f"steer takes the text of a message, not {text!r:.60}.")
    if len(text) > LONGEST_STEER:
        raise InvalidUpdateError(
            f"steer takes at most {LONGEST_STEER:,} characters, not {len(text):,}. Send it as a run's input."
        )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidUpdateError(f"The message is not valid Unicode at character {error.start}.") from None
