"""The bounded buffer between a flow and the reader of its stream.

A reader may walk away without closing the stream, and nothing tells that from a reader who is slow. So the
outbox keeps track of how long its reader has been away. A flow that holds something that others need, such
as a thread's lease, can give that up in the meantime, and takes it back before the reader lets it go on.
"""

from collections import deque
from contextvars import Context, ContextVar, copy_context
from threading import Lock, get_ident
from time import monotonic
from typing import Any, Protocol

from treadle.flows.effects import IO, Flow
from treadle.flows.lanes import Lane, current_lane, waiting_for
from treadle.flows.process import after_fork, this_process
from treadle.flows.promise import Promise
from treadle.flows.scope import block_on, check_cancelled

CAPACITY = 256

# Code on an event loop cannot block in `put`. Its driver holds it at its next `await` instead.
on_loop: ContextVar[bool] = ContextVar("treadle_on_loop", default=False)
"""Whether the running code is on an event loop, where it must not block."""
open_outboxes: "ContextVar[tuple[Outbox, ...]]" = ContextVar("treadle_outboxes", default=())
# An outbox's `away_since`, the very object. Only the code that was handed the item has it in its context.
_last_taken: ContextVar[float | None] = ContextVar("treadle_last_taken", default=None)

after_fork(lambda: (on_loop.set(False), open_outboxes.set(()), _last_taken.set(None)))


class Holder(Protocol):
    """Holds something for a stream's flow, and may give it up while the flow is stalled."""

    parked: bool
    """It has given it up, or is about to."""

    def take_back(self) -> None:
        """Hold it again, or raise if the flow cannot go on."""


class Outbox:
    """The items that a flow has produced and its stream's reader has not yet taken."""

    lane: Lane

    def __init__(self) -> None:
        self.items: deque[Any] = deque()
        self.holder: Holder | None = None
        self.driving_thread: int | None = None
        """It never blocks in `put`, since the reader waits for it."""
        self.away_since: float | None = None
        """When the reader took its last item, until it asks for another."""
        self.process = this_process()
        self._lock = Lock()
        self._arrival: Promise[None] | None = None
        self._emptied: Promise[None] | None = None
        self._closed = False

    def open(self) -> Context:
        """The context in which to run the flow."""
        self.lane, self.process = Lane(current_lane.get()), this_process()
        context = copy_context()
        context.run(open_outboxes.set, (*open_outboxes.get(), self))
        context.run(current_lane.set, self.lane)
        return context

    @property
    def full(self) -> bool:
        """Whether so many items wait that writers should wait too."""
        return len(self.items) >= CAPACITY

    @property
    def stalled(self) -> bool:
        """Whether the reader is away, and nothing will happen until it returns."""
        return self.away_since is not None and self.lane.is_stalled_by(self)

    @property
    def is_read_by_caller(self) -> bool:
        """Whether the calling code is what keeps the reader away, as the body of its `for` loop does."""
        return self.away_since is not None and _last_taken.get() is self.away_since

    @property
    def parked(self) -> bool:
        """Whether the holder has given up what it holds, because the reader is away."""
        return (holder := self.holder) is not None and holder.parked

    def put(self, item: Any) -> None:
        """Add an item. If that fills the outbox, a worker thread blocks until the reader has emptied it."""
        check_cancelled()
        if self._closed or not self.process.is_current:
            return
        self.items.append(item)
        self.wake_reader()
        if self.full and not on_loop.get() and get_ident() != self.driving_thread:
            with waiting_for(self, self.emptied()) as room:
                block_on(room)

    def take(self) -> Any:
        """For the reader, which is away from now on."""
        self.away_since = now = monotonic()
        _last_taken.set(now)
        return self.items.popleft()

    def wake_reader(self) -> None:
        """Have a reader that waits for an item look again."""
        with self._lock:
            arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival.settle()

    def arrival(self) -> Promise[None]:
        """For the reader: settled when there may be something to take."""
        arrival: Promise[None] = Promise()
        with self._lock:
            if self.items:
                arrival.settle()
                return arrival
            self._arrival = arrival
            emptied, self._emptied = self._emptied, None
        if emptied is not None:
            emptied.settle()
        return arrival

    def emptied(self) -> Promise[None]:
        """For writers: settled when the reader has taken everything and asks for more."""
        with self._lock:
            if self._closed or (self._arrival is not None and not self.items):
                settled: Promise[None] = Promise()
                settled.settle()
                return settled
            self._emptied = self._emptied or Promise()
            return self._emptied

    def close(self) -> None:
        """Drop the waiting items and any later ones, and release the writers that wait."""
        self._closed, self.away_since = True, None
        self.lane.end()
        self.items.clear()
        self.arrival()


def current_outbox() -> Outbox:
    """The outbox of the innermost stream that the calling flow runs in."""
    return open_outboxes.get()[-1]


def unpark(*outboxes: Outbox) -> Flow[None]:
    """Take back what was given up while these streams were stalled, before their flows go on."""
    for outbox in outboxes:
        if (holder := outbox.holder) is not None and holder.parked:
            yield IO(holder.take_back)
