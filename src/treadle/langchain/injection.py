"""The arguments of a LangChain tool that the run gives it. The model never sees them, and cannot set them."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, get_args, get_origin, get_type_hints

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg
from langchain_core.tools import base as tools_base
from pydantic_core import core_schema
from typing_extensions import TypeVar

from treadle import tools as own
from treadle.errors import GraphDefinitionError
from treadle.graph import ABSENT, StreamWriter
from treadle.signatures import signature
from treadle.tools.runtime import read_key

ContextT = TypeVar("ContextT", default=Any)
StateT = TypeVar("StateT", default=Any)

# LangChain hides a parameter by its bare type only if that derives from this class, which has no public name.
_HiddenByType: Any = vars(tools_base)["_DirectlyInjectedToolArg"]


class InjectedState(InjectedToolArg):
    """`Annotated[T, InjectedState]` gets the state, and `InjectedState("key")` one of its keys."""

    field: str | None = None

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """`Annotated[T, InjectedStore]` gets the store."""


@dataclass
class ToolRuntime(_HiddenByType, Generic[ContextT, StateT]):  # type: ignore[misc]
    """What a run offers a LangChain tool. Type any parameter with it."""

    state: StateT
    context: ContextT
    config: RunnableConfig
    stream_writer: StreamWriter
    tool_call_id: str | None
    store: Any
    tools: list[BaseTool] = field(default_factory=list)
    execution_info: Any = None
    server_info: Any = None
    idempotency_key: str = ""
    """The same when this call runs again, and different for every other call."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """LangChain validates and dumps a tool's arguments. Neither should walk the whole state."""
        return core_schema.any_schema(
            serialization=core_schema.plain_serializer_function_ser_schema(lambda runtime: None)
        )


_MARKS = (
    InjectedToolArg,
    _HiddenByType,
    own.InjectedState,
    own.InjectedStore,
    own.InjectedToolCallId,
    own.ToolRuntime,
)


class Injections:
    """Which parameters of one tool are not the model's to give."""

    def __init__(self, tool: BaseTool) -> None:
        self._tool_name = tool.name
        self.marks = {name: mark for name, hint in _hints(tool) if (mark := _mark_in(hint)) is not None}
        fields = getattr(tool.args_schema, "model_fields", {})
        self._optional = {name for name in fields if not fields[name].is_required()}
        aliases = {fields[name].alias for name in self.marks.keys() & fields.keys()}
        self._reserved = self.marks.keys() | aliases

    def without(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """A model's arguments, less any that it has no say in."""
        return {name: value for name, value in args.items() if name not in self._reserved}

    def of(self, runtime: ToolRuntime) -> dict[str, Any]:
        values = ((name, self._value(name, mark, runtime)) for name, mark in self.marks.items())
        return {name: value for name, value in values if value is not ABSENT}

    def _value(self, name: str, mark: Any, runtime: ToolRuntime) -> Any:
        kind = mark if isinstance(mark, type) else type(mark)
        if issubclass(kind, InjectedState | own.InjectedState):
            return self._state(
                name, getattr(mark, "field", None) or getattr(mark, "key", None), runtime.state
            )
        if issubclass(kind, InjectedStore | own.InjectedStore):
            if runtime.store is None and name not in self._optional:
                raise GraphDefinitionError(
                    f"The tool {self._tool_name!r} needs a store. Compile the graph with store=."
                )
            return runtime.store
        if kind is InjectedToolArg and name == "runtime":  # This is how LangChain's MCP tools ask for it.
            return runtime
        if kind is own.InjectedToolCallId:
            return runtime.tool_call_id
        if issubclass(kind, ToolRuntime | own.ToolRuntime):
            return runtime
        if kind.__name__ == "ToolRuntime":  # LangGraph's, in a package that was not ported.
            return _as_langgraphs(kind, runtime)
        return ABSENT

    def _state(self, name: str, key: str | None, state: Any) -> Any:
        if key is None or isinstance(state, list):
            return state
        try:
            return read_key(state, key)
        except GraphDefinitionError:
            if name in self._optional:
                return ABSENT
            raise


def _as_langgraphs(kind: Any, runtime: ToolRuntime) -> Any:
    values = {key: value for key, value in vars(runtime).items() if key in kind.__annotations__}
    # LangChain dumps the tool's arguments, and pydantic warns of a value that is not of its declared class.
    info_class = getattr(sys.modules[kind.__module__], "ExecutionInfo", None)
    if info_class and (info := values.get("execution_info")):
        values["execution_info"] = info_class(**info._asdict())
    return kind(**values)


def _hints(tool: BaseTool) -> Iterator[tuple[str, Any]]:
    """A mark may be in the tool's schema or, if that was given apart, only on its function."""
    for name, info in getattr(tool.get_input_schema(), "model_fields", {}).items():
        yield name, info.rebuild_annotation()
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    for each in [function] if function else [getattr(tool, name) for name in ("_run", "_arun")]:
        hints = {}
        with suppress(Exception):  # An annotation may name what only a type checker imports.
            hints = {name: parameter.annotation for name, parameter in signature(each).parameters.items()}
            hints |= get_type_hints(each, include_extras=True)
        yield from hints.items()


def _mark_in(hint: Any) -> Any:
    """The class or object that marks a type as injected, if it has one, in a union too."""
    origin = get_origin(hint)
    for candidate in get_args(hint)[1:] if origin is Annotated else (origin or hint,):
        if isinstance(candidate, _MARKS) or (isinstance(candidate, type) and issubclass(candidate, _MARKS)):
            return candidate
    inner = (
        get_args(hint)[:1] if origin is Annotated else get_args(hint) if type(None) in get_args(hint) else ()
    )
    return next(filter(None, map(_mark_in, inner)), None)
