"""What a saver must provide to hold threads: a fenced, append-only log of opaque records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import field
from datetime import datetime
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from treadle.errors import ConfigError
from treadle.flows import IO, Flow
from treadle.frozen import frozen_dataclass
from treadle.storage.log.cache import ThreadCache

ThreadStatus: TypeAlias = Literal["idle", "busy", "interrupted", "error"]


class Record(NamedTuple):
    """One entry of a thread's log, which a saver stores without reading it."""

    seq: int
    """The record's place in its thread: positive, rising, with gaps, below 2**32."""
    scope: str
    """A label to look records up by."""
    body: bytes


to_record: Callable[[tuple[int, str, bytes]], Record] = partial(tuple.__new__, Record)
"""`Record._make`, at C speed."""


class Letter(NamedTuple):
    """A message in a thread's inbox, which `graph.steer` leaves there without taking the thread's lease."""

    id: str
    body: bytes


@frozen_dataclass(slots=True)
class Lease:
    """The right to write to one thread, until it is released or another holder takes it over."""

    thread_id: str
    epoch: int
    """Rises each time the thread is acquired."""
    salt: str
    """20 random hex digits, chosen when the thread is created. They tell it from a deleted namesake."""
    head: int
    """The thread's highest `seq` when it was acquired, or 0."""
    last: Record | None = field(default=None, compare=False, repr=False)
    """The record at `head`, if the saver got it for nothing. It spares most runs their only read."""


@frozen_dataclass(slots=True)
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


class CheckpointTuple(NamedTuple):
    """A checkpoint as `Saver.get_tuple` gives it."""

    config: dict[str, Any]
    checkpoint: dict[str, Any]
    """Its `id`, its time as `ts`, and the state as `channel_values`."""
    metadata: dict[str, Any]
    parent_config: dict[str, Any] | None = None
    pending_writes: list[tuple[str, str, Any]] | None = None
    """The task's id, the key and the value of each write that followed it."""


def bodies_in_span(read: Callable[..., list[Record]], seqs: Sequence[int]) -> dict[int, bytes]:
    """What `read_some` gives, by one `read` of a thread from the lowest of the seqs to the highest."""
    wanted = {*seqs}
    span = read(before=max(wanted) + 1, limit=max(wanted) - min(wanted) + 1)
    return {record.seq: record.body for record in span if record.seq in wanted}


class LogBackend(ABC):
    """Its methods are safe to call from any thread, and fail with StorageError."""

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
    def get_thread(self, thread_id: str) -> ThreadInfo | None:
        """A thread's status and times, or None if there is no such thread."""

    @abstractmethod
    def list_threads(
        self, *, status: ThreadStatus | None = None, limit: int | None = None, offset: int = 0
    ) -> list[ThreadInfo]:
        """Threads, the most recently updated first."""

    def read_some(self, thread_id: str, seqs: Sequence[int]) -> dict[int, bytes]:
        """By seq, the bodies of those of these records that exist. At least one is asked for.

        A long thread's first load asks for thousands. Write your own if it can beat reading their whole span.
        """
        return bodies_in_span(partial(self.read, thread_id), seqs)

    def held(self, thread_id: str) -> Lease | None:
        """The lease that this object holds on the thread. It is asked when Ctrl-C cut `acquire` short."""
        return None

    def post(self, thread_id: str, letter: Letter) -> ThreadStatus | None:
        """Add to the thread's inbox in a synced commit, and give its status. With no such thread, give None.

        If the status is "busy", the holder's `release` must see the letter. A thread's removal empties its
        inbox. This and the next three methods are needed only for `graph.steer`.
        """
        raise ConfigError(
            f"{type(self).__name__} has no inbox, so its threads cannot be steered. "
            "Give it the methods post, inbox, discard and has_seen_letters."
        )

    def inbox(self, thread_id: str) -> list[Letter]:
        """The thread's letters, oldest first."""
        return []

    def discard(self, thread_id: str, ids: Sequence[str]) -> None:  # noqa: B027
        """Remove those of these letters that are still there."""

    def has_seen_letters(self, thread_id: str) -> bool:
        """Whether the inbox held any at the last `acquire`, `append` or `release`. It must not block.

        True is always safe, and costs a call of `inbox`.
        """
        return False

    def close(self) -> None:  # noqa: B027
        """Give up connections and background threads."""

    def perform(self, fn: Callable[..., Any], *args: Any) -> Flow[Any]:
        """Call something that uses this saver, off the event loop if it blocks."""
        return (yield IO(fn, *args)) if self.blocking else fn(*args)

    @cached_property
    def thread_cache(self) -> ThreadCache:
        """The threads that this process has loaded lately. A saver of your own can leave it alone."""
        return ThreadCache()
