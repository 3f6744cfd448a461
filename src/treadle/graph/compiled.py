"""CompiledGraph: the ways to run a graph and to look at its threads. Each pair of twins shares one flow."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

import treadle
from treadle import flows
from treadle.engine.interface.config import Config, merge
from treadle.engine.interface.current import current_task
from treadle.engine.interface.description import GraphInfo
from treadle.engine.interface.observer import Event, Observer
from treadle.engine.interface.task import Task, Wrapper
from treadle.engine.program.nodes import Program
from treadle.engine.program.policies import InMemoryCache
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.frame import Frame, Run
from treadle.engine.run.holding import on_thread
from treadle.engine.run.subgraphs import nested_frame, salvage_call
from treadle.engine.thread import reading
from treadle.engine.thread.places import Role, thread_id_of
from treadle.engine.thread.snapshots import StateSnapshot, describe
from treadle.errors import ConfigError, InvalidUpdateError, did_you_mean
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
    StateUpdate,
    confined,
)
from treadle.graph.steering import Steered, send, waiting
from treadle.storage.log.reader import steadily
from treadle.storage.saver import Saver

T = TypeVar("T")
Supersteps: TypeAlias = Sequence[Sequence[StateUpdate | tuple[Any, str | None]]]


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


class CompiledGraph(Generic[StateT, ContextT, InputT, OutputT]):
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

    def describe(self) -> GraphInfo:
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
        given = {"checkpointer": checkpointer, "store": store, "name": name}
        return self._with(**{k: v for k, v in given.items() if v is not None})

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

    def get_state(self, config: AnyConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread's present state, or the one at the config's `checkpoint_id`."""
        return flows.run(self._get_state(config, subgraphs))

    async def aget_state(self, config: AnyConfig, *, subgraphs: bool = False) -> StateSnapshot:
        return await flows.arun(self._get_state(config, subgraphs))

    def get_state_history(
        self,
        config: AnyConfig,
        *,
        limit: int | None = None,
        before: AnyConfig | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> Iterator[StateSnapshot]:
        """The thread's checkpoints, newest first, each read when it is asked for."""
        saver, merged = self._thread(config, "get_state_history")
        listing = partial(reading.history_at, self._program, merged, filter or {})
        bound = merge(before)["configurable"].get("checkpoint_id")
        return islice(reading.listed(saver, thread_id_of(merged), listing, bound), limit)

    async def aget_state_history(
        self,
        config: AnyConfig,
        *,
        limit: int | None = None,
        before: AnyConfig | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[StateSnapshot]:
        history = self.get_state_history(config, limit=limit, before=before, filter=filter)
        saver, _ = self._thread(config, "aget_state_history")
        while snapshot := await flows.arun(saver.perform(next, history, None)):
            yield snapshot

    def update_state(self, config: AnyConfig, values: Any, as_node: str | None = None) -> Config:
        """Write to a thread as `as_node` (by default, the last node to run). Returns the new config."""
        return flows.run(self._update_state(config, values, as_node))

    async def aupdate_state(self, config: AnyConfig, values: Any, as_node: str | None = None) -> Config:
        return await flows.arun(self._update_state(config, values, as_node))

    def steer(self, config: AnyConfig, text: str) -> Steered:
        """Send a user's message to a thread, from any process. Its run's next model call sees it.

        If the result's `is_running` is false, the message waits for the next run, which input None starts.
        """
        return flows.run(self._steer(config, text))

    async def asteer(self, config: AnyConfig, text: str) -> Steered:
        return await flows.arun(self._steer(config, text))

    def waiting_steers(self, config: AnyConfig) -> list[Steered]:
        """The messages from `steer` that no run has taken yet, oldest first."""
        return flows.run(self._waiting_steers(config))

    async def awaiting_steers(self, config: AnyConfig) -> list[Steered]:
        return await flows.arun(self._waiting_steers(config))

    def bulk_update_state(self, config: AnyConfig, supersteps: Supersteps) -> Config:
        """Write several steps, each as a list of the (values, as_node) that count as running side by side."""
        return flows.run(self._bulk_update_state(config, supersteps))

    async def abulk_update_state(self, config: AnyConfig, supersteps: Supersteps) -> Config:
        return await flows.arun(self._bulk_update_state(config, supersteps))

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
        return _as_model(self._program.output.schema)

    def get_input_jsonschema(self, config: AnyConfig | None = None) -> dict[str, Any]:
        return _json_schema(self._program.input.schema) or {}

    def get_output_jsonschema(self, config: AnyConfig | None = None) -> dict[str, Any]:
        return _json_schema(self._program.output.schema) or {}

    def get_context_jsonschema(self) -> dict[str, Any] | None:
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

    def _thread(self, config: AnyConfig, method: str) -> tuple[Saver, Config]:
        saver = self._program.checkpointer
        if not isinstance(saver, Saver):
            raise ConfigError(f"{method} needs a checkpointer. Use compile(checkpointer=InMemorySaver()).")
        return saver, confined(merge(self._program.config, config), current_task(config))

    def _get_state(self, config: AnyConfig, subgraphs: bool) -> Flow[StateSnapshot]:
        saver, merged = self._thread(config, "get_state")
        read = partial(reading.state_at, self._program, merged, subgraphs)
        return saver.perform(steadily, saver, thread_id_of(merged), read)

    def _steer(self, config: AnyConfig, text: str) -> Flow[Steered]:
        saver, merged = self._thread(config, "steer")
        return saver.perform(send, self._program, saver, thread_id_of(merged), text)

    def _waiting_steers(self, config: AnyConfig) -> Flow[list[Steered]]:
        saver, merged = self._thread(config, "waiting_steers")
        return saver.perform(waiting, saver, thread_id_of(merged))

    def _bulk_update_state(self, config: AnyConfig, supersteps: Supersteps) -> Flow[Config]:
        steps = [[StateUpdate(*update) for update in step] for step in supersteps]
        if not steps or not all(steps):
            raise InvalidUpdateError("bulk_update_state needs at least one step, and an update in each.")
        for update in (update for step in steps if len(step) > 1 for update in step):
            if update.as_node not in self._program.nodes:
                hint = did_you_mean(update.as_node, self._program.nodes)
                raise InvalidUpdateError(f"In a step of several updates, each as_node must be a node. {hint}")
        latest = merge(config)
        for first, *others in steps:
            beside = [(update.values, str(update.as_node)) for update in others]
            made = yield from self._update_state(latest, first.values, first.as_node, beside)
            latest = merge(latest, made)
        return made

    def _update_state(
        self, config: AnyConfig, values: Any, as_node: str | None, beside: Sequence[tuple[Any, str]] = ()
    ) -> Flow[Config]:
        from treadle.engine.run.edits import edit

        saver, merged = self._thread(config, "update_state")
        frame = Frame.outermost(Run(), self._program, merged)
        frame.equip((), self._program.middleware, of_run=False)
        checkpoint = yield from on_thread(frame, saver, edit(frame, values, as_node, beside))
        assert frame.log is not None
        return describe(frame.log, checkpoint, {})[0]
