"""The present state of recent threads, so that a turn need not read the turns before it."""

from collections import OrderedDict
from threading import RLock
from typing import NamedTuple

from treadle.flows import this_process
from treadle.storage.log.baseline import Baseline

_MOST_THREADS = 1024
_MOST_BYTES = 64 * 2**20


class Recent(NamedTuple):
    """The state at one checkpoint. It is used only once that checkpoint's record has been read again."""

    salt: str
    seq: int
    at: int
    baseline: Baseline
    weight: int
    subgraphs: "dict[str, Recent]" = {}  # noqa: RUF012
    """By namespace, the same for the subgraphs that keep their state from call to call."""
    left: object = None
    """Whatever else the engine has kept of that checkpoint."""


class ThreadCache:
    def __init__(self) -> None:
        self._threads: OrderedDict[str, Recent] = OrderedDict()
        self._weight = 0
        self._lock = RLock()
        self._process = this_process()

    def get(self, thread_id: str, salt: str) -> Recent | None:
        recent = self._threads.get(thread_id)
        return recent if recent is not None and recent.salt == salt else None

    def put(self, thread_id: str, recent: Recent) -> None:
        with self._own_lock():
            old = self._threads.pop(thread_id, None)
            self._threads[thread_id] = recent
            self._weight += recent.weight - (old.weight if old else 0)
            while len(self._threads) > _MOST_THREADS or (
                self._weight > _MOST_BYTES and len(self._threads) > 1
            ):
                self._weight -= self._threads.popitem(last=False)[1].weight

    def forget(self, thread_id: str) -> None:
        with self._own_lock():
            if (recent := self._threads.pop(thread_id, None)) is not None:
                self._weight -= recent.weight

    def _own_lock(self) -> RLock:
        if not self._process.is_current:  # A thread that the fork left behind may hold the old one.
            self._lock, self._process = RLock(), this_process()
        return self._lock
