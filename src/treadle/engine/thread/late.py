"""Storing the result of work that has outlived its run, such as a tool that went on after a Stop."""

from contextlib import suppress
from contextvars import Context
from typing import Any

from treadle import flows
from treadle.engine.thread.jobs import Job
from treadle.errors import ThreadBusyError
from treadle.storage.codec.trees import encode
from treadle.storage.log.appender import Appender
from treadle.storage.log.backend import Lease
from treadle.storage.log.entries import TaskBody, task_scope
from treadle.storage.log.turns import holding

_PATIENCE_SECONDS = 3600


def keep_late(closed: Appender, job: Job, key: str, value: Any) -> None:
    body: TaskBody = {
        "task": job.index,
        "key": key,
        "data": {"result": encode(value, f"the result of {key!r}")},
    }

    def append(lease: Lease) -> int:
        log = Appender(closed.saver, lease)
        if lease.salt == closed.salt and log.get(job.origin) is not None:
            log.add(task_scope(job.origin), body)
            log.flush(True)
        return 0

    # While the thread is held for this very work, the result goes in before any run that waits.
    with closed.commit_lock, suppress(ThreadBusyError):
        if (lease := closed.lingering_lease()) is not None:
            append(lease)
            return
    # In a context of its own, as the caller's is cancelled.
    Context().run(flows.run, holding(closed.saver, closed.thread_id, append, _PATIENCE_SECONDS))
