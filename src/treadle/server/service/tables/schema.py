"""The server's own tables, in the same database as the threads that it serves."""

from treadle.storage.sql.database import Schema

UNFINISHED = "status IN ('pending', 'running')"

ERASED = '{"erased"'
"""How the request of a run that has ended begins. Its value is null, which earlier versions ignore."""
NOT_ERASED = f"NOT {UNFINISHED} AND substr(request, 1, {len(ERASED)}) != '{ERASED}'"

SCHEMA = Schema(
    "server",
    1,
    [
        """CREATE TABLE treadle_served_threads (
            thread_id TEXT PRIMARY KEY, owner TEXT NOT NULL, graph TEXT, metadata TEXT NOT NULL,
            temporary INTEGER NOT NULL, created_at DOUBLE PRECISION NOT NULL,
            updated_at DOUBLE PRECISION NOT NULL, status TEXT NOT NULL, stamp TEXT NOT NULL,
            title TEXT NOT NULL, preview TEXT NOT NULL, interrupts TEXT NOT NULL,
            labels TEXT NOT NULL, words TEXT NOT NULL)""",
        "CREATE INDEX treadle_served_threads_by_update ON treadle_served_threads (updated_at)",
        "CREATE INDEX treadle_served_threads_by_owner ON treadle_served_threads (owner, updated_at)",
        "CREATE INDEX treadle_served_threads_busy ON treadle_served_threads (status) WHERE status = 'busy'",
        """CREATE INDEX treadle_served_threads_temporary ON treadle_served_threads (updated_at)
            WHERE temporary = 1""",
        """CREATE TABLE treadle_runs (
            place {serial} PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, thread_id TEXT NOT NULL,
            owner TEXT NOT NULL, graph TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL,
            updated_at DOUBLE PRECISION NOT NULL, status TEXT NOT NULL, attempts INTEGER NOT NULL,
            epoch INTEGER NOT NULL, due_at DOUBLE PRECISION,
            cancel_reason TEXT, ending TEXT, request TEXT NOT NULL)""",
        "CREATE INDEX treadle_runs_by_thread ON treadle_runs (thread_id, place)",
        f"CREATE INDEX treadle_runs_unfinished ON treadle_runs (thread_id) WHERE {UNFINISHED}",
        f"CREATE INDEX treadle_runs_unfinished_by_owner ON treadle_runs (owner) WHERE {UNFINISHED}",
    ],
)

# It is a part of its own, so that servers which do not know it can share the database during a deploy.
PRIVACY = Schema(
    "server_privacy",
    1,
    [
        f"CREATE INDEX treadle_runs_not_erased ON treadle_runs (place) WHERE {NOT_ERASED}",
        # These summaries may quote keys that owners must not see. With a new stamp they are made again.
        """UPDATE treadle_served_threads SET stamp = stamp || ' stale', title = '', preview = '', words = ''
            WHERE owner != '' AND stamp != ''""",
    ],
)

# So are these, which came later.
ASSISTANTS = Schema(
    "server_assistants",
    1,
    [
        """CREATE TABLE treadle_assistants (
            assistant_id TEXT NOT NULL, version INTEGER NOT NULL, owner TEXT NOT NULL,
            is_current INTEGER NOT NULL, created_at DOUBLE PRECISION NOT NULL,
            updated_at DOUBLE PRECISION NOT NULL, about TEXT NOT NULL, settings TEXT NOT NULL,
            PRIMARY KEY (assistant_id, version))""",
        "CREATE INDEX treadle_assistants_by_owner ON treadle_assistants (owner) WHERE is_current = 1",
    ],
)
LIFETIMES = Schema(
    "server_lifetimes",
    1,
    [
        """CREATE TABLE treadle_lifetimes (
            thread_id TEXT PRIMARY KEY, created_at DOUBLE PRECISION NOT NULL,
            seconds DOUBLE PRECISION NOT NULL, strategy TEXT NOT NULL, due_at DOUBLE PRECISION NOT NULL)""",
        "CREATE INDEX treadle_lifetimes_by_due ON treadle_lifetimes (due_at)",
    ],
)
DEPLOYS = Schema(
    "server_deploys",
    1,
    [
        "ALTER TABLE treadle_runs ADD COLUMN server_id TEXT",
        "CREATE TABLE treadle_servers (server_id TEXT PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL)",
        "CREATE TABLE treadle_served_nodes (graph TEXT, node TEXT, PRIMARY KEY (graph, node))",
    ],
)

# The index of conversations, which `passages.py` explains. Every thread that is there waits to be indexed.
_QUEUE = [
    "UPDATE treadle_served_threads SET words = ' ' WHERE words = ''",
    "CREATE INDEX treadle_served_threads_unindexed ON treadle_served_threads (updated_at) WHERE words != ''",
    "CREATE INDEX treadle_passages_by_thread ON treadle_passages (thread_id)",
]
SEARCH_ON_POSTGRES = Schema(
    "server_search",
    1,
    [
        """CREATE TABLE treadle_passages (
            id {serial} PRIMARY KEY,
            thread_id TEXT NOT NULL REFERENCES treadle_served_threads ON DELETE CASCADE,
            digest TEXT NOT NULL, words TEXT NOT NULL, trigrams INTEGER[] NOT NULL)""",
        "CREATE INDEX treadle_passages_by_trigram ON treadle_passages USING gin (trigrams)",
        *_QUEUE,
    ],
)
SEARCH_ON_SQLITE = Schema(
    "server_search",
    1,
    [
        """CREATE TABLE treadle_passages (
            id INTEGER PRIMARY KEY, thread_id TEXT NOT NULL, digest TEXT NOT NULL, words TEXT NOT NULL)""",
        """CREATE VIRTUAL TABLE treadle_passage_index USING fts5(words, content = treadle_passages,
            content_rowid = id, tokenize = 'trigram case_sensitive 1', detail = none, columnsize = 0)""",
        "CREATE TABLE treadle_passage_traces (id INTEGER PRIMARY KEY)",
        """CREATE TRIGGER treadle_passage_added AFTER INSERT ON treadle_passages BEGIN
            INSERT INTO treadle_passage_index (rowid, words) VALUES (new.id, new.words); END""",
        """CREATE TRIGGER treadle_passage_deleted AFTER DELETE ON treadle_passages BEGIN
            INSERT INTO treadle_passage_index (treadle_passage_index, rowid, words)
                VALUES ('delete', old.id, old.words);
            INSERT OR IGNORE INTO treadle_passage_traces VALUES (1); END""",
        """CREATE TRIGGER treadle_thread_deleted AFTER DELETE ON treadle_served_threads BEGIN
            DELETE FROM treadle_passages WHERE thread_id = old.thread_id; END""",
        *_QUEUE,
    ],
)
