"""What a back end must provide to hold threads: a fenced, append-only log of opaque records."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from treadle import flows
from treadle.flows import IO, Flow

if TYPE_CHECKING:
    from datetime import timedelta

    from treadle.storage.log.cache import ThreadCache
    from treadle.storage.log.thread_info import Lease, ThreadInfo

ThreadStatus: TypeAlias = Literal["idle", "busy", "interrupted", "error"]


class Record(NamedTuple):
    seq: int
    """The record's place in its thread: positive, rising, with gaps, below 2**32."""
    scope: str
    """A label to look records up by."""
    body: bytes


to_record: Callable[[tuple[int, str, bytes]], Record] = partial(tuple.__new__, Record)
"""`Record._make`, at C speed."""


class Saver(ABC):
    """A home for threads. Its methods are safe to call from any thread, and fail with StorageError."""

    blocking: ClassVar[bool] = True
    """False if no method waits for I/O, so that an event loop may call them directly."""

    @abstractmethod
    def acquire(self, thread_id: str, graph: str | None = None) -> Lease | None:
        """Take the thread, creating it if need be, or return None at once if a live holder has it.

        The saver keeps the lease alive until `release`. A `graph` of None keeps the stored name.
        """

    @abstractmethod
    def append(self, lease: Lease, records: Sequence[Record], *, sync: bool = False) -> None:
        """Add all the records or none. If the lease was taken over, raise ThreadBusyError.

        The records survive this process's death; with `sync`, also the machine's.
        """

    @abstractmethod
    def release(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record] = ()) -> None:
        """Append with `sync`, set the status (None keeps it) and free the thread, all in one commit.

        A thread left with no records is removed. Even if this fails, the lease is no longer kept alive.
        """

    @abstractmethod
    def rewrite(self, lease: Lease, records: Sequence[Record]) -> None:
        """Replace all of the thread's records in one synced commit, fenced like `append`."""

    @abstractmethod
    def read(
        self, thread_id: str, *, scope: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[Record]:
        """The thread's records, newest first: those with this scope and a `seq` under `before`."""

    @abstractmethod
    def get_thread(self, thread_id: str) -> ThreadInfo | None: ...

    @abstractmethod
    def list_threads(
        self, *, status: ThreadStatus | None = None, limit: int | None = None, offset: int = 0
    ) -> list[ThreadInfo]:
        """Threads, the most recently updated first."""

    def held(self, thread_id: str) -> Lease | None:
        """The lease that this object holds on the thread. It is asked when Ctrl-C cut `acquire` short."""
        return None

    def close(self) -> None:  # noqa: B027
        """Give up connections and background threads."""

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
        thread: ThreadInfo | None = await flows.arun(self._perform(self.get_thread, thread_id))
        return thread

    async def alist_threads(
        self, *, status: ThreadStatus | None = None, limit: int | None = None, offset: int = 0
    ) -> list[ThreadInfo]:
        listing = partial(self.list_threads, status=status, limit=limit, offset=offset)
        threads: list[ThreadInfo] = await flows.arun(self._perform(listing))
        return threads

    @classmethod
    def from_conn_string(cls, *args: Any, **kwargs: Any) -> Self:
        """The constructor, under the name that ported code uses."""
        return cls(*args, **kwargs)

    def setup(self) -> _Ready:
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
        await flows.arun(self._perform(self.close))

    def _perform(self, fn: Any, *args: Any) -> Flow[Any]:
        """Call something that uses this saver, off the event loop if it blocks."""
        return (yield IO(fn, *args)) if self.blocking else fn(*args)

    def _delete(self, thread_id: str) -> Flow[None]:
        from treadle.storage.log.upkeep import delete

        return delete(self, thread_id)

    def _prune(self, thread_id: str | None, keep_last: int | None, older_than: timedelta | None) -> Flow[int]:
        from treadle.storage.log.upkeep import prune

        return prune(self, thread_id, keep_last, older_than)

    @cached_property
    def _cache(self) -> ThreadCache:
        from treadle.storage.log.cache import ThreadCache

        return ThreadCache()


class _Ready:
    def __await__(self) -> Flow[None]:
        yield from ()
