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

BATCH_BYTES = 2**16
_PART_OVERHEAD = 200


class Feed:
    """Made and read on an event loop; written from any thread.

    Ids count up from `first_id`, by default the time in microseconds, so those of a run's later attempt are
    higher. `continued` says that an earlier attempt may have sent parts that this feed never had.
    """

    def __init__(self, capacity: int, *, continued: bool = False, first_id: int | None = None) -> None:
        self.size = 0
        self._capacity = capacity
        self._continued = continued
        self._first_id = self._next_id = first_id or time_ns() // 1000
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
        cursor = after + 1
        if not self._first_id <= after < self._next_id:
            cursor = self._first_id
            if after or self._continued:
                yield [gap("expired" if self._continued else "unknown_id")]
        while True:
            with self._lock:
                batch, cursor = self._take(cursor)
                if self._closed and not batch:
                    return
            if batch or not await self.wait(cursor - 1, QUIET_SECONDS):
                yield batch

    async def wait(self, after: int, seconds: float) -> bool:
        """Wait until there is news for a reader who has seen this id. False if the time runs out first."""
        news = asyncio.Event()
        with self._lock:
            if self._closed or self._next_id > max(after + 1, self._first_id):
                return True
            self._waiting.add(news)
        try:
            async with asyncio.timeout(seconds):
                return await news.wait()
        except TimeoutError:
            return False
        finally:
            with self._lock:
                self._waiting.discard(news)

    def take(self, after: int) -> tuple[int, list[Part]]:
        """The first id and the parts of the next batch that is still kept after an id. It may be empty."""
        with self._lock:
            first_id = min(max(after + 1, self._next_id - len(self._parts)), self._next_id)
            return first_id, self._take(first_id)[0]

    def _take(self, cursor: int) -> tuple[list[Part], int]:
        behind, kept = self._next_id - cursor, len(self._parts)
        if behind > kept:
            return [gap("expired")], self._next_id - kept
        batch, room = [], BATCH_BYTES
        # A reader is mostly near the end, and a deque is slow to enter from the far side.
        for part in reversed([*islice(reversed(self._parts), behind)]):
            batch.append(part)
            room -= len(part.data)
            if room <= 0:
                break
        return batch, cursor + len(batch)


def _size(part: Part) -> int:
    return len(part.data) + _PART_OVERHEAD
