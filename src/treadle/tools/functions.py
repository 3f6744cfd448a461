"""A function as a tool."""

import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from copy import copy
from functools import partial, update_wrapper
from types import GeneratorType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, Unpack, overload

from treadle import flows
from treadle.errors import ConfigError
from treadle.flows.methods import Method
from treadle.signatures import signature
from treadle.tools.base import BaseTool, CallOptions, refuse_unknown
from treadle.tools.runtime import ToolRuntime, injected

if TYPE_CHECKING:  # Only type checkers need the defaults, and typing_extensions is slow to import.
    import typing_extensions

    P = typing_extensions.ParamSpec("P", default=...)
    R = typing_extensions.TypeVar("R", default=Any, covariant=True)
else:
    P, R = ParamSpec("P"), TypeVar("R", covariant=True)
Rest = ParamSpec("Rest")
Owner = TypeVar("Owner")
T = TypeVar("T")

_NO_INSTANCE = object()
_COMMON_RESULTS = frozenset({str, int, float, bool, dict, list, type(None)})
"""To ask a class for a method that it lacks costs an exception."""


class ToolOptions(CallOptions, total=False):
    description: str | None
    args_schema: Any
    parse_docstring: bool
    """For ported code: the docstring is always read."""


class Tool(BaseTool, Generic[P, R]):
    """A function with the name, description and schema that a model sees. Calling it calls the function."""

    def __init__(self, func: Callable[P, R], name: str | None = None, **options: Unpack[ToolOptions]) -> None:
        from treadle.models.schema import FunctionSchema, describe_function
        from treadle.tools.arguments import GivenSchema

        refuse_unknown(options, ToolOptions)
        description, shape = options.pop("description", None), options.pop("args_schema", None)
        options.pop("parse_docstring", None)
        if isinstance(func, Tool) and not func._has_own_run:
            name, description = name or func.name, description or func.description
            func = func.func
        self._unbound = func if _is_method(func) else None
        called: Any = func if self._unbound is None else func.__get__(_NO_INSTANCE, object)
        if not callable(called):
            raise ConfigError(f"{func!r:.100} is not a tool. Use a function, a @tool or agent.as_tool().")
        update_wrapper(self, called, updated=())
        self.func: Callable[P, R] = func
        self._positional = [
            key for key, each in signature(called).parameters.items() if each.kind is each.POSITIONAL_ONLY
        ]
        if shape is None:
            schema = FunctionSchema(called, name, description)
            self.args_schema = schema.model
            self._set_up(schema, options)
        else:
            own_name, about, wanted = describe_function(called)
            self.args_schema = shape
            self._set_up(GivenSchema(name or own_name, description or about, shape, wanted), options)
        self._look_like_the_spec(called)
        self._is_async = flows.is_async(called)
        self._has_own_run: bool = super().method() is not None
        self.reads_runtime = self._has_own_run or bool(self._arguments.injected)

    def _look_like_the_spec(self, called: Callable[..., Any]) -> None:
        """Other libraries take a tool for a function, and must offer a model the same as we do."""
        self.__name__, hidden = self.name, self._arguments.injected
        self.__doc__ = (
            self.__doc__ if self.description in (inspect.getdoc(called) or "") else self.description
        )
        if hidden:
            whole = signature(called)
            shown = [each for name, each in whole.parameters.items() if name not in hidden]
            self.__signature__ = whole.replace(parameters=shown)
            self.__annotations__ = {p.name: p.annotation for p in shown if p.annotation is not p.empty}

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.func(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type) -> "Tool[P, R]": ...
    @overload
    def __get__(
        self: "Tool[Concatenate[Owner, Rest], T]", instance: Owner, owner: type
    ) -> "Tool[Rest, T]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> "Tool[P, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A tool that was made of a method is bound to its instance, as the method would be."""
        method: Any = self._unbound
        if method is None or (instance is None and not isinstance(method, classmethod)):
            return self
        bound = copy(self)
        bound.func, bound._unbound = method.__get__(instance, owner), None
        return bound

    def method(self) -> Method | None:
        if self._has_own_run:
            return super().method()
        if self._unbound is not None:
            raise ConfigError(f"The tool {self.name!r} is a method. Take it from an instance of its class.")
        return Method(awaited=self._awaited) if self._is_async else Method(self._called)

    def _called(self, args: dict[str, Any], runtime: ToolRuntime) -> Any:
        if wanted := self._arguments.injected:
            args = {name: injected(mark, runtime) for name, mark in wanted.items() if name not in args} | args
        call: Callable[..., Any] = self.func
        if self._positional:
            args = dict(args)
            call = partial(call, *(args.pop(name) for name in self._positional if name in args))
        return _drained(call(**args))

    async def _awaited(self, args: dict[str, Any], runtime: ToolRuntime) -> Any:
        value = await self._called(args, runtime)
        return await _items(value) if _is_async_stream(value) else _drained(value)


def _drained(value: Any) -> Any:
    """A generator does its work only as it is read. Its result is a list of what it yields and returns."""
    if type(value) is GeneratorType:
        return list(_with_returned(value))
    return _items(value) if _is_async_stream(value) else value


def _is_async_stream(value: Any) -> bool:
    return type(value) not in _COMMON_RESULTS and hasattr(type(value), "__anext__")


def _with_returned(source: Generator[Any, Any, Any]) -> Iterator[Any]:
    if (returned := (yield from source)) is not None:
        yield returned


async def _items(source: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in source]


def _is_method(func: Any) -> bool:
    """Whether this is a function in a class body, which has not been bound yet."""
    if isinstance(func, classmethod):
        return True
    # A decorator such as `functools.cache` gives an object that binds as a function does.
    is_binding = inspect.ismethoddescriptor(func) and hasattr(func, "__wrapped__")
    if isinstance(func, staticmethod) or not (inspect.isfunction(func) or is_binding):
        return False
    scope = func.__qualname__.rpartition(".")[0]
    is_in_a_class = bool(scope) and not scope.endswith("<locals>")
    return is_in_a_class and next(iter(signature(func).parameters), None) in ("self", "cls")
