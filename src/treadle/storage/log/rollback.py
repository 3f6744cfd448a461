"""Taking back all that one call has written to a thread. It needs no graph."""

from itertools import takewhile

from treadle.flows import Flow
from treadle.storage.log.backend import Lease, LogBackend, Record, ThreadStatus
from treadle.storage.log.reader import Log
from treadle.storage.log.turns import Turn


def roll_back(saver: LogBackend, thread_id: str, idempotency_key: str) -> Flow[None]:
    """Leave the thread as the call with this key found it, unless other input has come since."""
    with Turn(saver, thread_id) as turn:
        lease = yield from turn.acquire()
        status = None
        try:
            status = yield from saver.perform(_roll_back, saver, lease, idempotency_key)
        finally:
            yield from saver.perform(saver.release, lease, status)


def _roll_back(saver: LogBackend, lease: Lease, key: str) -> ThreadStatus | None:
    log = Log(saver, lease.thread_id, lease.salt)
    marks = list(log.scan(f"!{key}"))
    if not marks or "after" not in (began := marks[-1]):
        return None
    later = takewhile(lambda entry: entry["seq"] > began["seq"], log.scan(""))
    if any(entry["source"] != "loop" for entry in later):
        return None
    # What the call has spent of a budget stays spent.
    kept = [
        record
        for record in reversed(saver.read(lease.thread_id))
        if record.seq <= began["after"] or record.scope.startswith("!@")
    ]
    # The highest seq must never fall, or a later record would take an id that a cache still knows.
    saver.rewrite(lease, [*kept, Record(lease.head + 1, "!pruned", b"{}")])
    present = Log(saver, lease.thread_id, lease.salt).latest("")
    return "interrupted" if present and "next" in present else "idle"
