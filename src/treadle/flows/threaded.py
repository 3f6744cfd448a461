"""The driver for blocking callers. A lone flow runs on the caller's own thread."""

from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial
from itertools import count, repeat
from operator import call
from threading import get_ident
from time import monotonic
from types import CoroutineType
from typing import Any, TypeVar

from treadle.flows.effects import IO, Await, Call, Either, Flow, Flush, Parallel, Performers, Sleep, Wait
from treadle.flows.lanes import Lane, current_lane
from treadle.flows.outbox import open_outboxes, unpark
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
    send = flow.send
    resume: Callable[[Any], Any] = send
    value: Any = None
    while True:
        try:
            effect = resume(value)
            try:
                resume, value = send, PERFORM[type(effect)](effect)
            except BaseException as error:
                resume, value = flow.throw, error
            del effect  # What a call was given must not outlive it.
        except StopIteration as stop:
            result: T = stop.value
            return result


class Group:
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
        self._lanes: list[Lane] = []

    def start(self) -> None:
        total = len(self._outcomes)
        waiting, width = iter(range(total)), min(total, self._effect.limit or THREADS_PER_GROUP)
        if (parent := current_lane.get()) is not None:
            self._lanes = [Lane(parent) for _ in range(width)]
        for lane in self._lanes or repeat(None, width):
            workers.submit(partial(self._work, waiting, lane))
        if not total:
            self.finished.settle()

    def stop(self) -> None:
        """Cancel whatever still runs."""
        for lane in self._lanes:
            lane.end()
        if not self.finished.done:
            self._scope.abandon(self.finished)

    def _work(self, waiting: Iterator[int], lane: Lane | None) -> None:
        for index in waiting:
            if self._scope.cancelled:
                self._outcomes[index].settle(error=Cancelled())
            else:
                context = self._context.copy()
                if lane is not None:
                    context.run(current_lane.set, lane)
                self._outcomes[index].settle_by(context.run, run, self._effect.flows[index])
            if next(self._ended) == len(self._outcomes):
                self.finished.settle()
        if lane is not None:
            lane.end()

    def time_left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - monotonic())

    def results(self) -> list[Any] | None:
        return [outcome.result() for outcome in self._outcomes] if self.finished.done else None


def _parallel(effect: Parallel) -> list[Any] | None:
    check_cancelled()
    group = Group(effect)
    try:
        group.start()
        block_on(group.finished, effect.timeout)
        results = group.results()
    finally:
        group.stop()
    if results is None:  # A timeout moves a stalled flow on without its reader.
        run(unpark(*open_outboxes.get()))
    return results


def _call(effect: Call) -> Any:
    scope = current_scope.get()
    if scope is not None and scope._family.has_cancelled:
        check_cancelled()
    result = copy_context().run(effect)
    if type(result) is CoroutineType:
        return _await(Await(lambda: result))
    if scope is not None and scope._family.has_cancelled:
        check_cancelled()
    return result


def _await(effect: Await) -> Any:
    from treadle.flows.background import await_in_background

    check_cancelled()
    return await_in_background(effect)


PERFORM = Performers(
    {
        Call: _call,
        Await: _await,
        IO: call,
        Either: lambda effect: _call(Call(effect.blocking)),
        Sleep: lambda effect: block_on(Promise(), effect.seconds),
        Wait: lambda effect: block_on(effect.promise, effect.timeout),
        Parallel: _parallel,
        Flush: lambda effect: None,
    }
)
