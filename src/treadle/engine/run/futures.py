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
from treadle.flows import Flow, Promise, Wait, looped
from treadle.flows.outbox import on_loop
from treadle.flows.pool import workers
from treadle.flows.scope import Scope, block_on, blocked_thread, current_scope

T = TypeVar("T")


class TaskFuture(Future[T]):
    """Take its value with `.result()` or `await`."""

    def __init__(self, flow: Flow[T], after: "TaskFuture[Any] | None") -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._promise: Promise[T] = Promise()
        self._promise.then(self._publish)
        self._collected = False
        self._loop = None if blocked_thread.get() == get_ident() else asyncio._get_running_loop()
        if after is not None:
            flow = _after(after._promise, flow)
        if self._loop is not None:
            started = looped.start(flow, self._promise)
            self._cancel: Callable[[], object] = partial(self._loop.call_soon_threadsafe, started.cancel)
        else:
            scope, context = Scope(), copy_context()
            context.run(current_scope.set, scope)
            context.run(on_loop.set, False)
            workers.submit(partial(self._promise.settle_by, context.run, flows.run, flow))
            self._cancel = partial(scope.abandon, self._promise)

    def _publish(self) -> None:
        if self._promise.error is None:
            self.set_result(self._promise.result())
        else:
            self.set_exception(self._promise.error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._promise.done and self._loop is not None and self._loop is asyncio._get_running_loop():
            raise ConfigError(
                "In async code, `await` a task's future: waiting for it would block the event loop."
            )
        block_on(self._promise, timeout)
        if not self._promise.done:
            raise TimeoutError
        self._collected = True
        if not isinstance(self._promise.error, Exception | None):  # A pause must reach the node.
            raise self._promise.error
        return self._promise.error

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return self._promise.result()

    def __await__(self) -> Generator[Any, None, T]:
        yield from looped.settled(self._promise).__await__()
        return self.result()


def _after(earlier: Promise[Any], flow: Flow[T]) -> Flow[T]:
    yield Wait(earlier)
    return (yield from flow)
