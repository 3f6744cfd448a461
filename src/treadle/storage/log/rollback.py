"""Taking back all that one call has written to a thread. It needs no graph."""

from treadle.flows import Flow
from treadle.storage.log.backend import Lease, LogBackend, Record, ThreadStatus
from treadle.storage.log.entries import PRUNED, MarkEntry
from treadle.storage.log.marks import is_memo, is_superseded, key_scope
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
            yield from saver.perform(turn.release, status)


def _roll_back(saver: LogBackend, lease: Lease, key: str) -> ThreadStatus | None:
    log = Log(saver, lease.thread_id, lease.salt)
    marks = [mark for mark in log.scan(key_scope(key)) if isinstance(mark, MarkEntry)]
    if not marks or "after" not in (began := marks[-1]).body or is_superseded(log, began):
        return None
    if (pruned := log.mark(PRUNED)) and pruned.seq > began.seq:
        return None  # What came before the call may be gone.
    # What the call has spent of a budget stays spent.
    kept = [
        record
        for record in reversed(saver.read(lease.thread_id))
        if record.seq <= began.body["after"] or is_memo(record.scope)
    ]
    # The highest seq must never fall, or a later record would take the id of one that was taken back.
    saver.rewrite(lease, [*kept, Record(lease.head + 1, PRUNED, b"{}")])
    present = Log(saver, lease.thread_id, lease.salt).latest()
    return "interrupted" if present and present.jobs else "idle"
