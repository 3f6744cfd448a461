"""@task: a function whose result is recorded, so that a resume or a retry does not repeat it."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from treadle import flows
from treadle.engine.interface.observer import Span
from treadle.engine.program.policies import CachePolicy, RetryPolicy, as_policies
from treadle.engine.run.attempts import caching, outlasting_spawned, retrying
from treadle.engine.run.context import Task, require_task
from treadle.flows import Await, Call, Flow

if TYPE_CHECKING:
    from treadle.engine.run.futures import TaskFuture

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

    def work(args: Any, kwargs: Any, inner: Task) -> Flow[Any]:
        def call() -> Flow[Any]:
            inner.counters.clear()
            inner.spawned.clear()
            return (yield effect(partial(fn, *args, **kwargs)))

        flow = retrying(as_policies(retry_policy), lambda: outlasting_spawned(inner, call()))
        flow = inner.observed(Span("task", label, inner, (args, kwargs)), flow)
        if cache_policy is None or inner.frame.cache is None:
            return (yield from flow)
        owner = fn, inner.frame.cache_scope
        return (yield from caching(inner.frame.cache, cache_policy, owner, (args, kwargs), flow))[0]

    @wraps(fn)
    def start(*args: Any, **kwargs: Any) -> TaskFuture[Any]:
        from treadle.engine.run.futures import TaskFuture

        caller = require_task(f"The @task {label}")
        key = f"{caller.next_number('calls')}:{label}"
        limit = caller.config.get("max_concurrency")
        ahead = caller.spawned[-limit] if limit and len(caller.spawned) >= limit else None
        future = TaskFuture(caller.record(key, partial(work, args, kwargs)), after=ahead)
        caller.spawned.append(future)
        return future

    return start
