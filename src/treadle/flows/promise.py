"""A one-time result that threads and event loops can both wait for."""

from collections.abc import Callable
from threading import Lock
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Promise(Generic[T]):
    """A result that is set once, and that a flow can wait for with `Wait`."""

    __slots__ = ("_callbacks", "_lock", "_value", "done", "error")

    def __init__(self) -> None:
        self.done = False
        self._value: Any = None
        self.error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._lock = Lock()

    def settle(self, value: T | None = None, error: BaseException | None = None) -> None:
        """Only the first settlement counts."""
        with self._lock:
            if self.done:
                return
            self._value, self.error, self.done = value, error, True
        while self._callbacks:
            self._callbacks.pop()()

    def settle_by(self, fn: Callable[..., T], *args: Any) -> None:
        """Call a function, and settle with its result or its exception."""
        try:
            value = fn(*args)
        except BaseException as error:
            self.settle(error=error)
        else:
            self.settle(value)

    def then(self, callback: Callable[[], object]) -> None:
        """Call back, on the settling thread, or now if already settled."""
        with self._lock:
            if not self.done:
                self._callbacks.append(callback)
                return
        callback()

    def result(self) -> T:
        """The value that it was settled with, or raise its error. It does not wait."""
        if self.error is not None:
            raise self.error
        value: T = self._value
        return value
