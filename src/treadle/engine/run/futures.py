"""A called @task: it waits in line, then runs on the caller's event loop if that is free, or on a thread.

All the @tasks under one node share a line, so that they take no more threads than `max_concurrency` allows.
A task that calls tasks holds its place while it waits for them, and a full line of those would never move.
So each caller may always have one call running, which stands in its place, and only further calls compete.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from threading import Lock, get_ident
from typing import Any, TypeVar

from treadle import flows
from treadle.engine.interface.current import running_task
from treadle.errors import ConfigError
from treadle.flows import (
    Cancelled,
    Flow,
    Promise,
    Scope,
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

    def __init__(self, flow: Flow[T]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.promise: Promise[T] = Promise()
        self.promise.then(self._publish)
        self.collected = False
        self.loop = None if blocked_thread.get() == get_ident() else asyncio._get_running_loop()
        self._flow, self._context, self._caller = flow, copy_context(), running_task.get()
        self._scope = Scope()
        self._claim = Lock()
        """Taken for good by the first to begin it, or to stop it before that."""
        self._on_loop: asyncio.Task[None] | None = None

    def begin(self) -> bool:
        """Start it, and say so, unless it has been started or stopped already."""
        if not self._claim.acquire(blocking=False):
            return False
        if self.loop is None:
            self._context.run(current_scope.set, self._scope)
            self._context.run(on_loop.set, False)
            workers.submit(partial(self.promise.settle_by, self._context.run, flows.run, self._flow))
        elif self.loop is asyncio._get_running_loop():
            self._context.run(self._begin_on_loop)
        else:
            with suppress(RuntimeError):  # The loop has closed, and the run with it.
                self.loop.call_soon_threadsafe(self._begin_on_loop, context=self._context)
        return True

    def stop(self) -> None:
        if self._claim.acquire(blocking=False):
            self.promise.settle(error=Cancelled())
        elif self.loop is None:
            self._scope.abandon(self.promise)
        else:
            self._scope.cancel()
            self.loop.call_soon_threadsafe(lambda: self._on_loop and self._on_loop.cancel())

    def _begin_on_loop(self) -> None:
        self._on_loop = looped.start(self._flow, self.promise)
        if self._scope.cancelled:
            self._on_loop.cancel()

    def _hurry(self) -> None:
        """A task that waits for its sibling may hold the very place that the sibling needs."""
        if running_task.get() is not self._caller:
            self.begin()

    def _publish(self) -> None:
        if self.promise.error is None:
            self.set_result(self.promise.result())
        else:
            self.set_exception(self.promise.error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.promise.done and self.loop is not None and self.loop is asyncio._get_running_loop():
            raise ConfigError(
                "In async code, `await` a task's future: waiting for it would block the event loop."
            )
        self._hurry()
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
        self._hurry()
        yield from looped.settled(self.promise).__await__()
        return self.result()


class Line:
    """The @tasks under one node that wait for their turn."""

    def __init__(self, width: int) -> None:
        self._lock = Lock()
        self._spare = width - 1
        """The places left for calls beyond each caller's first."""
        self._waiting: dict[object, deque[TaskFuture[Any]]] = {}
        self._running = Counter[object]()

    def join(self, caller: object, future: TaskFuture[Any]) -> None:
        with self._lock:
            self._waiting.setdefault(caller, deque()).append(future)
        self._move()

    def _move(self) -> None:
        while due := self._next():
            caller, future = due
            if future.begin():
                future.promise.then(partial(self._finished, caller))
            else:
                self._leave(caller)

    def _next(self) -> tuple[object, TaskFuture[Any]] | None:
        with self._lock:
            for caller, queue in self._waiting.items():
                if self._spare or not self._running[caller]:
                    self._spare -= bool(self._running[caller])
                    self._running[caller] += 1
                    if len(queue) == 1:
                        del self._waiting[caller]
                    return caller, queue.popleft()
        return None

    def _finished(self, caller: object) -> None:
        self._leave(caller)
        self._move()

    def _leave(self, caller: object) -> None:
        with self._lock:
            self._running[caller] -= 1
            self._spare += bool(self._running[caller])
