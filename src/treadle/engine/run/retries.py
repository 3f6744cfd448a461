"""Running some work again when it fails, and giving up on it when it is slow."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from treadle.engine.program.policies import RetryPolicy, retry_delay
from treadle.errors import GraphDefinitionError, NodeTimeoutError
from treadle.flows import Flow, Parallel, Sleep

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


def seconds_of(what: str, timeout: Any) -> float | None:
    seconds: float | None = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if seconds is not None and not seconds > 0:
        raise GraphDefinitionError(f"The timeout of {what} must be more than 0 seconds.")
    return seconds


def within(seconds: float, what: str, work: Flow[T]) -> Flow[T]:
    """The work's result, or a NodeTimeoutError that names `what` once the time is up."""
    results: list[T] | None = yield Parallel([work], timeout=seconds)
    if results is None:
        raise NodeTimeoutError(
            f"{what} ran for more than {seconds:g} s. Make it faster or raise its timeout."
        )
    return results[0]
