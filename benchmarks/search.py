"""How long the inspector's search takes among many threads, over HTTP.

    python -m benchmarks.search [--db URL] [--threads 100000]

The database must be empty. To save time, the threads' rows and passages are written in bulk, with no logs
behind them. Each has an id and four messages: three from a pool, and one with an invoice number of its own.
"""

import argparse
import pydoc_data.topics
import random
import tempfile
from contextlib import closing
from pathlib import Path
from time import perf_counter

from tests.support.server import serving
from treadle import create_agent
from treadle.server.service.tables.passages import checksums, one_line
from treadle.server.service.tables.schema import SCHEMA
from treadle.server.service.tables.sql import Database
from treadle.testing import ScriptedModel

GRAPHS = {"chat": create_agent(ScriptedModel(["Hello."]))}
POOL, MESSAGE_LENGTH, AT_ONCE = 2000, 160, 250
SEARCHES = {
    "an invoice number": "INV-7000123",
    "text that is nowhere": "zebra crossing",
    "a common word": "the",
    "a less common phrase": "keyword argument",
    "two characters that are nowhere": "請求",
    "the list, with no text": "",
}


def insert(database: Database, table: str, rows: list[dict[str, object]]) -> None:
    for start in range(0, len(rows), AT_ONCE):
        batch = list(enumerate(rows[start : start + AT_ONCE]))
        marks = ", ".join(f"({', '.join(f':{name}{number}' for name in row)})" for number, row in batch)
        values = {f"{name}{number}": value for number, row in batch for name, value in row.items()}
        database.query(f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES {marks}", values)


def fill(database: Database, threads: int) -> None:
    def passage(thread_id: str, words: str) -> dict[str, object]:
        row: dict[str, object] = {"thread_id": thread_id, "digest": "", "words": words}
        return row if database.is_sqlite else row | {"trigrams": checksums(words)}

    prose, chance = one_line(" ".join(pydoc_data.topics.topics.values())).casefold(), random.Random(1)
    starts = (chance.randrange(len(prose) - MESSAGE_LENGTH) for _ in range(POOL))
    pool = [passage(f"t{number}", prose[at : at + MESSAGE_LENGTH]) for number, at in enumerate(starts)]
    database.query(
        f"""WITH RECURSIVE numbers (n) AS (
            SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < {threads - 1})
        INSERT INTO treadle_served_threads
        SELECT 't' || n, '', 'chat', '{{}}', 0, n, n, 'idle', '', '', '', '[]', '', '' FROM numbers""",
        {},
    )
    if not database.is_sqlite:
        database.query("DROP INDEX treadle_passages_by_trigram", {})
    insert(database, "treadle_passages", pool)
    columns = "digest, words" + ("" if database.is_sqlite else ", trigrams")
    database.query(
        f"""INSERT INTO treadle_passages (thread_id, {columns})
        WITH turns (turn) AS (VALUES (1), (7), (11))
        SELECT threads.thread_id, {columns.replace("words", "pool.words")}
        FROM treadle_served_threads AS threads CROSS JOIN turns CROSS JOIN treadle_passages AS pool
        WHERE pool.id = CAST(threads.created_at AS INTEGER) * turn - {POOL} * (
            CAST(threads.created_at AS INTEGER) * turn / {POOL}) + 1""",
        {},
    )
    own = (passage(f"t{number}", f"t{number} invoice inv-{7_000_000 + number}") for number in range(threads))
    insert(database, "treadle_passages", list(own))
    if not database.is_sqlite:
        database.query(
            "CREATE INDEX treadle_passages_by_trigram ON treadle_passages USING gin (trigrams)", {}
        )
        database.query("ANALYZE", {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db")
    parser.add_argument("--threads", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db = options.db or Path(folder, "threads.db")
        with serving(GRAPHS, db=db) as server, closing(Database(db, SCHEMA)) as database:
            fill(database, options.threads)
            for name, query in [
                *((name, {"q": q}) for name, q in SEARCHES.items()),
                ("the inbox", {"status": "interrupted"}),
            ]:
                times = []
                for _ in range(5):
                    began = perf_counter()
                    rows = server.http.get("/inspector/threads", params=query).raise_for_status().json()
                    times.append(perf_counter() - began)
                print(f"{name}: {min(times) * 1000:.0f} ms, {len(rows)} rows", flush=True)


if __name__ == "__main__":
    main()
