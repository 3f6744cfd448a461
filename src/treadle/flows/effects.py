"""What a flow may ask of its driver. `result = yield effect`; a failure is raised at the `yield`."""

from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, NoReturn, TypeAlias, TypeVar

from treadle.flows.promise import Promise

T = TypeVar("T")
Flow: TypeAlias = Generator[Any, Any, T]
"""A generator that yields effects, such as `Call` and `Sleep`, and returns its result."""


class Call(partial[Any]):
    """`Call(fn, *args)` calls code that may block for long, off the event loop. It awaits a coroutine."""

    __slots__ = ()


class Await(partial[Any]):
    """`Await(fn, *args)` calls an async function. The thread driver runs it on a shared background loop."""

    __slots__ = ()


class IO(partial[Any]):
    """`IO(fn, *args)` makes a short blocking call that waits on no flow. Cancellation lets it finish."""

    __slots__ = ()


class Either:
    """Make whichever of two equivalent calls is native to the driver."""

    __slots__ = ("awaited", "blocking")

    def __init__(self, blocking: Callable[[], Any], awaited: Callable[[], Awaitable[Any]]) -> None:
        self.blocking = blocking
        self.awaited = awaited


class Sleep:
    """Wait for some seconds, without blocking an event loop."""

    __slots__ = ("seconds",)

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Wait:
    """Wait until a promise is settled or the time is up. Read the promise afterwards."""

    __slots__ = ("promise", "timeout")

    def __init__(self, promise: Promise[Any], timeout: float | None = None) -> None:
        self.promise = promise
        self.timeout = timeout


class Parallel:
    """Run flows side by side and give their results in order.

    If some raise, the others still finish, and then the first error in order is raised.
    Past `timeout` they are all cancelled and the result is None.
    """

    __slots__ = ("flows", "limit", "timeout")

    def __init__(
        self, flows: Sequence[Flow[Any]], limit: int | None = None, timeout: float | None = None
    ) -> None:
        self.flows = flows
        self.limit = limit
        self.timeout = timeout


class Flush:
    """Wait until the stream's reader has taken everything and asks for more."""


FLUSH = Flush()
"""The effect that waits until the stream's reader has taken everything and asks for more."""


class Performers(dict[type, Callable[[Any], Any]]):
    """A driver's function for each kind of effect."""

    def __missing__(self, kind: type) -> NoReturn:
        raise TypeError(
            f"A generator yielded a {kind.__name__}, where Treadle takes it for a flow. A hook, a model's "
            "`reply` and a tool's `run` must return their result, and may use only `yield from`."
        )


def is_async(fn: object) -> bool:
    """Whether this is an async function, or an object whose `__call__` is one."""
    return iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)


def call(fn: Callable[..., Any], *args: Any) -> Call | Await:
    """The effect that calls a user's function, sync or async."""
    return Await(fn, *args) if is_async(fn) else Call(fn, *args)
