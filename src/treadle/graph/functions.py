"""Reading a node's or router's signature: what it takes, and where its annotations say it goes."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from treadle.engine.interface.control import Command, NodeError
from treadle.engine.interface.task import Function
from treadle.engine.run.attempt import INJECTABLE
from treadle.engine.run.handlers import HandlerNode
from treadle.errors import GraphDefinitionError
from treadle.flows import Await, Call, is_async
from treadle.graph.schemas import has_keys
from treadle.signatures import annotations_of, signature

F = TypeVar("F", bound=Callable[..., Any])


def read_function(fn: Callable[..., Any], what: str) -> Function:
    """Find out from a user's function how to call it. `what` names it in errors."""
    if not callable(fn):
        hint = " Compile it first." if hasattr(fn, "compile") else ""
        raise GraphDefinitionError(f"{what} must be a function or a compiled graph, not {fn!r}.{hint}")
    effect = Await if is_async(fn) else Call
    try:
        parameters = signature(fn).parameters
    except ValueError:  # Some builtins have none.
        return Function(fn, effect, ())
    bound = fn.keywords if isinstance(fn, partial) else ()
    extras = list(parameters.values())[1:]
    wants = tuple(extra.name for extra in extras if extra.name not in bound and _is_injected(extra))
    try:
        # A decorator may supply arguments of its own, so it is the outermost signature that must fit.
        signature(fn, follow_wrapped=not inspect.isfunction(fn)).bind(None, **dict.fromkeys(wants))
    except TypeError as error:
        raise GraphDefinitionError(
            f"{what} cannot be called ({error}). It takes the state, then any of: {', '.join(INJECTABLE)}."
        ) from None
    return Function(fn, effect, wants)


def _is_injected(parameter: inspect.Parameter) -> bool:
    """`store: str = "shop"` has a name that the engine knows, but is plainly the function's own."""
    if parameter.name not in INJECTABLE:
        return False
    is_own = parameter.annotation is not parameter.empty and parameter.default not in (parameter.empty, None)
    return not is_own or parameter.name in str(parameter.annotation).lower()


def _code_of(fn: Any) -> Any:
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__)


def hint_of(fn: Any, name: str) -> Any:
    """One annotation. Another that cannot be resolved does not hide it."""
    code = _code_of(fn)
    with suppress(Exception):
        only = SimpleNamespace(__annotations__={name: annotations_of(code)[name]})
        return get_type_hints(only, code.__globals__, _closure(code))[name]
    return None


def _closure(code: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not set yet.
            found[name] = cell.cell_contents
    return found


def state_schema_of(fn: Any) -> Any:
    """The annotation of its first parameter, if that is a state schema."""
    with suppress(ValueError, StopIteration):
        hint = hint_of(fn, next(iter(signature(fn).parameters)))
        return hint if has_keys(hint) else None
    return None


def ends_of(fn: Any) -> tuple[Any, Any]:
    """The annotations of its first parameter and of its result."""
    return hint_of(fn, next(iter(signature(fn).parameters))) or Any, hint_of(fn, "return") or Any


def extras_of(fn: Any) -> list[str]:
    """The names of its parameters after the first."""
    return [*signature(fn).parameters][1:] if callable(fn) else []


def is_generator(fn: Any) -> bool:
    return inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn)


def read_handler(fn: Callable[..., Any], node: str) -> HandlerNode:
    """An error handler takes what a node may, and a parameter that is a NodeError or is named `error`."""
    name = next((each for each in extras_of(fn) if each == "error" or hint_of(fn, each) is NodeError), None)
    ready: dict[str, Any] = {name: None} if name else {}
    what = f"The error_handler of node {node!r}"
    return HandlerNode(read_function(partial(fn, **ready) if ready else fn, what), name)


def routes_of(router: Any) -> tuple[str, ...] | None:
    """The names in a return annotation such as `Literal["a", "b"]`."""
    hint = hint_of(router, "return")
    return (
        tuple(getattr(name, "value", name) for name in get_args(hint))
        if get_origin(hint) is Literal
        else None
    )


def jumps_of(node: Any) -> list[str]:
    """The names in a return annotation such as `Command[Literal["a", "b"]]`."""
    hint = hint_of(node, "return")
    commands = [part for part in (hint, *get_args(hint)) if _is_command(get_origin(part))]
    return [name for command in commands for name in get_args(get_args(command)[0]) if isinstance(name, str)]


def _is_command(origin: object) -> bool:
    return isinstance(origin, type) and issubclass(origin, Command)


def never_blocks(router: F) -> F:
    """Declare that a router only looks at the state, so that `ainvoke` need not give it a thread."""
    vars(router)["_never_blocks"] = True
    return router


def is_inline(router: object) -> bool:
    return bool(getattr(router, "_never_blocks", False))
