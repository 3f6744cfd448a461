"""Keeping the graphs that a node calls within what the request's owner has."""

from typing import Any

from treadle.graph import Wrapper
from treadle.server.service.callers import NOBODY, key_prefix


class _Confinement(Wrapper):
    def __init__(self, owner: str, key: str) -> None:
        self._owner = owner
        self._key = key
        # It differs from the prefix of the ids that owners choose, so no client can reach these threads.
        self._prefix = f"{key_prefix(owner)}+"

    def confine_thread(self, thread_id: str) -> str:
        is_own = thread_id == self._key or thread_id.startswith(self._prefix)
        return thread_id if is_own else self._prefix + thread_id

    def confine_store(self, store: Any) -> Any:
        return store_of(self._owner, store)


def confined(owner: str, key: str) -> list[Wrapper]:
    """The middleware for work on an owner's thread."""
    return [] if owner == NOBODY else [_Confinement(owner, key)]


def store_of(owner: str, store: Any) -> Any:
    """The part of a store that holds an owner's memories."""
    return store if owner == NOBODY or store is None else store.under(("owners", owner))
