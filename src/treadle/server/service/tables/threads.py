"""What the server knows of threads beside their logs: owners, metadata, and summaries to list them by.

Every method blocks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from time import time
from typing import Any, NamedTuple

import orjson

from treadle.graph import StateSnapshot
from treadle.server.service import wire
from treadle.server.service.callers import NOBODY, Caller
from treadle.server.service.requests import ThreadSearch
from treadle.server.service.tables.passages import PassageTable
from treadle.server.service.tables.schema import UNFINISHED
from treadle.server.service.tables.sql import Database, Query, Statement

GONE = "gone"
"""The status of a thread whose log is not where its graph keeps threads. No caller sees it."""

STALE = " stale"
"""How a stamp ends if the thread's summary is not yet of that version of its log."""

_HAS_RUNS = f"""EXISTS (
    SELECT 1 FROM treadle_runs WHERE thread_id = treadle_served_threads.thread_id AND {UNFINISHED})"""
_STATUS = f"CASE WHEN {_HAS_RUNS} THEN 'busy' ELSE status END"
_SELECT = f"""SELECT thread_id, owner, graph, created_at, updated_at, {_STATUS}, {_HAS_RUNS}, temporary,
    stamp, title, preview, metadata, interrupts FROM treadle_served_threads"""
_THIS = "thread_id = :thread_id"
_ORDERS = {"status": _STATUS, "state_updated_at": "updated_at"}
_GRAPH_KEYS = ("graph_id", "assistant_id")


@dataclass(frozen=True, slots=True)
class Thread:
    """What the server keeps about a thread, beside its state."""

    thread_id: str
    owner: str
    graph: str | None
    created_at: float
    updated_at: float
    status: str
    has_runs: bool
    """Whether some of its runs are unfinished."""
    temporary: bool
    """Whether it exists only for one stateless run."""
    stamp: str
    """Which version of its log the summary is of. Empty while it has no log."""
    title: str
    preview: str
    own_metadata: dict[str, Any]
    interrupts: list[dict[str, Any]]
    state: StateSnapshot | None = None
    """Its present state, if that was asked for and can be read."""

    @property
    def metadata(self) -> dict[str, Any]:
        """Its own metadata, with the name of its graph."""
        if not self.graph:
            return self.own_metadata
        return {"assistant_id": self.graph, **self.own_metadata, "graph_id": self.graph}


class Summary(NamedTuple):
    stamp: str
    status: str
    updated_at: float
    title: str
    preview: str
    interrupts: Sequence[Any]


class Sighting(NamedTuple):
    """What is known of a thread without reading its log."""

    thread_id: str
    graph: str | None
    status: str
    stamp: str
    created_at: float
    updated_at: float


class ThreadTable:
    def __init__(self, database: Database) -> None:
        self._db = database
        self.passages = PassageTable(database)

    def add(
        self,
        thread_id: str,
        owner: str,
        graph: str | None,
        metadata: Mapping[str, Any],
        *,
        temporary: bool = False,
        created_at: float | None = None,
    ) -> bool:
        """False if there is one with this id."""
        values = {"thread_id": thread_id, "owner": owner, "graph": graph, "temporary": int(temporary)}
        sql = """INSERT INTO treadle_served_threads VALUES (
            :thread_id, :owner, :graph, :metadata, :temporary, :at, :at, 'idle', '', '', '', '[]',
            :labels, :words)
            ON CONFLICT (thread_id) DO NOTHING RETURNING 1"""
        more = {"at": created_at or time(), "words": _words(thread_id, owner), **_searchable(metadata)}
        return bool(self._db.query(sql, values | more))

    def get(self, thread_id: str) -> Thread | None:
        return next(iter(self._where(_THIS, {"thread_id": thread_id})), None)

    def of_owner(self, caller: Caller, thread_id: str) -> Thread | None:
        """The thread that an owner knows by this id, whether the owner or the server chose it."""
        values = {"key": caller.key_of(thread_id), "id": thread_id}
        found = self._where("thread_id IN (:key, :id)", values)
        own = (thread for thread in found if thread.owner == caller.owner)
        return next((thread for thread in own if caller.id_of(thread.thread_id) == thread_id), None)

    def add_metadata(self, thread_id: str, metadata: Mapping[str, Any]) -> None:
        def merge(query: Query) -> None:
            this = {"thread_id": thread_id, "now": time()}
            touch = f"UPDATE treadle_served_threads SET updated_at = :now WHERE {_THIS} RETURNING metadata"
            for (stored,) in query(touch, this):
                query(
                    f"UPDATE treadle_served_threads SET metadata = :metadata, labels = :labels WHERE {_THIS}",
                    this | _searchable({**orjson.loads(stored), **metadata}),
                )

        self._db.transact(merge)

    def summarize(self, thread: Thread, summary: Summary) -> None:
        self._db.query(*self.summarizing(thread, summary))

    def summarizing(self, thread: Thread, summary: Summary) -> Statement:
        words = _words(thread.thread_id, thread.owner, summary.title, summary.preview)
        values = {"thread_id": thread.thread_id, "graph": thread.graph, "words": words}
        sql = f"""UPDATE treadle_served_threads SET
            graph = coalesce(graph, :graph), stamp = :stamp, status = :status, title = :title,
            preview = :preview, interrupts = :interrupts, words = :words,
            updated_at = CASE WHEN updated_at > :updated_at THEN updated_at ELSE :updated_at END
            WHERE {_THIS}"""
        return sql, summary._asdict() | values | {"interrupts": wire.dumps(summary.interrupts).decode()}

    def keep(self, thread_id: str) -> None:
        """Make a temporary thread a lasting one."""
        self._db.query(
            f"UPDATE treadle_served_threads SET temporary = 0 WHERE {_THIS}", {"thread_id": thread_id}
        )

    def delete(self, thread_id: str) -> None:
        def both(query: Query) -> None:
            for table in ("treadle_served_threads", "treadle_runs"):
                query(f"DELETE FROM {table} WHERE {_THIS}", {"thread_id": thread_id})

        self._db.transact(both)
        self._db.needs_purge = True

    def delete_if_gone(self, thread_id: str) -> None:
        """Make way for a namesake. Of two that do so at once, the second must not delete the first's."""

        def both(query: Query) -> None:
            this = {"thread_id": thread_id}
            if query(
                f"DELETE FROM treadle_served_threads WHERE {_THIS} AND status = '{GONE}' RETURNING 1", this
            ):
                query(f"DELETE FROM treadle_runs WHERE {_THIS}", this)

        self._db.transact(both)

    def search(self, caller: Caller, search: ThreadSearch, text: str = "") -> list[Thread]:
        where, values = _conditions(caller, search)
        if text:
            has_text, sought = self.passages.having(text)
            where, values = f"{where} AND {has_text}", values | sought
        order = f"{_ORDERS.get(search.sort_by, search.sort_by)} {search.sort_order}, thread_id"
        page = {"limit": search.limit, "offset": search.offset}
        return self._where(f"{where} ORDER BY {order} LIMIT :limit OFFSET :offset", values | page)

    def count(self, caller: Caller, search: ThreadSearch) -> int:
        where, values = _conditions(caller, search)
        return int(self._db.query(f"SELECT count(*) FROM treadle_served_threads WHERE {where}", values)[0][0])

    def among(self, thread_ids: Sequence[str]) -> list[Thread]:
        return self._where(*_among(thread_ids))

    def note(self, sightings: Sequence[Sighting]) -> None:
        """A thread that has no row becomes the operator's."""
        rows, values = [], dict[str, Any]()
        # In one order, so that two servers which note the same threads do not deadlock.
        for number, seen in enumerate(sorted(sightings, key=lambda seen: seen.thread_id)):
            row = seen._asdict() | {"words": _words(seen.thread_id, NOBODY)}
            values |= {f"{name}{number}": value for name, value in row.items()}
            rows.append(f"({', '.join(f':{name}{number}' for name in row)}, '', '{{}}', 0, '', '', '[]', '')")
        sql = f"""INSERT INTO treadle_served_threads AS known ({", ".join(Sighting._fields)}, words,
                owner, metadata, temporary, title, preview, interrupts, labels)
            VALUES {", ".join(rows)} ON CONFLICT (thread_id) DO UPDATE
            SET status = excluded.status, stamp = excluded.stamp,
            words = CASE known.words WHEN '' THEN ' ' ELSE known.words END, updated_at = CASE
                WHEN known.updated_at > excluded.updated_at THEN known.updated_at ELSE excluded.updated_at END
            WHERE known.status != '{GONE}'"""
        if rows:
            self._db.query(sql, values)

    def unindexed(self, owner: str, limit: int, *, with_stale: bool) -> list[Thread]:
        """The newest of an owner's threads that wait to be indexed. The operator's are everyone's."""
        where = _unindexed(owner) + ("" if with_stale else " AND stamp NOT LIKE :stale")
        values = {"stale": f"%{STALE}", "owner": owner, "limit": limit}
        return self._where(f"{where} ORDER BY updated_at DESC LIMIT :limit", values)

    def count_unindexed(self, owner: str) -> int:
        sql = f"SELECT count(*) FROM treadle_served_threads WHERE {_unindexed(owner)}"
        return int(self._db.query(sql, {"owner": owner})[0][0])

    def mark_failed(self, thread_id: str) -> None:
        """For a run that failed and left no mark in the log. It holds until the log changes."""
        sql = f"UPDATE treadle_served_threads SET status = 'error' WHERE {_THIS} AND status = 'idle'"
        self._db.query(sql, {"thread_id": thread_id})

    def summarized(self) -> list[str]:
        """The keys of all threads that have been seen with a log."""
        return [
            key
            for (key,) in self._db.query("SELECT thread_id FROM treadle_served_threads WHERE stamp != ''", {})
        ]

    def busy_elsewhere(self) -> list[Thread]:
        """Those that were busy when last seen, though with no run of a server's."""
        return self._where(f"status = 'busy' AND NOT {_HAS_RUNS}", {})

    def spent(self, before: float, limit: int) -> list[Thread]:
        """Temporary threads whose run ended long ago."""
        recent = "SELECT 1 FROM treadle_runs WHERE thread_id = treadle_served_threads.thread_id"
        where = f"""temporary = 1 AND updated_at < :before
            AND NOT EXISTS ({recent} AND ({UNFINISHED} OR updated_at >= :before)) LIMIT :limit"""
        return self._where(where, {"before": before, "limit": limit})

    def _where(self, where: str, values: Mapping[str, Any]) -> list[Thread]:
        return list(map(_thread, self._db.query(f"{_SELECT} WHERE {where}", values)))


def _thread(row: Sequence[Any]) -> Thread:
    return Thread(*row[:-2], *map(wire.loads, row[-2:]))


def _unindexed(owner: str) -> str:
    return "words != '' AND temporary = 0" + (" AND owner = :owner" if owner else "")


def _words(key: str, owner: str, *texts: str) -> str:
    return "\n".join((Caller(owner).id_of(key), *texts)).casefold()


def _searchable(metadata: Mapping[str, Any]) -> dict[str, str]:
    return {"metadata": orjson.dumps(metadata).decode(), "labels": " ".join(_labels(metadata))}


def _labels(metadata: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[str]:
    """A digest of each value with its path, so that both databases filter on metadata with a plain LIKE."""
    for key, value in metadata.items():
        if isinstance(value, dict) and value:
            yield from _labels(value, (*path, key))
        else:
            yield blake2b(
                orjson.dumps([path, key, value], option=orjson.OPT_SORT_KEYS), digest_size=10
            ).hexdigest()


def _among(thread_ids: Sequence[str]) -> tuple[str, dict[str, Any]]:
    values = {f"id{number}": thread_id for number, thread_id in enumerate(thread_ids)}
    return f"thread_id IN ({', '.join(f':{name}' for name in values) or 'NULL'})", values


def _conditions(caller: Caller, search: ThreadSearch) -> tuple[str, dict[str, Any]]:
    clauses, values = ["temporary = 0", f"status != '{GONE}'"], dict[str, Any]()

    def require(test: str, value: Any) -> None:
        name = f"value{len(values)}"
        clauses.append(test.format(f":{name}"))
        values[name] = value

    if caller.owner != NOBODY:
        require("owner = {}", caller.owner)
    if search.status:
        require(f"{_STATUS} = {{}}", search.status)
    metadata = dict(search.metadata)
    for key in _GRAPH_KEYS:
        if isinstance(metadata.get(key), str) and metadata[key].isprintable():
            name = metadata.pop(key)  # A thread of a saved assistant has the assistant's id in its metadata.
            saved = f" OR labels LIKE :{key}" if key == "assistant_id" else ""
            values[key] = f"%{next(_labels({key: name}))}%"
            require(f"(graph = {{}}{saved})", name)
    for label in _labels(metadata):
        require("labels LIKE {}", f"%{label}%")
    if search.ids is not None:
        among, ids = _among([*{*search.ids, *map(caller.key_of, search.ids)}])
        clauses.append(among)
        values |= ids
    return " AND ".join(clauses), values
