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
        self._watched: dict[int, ref[BaseMessage]] = {}

    def take(self, first: object) -> tuple[list[Any], T] | None:
        """The entry is removed, so no two threads share it."""
        entry: tuple[list[Any], T] | None = self._entries.pop(id(first), None)
        if entry is not None:
            entry[0][0] = first
        return entry

    def keep(self, messages: list[Any], work: T) -> None:
        """The list must be the caller's own, and is no longer usable."""
        first, messages[0] = messages[0], None
        if (key := id(first)) in self._watched or self._watch(first):
            self._entries[key] = messages, work

    def _watch(self, first: object) -> bool:
        if not isinstance(first, BaseMessage):
            return False
        if len(self._watched) >= _MOST:
            self._watched.clear()
            self._entries.clear()
        self._watched[id(first)] = ref(first, partial(self._forget, id(first)))
        return True

    def _forget(self, key: int, _: object) -> None:
        self._watched.pop(key, None)
        self._entries.pop(key, None)
