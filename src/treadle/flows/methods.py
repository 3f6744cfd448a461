"""Calling a method that a user wrote, in whichever form they chose.

A model's `reply`, a tool's `run` and a middleware's hooks may each be a plain method, an async one or a
flow. A class may also have two, such as `run` and `arun`, and each driver then calls the one that suits it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import CO_GENERATOR, isgeneratorfunction
from types import GeneratorType
from typing import Any, TypeAlias

from treadle.flows.effects import Await, Call, Either, Flow, is_async

AnyFunction: TypeAlias = Callable[..., Any]


@dataclass(eq=False, repr=False, slots=True)
class Method:
    """The forms in which a method was written. At least one is set."""

    blocking: AnyFunction | None = None
    awaited: AnyFunction | None = None
    flow: AnyFunction | None = None

    @classmethod
    def of(cls, main: AnyFunction | None, twin: AnyFunction | None = None) -> "Method | None":
        """Sort out a method and its async twin. It gives None if there is neither."""
        if main is None:
            return None if twin is None else cls(awaited=twin)
        code = getattr(main, "__code__", None)  # This is asked at every model call, and `inspect` is slow.
        if code.co_flags & CO_GENERATOR if code else isgeneratorfunction(main):
            return cls(None, None, main)
        return cls(awaited=twin or main) if is_async(main) else cls(main, twin)

    @property
    def name(self) -> str:
        written = self.flow or self.blocking or self.awaited
        return str(getattr(written, "__qualname__", written))

    def call(self, *args: Any) -> Flow[Any]:
        flow: Flow[Any] = self._performed(args) if self.flow is None else self.flow(*args)
        return flow

    def _performed(self, args: tuple[Any, ...]) -> Flow[Any]:
        result = yield self.effect(args, args)
        return (yield from result) if type(result) is GeneratorType else result

    def effect(self, blocking_args: tuple[Any, ...], awaited_args: tuple[Any, ...]) -> Call | Await | Either:
        """The effect that calls a method that is not a flow."""
        if self.blocking is None:
            assert self.awaited is not None
            return Await(self.awaited, *awaited_args)
        if self.awaited is None:
            return Call(self.blocking, *blocking_args)
        return Either(partial(self.blocking, *blocking_args), partial(self.awaited, *awaited_args))


def overriding(method: AnyFunction, inherited: AnyFunction) -> AnyFunction | None:
    """An object's method, or None if it is still the placeholder that its base class gave it."""
    return None if getattr(method, "__func__", None) is inherited else method
