"""The text of conversations, with an index that finds any part of a word. Every method blocks.

A conversation is kept as passages, one or more for each message, so a new turn only adds rows. The index
knows which runs of three characters each passage has. SQLite has such an index built in. On PostgreSQL it is
a GIN index over their checksums, which needs no extension. Passages go when their thread's row does, by a
trigger or a foreign key, whichever program deletes it.

A thread's `words`, which are its id, title and preview, are set whenever it changes and are emptied when it
has been indexed. So the threads that have words are the queue of work, and can meanwhile be found by those.
"""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any
from zlib import crc32

from treadle.server.service import wire
from treadle.server.service.tables.sql import Database, Query

LONGEST_QUERY = 200

_PASSAGE_LENGTH = 2000
_ROWS_AT_ONCE = 100
_MANY_MATCHES = 2000
_PAGES_TO_MERGE = 200
_AROUND_A_MATCH = 24, 120
_MERGE = "INSERT INTO treadle_passage_index (treadle_passage_index, rank) VALUES ('merge', :pages)"


def one_line(text: str) -> str:
    return " ".join(wire.valid_text(text).replace("\0", " ").split())


class PassageTable:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._is_merging = False
        self._finder = "instr" if database.is_sqlite else "strpos"

    def replace(self, thread_id: str, stamp: str, texts: Iterable[str]) -> None:
        """Make these a thread's passages, unless it has changed or gone since it had this stamp."""
        wanted = {_digest(passage): passage for text in texts for passage in _passages(one_line(text))}
        this = {"thread_id": thread_id, "stamp": stamp}
        done = "UPDATE treadle_served_threads SET words = '' WHERE thread_id = :thread_id AND stamp = :stamp"

        def work(query: Query) -> None:
            if not query(f"{done} RETURNING 1", this):
                return
            known = dict(query("SELECT digest, id FROM treadle_passages WHERE thread_id = :thread_id", this))
            for digest in known.keys() - wanted.keys():
                query("DELETE FROM treadle_passages WHERE id = :id", {"id": known[digest]})
            new = [(digest, passage) for digest, passage in wanted.items() if digest not in known]
            for start in range(0, len(new), _ROWS_AT_ONCE):
                query(*self._inserting(thread_id, new[start : start + _ROWS_AT_ONCE]))

        self._db.transact(work)

    def _inserting(self, thread_id: str, passages: list[tuple[str, str]]) -> tuple[str, dict[str, Any]]:
        rows, values = [], {"thread_id": thread_id}
        for number, (digest, passage) in enumerate(passages):
            row = {"digest": digest, "words": passage}
            row |= {} if self._db.is_sqlite else {"trigrams": checksums(passage)}
            values |= {f"{name}{number}": value for name, value in row.items()}
            rows.append(f"(:thread_id, {', '.join(f':{name}{number}' for name in row)})")
        return f"INSERT INTO treadle_passages (thread_id, {', '.join(row)}) VALUES {', '.join(rows)}", values

    def having(self, text: str) -> tuple[str, dict[str, Any]]:
        """A condition on `treadle_served_threads`: that the thread has this text, in any case."""
        values = {"sought": (sought := one_line(text).casefold())}
        has_it = f"{self._finder}(words, :sought) > 0"
        if len(sought) >= 3 and len(found := self._look_up(sought, has_it)) < _MANY_MATCHES:
            waiting = f"SELECT thread_id FROM treadle_served_threads WHERE words != '' AND {has_it}"
            ids = ", ".join(map(str, found)) or "NULL"
            indexed = f"SELECT thread_id FROM treadle_passages WHERE id IN ({ids})"
            return f"thread_id IN ({indexed} UNION {waiting})", values
        # Text so common is found sooner by going through the threads, newest first, until a page is full.
        own = "SELECT 1 FROM treadle_passages WHERE thread_id = treadle_served_threads.thread_id"
        return f"({has_it} OR ({own} AND {has_it} LIMIT 1) IS NOT NULL)", values

    def _look_up(self, sought: str, has_it: str) -> list[int]:
        if self._db.is_sqlite:
            trigrams = " ".join('"{}"'.format(each.replace('"', '""')) for each in _trigrams(sought))
            candidates = """(SELECT rowid AS hit FROM treadle_passage_index(:trigrams))
                CROSS JOIN treadle_passages ON id = hit WHERE"""
        else:
            trigrams = checksums(sought)
            candidates = "treadle_passages WHERE trigrams @> CAST(:trigrams AS INTEGER[]) AND"
        sql = f"SELECT id FROM {candidates} {has_it} LIMIT {_MANY_MATCHES}"
        return [int(id) for (id,) in self._db.query(sql, {"sought": sought, "trigrams": trigrams})]

    def excerpts(self, thread_ids: Sequence[str], text: str) -> dict[str, str]:
        """For each thread, the words around a match, in lower case."""
        sought, (before, after) = one_line(text).casefold(), _AROUND_A_MATCH
        ids = {f"id{number}": thread_id for number, thread_id in enumerate(thread_ids)}
        sql = f"""SELECT thread_id, words FROM treadle_passages WHERE id IN (
            SELECT min(id) FROM treadle_passages WHERE {self._finder}(words, :sought) > 0
            AND thread_id IN ({", ".join(f":{name}" for name in ids) or "NULL"}) GROUP BY thread_id)"""
        found = {}
        for thread_id, words in self._db.query(sql, {"sought": sought, **ids}):
            start = max(words.index(sought) - before, 0)
            found[thread_id] = "…" * bool(start) + words[start : start + before + after]
        return found

    def erase_traces(self) -> None:
        """SQLite's index keeps a deleted passage's trigrams until it is merged. Do a short piece of that."""
        is_due = "SELECT 1 FROM treadle_passage_traces"
        if not self._db.is_sqlite or not (self._is_merging or self._db.query(is_due, {})):
            return

        def merge(query: Query) -> bool:
            if not self._is_merging:
                query("DELETE FROM treadle_passage_traces", {})
            [(before,)] = query("SELECT total_changes()", {})
            # A negative number begins a merge of the whole index, and a positive one goes on with it.
            query(_MERGE, {"pages": _PAGES_TO_MERGE if self._is_merging else -_PAGES_TO_MERGE})
            return bool(query("SELECT total_changes()", {})[0][0] - before >= 2)

        self._is_merging = self._db.transact(merge)
        self._db.needs_purge = True


def _passages(line: str) -> Iterator[str]:
    """They overlap, so that whatever may be searched for lies whole in one of them."""
    folded = line.casefold()
    for start in range(0, len(folded), _PASSAGE_LENGTH):
        yield folded[start : start + _PASSAGE_LENGTH + LONGEST_QUERY]


def _digest(passage: str) -> str:
    return blake2b(passage.encode(), digest_size=8).hexdigest()


def _trigrams(text: str) -> set[str]:
    return {text[place : place + 3] for place in range(len(text) - 2)}


def checksums(text: str) -> str:
    """Those of its trigrams, as PostgreSQL writes an array."""
    return "{" + ",".join(str(crc32(each.encode()) >> 1) for each in _trigrams(text)) + "}"
