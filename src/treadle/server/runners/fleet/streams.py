"""A run's stream on its way from a worker to any server.

What streaming through the database costs is commits. So while an attempt lasts, its parts stay in its
worker's memory, and servers ask for them over a link of their own (`relay.py` and `links.py`). They are
stored once, with the run's ending, for the readers who come later. A worker that cannot reach every server
stores them as they come. A reader takes each part from wherever it finds it first.

A part's id is its attempt's epoch, and then its number in that attempt. An attempt that ends in good order
claims the rest of its ids with an empty last row, so any hole in the ids means that parts were lost.
"""

from collections.abc import Iterable, Iterator
from time import time

from treadle.server.service.parts import Part
from treadle.server.service.tables.schema import UNFINISHED
from treadle.server.service.tables.sql import Database

IDS_PER_EPOCH = 2**32
POLL_SECONDS = 2
"""How long a reader waits for parts or for a signal, before it looks at the table anyway."""

_EXPIRE = f"""
    DELETE FROM treadle_parts WHERE NOT EXISTS (
        SELECT FROM treadle_runs
        WHERE run_id = treadle_parts.run_id AND ({UNFINISHED} OR updated_at > :before))"""


def encoded(parts: Iterable[Part]) -> bytes:
    """Parts whose ids follow one another, as they are stored and sent."""
    return b"".join(b"%b\n%b\n%b\n" % (part.event.encode(), part.data, part.mode.encode()) for part in parts)


def decoded(body: bytes, first_id: int, after: int) -> Iterator[Part]:
    lines = body.split(b"\n")
    for number, (event, data, mode) in enumerate(zip(lines[::3], lines[1::3], lines[2::3], strict=False)):
        if first_id + number > after:
            yield Part(event.decode(), data, mode.decode(), first_id + number)


def expire(database: Database, seconds: float) -> None:
    """Delete the parts of runs that ended so long ago. It blocks."""
    database.query(_EXPIRE, {"before": time() - seconds})
