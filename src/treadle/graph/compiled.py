"""CompiledGraph: the ways to run a graph and to look at its threads. Each pair of twins shares one flow."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import is_dataclass, replace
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
)

from treadle import flows
from treadle.engine.interface.config import OF_ONE_CALL, Config, StreamMode, merge, one_of
from treadle.engine.interface.control import (
    ABSENT,
    INTERRUPT,
    START,
    Command,
    Interrupt,
    ParentCommand,
    RunControl,
)
from treadle.engine.interface.description import GraphInfo
from treadle.engine.interface.observer import Observer, everywhere
from treadle.engine.interface.task import Task, Wrapper
from treadle.engine.observe.listeners import equip
from treadle.engine.program.nodes import Program
from treadle.engine.program.policies import InMemoryCache
from treadle.engine.program.state import WHOLE
from treadle.engine.run import context as running
from treadle.engine.run.context import Frame, Run
from treadle.engine.run.edits import edit
from treadle.engine.run.holding import on_thread
from treadle.engine.run.inputs import salvage
from treadle.engine.run.outcomes import interpret
from treadle.engine.run.runs import run_root
from treadle.engine.run.subgraphs import calling_task, load_call, nested_frame, run_nested
from treadle.engine.thread import snapshots
from treadle.engine.thread.snapshots import StateSnapshot, require_saver
from treadle.errors import ConfigError, InvalidUpdateError
from treadle.flows import Flow, Outbox, Parallel
from treadle.graph.wiring import check_gates
from treadle.storage.codec.classes import is_pydantic
from treadle.storage.log.saver import Saver

if TYPE_CHECKING:
    from treadle.engine.interface.events import Event
    from treadle.graph.drawing import Drawing

T = TypeVar("T")
AnyConfig: TypeAlias = Config | Mapping[str, Any]
Modes: TypeAlias = StreamMode | Sequence[StreamMode]


class RunOptions(TypedDict, total=False):
    context: Any
    interrupt_before: Iterable[str] | None
    interrupt_after: Iterable[str] | None
    durability: Literal["sync", "async", "exit"] | None
    control: RunControl | None
    observers: Sequence[Observer]
    middleware: Sequence[Wrapper]
    """For this graph and all that it calls."""
    debug: bool | None
    """Print each update and state."""


class Settings(TypedDict, total=False):
    name: str | None
    description: str | None
    checkpointer: Saver | bool | None
    store: Any
    cache: InMemoryCache | None
    middleware: tuple[Wrapper, ...]
    observers: tuple[Observer, ...]


class GraphTool(NamedTuple):
    """A graph that is offered to an agent as a tool, with the options of `@tool`."""

    graph: "CompiledGraph"
    name: str | None
    options: dict[str, Any]


class Ending(NamedTuple):
    """Where a run stopped."""

    checkpoint_id: str | None
    next: tuple[str, ...]
    """The nodes that wait. It is empty if the run went to its end."""
    interrupts: tuple[Interrupt, ...]


class RunHandle:
    """One run of a graph. Perform its flow once, with `flows.run`, `flows.arun` or `yield from`."""

    def __init__(self, graph: "CompiledGraph", frame: Frame, given: Any) -> None:
        self._graph = graph
        self._frame = frame
        self._given = given

    def check(self) -> None:
        """Refuse an input or a Command that does not fit the graph, without reading the thread."""
        program, given = self._frame.program, self._given
        channels = program.channels
        if isinstance(given, Command):
            interpret(program, START, replace(given, resume=ABSENT), has_parent=False)
        elif given is not None:
            if WHOLE not in channels.keys:
                if not isinstance(given, dict):
                    raise InvalidUpdateError(
                        f"The input is an object with some of the keys {list(program.input.keys)}."
                    )
                given = {key: value for key, value in given.items() if key in program.input.keys}
            update = channels.as_update(given, START)
            unreduced = {key: value for key, value in update.items() if key not in channels.reducers}
            channels.validate(unreduced, [(START, [unreduced])], fields_only=True)

    def flow(self) -> Flow[Any]:
        """Run, and give what `invoke` would."""
        return self._graph._run(self._frame, self._given)

    @property
    def ending(self) -> Ending:
        """Once the flow has returned."""
        log, checkpoint = self._frame.log, self._frame.checkpoint
        return Ending(
            log.checkpoint_id(checkpoint.seq) if log else None,
            tuple(job.node for job in checkpoint.jobs if job.outcome is None),
            tuple(checkpoint.open_questions),
        )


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


class CompiledGraph:
    """A graph that is ready to run. It holds no state, so any number of calls may share it."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def __class_getitem__(cls, types: Any) -> type["CompiledGraph"]:
        return cls

    name = _Setting[str]("graph")
    checkpointer = _Setting[Saver | bool | None]()
    store = _Setting[Any]()
    cache = _Setting[InMemoryCache | None]()
    builder = _Setting[Any]()
    config = _Setting[Config]()

    @property
    def nodes(self) -> dict[str, Any]:
        """What each name was added with."""
        return {name: self.builder.nodes.get(name) for name in self._program.nodes}

    def describe(self) -> GraphInfo:
        """Its nodes, keys and schemas, as read-only data."""
        return self._program.info

    def prepare(
        self, input: Any, config: AnyConfig | None = None, **options: Unpack[RunOptions]
    ) -> "RunHandle":
        """A run that has not begun. Nothing is stored until its flow is performed."""
        return RunHandle(self, self._frame(config, options), input)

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
        assert isinstance(task, running.Task)
        frame = nested_frame(running.Task(task.frame, task.job, task.node, key), self._program)
        if frame.log is None or (checkpoint := load_call(frame)) is None or checkpoint.caller != frame.up:
            return None
        values = checkpoint.values
        for updates in salvage(frame):
            values = self._program.channels.apply(values, [(START, updates)])
        return values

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
        self, checkpointer: Saver | None = None, store: Any = None, *, name: str | None = None
    ) -> Self:
        """This graph on another saver or store, or under another name. None keeps what it has."""
        given = {"checkpointer": checkpointer, "store": store, "name": name}
        return self._with(**{k: v for k, v in given.items() if v is not None})

    def invoke(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        stream_mode: Modes = "values",
        subgraphs: bool = False,
        **options: Unpack[RunOptions],
    ) -> Any:
        """Run to the end or to a pause, and return the state. Input None continues the thread."""
        return flows.run(self._invoke(input, config, stream_mode, subgraphs, options))

    async def ainvoke(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        stream_mode: Modes = "values",
        subgraphs: bool = False,
        **options: Unpack[RunOptions],
    ) -> Any:
        return await flows.arun(self._invoke(input, config, stream_mode, subgraphs, options))

    def stream(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        stream_mode: Modes | None = None,
        subgraphs: bool = False,
        **options: Unpack[RunOptions],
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
        **options: Unpack[RunOptions],
    ) -> AsyncGenerator[Any, None]:
        return flows.astream(*self._stream(input, config, stream_mode or "updates", subgraphs, options))

    def events(
        self, input: Any, config: AnyConfig | None = None, **options: Unpack[RunOptions]
    ) -> Generator["Event", None, None]:
        """Run, yielding typed events from every depth."""
        return flows.stream(*self._stream(input, config, None, True, options))

    def aevents(
        self, input: Any, config: AnyConfig | None = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator["Event", None]:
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
        saver, merged = require_saver(self._program, "get_state_history"), merge(self._program.config, config)
        return islice(snapshots.get_history(self._program, saver, merged, merge(before), filter or {}), limit)

    async def aget_state_history(
        self,
        config: AnyConfig,
        *,
        limit: int | None = None,
        before: AnyConfig | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[StateSnapshot]:
        history = self.get_state_history(config, limit=limit, before=before, filter=filter)
        saver = require_saver(self._program, "aget_state_history")
        while snapshot := await flows.arun(saver._perform(next, history, None)):
            yield snapshot

    def update_state(self, config: AnyConfig, values: Any, as_node: str | None = None) -> Config:
        """Write to a thread as `as_node` (by default, the last node to run). Returns the new config."""
        return flows.run(self._update_state(config, values, as_node))

    async def aupdate_state(self, config: AnyConfig, values: Any, as_node: str | None = None) -> Config:
        return await flows.arun(self._update_state(config, values, as_node))

    def get_graph(self, config: AnyConfig | None = None, *, xray: bool | int = False) -> "Drawing":
        """The nodes and edges, for drawing. `xray` opens subgraphs: all of them, or so many levels."""
        from treadle.graph.drawing import draw

        return draw(self._program, float("inf") if xray is True else int(xray))

    async def aget_graph(self, config: AnyConfig | None = None, *, xray: bool | int = False) -> "Drawing":
        return self.get_graph(config, xray=xray)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return self.get_graph()._repr_mimebundle_()

    def __repr__(self) -> str:
        return f"<CompiledGraph {self.name!r}: {', '.join(list(self._program.nodes)[1:])}>"

    def _frame(self, config: AnyConfig | None, options: RunOptions) -> Frame:
        program, task = self._program, calling_task(config)
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"Unexpected argument {unknown.pop()!r}.")
        if task is not None and not _has_own_thread(program, config, task.frame):
            frame = nested_frame(task, program, merge(program.config, task.frame.config, config))
        else:
            frame = Frame(
                Run(), program, merge(program.config, _inherited(task.frame if task else None), config)
            )
            frame.store, frame.cache = program.store, program.cache
            durability = one_of("durability", options.get("durability") or "sync", ("sync", "async", "exit"))
            frame.run.lazy, frame.run.control = durability == "exit", options.get("control")
        if (context := options.get("context")) is not None:
            schema = program.context_schema
            is_raw = isinstance(context, dict) and (is_pydantic(schema) or is_dataclass(schema))
            frame.context = schema(**context) if is_raw else context
        if (before := options.get("interrupt_before")) is not None:
            frame.interrupt_before = check_gates(program.nodes, "interrupt_before", before)
        if (after := options.get("interrupt_after")) is not None:
            frame.interrupt_after = check_gates(program.nodes, "interrupt_after", after)
        if frame.parent is None and task is not None:
            frame.middleware = frame.inherited = task.frame.inherited
        outer = everywhere if frame.parent is None else ()
        equip(frame, (*outer, *options.get("observers", ())), options.get("middleware", ()), of_run=True)
        if options.get("debug", program.debug):
            from treadle.engine.observe.listeners import ModeListener

            frame.listeners += (ModeListener(lambda chunk: print(*chunk), ["updates", "values"], False),)
        return frame

    def _run(self, frame: Frame, given: Any) -> Flow[Any]:
        if frame.parent is None:
            values, interrupts = yield from run_root(frame, given)
        else:
            yield from run_nested(frame, given)
            if frame.upward:
                raise ParentCommand(frame.upward)
            values, interrupts = frame.checkpoint.values, ()
            frame.announce("ended", values, ())
            frame.deliver()
        output = self._program.output.pick(values)
        return (
            {**(output if isinstance(output, dict) else {}), INTERRUPT: list(interrupts)}
            if interrupts
            else output
        )

    def _invoke(
        self, given: Any, config: AnyConfig | None, modes: Modes, subgraphs: bool, options: RunOptions
    ) -> Flow[Any]:
        frame = self._frame(config, options)
        if modes == "values":
            return self._run(frame, given)
        from treadle.engine.observe.listeners import ModeListener

        chunks: list[Any] = []
        frame.listeners += (ModeListener(chunks.append, modes, subgraphs),)

        def collect() -> Flow[list[Any]]:
            yield from self._run(frame, given)
            return chunks

        return collect()

    def _stream(
        self, given: Any, config: AnyConfig | None, modes: Modes | None, subgraphs: bool, options: RunOptions
    ) -> tuple[Flow[Any], Outbox]:
        from treadle.engine.observe.listeners import EventListener, ModeListener

        frame, outbox = self._frame(config, options), Outbox()
        listener = (
            EventListener(outbox.put, frame) if modes is None else ModeListener(outbox.put, modes, subgraphs)
        )
        frame.listeners += (listener,)
        frame.paced, frame.live = True, listener.is_live
        return self._run(frame, given), outbox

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

    def _get_state(self, config: AnyConfig, subgraphs: bool) -> Flow[StateSnapshot]:
        saver, merged = require_saver(self._program, "get_state"), merge(self._program.config, config)
        return saver._perform(snapshots.get_state, self._program, saver, merged, subgraphs)

    def _update_state(self, config: AnyConfig, values: Any, as_node: str | None) -> Flow[Config]:
        program = self._program
        frame = Frame(Run(), program, merge(program.config, config))
        frame.store = program.store
        yield from on_thread(frame, require_saver(program, "update_state"), edit(frame, values, as_node))
        assert frame.log is not None
        return snapshots.describe(frame.log, frame.checkpoint, {})[0]


def _has_own_thread(program: Program, config: AnyConfig | None, outer: Frame) -> bool:
    """A graph with its own saver, called in a node, is a subgraph unless it is given a thread of its own."""
    given = merge(program.config, config)
    thread_id = given["configurable"].get("thread_id")
    if thread_id is None or not isinstance(program.checkpointer, Saver):
        return False
    if str(thread_id) != str(outer.config["configurable"].get("thread_id")):
        return True
    is_passed_on = "langgraph_node" in given.get("metadata", {})
    return not is_passed_on and not (outer.run.log and outer.run.log.saver is program.checkpointer)


def _inherited(outer: Frame | None) -> Config | None:
    if outer is None:
        return None
    dropped = ("thread_id", *OF_ONE_CALL)
    return {
        **outer.config,
        "configurable": {k: v for k, v in outer.config["configurable"].items() if k not in dropped},
    }
