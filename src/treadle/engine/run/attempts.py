"""Running some work under its policies: cache, timeout and retries."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from treadle.engine.interface.control import ABSENT, Pause
from treadle.engine.program.policies import CachePolicy, InMemoryCache, RetryPolicy, retry_delay
from treadle.engine.program.state import isolated
from treadle.engine.run.context import Task
from treadle.errors import NodeTimeoutError, StorageError
from treadle.flows import Flow, Parallel, Sleep, Wait
from treadle.storage.codec.trees import encode

T = TypeVar("T")


def retrying(policies: Sequence[RetryPolicy], attempt: Callable[[], Flow[T]]) -> Flow[T]:
    attempts = 0
    while True:
        try:
            return (yield from attempt())
        except Exception as error:
            attempts += 1
            delay = retry_delay(policies, error, attempts)
            if delay is None:
                raise
        yield Sleep(delay)


def within(seconds: float, what: str, work: Flow[T]) -> Flow[T]:
    results: list[T] | None = yield Parallel([work], timeout=seconds)
    if results is None:
        raise NodeTimeoutError(
            f"{what} ran for more than {seconds:g} s. Make it faster or raise its timeout."
        )
    return results[0]


def caching(
    cache: InMemoryCache, policy: CachePolicy, owner: Hashable, args: Any, work: Flow[T]
) -> Flow[tuple[T, bool]]:
    """The work's result, and whether it came from the cache."""
    key = owner, policy.key_func(*args[0], **args[1]) if policy.key_func else _fingerprint(args)
    result: T = isolated(cache._get(key, ABSENT))
    if result is not ABSENT:
        return result, True
    result = yield from work
    cache._put(key, isolated(result), policy.ttl)
    return result, False


def _fingerprint(args: Any) -> bytes:
    from hashlib import blake2b

    import orjson

    try:
        return blake2b(
            orjson.dumps(encode(args, "a cached node's input"), option=orjson.OPT_SORT_KEYS)
        ).digest()
    except StorageError as error:
        error.add_note("Or give its CachePolicy a key_func.")
        raise


def outlasting_spawned(task: Task, work: Flow[T]) -> Flow[T]:
    """However the work ends, let the @task calls that it started finish and be recorded."""
    try:
        try:
            result = yield from work
        except (Exception, Pause) as failure:
            yield from _settle_spawned(task, failure)
            raise
        if task.spawned:
            yield from _settle_spawned(task, None)
        return result
    except BaseException:
        for call in task.spawned:
            call._cancel()
        raise


def _settle_spawned(task: Task, failure: BaseException | None) -> Flow[None]:
    for call in task.spawned:
        yield Wait(call._promise)
    if isinstance(failure, Exception):
        return
    # An error that nobody collected must not vanish, and every question is asked at once.
    missed = [call._promise.error for call in task.spawned if call._promise.error and not call._collected]
    for error in missed:
        if not isinstance(error, Pause):
            raise error
    if pauses := [pause for pause in (failure, *missed) if isinstance(pause, Pause)]:
        raise Pause(
            list({question.id: question for pause in pauses for question in pause.interrupts}.values())
        )
