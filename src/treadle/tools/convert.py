"""Making tools of what users give: functions, graphs and other libraries' tools."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, Unpack, overload

from treadle.adapters import adapted
from treadle.errors import ConfigError
from treadle.graph import CompiledGraph, GraphTool
from treadle.models.request import provider_tool
from treadle.tools.base import BaseTool, refuse_unknown
from treadle.tools.functions import Tool, ToolOptions
from treadle.tools.graphs import AgentTool

P = ParamSpec("P")
R = TypeVar("R")
ToolLike: TypeAlias = BaseTool | Callable[..., Any] | CompiledGraph | GraphTool | Mapping[str, Any]
"""Anything that `tools=` takes. A mapping names one of a provider's own tools."""


class ToolDecorator(Protocol):
    def __call__(self, func: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(
    source: Callable[P, R], /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Tool[P, R]: ...
@overload
def tool(source: CompiledGraph, /, *, name: str | None = None, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(source: str, func: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(source: str, func: CompiledGraph, /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(
    source: str | None = None, /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> ToolDecorator: ...
def tool(source: Any = None, func: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Make a tool of a function, as `@tool`, `@tool("name")` or `@tool(needs_approval=True, timeout=30)`.

    The options are `description`, `args_schema`, `needs_approval`, `timeout`, `return_direct`, `sequential`
    and `response_format`.
    """
    refuse_unknown(options, ToolOptions)
    if func is not None:
        return _make(func, source, **options)
    if source is None or isinstance(source, str):
        return partial(_make, name=source or name, **options)
    return _make(source, name, **options)


def _make(source: Any, name: str | None = None, **options: Any) -> Tool:
    if isinstance(source, GraphTool):
        return AgentTool(source.graph, name or source.name, **(source.options | options))
    return (AgentTool if isinstance(source, CompiledGraph) else Tool)(source, name, **options)


def to_tool(given: ToolLike) -> BaseTool:
    if isinstance(given, type) and issubclass(given, BaseTool):
        raise ConfigError(f"{given.__name__} is a class. Give an instance of it as the tool.")
    found = given if isinstance(given, BaseTool) else adapted(given, "tool")
    made = found if isinstance(found, BaseTool) else _make(found)
    if not hasattr(made, "spec"):
        raise ConfigError(
            f"{type(made).__name__}.__init__ must call super().__init__(name, description, schema)."
        )
    if made.method() is None:
        raise ConfigError(f"{type(made).__name__} cannot run. Give it a method `run(args, runtime)`.")
    return made


def to_tools(tools: Iterable[ToolLike] | None) -> dict[str, BaseTool]:
    """Tools by name, from a list of tools, plain functions and agents."""
    by_name: dict[str, BaseTool] = {}
    for made in map(to_tool, listed(tools)):
        if by_name.setdefault(made.name, made) is not made:
            raise ConfigError(f"Two tools are named {made.name!r}. Rename one, as in @tool('other_name').")
    return by_name


def runnable(tools: Iterable[Any] | None) -> list[Any]:
    """All but those that a provider runs by itself, such as its web search."""
    return [each for each in listed(tools) if provider_tool(each) is None]


def listed(tools: Iterable[Any] | None) -> list[Any]:
    if isinstance(tools, GraphTool | dict) or not isinstance(tools, Iterable | None):
        raise ConfigError(f"tools must be a list, as in tools=[{getattr(tools, '__name__', 'my_tool')}].")
    return list(tools or ())
