"""The reducer that keeps a conversation in a graph's state."""

from operator import attrgetter
from typing import Annotated, Any, TypedDict

from treadle.errors import InvalidUpdateError
from treadle.graph import Reducer
from treadle.messages.convert import READY, Messages, copy_as, is_many, to_message, to_messages
from treadle.messages.histories import Histories
from treadle.messages.parts import new_id
from treadle.messages.types import AnyMessage, BaseMessage, RemoveMessage

REMOVE_ALL_MESSAGES = "__remove_all__"
"""As the id of a `RemoveMessage`, it removes every message before it."""

_id_of = attrgetter("id")

_LONG_HISTORY = 12
_ids_of_histories: Histories[set[str | None]] = Histories()
"""To compare two lists costs far less than to read the ids in one."""


class AddMessages(Reducer):
    """Append messages. One with a known id replaces the old one, and a `RemoveMessage` deletes it."""

    __name__ = "add_messages"
    pure = idempotent = immutable_items = True

    def __call__(self, left: Messages | None, right: Messages | None) -> list[AnyMessage]:
        new = _identified(right)
        if type(left) is list and _only_appends(left, new):
            return left + new
        return merged_by_id(_identified(left), new, RemoveMessage)

    def appended(self, current: list[Any], write: Any) -> list[Any] | None:
        new = _identified(write)
        return new if _only_appends(current, new) else None

    def __repr__(self) -> str:
        return self.__name__

    def first(self, write: Messages | None) -> list[AnyMessage]:
        return self([], write)

    def prepare(self, write: Messages | None) -> Any:
        """Give each message its id now, so that what is stored and what is streamed agree."""
        return (
            _identified(write)
            if type(write) is list or write is None or is_many(write)
            else _with_id(to_message(write))
        )

    def adapt(self, current: Messages | None, writes: list[Any]) -> list[Any]:
        """Leave out the removals of messages that the parent never had."""
        batches = [*map(_identified, writes)]
        if not any(RemoveMessage in map(type, batch) for batch in batches):
            return writes
        known = {REMOVE_ALL_MESSAGES, *map(_id_of, _identified(current))}
        known |= {message.id for batch in batches for message in batch if type(message) is not RemoveMessage}
        return [[message for message in batch if message.id in known] for batch in batches]


add_messages = AddMessages()
"""The reducer for a list of messages. It appends, and replaces or removes by id."""


def merged_by_id(old: list[Any], new: list[Any], removal: type[Any]) -> list[Any]:
    """For messages of any library that all have ids. `removal` is its class for removing one."""
    merged = {message.id: message for message in old}
    removed = set()
    for message in new:
        if not isinstance(message, removal):
            merged[message.id] = message
            removed.discard(message.id)
        elif message.id == REMOVE_ALL_MESSAGES:
            merged.clear()
        elif message.id in merged:
            removed.add(message.id)
        else:
            raise InvalidUpdateError(f"RemoveMessage names the id {message.id!r}, which no message has.")
    return [message for id, message in merged.items() if id not in removed]


def _only_appends(left: list[Any], new: list[Any]) -> bool:
    """The usual case. The history may be long, so it is only looked at by C code."""
    is_long = len(left) >= _LONG_HISTORY
    remembered = _ids_of_histories.take(left[0]) if is_long else None
    if remembered and remembered[0] == left:  # Equal messages have equal ids.
        known, taken = remembered
        if known[-1] is not left[-1]:  # Only the very same messages compare quickly.
            known = left.copy()
    else:
        try:
            known, taken = left.copy(), {*map(_id_of, left)}
        except AttributeError:  # The history holds shorthands.
            return False
    if None in taken:
        return False
    for message in new:
        if message.id in taken or type(message) is RemoveMessage:
            return False
        taken.add(message.id)
    if is_long:
        known += new
        _ids_of_histories.keep(known, taken)
    return True


def _identified(messages: Messages | None) -> list[Any]:
    """Messages that all have ids. It may be the very list that was given."""
    if type(messages) is list and len(messages) == 1 and type(only := messages[0]) in READY:
        return messages if only.id else [_with_id(only)]
    if isinstance(messages, list) and READY.issuperset(map(type, messages)) and all(map(_id_of, messages)):
        return messages if type(messages) is list else [*messages]
    return [] if messages is None else [_with_id(message) for message in to_messages(messages)]


def _with_id(message: BaseMessage) -> BaseMessage:
    return message if message.id else copy_as(type(message), message, new_id())


class MessagesState(TypedDict):
    """A state with one key, `messages`. Subclass it to add more."""

    messages: Annotated[list[AnyMessage], add_messages]
