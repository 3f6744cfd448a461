"""What a saver tells of a thread. A graph with no saver never loads this."""

from dataclasses import dataclass
from datetime import datetime

from treadle.storage.log.saver import ThreadStatus


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to write to one thread, until it is released or another holder takes it over."""

    thread_id: str
    epoch: int
    """Rises each time the thread is acquired."""
    salt: str
    """20 random hex digits, chosen when the thread is created. They tell it from a deleted namesake."""
    head: int
    """The thread's highest `seq` when it was acquired, or 0."""


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """What a saver knows of a thread without reading its records."""

    thread_id: str
    status: ThreadStatus
    """"busy" while a live holder has it; "error" if its holder died; else what the last run left."""
    graph: str | None
    """The name of the graph that last ran on it."""
    created_at: datetime
    updated_at: datetime
    salt: str
