"""CompiledGraph: a graph's settings, and the ways to run it. Each pair of twins shares one flow."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

import treadle
from treadle import flows
from treadle.engine.interface.config import Config, merge
from treadle.engine.interface.observer import Event, Observer
from treadle.engine.interface.task import Task, Wrapper
from treadle.engine.program.nodes import Program
from treadle.engine.program.policies import InMemoryCache
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.subgraphs import nested_frame, salvage_call
from treadle.engine.thread.places import Role
from treadle.errors import ConfigError
from treadle.flows import Flow, Outbox, Parallel
from treadle.graph.generics import ContextT, Given, InputT, ObjectT, OutputT, StateT, Unknown
from treadle.graph.running import (
    SHAPING,
    AllOptions,
    AnyConfig,
    CallOptions,
    ChunkReader,
    EventReader,
    GraphOutput,
    Modes,
    RunHandle,
    RunOptions,
)
from treadle.graph.thread_methods import ThreadMethods
from treadle.storage.saver import Saver

T = TypeVar("T")


class Settings(TypedDict, total=False):
    name: str | None
    description: str | None
    checkpointer: Saver | bool | None
    store: "treadle.BaseStore | None"
    cache: InMemoryCache | None
    middleware: tuple[Wrapper, ...]
    observers: tuple[Observer, ...]


class GraphTool(NamedTuple):
    """A graph that is offered to an agent as a tool, with the options of `@tool`."""

    graph: "CompiledGraph"
    name: str | None
    options: dict[str, Any]


def _as_model(schema: Any) -> Any:
    from treadle.graph.json_schemas import as_model

    return as_model(schema)


def _json_schema(schema: Any) -> dict[str, Any] | None:
    from treadle.graph.json_schemas import json_schema

    return json_schema(schema)


class _Setting(Generic[T]):
    """An attribute that lives in the program. Setting it does not reach graphs that already hold this one."""

    def __init__(self, default: Any = None) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, graph: "CompiledGraph | None", owner: type) -> T:
        value = getattr(graph._program, self._name) if graph else self
        return cast(T, self._default if value is None else value)

    def __set__(self, graph: "CompiledGraph", value: T) -> None:
        changes: dict[str, Any] = {self._name: value}
        graph._program = replace(graph._program, **changes)


class CompiledGraph(ThreadMethods, Generic[StateT, ContextT, InputT, OutputT]):
    """A graph that is ready to run. It holds no state, so any number of calls may share it."""

    def __init__(self, program: Program) -> None:
        self._program = program

    if not TYPE_CHECKING:

        def __class_getitem__(cls, types):
            """Before Python 3.13, `Generic` would insist on all four types."""
            return cls

    name = _Setting[str]("graph")
    checkpointer = _Setting[Saver | bool | None]()
    store: "_Setting[treadle.BaseStore | Any]" = _Setting()
    cache = _Setting[InMemoryCache | None]()
    builder = _Setting[Any]()
    config = _Setting[Config]()
    context_schema = _Setting[Any]()

    @property
    def nodes(self) -> dict[str, Any]:
        """What each name was added with."""
        return {name: self.builder.nodes.get(name) for name in self._program.nodes}

    def describe(self) -> "treadle.GraphInfo":
        """Its nodes, keys and schemas, as read-only data."""
        return self._program.info

    def prepare(
        self, input: Any, config: AnyConfig | None = None, **options: Unpack[RunOptions]
    ) -> RunHandle:
        """A run that has not begun. Nothing is stored until its flow is performed."""
        return RunHandle(self._program, input, config, options)

    def with_settings(self, **changes: Unpack[Settings]) -> Self:
        """This graph as if it had been compiled with these. Here None takes a setting away."""
        return self._with(**changes)

    def _with(self, **changes: Any) -> Self:
        graph = copy(self)
        graph._program = replace(self._program, **changes)
        return graph

    @classmethod
    def of(cls, graph: "CompiledGraph") -> Self:
        """The same graph as an instance of this class, for subclasses."""
        return cls(graph._program)

    def left_unfinished(self, task: Task, key: str) -> Mapping[str, Any] | None:
        """This graph's salvaged state, if the task's recorded call `key` had begun to run it. It blocks."""
        assert isinstance(task, Attempt)
        return salvage_call(nested_frame(task.inner(key), self._program, Role.CALLED))

    def clear_cache(self) -> None:
        """Forget the results that nodes with a CachePolicy have left in this graph's cache."""
        if self.cache is not None:
            self.cache.clear()

    def as_tool(self, name: str | None = None, **options: Any) -> GraphTool:
        """A tool that gives this graph a task, in a conversation of its own, and returns its answer."""
        return GraphTool(self, name, options)

    def with_config(self, config: AnyConfig | None = None, **more: Any) -> Self:
        """This graph with defaults for its calls' configs."""
        return self._with(config=merge(self._program.config, config, more))

    def with_storage(
        self,
        checkpointer: Saver | None = None,
        store: "treadle.BaseStore | None" = None,
        *,
        name: str | None = None,
    ) -> Self:
        """This graph on another saver or store, or under another name. None keeps what it has."""
        given: dict[str, Any] = {"checkpointer": checkpointer, "store": store, "name": name}
        return self.with_settings(**{k: v for k, v in given.items() if v is not None})

    if TYPE_CHECKING:

        @overload
        def invoke(
            self: "CompiledGraph[Any, Any, Any, Unknown]",
            input: Any,
            config: AnyConfig | None = None,
            *,
            version: Literal["v1"] = "v1",
            **options: Unpack[CallOptions],
        ) -> Any: ...
        @overload
        def invoke(
            self: "CompiledGraph[Any, Any, Any, ObjectT]",
            input: object,
            config: AnyConfig | None = None,
            *,
            version: Literal["v1"] = "v1",
            **options: Unpack[CallOptions],
        ) -> dict[str, Any]: ...
        @overload
        def invoke(
            self,
            input: Given[InputT],
            config: AnyConfig | None = None,
            *,
            version: Literal["v1"] = "v1",
            **options: Unpack[CallOptions],
        ) -> OutputT: ...
        @overload
        def invoke(
            self,
            input: Given[InputT],
            config: AnyConfig | None = None,
            *,
            version: Literal["v2"],
            **options: Unpack[CallOptions],
        ) -> GraphOutput[OutputT]: ...
        @overload
        def invoke(
            self,
            input: Given[InputT],
            config: AnyConfig | None = None,
            *,
            output_keys: str | Sequence[str] | None,
            version: Literal["v1", "v2"] = "v1",
            **options: Unpack[CallOptions],
        ) -> Any: ...
        @overload
        def invoke(
            self,
            input: Given[InputT],
            config: AnyConfig | None = None,
            *,
            stream_mode: Modes,
            subgraphs: bool = False,
            **options: Unpack[AllOptions],
        ) -> Any: ...

    def invoke(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        stream_mode: Modes = "values",
        subgraphs: bool = False,
        **options: Unpack[AllOptions],
    ) -> Any:
        """Run to the end or to a pause, and return the state. Input None continues the thread."""
        return flows.run(self._invoke(input, config, stream_mode, subgraphs, options))

    if TYPE_CHECKING:

        @overload
        async def ainvoke(
            self: "CompiledGraph[Any, Any, Any, Unknown]",
            input: Any,
            config: AnyConfig | None = None,
            *,
            version: Literal["v1"] = "v1",
            **options: Unpack[CallOptions],
        ) -> Any: ...
        @overload
        async def ainvoke(
            self: "CompiledGraph[Any, Any, Any, ObjectT]",
            input: object,
            config: AnyConfig | None = None,
            *,
            version: Literal["v1"] = "v1",
            **options: Unpack[CallOptions],
        ) -> dict[str, Any]: ...
        @overload
        async def ainvoke(
            self,
            input: Given[InputT],
            config: AnyConfig | None = None,
            *,
            version: Literal["v1"] = "v1",
            **options: Unpack[CallOptions],
        ) -> OutputT: ...
        @overload
        async def ainvoke(
            self,
            input: Given[InputT],
            config: AnyConfig | None = None,
            *,
            version: Literal["v2"],
            **options: Unpack[CallOptions],
        ) -> GraphOutput[OutputT]: ...
        @overload
        async def ainvoke(
            self,
            input: Given[InputT],
            config: AnyConfig | None = None,
            *,
            output_keys: str | Sequence[str] | None,
            version: Literal["v1", "v2"] = "v1",
            **options: Unpack[CallOptions],
        ) -> Any: ...
        @overload
        async def ainvoke(
            self,
            input: Given[InputT],
            config: AnyConfig | None = None,
            *,
            stream_mode: Modes,
            subgraphs: bool = False,
            **options: Unpack[AllOptions],
        ) -> Any: ...

    async def ainvoke(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        stream_mode: Modes = "values",
        subgraphs: bool = False,
        **options: Unpack[AllOptions],
    ) -> Any:
        return await flows.arun(self._invoke(input, config, stream_mode, subgraphs, options))

    def stream(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        stream_mode: Modes | None = None,
        subgraphs: bool = False,
        **options: Unpack[AllOptions],
    ) -> Generator[Any, None, None]:
        """Run, yielding chunks ("updates" by default). No step starts until its reader asks for more."""
        return flows.stream(*self._stream(input, config, stream_mode or "updates", subgraphs, options))

    def astream(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        stream_mode: Modes | None = None,
        subgraphs: bool = False,
        **options: Unpack[AllOptions],
    ) -> AsyncGenerator[Any, None]:
        return flows.astream(*self._stream(input, config, stream_mode or "updates", subgraphs, options))

    def events(
        self, input: Any, config: AnyConfig | None = None, **options: Unpack[RunOptions]
    ) -> Generator[Event, None, None]:
        """Run, yielding typed events from every depth."""
        return flows.stream(*self._stream(input, config, None, True, options))

    def aevents(
        self, input: Any, config: AnyConfig | None = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event, None]:
        return flows.astream(*self._stream(input, config, None, True, options))

    def batch(
        self,
        inputs: Iterable[Any],
        config: AnyConfig | Sequence[AnyConfig] | None = None,
        *,
        return_exceptions: bool = False,
        stream_mode: Modes = "values",
        subgraphs: bool = False,
        **options: Unpack[RunOptions],
    ) -> list[Any]:
        """Invoke on several inputs at once, with one config for all or one for each."""
        return flows.run(
            self._batch(list(inputs), config, return_exceptions, stream_mode, subgraphs, options)
        )

    async def abatch(
        self,
        inputs: Iterable[Any],
        config: AnyConfig | Sequence[AnyConfig] | None = None,
        *,
        return_exceptions: bool = False,
        stream_mode: Modes = "values",
        subgraphs: bool = False,
        **options: Unpack[RunOptions],
    ) -> list[Any]:
        return await flows.arun(
            self._batch(list(inputs), config, return_exceptions, stream_mode, subgraphs, options)
        )

    def get_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> "Iterator[tuple[str, CompiledGraph]]":
        """Each graph that a node is, or is declared to call, under the node's name. Deeper ones as "a|b"."""
        for name, node in self._program.nodes.items():
            for program in dict.fromkeys(node.subgraphs):
                graph = self.builder.nodes[name] if node.graph else CompiledGraph(program)
                deeper = graph.get_subgraphs(recurse=True) if recurse else ()
                for path, each in [(name, graph), *((f"{name}|{path}", each) for path, each in deeper)]:
                    if namespace in (None, path):
                        yield path, each

    async def aget_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> "AsyncIterator[tuple[str, CompiledGraph]]":
        for found in self.get_subgraphs(namespace=namespace, recurse=recurse):
            yield found

    def get_input_schema(self, config: AnyConfig | None = None) -> Any:
        """The input's schema as a pydantic model."""
        return _as_model(self._program.input.schema)

    def get_output_schema(self, config: AnyConfig | None = None) -> Any:
        """The output's schema as a pydantic model."""
        return _as_model(self._program.output.schema)

    def get_input_jsonschema(self, config: AnyConfig | None = None) -> dict[str, Any]:
        """The input's schema as JSON Schema."""
        return _json_schema(self._program.input.schema) or {}

    def get_output_jsonschema(self, config: AnyConfig | None = None) -> dict[str, Any]:
        """The output's schema as JSON Schema."""
        return _json_schema(self._program.output.schema) or {}

    def get_context_jsonschema(self) -> dict[str, Any] | None:
        """The context's schema as JSON Schema, or None if the graph has none."""
        return _json_schema(self._program.context_schema)

    def get_graph(self, config: AnyConfig | None = None, *, xray: bool | int = False) -> "treadle.Drawing":
        """The nodes and edges, for drawing. `xray` opens subgraphs: all of them, or so many levels."""
        from treadle.graph.drawing import draw

        return draw(self._program, float("inf") if xray is True else int(xray))

    async def aget_graph(
        self, config: AnyConfig | None = None, *, xray: bool | int = False
    ) -> "treadle.Drawing":
        return self.get_graph(config, xray=xray)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return self.get_graph()._repr_mimebundle_()

    def __repr__(self) -> str:
        return f"<CompiledGraph {self.name!r}: {', '.join(list(self._program.nodes)[1:])}>"

    def _invoke(
        self, given: Any, config: AnyConfig | None, modes: Modes, subgraphs: bool, options: Any
    ) -> Flow[Any]:
        shape, options = self._shape(options, subgraphs)
        if modes == "values":
            handle = RunHandle(self._program, given, config, options)
            return shape.result(handle) if shape else handle.flow()
        chunks: list[Any] = []
        reader = (shape.reader if shape else ChunkReader)(chunks.append, modes, subgraphs)
        observers = [*options.get("observers", ()), reader]
        handle = RunHandle(self._program, given, config, options | {"observers": observers})

        def collect() -> Flow[list[Any]]:
            yield from handle.flow()
            return chunks

        return collect()

    def _stream(
        self, given: Any, config: AnyConfig | None, modes: Modes | None, subgraphs: bool, options: Any
    ) -> tuple[Flow[Any], Outbox]:
        outbox = Outbox()
        reader: Observer = EventReader(outbox.put)
        if modes is not None:
            shape, options = self._shape(options, subgraphs)
            reader = (shape.reader if shape else ChunkReader)(outbox.put, modes, subgraphs)
        return RunHandle(self._program, given, config, options, reader).flow(), outbox

    def _shape(self, options: Any, subgraphs: bool) -> tuple[Any, Any]:
        """The call's Shape, if it asks for one, and the options that are left for the run."""
        if not options or SHAPING.isdisjoint(options):
            return None, options
        from treadle.graph.shaping import Shape

        return Shape(self._program, options := dict(options), subgraphs), options

    def _batch(
        self,
        inputs: list[Any],
        config: AnyConfig | Sequence[AnyConfig] | None,
        return_exceptions: bool,
        modes: Modes,
        subgraphs: bool,
        options: RunOptions,
    ) -> Flow[list[Any]]:
        configs = list(config) if isinstance(config, Sequence) else [config] * len(inputs)
        if len(configs) != len(inputs):
            raise ConfigError(
                f"batch got {len(inputs)} inputs and {len(configs)} configs. Give one, or one for each."
            )

        def guarded(run: Flow[Any]) -> Flow[Any]:
            try:
                return (yield from run)
            except Exception as error:
                return error

        runs = [
            self._invoke(given, own, modes, subgraphs, options)
            for given, own in zip(inputs, configs, strict=True)
        ]
        limit = merge(self._program.config, *configs[:1]).get("max_concurrency")
        results: list[Any] = yield Parallel([*map(guarded, runs)] if return_exceptions else runs, limit)
        return results
