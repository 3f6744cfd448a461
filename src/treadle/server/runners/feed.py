"""The newest parts of one run's stream. Readers hold only a cursor, so a slow one costs no memory."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import islice
from threading import Lock
from time import time_ns

from treadle.server.service.parts import Part, gap

QUIET_SECONDS = 10

_BATCH_BYTES = 2**16
_PART_OVERHEAD = 200


class Feed:
    """Made and read on an event loop; written from any thread.

    Ids count up from the time in microseconds, so those of a run's later attempt are higher.
    `continued` says that an earlier attempt may have sent parts that this feed never had.
    """

    def __init__(self, capacity: int, *, continued: bool = False) -> None:
        self.size = 0
        self._capacity = capacity
        self._continued = continued
        self._first_id = self._next_id = self._taken = time_ns() // 1000
        self._parts: deque[Part] = deque()
        self._closed = False
        self._lock = Lock()
        self._loop = asyncio.get_running_loop()
        self._waiting: set[asyncio.Event] = set()

    def put(self, part: Part) -> None:
        with self._lock:
            if self._closed:
                return
            self._parts.append(Part(*part[:3], self._next_id))
            self._next_id += 1
            self.size += _size(part)
            while self.size > self._capacity and len(self._parts) > 1:
                self.size -= _size(self._parts.popleft())
            self._wake()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake()

    def _wake(self) -> None:
        while self._waiting:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._waiting.pop().set)

    async def read(self, after: int) -> AsyncIterator[list[Part]]:
        """Batches of the parts after an id (0 for all), until it is closed. While it is quiet, empty ones."""
        cursor, news = after + 1, asyncio.Event()
        if not self._first_id <= after < self._next_id:
            cursor = self._first_id
            if after or self._continued:
                yield [gap("expired" if self._continued else "unknown_id")]
        try:
            while True:
                with self._lock:
                    batch, cursor = self._take(cursor)
                    if not batch:
                        if self._closed:
                            return
                        news.clear()
                        self._waiting.add(news)
                if batch:
                    yield batch
                    continue
                try:
                    async with asyncio.timeout(QUIET_SECONDS):
                        await news.wait()
                except TimeoutError:
                    yield []
        finally:
            with self._lock:
                self._waiting.discard(news)

    def take(self) -> list[Part]:
        """The next batch, or an empty one, for a sole reader that does not wait."""
        with self._lock:
            batch, self._taken = self._take(self._taken)
        return batch

    def _take(self, cursor: int) -> tuple[list[Part], int]:
        behind, kept = self._next_id - cursor, len(self._parts)
        if behind > kept:
            return [gap("expired")], self._next_id - kept
        batch, room = [], _BATCH_BYTES
        # A reader is mostly near the end, and a deque is slow to enter from the far side.
        for part in reversed([*islice(reversed(self._parts), behind)]):
            batch.append(part)
            room -= len(part.data)
            if room <= 0:
                break
        return batch, cursor + len(batch)


def _size(part: Part) -> int:
    return len(part.data) + _PART_OVERHEAD
