"""@task: a function whose result is recorded, so that a resume or a retry does not repeat it."""

from collections.abc import Callable, Coroutine, Sequence
from datetime import timedelta
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, overload
from uuid import UUID, uuid5

from treadle import flows
from treadle.engine.interface.control import ABSENT
from treadle.engine.interface.current import require_task
from treadle.engine.interface.observer import Span
from treadle.engine.observe.listener import CallNews
from treadle.engine.program.policies import CachePolicy, RetryPolicy, as_policies
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.caching import caching
from treadle.engine.run.futures import Line, TaskFuture
from treadle.engine.run.retries import retrying, seconds_of, within
from treadle.flows import Await, Call, Flow
from treadle.flows.pool import THREADS_PER_GROUP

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
    timeout: float | timedelta | None = None,
) -> _Decorator: ...
def task(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
    cache_policy: CachePolicy | None = None,
    timeout: float | timedelta | None = None,
) -> Any:
    """A call returns a future at once. Calls are matched to their records by name and order."""
    if fn is None:
        return partial(task, name=name, retry_policy=retry_policy, cache_policy=cache_policy, timeout=timeout)
    label = name or getattr(fn, "__name__", type(fn).__name__)
    seconds = seconds_of(f"the @task {label}", timeout)
    effect = Await if flows.is_async(fn) else Call

    def work(args: Any, kwargs: Any, inner: Any) -> Flow[Any]:
        def call(_: object) -> Flow[Any]:
            inner.counters.clear()
            inner.spawned.clear()
            return (yield effect(partial(fn, *args, **kwargs)))

        def attempt() -> Flow[Any]:
            flow = inner.outlasting_spawned(call)
            return flow if seconds is None else within(seconds, f"The @task {label}", flow)

        flow = retrying(as_policies(retry_policy), attempt)
        flow = inner.observed(Span("task", label, inner, (args, kwargs)), flow)
        if cache_policy is None:
            return (yield from flow)
        return (yield from caching(inner, cache_policy, fn, (args, kwargs), flow))

    @wraps(fn)
    def start(*args: Any, **kwargs: Any) -> TaskFuture[Any]:
        caller = require_task(f"The @task {label}")
        assert isinstance(caller, Attempt)
        key = f"{caller.next_number('calls')}:{label}"
        flow = caller.record(key, partial(work, args, kwargs))
        if any(listener.hears_calls for listener in caller.frame.audience.listeners):
            flow = _announced(caller.inner(key), label, (args, kwargs), flow)
        future, limit = TaskFuture(flow), caller.config.get("max_concurrency")
        caller.spawned.append(future)
        if limit is None and future.loop is not None and effect is Await:  # It needs no thread.
            future.begin()
        else:
            _line_of(caller, limit or THREADS_PER_GROUP).join(caller, future)
        return future

    return start


def _line_of(caller: Attempt, width: int) -> Line:
    while caller.above is not None:
        caller = caller.above
    line: Line = vars(caller).get("line") or vars(caller).setdefault("line", Line(width))  # This is atomic.
    return line


def _announced(call: Attempt, label: str, given: Any, work: Flow[T]) -> Flow[T]:
    """Tell the streams of a call. One that an earlier run has recorded is not told of as ending again."""
    frame, is_new = call.frame, call.key not in call.job.recorded
    listeners = [listener for listener in frame.audience.listeners if listener.hears_calls]
    news = CallNews(str(uuid5(UUID(call.id), call.key)), label, call.checkpoint)
    for listener in listeners:
        listener.call_started(frame, news, given)
    try:
        result = yield from work
    except Exception as error:
        for listener in listeners:
            listener.call_ended(frame, call.job, news, ABSENT, error)
        raise
    for listener in listeners:
        if is_new:
            listener.call_ended(frame, call.job, news, result, None)
        else:
            listener.call_recalled(result)
    return result
