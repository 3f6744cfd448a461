"""Finding what is new in the conversation that a client sends.

An AG-UI client sends all its messages with each run, and never says what its user did. That is read from how
they differ from the thread's:

- Messages after the last one that both have are new.
- A user's message that the client has changed, or has dropped for a new one, was edited.
- A client that has dropped the replies to a user's message, and has nothing new, wants them made again.

A client may also lack messages through no wish of its user's: it was reloaded, or stopped in mid-run. So the
thread goes back only to a message of the user's, and never for a client that shares no message with it.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ag_ui import core as ui

from treadle.messages import BaseMessage, to_message
from treadle.server.protocols.ag_ui.messages import content_to_ui, from_ui, role_of

_SYSTEM = ("system", "developer")


@dataclass(slots=True)
class Difference:
    added: list[ui.Message] = field(default_factory=list)
    edited: int | None = None
    """The place of the first stored message that the added ones replace."""
    unanswered: int | None = None
    """The place of the user's message that the client's end with, if it adds none."""


def compare(sent: Sequence[ui.Message], stored: Sequence[BaseMessage], may_write: bool) -> Difference:
    talk = [each for each in sent if each.role in ("user", "assistant", "tool")]
    places = _places(talk, stored)
    shared = [(index, place) for index, place in enumerate(places) if place is not None]
    system = _new_system_messages(sent, stored)
    for index, place in shared:
        if talk[index].role == "user" and _is_changed(talk[index], stored[place]):
            # Replies that the client kept after it answered the old text.
            later = [each for each, at in zip(talk[index:], places[index:], strict=True) if at is None]
            return Difference([*system, talk[index], *(each for each in later if each.role == "user")], place)
    index, last = (shared[-1][0], max(place for _, place in shared)) if shared else (-1, -1)
    added = talk[index + 1 :]
    if stored or not may_write:
        # Replies that the thread lacks are a greeting of the front end's, or what a stopped run left behind.
        added = [each for each in added if each.role == "user"]
    if added:
        dropped = (place for place in range(last + 1, len(stored)) if stored[place].type == "human")
        return Difference([*system, *added], next(dropped, None) if shared else None)
    if shared and stored[last].type == "human":
        return Difference(unanswered=last)
    return Difference([] if stored else system)


def _places(talk: Sequence[ui.Message], stored: Sequence[BaseMessage]) -> list[int | None]:
    """Where the thread has each message. Some clients keep no ids, so history is also known by its words."""
    by_id = {message.id: place for place, message in enumerate(stored)}
    ids = {message.id for message in talk}
    alike: dict[Hashable, deque[int]] = defaultdict(deque)
    for place, message in enumerate(stored):
        if message.id not in ids:
            alike[role_of(message), getattr(message, "tool_call_id", message.text.strip())].append(place)
    # What the user says after the last reply is new, even if they have said it before.
    last_reply = max((index for index, each in enumerate(talk) if each.role != "user"), default=-1)
    places: list[int | None] = []
    reached = -1
    for index, each in enumerate(talk):
        found = by_id.get(each.id)
        if found is None and index <= last_reply:
            candidates = alike[each.role, getattr(each, "tool_call_id", _text(each))]
            while candidates and candidates[0] <= reached:
                candidates.popleft()
            found = candidates.popleft() if candidates else None
        places.append(found)
        reached = reached if found is None else found
    return places


def _text(message: ui.Message) -> str:
    content = message.content
    if isinstance(content, list):
        return "".join(part.text for part in content if isinstance(part, ui.TextPart)).strip()
    return str(content or "").strip()


def _is_changed(sent: ui.Message, stored: BaseMessage) -> bool:
    return (
        sent.id == stored.id
        and sent.content != content_to_ui(stored)
        and (to_message(from_ui(sent)).content != stored.content)
    )


def _new_system_messages(sent: Sequence[ui.Message], stored: Sequence[BaseMessage]) -> list[ui.Message]:
    known = {message.text for message in stored if message.type == "system"}
    return [each for each in sent if each.role in _SYSTEM and each.content not in known]
