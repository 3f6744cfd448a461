"""The driver of a blocking stream, whose flow advances only as its reader asks for more.

The reader's thread performs the flow, so a lone node runs there as it does under `invoke`. Only a parallel
group goes on while the reader is away. The worker that ends the group also performs the writes that follow
it, so that a finished node's result is stored even if the reader never returns.
"""

import atexit
import gc
from _thread import start_new_thread
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from threading import Lock, get_ident
from typing import Any

from treadle.flows.effects import FLUSH, IO, Flow, Parallel
from treadle.flows.outbox import Outbox, unpark
from treadle.flows.promise import Promise
from treadle.flows.scope import Cancelled, block_on, blocked_thread
from treadle.flows.threaded import PERFORM, Group, run

_ENDED = object()
# This keeps flows from the garbage collector, which would close their generators in no useful order.
_open: "set[_Driver]" = set()


def stream(flow: Flow[Any], outbox: Outbox) -> Generator[Any, None, None]:
    """Perform a flow, yielding what it puts in the outbox. Closing the generator cancels the flow."""
    driver = _Driver(flow, outbox)
    try:
        while True:
            has_ended = driver.advance()
            while outbox.items:
                yield outbox.take()
            if has_ended:
                break
        if driver.failure is not None:
            raise driver.failure
    except GeneratorExit:
        if _is_collecting():
            # The collector may have interrupted code that holds any lock, even one that `Thread.start` takes.
            with suppress(RuntimeError):  # The interpreter is shutting down.
                start_new_thread(driver.discard, ())
        else:
            driver.close()
        raise
    except BaseException:
        driver.close()
        raise
    driver.close()


def _is_collecting() -> bool:
    """Whether the garbage collector is at work, in which case it refuses to start again."""
    before = gc.get_stats()
    gc.collect(0)
    return gc.get_stats() == before


class _Driver:
    def __init__(self, flow: Flow[Any], outbox: Outbox) -> None:
        self.failure: BaseException | None = None
        self._flow, self._outbox, self._context = flow, outbox, outbox.open()
        self._effect: Any = FLUSH
        """What the flow waits for."""
        self._group: Group | None = None
        """The running group, when that effect is a `Parallel`."""
        self._baton = Lock()
        """Held by whichever thread performs the flow."""
        self._waits_for_reader = outbox, Promise[None]()
        outbox.lane.waits_for.append(self._waits_for_reader)  # With no group running, only it moves the flow.
        _open.add(self)

    def advance(self) -> bool:
        """Go on until the reader may have something to take. Says whether the flow has ended."""
        outbox = self._outbox
        if not outbox.process.is_current:
            raise RuntimeError("This stream began before a fork. Read it in the parent process.")
        outbox.away_since = None
        with self._baton:
            if outbox.items:
                return False
            if outbox.parked:
                run(unpark(outbox))
            self._drive(self._to_next_pause)
            group, has_ended = self._group, self._effect is _ENDED
        if group is not None:
            arrival = outbox.arrival()
            if self._group is group:
                block_on(arrival, group.time_left())
        return has_ended

    def close(self) -> None:
        if not self._outbox.process.is_current or self not in _open:
            return
        self._outbox.away_since = None
        with self._baton:
            try:
                group, self._group = self._group, None
                if group is not None:
                    group.stop()
                self._outbox.close()
                if self._effect is not _ENDED:
                    self._effect = _ENDED
                    with suppress(Cancelled):
                        self._context.run(_unwind, self._flow)
            finally:
                self._context.run(self._flow.close)  # Ctrl-C may have struck in this driver.
                _open.discard(self)

    def discard(self) -> None:
        """Close it when there is no caller to hear of a failure."""
        with suppress(Exception):
            self.close()

    @property
    def is_busy(self) -> bool:
        return self._baton.locked()

    def _drive(self, work: Callable[[], None]) -> None:
        self._outbox.driving_thread = get_ident()
        try:
            self._context.run(work)
        finally:
            self._outbox.driving_thread = None

    def _to_next_pause(self) -> None:
        blocked_thread.set(get_ident())
        if self._group is not None:
            if self._group.time_left() != 0:
                return
            self._step(self._leave_group)
        elif self._effect is FLUSH:
            self._step(lambda: None)
        while self._effect is not FLUSH and self._effect is not _ENDED:
            if type(self._effect) is Parallel and self._effect.flows:
                group = self._group = Group(self._effect)
                group.finished.then(partial(self._after_group, group))
                group.start()
                return
            self._step(PERFORM[type(self._effect)], self._effect)

    def _after_group(self, group: Group) -> None:
        with self._baton:
            if self._group is group:
                # Until the writes are done, the flow must not look stalled.
                self._outbox.lane.waits_for.clear()
                self._drive(self._through_writes)
                self._outbox.lane.waits_for.append(self._waits_for_reader)
        self._outbox.wake_reader()

    def _through_writes(self) -> None:
        self._step(self._leave_group)
        while type(self._effect) is IO:
            self._step(self._effect)

    def _leave_group(self) -> list[Any] | None:
        group, self._group = self._group, None
        assert group is not None
        group.stop()
        return group.results()

    def _step(self, perform: Callable[..., Any], *args: Any) -> None:
        """Give the flow the result of its effect, and take the next effect."""
        resume: Callable[[Any], Any] = self._flow.send
        try:
            value = perform(*args)
        except BaseException as error:
            resume, value = self._flow.throw, error
        try:
            self._effect = resume(value)
        except StopIteration:
            self._effect = _ENDED
        except BaseException as error:
            self._effect, self.failure = _ENDED, error
            if isinstance(error, KeyboardInterrupt):
                self._outbox.items.clear()


@atexit.register
def _close_unfinished() -> None:
    """Later, while the interpreter is taken apart, no clean-up could run."""
    for driver in _open.copy():
        if not driver.is_busy:
            driver.discard()


def _unwind(flow: Flow[Any]) -> None:
    """Cancel a suspended flow, and perform the effects of its clean-up."""
    with suppress(StopIteration):
        effect = flow.throw(Cancelled())
        while True:
            try:
                value = PERFORM[type(effect)](effect)
            except BaseException as error:
                effect = flow.throw(error)
            else:
                effect = flow.send(value)
