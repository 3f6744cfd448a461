"""@task: a function whose result is recorded, so that a resume or a retry does not repeat it."""

from collections.abc import Callable, Coroutine, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from treadle import flows
from treadle.engine.interface.current import require_task
from treadle.engine.interface.observer import Span
from treadle.engine.program.policies import CachePolicy, RetryPolicy, as_policies
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.caching import caching
from treadle.engine.run.futures import TaskFuture
from treadle.engine.run.retries import retrying
from treadle.flows import Await, Call, Flow

P = ParamSpec("P")
T = TypeVar("T")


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

    def work(args: Any, kwargs: Any, inner: Any) -> Flow[Any]:
        def call(_: object) -> Flow[Any]:
            inner.counters.clear()
            inner.spawned.clear()
            return (yield effect(partial(fn, *args, **kwargs)))

        flow = retrying(as_policies(retry_policy), lambda: inner.outlasting_spawned(call))
        flow = inner.observed(Span("task", label, inner, (args, kwargs)), flow)
        if cache_policy is None:
            return (yield from flow)
        return (yield from caching(inner, cache_policy, fn, (args, kwargs), flow))

    @wraps(fn)
    def start(*args: Any, **kwargs: Any) -> TaskFuture[Any]:
        caller = require_task(f"The @task {label}")
        assert isinstance(caller, Attempt)
        key = f"{caller.next_number('calls')}:{label}"
        limit = caller.config.get("max_concurrency")
        ahead = caller.spawned[-limit].promise if limit and len(caller.spawned) >= limit else None
        future = TaskFuture(caller.record(key, partial(work, args, kwargs)), after=ahead)
        caller.spawned.append(future)
        return future

    return start
