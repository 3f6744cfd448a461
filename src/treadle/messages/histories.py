"""Remembering what was worked out about a conversation, so that the next turn reads only its new messages."""

from functools import partial
from typing import Any, Generic, TypeVar
from weakref import ref

from treadle.messages.types import BaseMessage

T = TypeVar("T")

_MOST = 256


class Histories(Generic[T]):
    """Lists of messages, each with some work on it. One is found by its first message, and goes with it."""

    def __init__(self) -> None:
        self._entries: dict[int, Any] = {}

    def take(self, first: object) -> tuple[list[Any], T] | None:
        """The entry is removed, so no two threads share it."""
        entry = self._entries.pop(id(first), None)
        if entry is None:
            return None
        messages, work, _ = entry
        messages[0] = first
        return messages, work

    def keep(self, messages: list[Any], work: T) -> None:
        """The list must be the caller's own, and is no longer usable."""
        first, messages[0] = messages[0], None
        if isinstance(first, BaseMessage):
            if len(self._entries) >= _MOST:
                self._entries.clear()
            self._entries[id(first)] = messages, work, ref(first, partial(self._entries.pop, id(first)))
