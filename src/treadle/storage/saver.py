"""Saver: a log's back end, with all that users do to threads without their graph."""

import builtins
from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any, Self

from treadle import flows
from treadle.flows import Flow
from treadle.storage.log.backend import CheckpointTuple, LogBackend, ThreadInfo, ThreadStatus


class Saver(LogBackend):
    """A home for threads. A subclass writes the abstract methods of `LogBackend`, and gets the rest."""

    def delete_thread(self, thread_id: str) -> None:
        """Remove a thread and all its history, after any run on it has ended."""
        flows.run(self._delete(thread_id))

    def prune(
        self,
        thread_id: str | None = None,
        *,
        keep_last: int | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        """Drop old checkpoints of one thread, or of every thread that is not busy, and count them.

        Given both limits, a checkpoint goes only if both allow it. The present state and its pending
        questions always stay.
        """
        return flows.run(self._prune(thread_id, keep_last, older_than))

    async def adelete_thread(self, thread_id: str) -> None:
        await flows.arun(self._delete(thread_id))

    async def aprune(
        self,
        thread_id: str | None = None,
        *,
        keep_last: int | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        return await flows.arun(self._prune(thread_id, keep_last, older_than))

    async def aget_thread(self, thread_id: str) -> ThreadInfo | None:
        thread: ThreadInfo | None = await flows.arun(self.perform(self.get_thread, thread_id))
        return thread

    async def alist_threads(
        self, *, status: ThreadStatus | None = None, limit: int | None = None, offset: int = 0
    ) -> builtins.list[ThreadInfo]:
        listing = partial(self.list_threads, status=status, limit=limit, offset=offset)
        threads: builtins.list[ThreadInfo] = await flows.arun(self.perform(listing))
        return threads

    @classmethod
    def from_conn_string(cls, *args: Any, **kwargs: Any) -> Self:
        """The constructor, under the name that ported code uses."""
        return cls(*args, **kwargs)

    def setup(self) -> "_Ready":
        """Nothing to do: a saver is ready on construction. Ported code may call or await this."""
        return _Ready()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await flows.arun(self.perform(self.close))

    def get_tuple(self, config: Mapping[str, Any]) -> CheckpointTuple | None:
        """The thread's latest checkpoint, or the one that the config names, read without its graph."""
        from treadle.storage.log.tuples import tuple_at

        return tuple_at(self, config)

    def get(self, config: Mapping[str, Any]) -> dict[str, Any] | None:
        """Only the `checkpoint` of what `get_tuple` gives, or None."""
        found = self.get_tuple(config)
        return found.checkpoint if found else None

    def list(
        self,
        config: Mapping[str, Any] | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """A thread's checkpoints, or with None those of every thread. Each graph's come newest first."""
        from treadle.storage.log.tuples import tuples_in

        return islice(tuples_in(self, config, filter or {}, before), limit)

    async def aget_tuple(self, config: Mapping[str, Any]) -> CheckpointTuple | None:
        found: CheckpointTuple | None = await flows.arun(self.perform(self.get_tuple, config))
        return found

    async def aget(self, config: Mapping[str, Any]) -> dict[str, Any] | None:
        found = await self.aget_tuple(config)
        return found.checkpoint if found else None

    async def alist(
        self,
        config: Mapping[str, Any] | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        listing = self.list(config, filter=filter, before=before, limit=limit)
        while found := await flows.arun(self.perform(next, listing, None)):
            yield found

    def _delete(self, thread_id: str) -> Flow[None]:
        from treadle.storage.log.upkeep import delete

        return delete(self, thread_id)

    def _prune(self, thread_id: str | None, keep_last: int | None, older_than: timedelta | None) -> Flow[int]:
        from treadle.storage.log.upkeep import prune

        return prune(self, thread_id, keep_last, older_than)


class _Ready:
    def __await__(self) -> Flow[None]:
        yield from ()
