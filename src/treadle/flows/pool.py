"""Worker threads.

The standard executor will not do: it joins its threads at exit, so one stuck tool would hang Ctrl-C,
and it never lets idle threads go.
"""

from collections import deque
from collections.abc import Callable
from threading import Lock, Thread

from treadle.flows.process import after_fork

_IDLE_SECONDS = 30


class Pool:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._lock = Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._idle: list[Lock] = []
        self._threads = 0

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._jobs.append(job)
            if self._idle:
                self._idle.pop().release()
            elif self._threads < self._limit:
                Thread(target=self._work, name="treadle-worker", daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        alarm = Lock()
        alarm.acquire()
        while True:
            with self._lock:
                job = self._jobs.popleft() if self._jobs else None
                if job is None:
                    self._idle.append(alarm)
            if job is not None:
                job()
            elif not alarm.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if not alarm.acquire(blocking=False):
                        self._idle.remove(alarm)
                        self._threads -= 1
                        return


# User code may wait on other user code, which would deadlock a bounded pool.
workers = Pool(limit=float("inf"))
"""The threads that run users' blocking code. `workers.submit(job)` calls a function on one."""
io_workers = Pool(limit=8)

THREADS_PER_GROUP = 64
"""How many sync tasks of one step run at once when `max_concurrency` is not set."""
