"""@task: a function whose result is recorded, so that a resume or a retry does not repeat it."""

import sys
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from treadle import flows
from treadle.engine.attempts import caching, outlasting_spawned, retrying
from treadle.engine.context import Task, require_task
from treadle.engine.policies import CachePolicy, RetryPolicy, as_policies
from treadle.errors import ConfigError
from treadle.flows import Await, Call, Flow, Promise
from treadle.flows.outbox import on_loop
from treadle.flows.pool import workers
from treadle.flows.scope import Scope, block_on, current_scope

P = ParamSpec("P")
T = TypeVar("T")


class TaskFuture(Generic[T]):
    """A started @task. Take its value with `.result()` or `await`."""

    def __init__(self, flow: Flow[T]) -> None:
        self._promise: Promise[T] = Promise()
        self._collected = False
        self._loop = _running_loop()
        if self._loop is not None:
            from treadle.flows import looped

            started = looped.start(flow, self._promise)
            self._cancel: Callable[[], object] = partial(self._loop.call_soon_threadsafe, started.cancel)
        else:
            scope, context = Scope(), copy_context()
            context.run(current_scope.set, scope)
            context.run(on_loop.set, False)
            workers.submit(partial(self._promise.settle_by, context.run, flows.run, flow))
            self._cancel = scope.cancel

    def done(self) -> bool:
        return self._promise.done

    def result(self, timeout: float | None = None) -> T:
        if not self.done() and self._loop is not None and self._loop is _running_loop():
            raise ConfigError("In async code, `await` a task's future: .result() would block the event loop.")
        block_on(self._promise, timeout)
        if not self.done():
            raise TimeoutError
        self._collected = True
        return self._promise.result()

    def __await__(self) -> Generator[Any, None, T]:
        from treadle.flows import looped

        yield from looped.settled(self._promise).__await__()
        return self.result()


def _running_loop() -> Any:
    return sys.modules["asyncio"]._get_running_loop() if "asyncio" in sys.modules else None


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, T]], /) -> Callable[P, TaskFuture[T]]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Callable[P, TaskFuture[T]]: ...


@overload
def task(fn: Callable[P, Coroutine[Any, Any, T]], /) -> Callable[P, TaskFuture[T]]: ...
@overload
def task(fn: Callable[P, T], /) -> Callable[P, TaskFuture[T]]: ...
@overload
def task(
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
    cache_policy: CachePolicy | None = None,
) -> _Decorator: ...
def task(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
    cache_policy: CachePolicy | None = None,
) -> Any:
    """Calls start at once and return a future. They are matched to their records by name and order."""
    if fn is None:
        return partial(task, name=name, retry_policy=retry_policy, cache_policy=cache_policy)
    label = name or getattr(fn, "__name__", type(fn).__name__)
    effect = Await if flows.is_async(fn) else Call

    def work(args: Any, kwargs: Any, inner: Task) -> Flow[Any]:
        def call() -> Flow[Any]:
            inner.questions = inner.calls = inner.graphs = 0
            inner.spawned.clear()
            return (yield effect(partial(fn, *args, **kwargs)))

        flow = retrying(as_policies(retry_policy), lambda: outlasting_spawned(inner, call()))
        if cache_policy is None or inner.frame.cache is None:
            return (yield from flow)
        return (yield from caching(inner.frame.cache, cache_policy, fn, (args, kwargs), flow))[0]

    @wraps(fn)
    def start(*args: Any, **kwargs: Any) -> TaskFuture[Any]:
        caller = require_task(f"The @task {label}")
        key = f"{caller.next_number('calls')}:{label}"
        future = TaskFuture(caller.record(key, partial(work, args, kwargs)))
        caller.spawned.append(future)
        return future

    return start
