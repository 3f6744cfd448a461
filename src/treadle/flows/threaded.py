"""The driver for blocking callers. A lone flow runs on the caller's own thread."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import count
from threading import get_ident
from time import monotonic
from types import CoroutineType
from typing import Any, TypeVar

from treadle.flows.effects import FLUSH, IO, Await, Call, Either, Flow, Flush, Parallel, Sleep, Wait
from treadle.flows.outbox import Outbox, open_outboxes
from treadle.flows.pool import THREADS_PER_GROUP, workers
from treadle.flows.promise import Promise
from treadle.flows.scope import Cancelled, Scope, block_on, blocked_thread, check_cancelled, current_scope

T = TypeVar("T")


def run(flow: Flow[T]) -> T:
    """Perform a flow to its end."""
    context = copy_context()
    try:
        return context.run(_run, flow)
    finally:
        context.run(flow.close)  # Ctrl-C may strike in the driver, and leave the flow holding something.


def _run(flow: Flow[T]) -> T:
    blocked_thread.set(get_ident())
    resume: Callable[[Any], Any] = flow.send
    value: Any = None
    while True:
        try:
            effect = resume(value)
            try:
                resume, value = flow.send, _PERFORM[type(effect)](effect)
            except BaseException as error:
                resume, value = flow.throw, error
        except StopIteration as stop:
            result: T = stop.value
            return result


def stream(flow: Flow[Any], outbox: Outbox) -> Generator[Any, None, None]:
    """Perform a flow, yielding what it puts in the outbox. Closing the generator cancels the flow."""
    context = copy_context()
    context.run(open_outboxes.set, (*open_outboxes.get(), outbox))
    pauses = _run_with_pauses(flow, outbox)
    try:
        running, failure = True, None
        while running:
            outbox.reader_thread = get_ident()
            context.run(blocked_thread.set, get_ident())
            try:
                running = context.run(next, pauses, False)
            except Exception as error:
                running, failure = False, error
            while outbox.items:
                yield outbox.items.popleft()
        if failure is not None:
            raise failure
    finally:
        outbox.close()
        context.run(pauses.close)


def _run_with_pauses(flow: Flow[Any], outbox: Outbox) -> Generator[bool, None, None]:
    """Like `run`, but pause whenever the reader may have something to take."""
    resume: Callable[[Any], Any] = flow.send
    value: Any = None
    while True:
        try:
            effect = resume(value)
        except StopIteration:
            return
        try:
            resume, value = flow.send, None
            if effect is FLUSH:
                yield True
            elif type(effect) is Parallel:
                with _Group(effect) as group:
                    group.finished.then(outbox.wake_reader)
                    while not group.finished.done and group.time_left() != 0:
                        arrival = outbox.arrival()
                        if not group.finished.done:
                            block_on(arrival, group.time_left())
                        yield True
                    value = group.results()
            else:
                value = _PERFORM[type(effect)](effect)
        except GeneratorExit:
            with suppress(Cancelled):
                _run(_unwind(flow))
            raise
        except BaseException as error:
            resume, value = flow.throw, error


def _unwind(flow: Flow[Any]) -> Flow[None]:
    """Cancel a suspended flow, and pass on the effects of its clean-up."""
    with suppress(StopIteration):
        effect = flow.throw(Cancelled())
        while True:
            try:
                value = yield effect
            except BaseException as error:
                effect = flow.throw(error)
            else:
                effect = flow.send(value)


class _Group:
    """The flows of one `Parallel`, on threads of their own so that nested groups cannot starve."""

    def __init__(self, effect: Parallel) -> None:
        self.finished: Promise[None] = Promise()
        self._effect = effect
        self._outcomes: list[Promise[Any]] = [Promise() for _ in effect.flows]
        self._deadline = None if effect.timeout is None else monotonic() + effect.timeout
        self._scope = Scope()
        self._context = copy_context()
        self._context.run(current_scope.set, self._scope)
        self._ended = count(1)

    def __enter__(self) -> "_Group":
        check_cancelled()
        total = len(self._outcomes)
        waiting = iter(range(total))
        for _ in range(min(total, self._effect.limit or THREADS_PER_GROUP)):
            workers.submit(partial(self._work, waiting))
        if not total:
            self.finished.settle()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self.finished.done:
            self._scope.abandon(self.finished)

    def _work(self, waiting: Iterator[int]) -> None:
        for index in waiting:
            if self._scope.cancelled:
                self._outcomes[index].settle(error=Cancelled())
            else:
                self._outcomes[index].settle_by(self._context.copy().run, run, self._effect.flows[index])
            if next(self._ended) == len(self._outcomes):
                self.finished.settle()

    def time_left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - monotonic())

    def results(self) -> list[Any] | None:
        return [outcome.result() for outcome in self._outcomes] if self.finished.done else None


def _parallel(effect: Parallel) -> list[Any] | None:
    with _Group(effect) as group:
        block_on(group.finished, effect.timeout)
        return group.results()


def _call(effect: Call) -> Any:
    check_cancelled()
    result = copy_context().run(effect.fn, *effect.args)
    if type(result) is CoroutineType:
        return _await(Await(lambda: result))
    check_cancelled()
    return result


def _await(effect: Await) -> Any:
    from treadle.flows.background import await_in_background

    check_cancelled()
    return await_in_background(effect)


_PERFORM: dict[type, Callable[[Any], Any]] = {
    Call: _call,
    Await: _await,
    IO: lambda effect: effect.fn(*effect.args),
    Either: lambda effect: _call(Call(effect.blocking)),
    Sleep: lambda effect: block_on(Promise(), effect.seconds),
    Wait: lambda effect: block_on(effect.promise, effect.timeout),
    Parallel: _parallel,
    Flush: lambda effect: None,
}
