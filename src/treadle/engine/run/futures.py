"""A started @task: on the caller's event loop if it has one that is free to run it, else on a thread."""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

from treadle import flows
from treadle.errors import ConfigError
from treadle.flows import (
    Flow,
    Promise,
    Scope,
    Wait,
    block_on,
    blocked_thread,
    current_scope,
    looped,
    on_loop,
    workers,
)

T = TypeVar("T")


class TaskFuture(Future[T]):
    """Take its value with `.result()` or `await`."""

    def __init__(self, flow: Flow[T], after: Promise[Any] | None) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.promise: Promise[T] = Promise()
        self.promise.then(self._publish)
        self.collected = False
        self._loop = None if blocked_thread.get() == get_ident() else asyncio._get_running_loop()
        if after is not None:
            flow = _after(after, flow)
        if self._loop is not None:
            started = looped.start(flow, self.promise)
            self.stop: Callable[[], object] = partial(self._loop.call_soon_threadsafe, started.cancel)
        else:
            scope, context = Scope(), copy_context()
            context.run(current_scope.set, scope)
            context.run(on_loop.set, False)
            workers.submit(partial(self.promise.settle_by, context.run, flows.run, flow))
            self.stop = partial(scope.abandon, self.promise)

    def _publish(self) -> None:
        if self.promise.error is None:
            self.set_result(self.promise.result())
        else:
            self.set_exception(self.promise.error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.promise.done and self._loop is not None and self._loop is asyncio._get_running_loop():
            raise ConfigError(
                "In async code, `await` a task's future: waiting for it would block the event loop."
            )
        block_on(self.promise, timeout)
        if not self.promise.done:
            raise TimeoutError
        self.collected = True
        if not isinstance(self.promise.error, Exception | None):  # A pause must reach the node.
            raise self.promise.error
        return self.promise.error

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return self.promise.result()

    def __await__(self) -> Generator[Any, None, T]:
        yield from looped.settled(self.promise).__await__()
        return self.result()


def _after(earlier: Promise[Any], flow: Flow[T]) -> Flow[T]:
    yield Wait(earlier)
    return (yield from flow)
