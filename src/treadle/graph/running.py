"""Starting a run: its options, and the handle through which every way of running a graph goes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, Generic, Literal, NamedTuple, NotRequired, TypeAlias, TypedDict, TypeVar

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
from treadle.engine.interface.observer import Chunk, Event, Observer, everywhere
from treadle.engine.interface.task import Task, Wrapper
from treadle.engine.program.nodes import Program
from treadle.engine.program.outcomes import interpret
from treadle.engine.program.state import WHOLE, isolated
from treadle.engine.run.attempt import Attempt
from treadle.engine.run.frame import Frame, Run
from treadle.engine.run.runs import run_root
from treadle.engine.run.subgraphs import calling_task, nested_frame, run_invoked, run_nested
from treadle.engine.thread.places import Role
from treadle.errors import InvalidUpdateError
from treadle.flows import Flow
from treadle.graph.wiring import check_gates
from treadle.storage.codec.classes import is_pydantic
from treadle.storage.saver import Saver

T_co = TypeVar("T_co", covariant=True)
AnyConfig: TypeAlias = Config | Mapping[str, Any]
"""A `Config`, or any mapping with its keys."""
Modes: TypeAlias = StreamMode | Sequence[StreamMode]


class RunOptions(TypedDict, total=False):
    """The keyword options that every way of running a graph takes."""

    context: Any
    """`ABSENT` goes on without one, on purpose, where the turn began with one."""
    interrupt_before: Iterable[str] | None
    interrupt_after: Iterable[str] | None
    durability: Literal["sync", "async", "exit"] | None
    control: RunControl | None
    observers: Sequence[Observer]
    middleware: Sequence[Wrapper]
    """For this graph and all that it calls."""
    debug: bool | None
    """Print each update and state."""


class CallOptions(RunOptions, total=False):
    """What `invoke` and `stream` take beyond a run's options."""

    print_mode: Modes
    """Print the chunks of these modes as well."""
    checkpoint_during: bool | None
    """False stands for `durability="exit"`."""


class AllOptions(CallOptions, total=False):
    output_keys: str | Sequence[str] | None
    """Give only these keys, or with one name its bare value."""
    version: Literal["v1", "v2"]


SHAPING = AllOptions.__optional_keys__ - RunOptions.__optional_keys__


class StreamPart(TypedDict):
    """A chunk of `stream(version="v2")`."""

    type: StreamMode
    ns: tuple[str, ...]
    data: Any
    interrupts: NotRequired[tuple[Interrupt, ...]]
    """Only in the `values` mode."""


class GraphOutput(Generic[T_co]):
    """What `invoke(version="v2")` gives. A pydantic or dataclass output is an instance of its class."""

    def __init__(self, value: T_co, interrupts: tuple[Interrupt, ...] = ()) -> None:
        self.value = value
        self.interrupts = interrupts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphOutput) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"GraphOutput(value={self.value!r}, interrupts={self.interrupts!r})"


class StateUpdate(NamedTuple):
    """One update of `bulk_update_state`."""

    values: Any
    as_node: str | None = None
    task_id: str | None = None
    """It is not used."""


class Ending(NamedTuple):
    """Where a run stopped."""

    checkpoint_id: str | None
    next: tuple[str, ...]
    """The nodes that wait. It is empty if the run went to its end."""
    interrupts: tuple[Interrupt, ...]


class ChunkReader(Observer):
    """Gives chunks in the shapes of `stream`: with their namespace and mode only where those can vary."""

    wants_calls = True

    def __init__(self, put: Callable[[Any], object], modes: Modes, subgraphs: bool) -> None:
        self.stream_modes = [modes] if isinstance(modes, str) else modes
        self.subgraphs = subgraphs
        self._put = put
        self._is_tagged = not isinstance(modes, str)

    def on_chunk(self, chunk: Chunk) -> None:
        if self.subgraphs:
            self._put(tuple(chunk) if self._is_tagged else (chunk.namespace, chunk.data))
        else:
            self._put(chunk[1:] if self._is_tagged else chunk.data)


class EventReader(Observer):
    wants_tokens = True

    def __init__(self, put: Callable[[Event], object]) -> None:
        self._put = put

    def on_event(self, event: Event) -> None:
        self._put(event)


class RunHandle:
    """One run of a graph. Perform its flow once, with `flows.run`, `flows.arun` or `yield from`."""

    def __init__(
        self,
        program: Program,
        given: Any,
        config: AnyConfig | None,
        options: RunOptions,
        reader: Observer | None = None,
    ) -> None:
        """A `reader` sets the run's pace: no step starts until it has taken the news of the last."""
        if options and (unknown := options.keys() - RunOptions.__optional_keys__):
            raise TypeError(f"Unexpected argument {unknown.pop()!r}.")
        task = calling_task(config)
        if task is not None and not _has_own_thread(program, config, task.frame):
            frame = nested_frame(task, program, Role.CALLED, merge(program.config, task.config, config))
        else:
            frame = _root_frame(program, config, options, task)
        self._frame, frame.input, self._has_reader = frame, given, reader is not None
        self.output = frame.program.output
        """The keys that the flow gives."""
        if options:
            _apply(frame, options)
        if program.debug if options.get("debug") is None else options["debug"]:
            frame.equip(
                [ChunkReader(lambda chunk: print(*chunk), ["updates", "values"], False)], (), of_run=True
            )
        if program.observers or program.middleware:
            frame.equip(program.observers, program.middleware, of_run=False)
        if reader is not None:
            frame.audience = frame.audience.joined([reader], frame, paced=True)

    def check(self) -> None:
        """Refuse an input or a Command that does not fit the graph, without reading the thread."""
        program, given = self._frame.program, self._frame.input
        channels = program.channels
        if isinstance(given, Command):
            interpret(program, START, Command(update=given.update, goto=given.goto), has_parent=False)
        elif given is not None:
            if WHOLE not in channels.keys:
                if not isinstance(given, dict):
                    raise InvalidUpdateError(
                        f"The input is an object with some of the keys {list(program.input.keys)}."
                    )
                given = {k: v for k, v in channels.as_dict(given, START).items() if k in program.input.keys}
            update = channels.as_update(given, START)
            unreduced = {key: value for key, value in update.items() if key not in channels.reducers}
            channels.validate(unreduced, [(START, [unreduced])], fields_only=True)

    def flow(self) -> Flow[Any]:
        """Run, and give what `invoke` would."""
        frame = self._frame
        if frame.outer is None:
            values, interrupts = yield from run_root(frame)
        else:
            yield from run_nested(frame) if self._has_reader else run_invoked(frame)
            if frame.checkpoint.upward:
                raise ParentCommand(isolated(frame.checkpoint.upward))
            values, interrupts = frame.checkpoint.values, ()
            frame.announce("ended", values, ())
            frame.audience.deliver()
        output = self.output.pick(values)
        if interrupts:
            return {**(output if isinstance(output, dict) else {}), INTERRUPT: list(interrupts)}
        return output

    @property
    def ending(self) -> Ending:
        """Once the flow has returned."""
        log, checkpoint = self._frame.log, self._frame.checkpoint
        return Ending(
            log.checkpoint_id(checkpoint.seq) if log else None,
            tuple(job.node for job in checkpoint.waiting),
            tuple(checkpoint.open_questions),
        )


def confined(config: Config, task: Task | None) -> Config:
    """The config with the thread that the running task's middleware allows it."""
    configurable = config["configurable"]
    for wrapper in task.middleware if task and configurable.get("thread_id") is not None else ():
        configurable["thread_id"] = wrapper.confine_thread(str(configurable["thread_id"]))
    return config


def _root_frame(
    program: Program, config: AnyConfig | None, options: RunOptions, task: Attempt | None
) -> Frame:
    """A run that a node starts on a thread of its own still gets the node's settings and middleware."""
    run = Run()
    if options:
        durability = one_of("durability", options.get("durability") or "sync", ("sync", "async", "exit"))
        run.lazy, run.control = durability == "exit", options.get("control")
    if task is None:
        frame = Frame.outermost(run, program, merge(program.config, config))
    else:
        own = {k: v for k, v in task.config["configurable"].items() if k not in ("thread_id", *OF_ONE_CALL)}
        merged = merge(program.config, {**task.config, "configurable": own}, config)
        frame = Frame.outermost(run, program, confined(merged, task))
        setup, above = frame.setup, task.frame.setup
        setup.middleware = setup.inherited = above.inherited
        for wrapper in above.middleware if setup.store is not above.store else ():
            setup.store = wrapper.confine_store(setup.store)
        for wrapper in above.inherited:
            wrapper.enter_run(frame)
    if everywhere:
        frame.equip([*everywhere], (), of_run=True)
    return frame


def _apply(frame: Frame, options: RunOptions) -> None:
    program, setup = frame.program, frame.setup
    if (context := options.get("context")) is not None:
        schema = program.context_schema
        is_raw = isinstance(context, dict) and (is_pydantic(schema) or is_dataclass(schema))
        setup.context = schema(**context) if is_raw else None if context is ABSENT else context
        frame.run.has_context = True
    if (before := options.get("interrupt_before")) is not None:
        setup.interrupt_before = check_gates(program.nodes, "interrupt_before", before)
    if (after := options.get("interrupt_after")) is not None:
        setup.interrupt_after = check_gates(program.nodes, "interrupt_after", after)
    frame.equip(options.get("observers", ()), options.get("middleware", ()), of_run=True)


def _has_own_thread(program: Program, config: AnyConfig | None, outer: Frame) -> bool:
    """A graph with its own saver, called in a node, is a subgraph unless it is given a thread of its own."""
    if not isinstance(program.checkpointer, Saver):
        return False
    given = merge(program.config, config)
    thread_id = given["configurable"].get("thread_id")
    if thread_id is None:
        return False
    if str(thread_id) != str(outer.config["configurable"].get("thread_id")):
        return True
    is_passed_on = "langgraph_node" in given.get("metadata", {})
    return not is_passed_on and not (outer.run.log and outer.run.log.saver is program.checkpointer)
