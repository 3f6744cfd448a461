"""When a node is tried again, and when its result is reused."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from time import monotonic
from typing import Any, NamedTuple

from treadle.errors import ModelError, NodeTimeoutError, TreadleError
from treadle.frozen import frozen_dataclass

_MISTAKES = (
    ArithmeticError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    ReferenceError,
    RuntimeError,
    StopAsyncIteration,
    StopIteration,
    SyntaxError,
    TreadleError,
    TypeError,
    ValueError,
)


def may_pass(error: Exception) -> bool:
    """Whether an error looks like bad luck and not like a mistake that would only happen again."""
    if isinstance(error, ConnectionError | NodeTimeoutError | ModelError):
        return bool(getattr(error, "retryable", True))
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status >= 500 if isinstance(status, int) else not isinstance(error, _MISTAKES)


class RetryPolicy(NamedTuple):
    """Try a node again, after growing waits, when it raises an error that `retry_on` covers."""

    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    jitter: bool = True
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = may_pass

    def covers(self, error: Exception) -> bool:
        """Whether `retry_on` says that this error is worth another attempt."""
        if isinstance(self.retry_on, Sequence):
            return isinstance(error, tuple(self.retry_on))
        if isinstance(self.retry_on, type):
            return isinstance(error, self.retry_on)
        return self.retry_on(error)


def as_policies(given: RetryPolicy | Sequence[RetryPolicy] | None) -> tuple[RetryPolicy, ...]:
    return (given,) if isinstance(given, RetryPolicy) else tuple(given or ())


def retry_delay(policies: Sequence[RetryPolicy], error: Exception, attempts: int) -> float | None:
    """The seconds to wait before another attempt, or None to give up."""
    from random import uniform

    policy = next((policy for policy in policies if policy.covers(error)), None)
    if policy is None or attempts >= policy.max_attempts:
        return None
    delay = min(
        policy.max_interval, policy.initial_interval * policy.backoff_factor ** min(attempts - 1, 100)
    )
    return delay + uniform(0, min(delay, 1)) if policy.jitter else delay


@frozen_dataclass(kw_only=True)
class CachePolicy:
    """Reuse a node's result for the same input, or the same `key_func(input)`, for `ttl` seconds."""

    key_func: Callable[..., Hashable] | None = None
    ttl: float | None = None


class InMemoryCache:
    """Results of nodes with a CachePolicy. Past `max_entries`, the least recently used go."""

    def __init__(self, max_entries: int = 10_000) -> None:
        self._max_entries = max_entries
        self._entries: OrderedDict[Hashable, tuple[float, Any]] = OrderedDict()
        self._lock = Lock()

    def clear(self) -> None:
        """Forget every result."""
        with self._lock:
            self._entries.clear()

    def get(self, key: Hashable, default: Any) -> Any:
        """The value under this key, or `default` if there is none or it has expired."""
        with self._lock:
            if key not in self._entries or self._entries[key][0] <= monotonic():
                return default
            self._entries.move_to_end(key)
            return self._entries[key][1]

    def put(self, key: Hashable, value: Any, ttl: float | None) -> None:
        """Keep a value for `ttl` seconds, or with None for as long as there is room."""
        with self._lock:
            self._entries[key] = (float("inf") if ttl is None else monotonic() + ttl, value)
            if len(self._entries) > self._max_entries:
                self._entries.popitem(last=False)
