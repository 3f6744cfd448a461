"""Saved assistants: a graph's name with a config and a context, in numbered versions. Every method blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import time
from typing import Any

from treadle.server.service import wire
from treadle.server.service.callers import NOBODY, Caller
from treadle.server.service.errors import NotFoundError, TooManyError
from treadle.server.service.requests import AssistantVersion
from treadle.server.service.tables.sql import Database, Query

_SETTINGS = {"config", "context"}
_SELECT = "SELECT assistant_id, owner, version, created_at, updated_at, about, {} FROM treadle_assistants"
_WHOLE, _BRIEF = _SELECT.format("settings"), _SELECT.format("'{}'")
_THIS = "assistant_id = :key"
_INSERT = """INSERT INTO treadle_assistants VALUES (
    :key, :version, :owner, 1, :created_at, :now, :about, :settings) ON CONFLICT DO NOTHING RETURNING 1"""


@dataclass(frozen=True, slots=True)
class Assistant:
    """One version of a graph's saved config and context."""

    assistant_id: str
    owner: str
    version: int
    created_at: float
    updated_at: float
    """When this version was saved."""
    saved: AssistantVersion


class AssistantTable:
    """`most` is how many assistants an owner may have, and how many versions each."""

    def __init__(self, database: Database, most: int) -> None:
        self._db = database
        self._most = most

    def add(self, key: str, owner: str, saved: AssistantVersion) -> bool:
        """False if there is one with this key."""
        count = "SELECT count(*) FROM treadle_assistants WHERE owner = :owner AND is_current = 1"
        if self._db.query(count, {"owner": owner})[0][0] >= self._most:
            raise TooManyError(f"There are already {self._most} assistants. Delete some.")
        return bool(self._db.query(_INSERT, _row(key, owner, 1, time(), saved)))

    def find(self, caller: Caller, assistant_id: str) -> Assistant | None:
        """The caller's own assistant of this id, or else the operator's."""
        values = {"key": caller.key_of(assistant_id), "id": assistant_id}
        rows = self._db.query(f"{_WHOLE} WHERE assistant_id IN (:key, :id) AND is_current = 1", values)
        usable = [each for each in map(_assistant, rows) if caller.owns(each.owner) or each.owner == NOBODY]
        return max(usable, key=lambda each: each.owner, default=None)

    def usable_by(self, caller: Caller) -> list[Assistant]:
        """They come without their config and context, which may be long."""
        where = "" if caller.owner == NOBODY else "AND owner IN (:owner, '')"
        rows = self._db.query(f"{_BRIEF} WHERE is_current = 1 {where}", {"owner": caller.owner})
        return [*map(_assistant, rows)]

    def versions(self, key: str) -> list[Assistant]:
        """Newest first, and also without their config and context."""
        rows = self._db.query(f"{_BRIEF} WHERE {_THIS} ORDER BY version DESC", {"key": key})
        return [*map(_assistant, rows)]

    def whole(self, brief: Assistant) -> Assistant:
        values = {"key": brief.assistant_id, "version": brief.version, "owner": brief.owner}
        rows = self._db.query(f"{_WHOLE} WHERE {_THIS} AND version = :version AND owner = :owner", values)
        return _assistant(rows[0]) if rows else brief

    def revise(self, key: str, edit: Callable[[AssistantVersion], AssistantVersion]) -> Assistant:
        """Save an edit of the current version as a new one."""

        def save(query: Query) -> Assistant:
            current = _locked(query, key)
            [(last,)] = query(f"SELECT max(version) FROM treadle_assistants WHERE {_THIS}", {"key": key})
            if last >= self._most:
                raise TooManyError(f"The assistant already has {last} versions. Create a new one.")
            query(_INSERT, _row(key, current.owner, last + 1, current.created_at, edit(current.saved)))
            return _choose(query, key, last + 1)

        return self._db.transact(save)

    def choose(self, key: str, version: int) -> Assistant:
        """Make another version the current one."""

        def switch(query: Query) -> Assistant:
            _locked(query, key)
            return _choose(query, key, version)

        return self._db.transact(switch)

    def delete(self, key: str) -> None:
        def remove(query: Query) -> None:
            _lock(query, key)
            query(f"DELETE FROM treadle_assistants WHERE {_THIS}", {"key": key})

        self._db.transact(remove)
        self._db.needs_purge = True


def _lock(query: Query, key: str) -> None:
    """Lock the first version's row, so that servers which share the database change an assistant in turn."""
    query(f"UPDATE treadle_assistants SET owner = owner WHERE {_THIS} AND version = 1", {"key": key})


def _locked(query: Query, key: str) -> Assistant:
    _lock(query, key)
    return _current(query, key, "The assistant was deleted.")


def _choose(query: Query, key: str, version: int) -> Assistant:
    mark = "UPDATE treadle_assistants SET is_current = CASE version WHEN :version THEN 1 ELSE 0 END"
    query(
        f"{mark} WHERE {_THIS} AND (is_current = 1 OR version = :version)", {"key": key, "version": version}
    )
    return _current(query, key, f"The assistant has no version {version}.")


def _current(query: Query, key: str, otherwise: str) -> Assistant:
    for row in query(f"{_WHOLE} WHERE {_THIS} AND is_current = 1", {"key": key}):
        return _assistant(row)
    raise NotFoundError(otherwise)


def _row(key: str, owner: str, version: int, created_at: float, saved: AssistantVersion) -> dict[str, Any]:
    about = saved.model_dump_json(exclude=_SETTINGS)
    settings = saved.model_dump_json(include=_SETTINGS, exclude_unset=True)
    numbers = {"version": version, "created_at": created_at, "now": time()}
    return {"key": key, "owner": owner, "about": about, "settings": settings, **numbers}


def _assistant(row: Sequence[Any]) -> Assistant:
    key, owner, version, created_at, updated_at, about, settings = row
    saved = AssistantVersion.model_validate(wire.loads(about) | wire.loads(settings))
    return Assistant(key, owner, version, created_at, updated_at, saved)
