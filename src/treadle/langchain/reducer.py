"""`add_messages` for a state that holds LangChain's messages."""

from operator import attrgetter
from typing import Annotated, Any, Literal
from uuid import uuid4

from langchain_core.messages import (
    AnyMessage,
    BaseMessage,
    RemoveMessage,
    convert_to_messages,
    convert_to_openai_messages,
)
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the standard library's.

from treadle.errors import ConfigError
from treadle.graph import ABSENT, Reducer
from treadle.langchain.messages import as_langchain_message, as_langchain_messages
from treadle.messages import REMOVE_ALL_MESSAGES
from treadle.messages.convert import is_many
from treadle.messages.reducer import merged_by_id

_id_of = attrgetter("id")


class AddMessages(Reducer):
    """Append messages. One with a known id replaces the old one, and a `RemoveMessage` deletes it."""

    pure = idempotent = True
    __name__ = "add_messages"

    def __init__(self, format: Literal["langchain-openai"] | None = None) -> None:
        if format not in (None, "langchain-openai"):
            raise ConfigError(
                f"The only format that add_messages knows is 'langchain-openai', not {format!r}."
            )
        self._format = format

    def __call__(
        self, left: Any = ABSENT, right: Any = ABSENT, *, format: Literal["langchain-openai"] | None = None
    ) -> Any:
        """With only a `format`, it gives a reducer that keeps content in that form."""
        if left is ABSENT and right is ABSENT:
            return AddMessages(format)
        new = _identified(right)
        if format or self._format:
            return _in_openai_format(merged_by_id(_identified(left), new, RemoveMessage))
        if _only_appends(left, new):
            return [*left, *new]
        return merged_by_id(_identified(left), new, RemoveMessage)

    def appended(self, current: list[Any], write: Any) -> list[Any] | None:
        new = _identified(write)
        return new if not self._format and _only_appends(current, new) else None

    def first(self, write: Any) -> Any:
        return self([], write)

    def prepare(self, write: Any) -> Any:
        if write is None or _is_ready(write):
            return [*(write or ())]
        return [*map(_prepared, write)] if is_many(write) else _prepared(write)

    def adapt(self, current: Any, writes: list[Any]) -> list[Any]:
        """A subgraph's writes, less its removals of messages that the parent never had."""
        batches = [*map(_identified, writes)]
        if not any(RemoveMessage in map(type, batch) for batch in batches):
            return writes
        known = {REMOVE_ALL_MESSAGES, *map(_id_of, _identified(current))}
        known |= {message.id for batch in batches for message in batch if type(message) is not RemoveMessage}
        return [[message for message in batch if message.id in known] for batch in batches]


def _only_appends(left: Any, new: list[BaseMessage]) -> bool:
    """The usual case. The ids of a long history are read once, at C speed."""
    ids = {None, "", *map(_id_of, new)}
    if len(ids) < len(new) + 2 or RemoveMessage in map(type, new) or not isinstance(left, list):
        return False
    return all(map(_is_whole, {*map(type, left)})) and ids.isdisjoint(map(_id_of, left))


def _identified(given: Any) -> list[BaseMessage]:
    if given is None or given is ABSENT:
        return []
    return [*given] if _is_ready(given) else [*map(_with_id, as_langchain_messages(given))]


def _is_ready(given: Any) -> bool:
    """The usual case, found at C speed, as a history may be long."""
    return isinstance(given, list) and all(map(_is_whole, {*map(type, given)})) and all(map(_id_of, given))


def _prepared(given: Any) -> Any:
    """A dict stays one until it is reduced, as readers of the `updates` stream expect what was returned."""
    message = _with_id(as_langchain_message(given))
    return {**given, "id": message.id} if isinstance(given, dict) and "content" in given else message


def _is_whole(cls: type) -> bool:
    return BaseMessage in cls.__mro__ and not cls.__name__.endswith("Chunk")


def _with_id(message: BaseMessage) -> BaseMessage:
    if not message.id:
        message.id = str(uuid4())
    return message


def _in_openai_format(messages: list[BaseMessage]) -> list[BaseMessage]:
    converted = []
    for message in messages:
        # One message may become several, as when it holds Anthropic's tool results.
        for place, part in enumerate(convert_to_messages(convert_to_openai_messages([message]))):
            part.id = f"{message.id}-{place}" if place else message.id
            converted.append(part)
    return converted


add_messages = AddMessages()
"""The reducer for a list of LangChain's messages. It appends, and replaces or removes by id."""


class MessagesState(TypedDict):
    """A state with one key, `messages`, which holds LangChain's messages."""

    messages: Annotated[list[AnyMessage], add_messages]
