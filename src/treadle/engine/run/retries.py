"""Running some work again when it fails, and giving up on it when it is slow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from treadle.engine.program.policies import RetryPolicy, retry_delay
from treadle.errors import GraphDefinitionError, NodeTimeoutError
from treadle.flows import Flow, Parallel, Scope, Sleep, Wait, current_scope
from treadle.storage.log.hold import LINGER_SECONDS

T = TypeVar("T")

_timed_out: WeakKeyDictionary[Exception, Scope] = WeakKeyDictionary()
"""The scope of the work that each timeout gave up on."""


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
            wait = before_retry(error, delay)
        yield from wait


def seconds_of(what: str, timeout: Any) -> float | None:
    seconds: float | None = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if seconds is not None and not seconds > 0:
        raise GraphDefinitionError(f"The timeout of {what} must be more than 0 seconds.")
    return seconds


def within(seconds: float, what: str, work: Flow[T]) -> Flow[T]:
    """The work's result, or a NodeTimeoutError that names `what` once the time is up."""
    scope = Scope()
    token = current_scope.set(scope)
    try:
        results: list[T] | None = yield Parallel([work], timeout=seconds)
    finally:
        with suppress(ValueError):  # An abandoned run is collected in another context.
            current_scope.reset(token)
    if results is None:
        error = NodeTimeoutError(
            f"{what} ran for more than {seconds:g} s. Make it faster or raise its timeout."
        )
        _timed_out[error] = scope
        raise error
    return results[0]


def before_retry(error: Exception, delay: float) -> Flow[None]:
    """Wait out the delay, and for a while any blocking code that timed out, so as not to run beside it."""
    scope = _timed_out.get(error) if type(error) is NodeTimeoutError else None
    deadline = monotonic() + LINGER_SECONDS
    yield Sleep(delay)
    for straggler in tuple(scope.stragglers) if scope else ():
        yield Wait(straggler, max(0, deadline - monotonic()))
