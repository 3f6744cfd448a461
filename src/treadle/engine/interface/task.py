"""What running code may ask of the engine.

A run is one call from outside. It holds a `GraphCall` for each graph that it enters, and each of those
holds a `Task` for each attempt at one of its nodes. A recorded call inside a node, such as a tool call
or a @task, gets a Task of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import treadle
from treadle.engine.interface.config import Config
from treadle.engine.interface.control import Interrupt, RunControl
from treadle.engine.interface.observer import Event, Span
from treadle.flows import Await, Call, Flow
from treadle.frozen import frozen_dataclass

T = TypeVar("T")
if TYPE_CHECKING:  # Only type checkers need the default, and typing_extensions is slow to import.
    from typing_extensions import TypeVar as TypeVarWithDefault

    ContextT = TypeVarWithDefault("ContextT", default=Any, covariant=True)
else:
    ContextT = TypeVar("ContextT", covariant=True)
StreamWriter: TypeAlias = Callable[[Any], None]
"""A function that sends a value to the `custom` stream."""


PREVIOUS = "__previous__"
"""The hidden key in which an @entrypoint keeps what its last turn saved."""


class ExecutionInfo(NamedTuple):
    """Where a node is running."""

    checkpoint_id: str
    checkpoint_ns: str
    task_id: str
    thread_id: str | None = None
    run_id: str | None = None
    """The config's `run_id`, if it has one."""
    node_attempt: int = 1
    node_first_attempt_time: float | None = None


@frozen_dataclass()
class Runtime(Generic[ContextT]):
    """What a run offers its nodes beside the state."""

    context: ContextT = None  # type: ignore[assignment]
    store: "treadle.BaseStore | None" = None  # Named through the package, which loads stores at first use.
    stream_writer: StreamWriter = lambda data: None
    _task: "Task | None" = field(default=None, repr=False, compare=False)

    @property
    def execution_info(self) -> ExecutionInfo | None:
        """Where the node is running, or None outside a run."""
        return self._task.execution_info if self._task else None

    @property
    def previous(self) -> Any:
        """What the last turn of an @entrypoint saved."""
        return self._task.previous if self._task else None

    @property
    def control(self) -> RunControl | None:
        """The run's `RunControl`, if it was given one."""
        return self._task.control if self._task else None

    @property
    def drain_requested(self) -> bool:
        """Whether the run has been asked to stop after this step."""
        return self.control is not None and self.control.draining

    def override(self, **changes: Any) -> "Runtime[Any]":
        """A copy with another context, store or stream_writer."""
        return replace(self, **changes)


@frozen_dataclass(slots=True)
class Function:
    """A user's node, router or prompt, with what its signature asks for. `read_function` makes one."""

    fn: Callable[..., Any]
    effect: type[Call] | type[Await]
    wants: tuple[str, ...]
    """Which of config, runtime, writer and store it takes."""


class Progress(Protocol):
    """How far a node has come in this step, over all its attempts, pauses and restarts."""

    @property
    def has_begun(self) -> bool:
        """It has paused, failed or recorded something."""

    @property
    def has_failed(self) -> bool:
        """Its last attempt ended with an error."""

    @property
    def questions(self) -> tuple[Interrupt, ...]:
        """What it asked when it last paused."""

    @property
    def open_questions(self) -> tuple[Interrupt, ...]:
        """Those of them that have no answer."""

    @property
    def recorded(self) -> Mapping[str, Any]:
        """The results of its recorded calls, by `Task.key`."""


class Memo(ABC):
    """A little storable data that a thread keeps outside the graph's state, such as what was spent."""

    value: Any
    """None until something is saved."""

    @abstractmethod
    def save(self, value: Any) -> None:
        """Set the value. It is stored with the run's next commit. This does not block."""


class GraphCall(ABC):
    """One graph's part in a run."""

    config: Config
    caller: "Task | None"
    """The task that called this graph as a subgraph."""
    input: Any
    """What the graph was called with. None goes on with the thread."""
    scratch: dict[Any, Any]
    """For nodes to share things that last as long as this call, and are not stored."""

    @property
    @abstractmethod
    def run_id(self) -> str:
        """Different for every run, in any process."""

    @property
    @abstractmethod
    def graph(self) -> "treadle.GraphInfo":
        """The description of the graph that was called."""

    @property
    @abstractmethod
    def path(self) -> tuple[str, ...]:
        """The names of the nodes that lead from the outermost graph to this one."""

    @property
    @abstractmethod
    def namespace(self) -> str:
        """Where in the thread its checkpoints go."""

    @property
    @abstractmethod
    def agent(self) -> str | None:
        """The name of the innermost named graph: this one, or one around it."""

    @property
    @abstractmethod
    def values(self) -> Mapping[str, Any]:
        """The state at its present checkpoint. Read it, and never change it."""

    @property
    @abstractmethod
    def runtime(self) -> Runtime[Any]:
        """The context, store and stream writer of this call."""

    @property
    @abstractmethod
    def is_stored(self) -> bool:
        """Whether this graph's checkpoints go to a thread."""

    @abstractmethod
    def memo(self, name: str, per: Literal["turn", "thread"]) -> Flow[Memo]:
        """The run's one memo of this name. A turn lasts from new input, or a fork, to the next."""

    @abstractmethod
    def commit(self, *, sync: bool = False) -> Flow[None]:
        """Store what the run has buffered. With `sync`, it also survives the machine's death."""


class Task(ABC):
    """One attempt at a node, or a recorded call inside one."""

    graph_call: GraphCall
    """The call of the graph that this task's node belongs to."""
    key: str
    """Which recorded call inside the node this is. It is empty for the node itself."""
    ended: bool
    input: Any = None
    """What the node was given: its state, or a Send's argument."""
    extra_config: Mapping[str, Any] = {}
    """Keys that a wrapper adds to `user_config`. Assign a new mapping to change it."""
    notes: list[list[Any]]
    """Stored with the task's record, for tools that read the log. Each is some words, then one value."""

    @property
    @abstractmethod
    def node_name(self) -> str:
        """The name of the node in its graph."""

    @property
    @abstractmethod
    def id(self) -> str:
        """The same for every attempt and recorded call of this node in this step, in any process."""

    @property
    @abstractmethod
    def job_id(self) -> tuple[int, int]:
        """How the log names it: the record that planned it, and its place there."""

    @property
    @abstractmethod
    def step(self) -> int:
        """The number of the step that this task is part of."""

    @property
    @abstractmethod
    def remaining_steps(self) -> int:
        """How many steps the recursion limit allows after this one."""

    @property
    @abstractmethod
    def config(self) -> Config:
        """The run's config. Read it, and never change it."""

    @abstractmethod
    def user_config(self) -> Config:
        """A config to give to users' code. It carries this task to wherever it is passed."""

    @property
    @abstractmethod
    def metadata(self) -> dict[str, Any]:
        """The metadata that the node's config and message chunks carry."""

    @property
    @abstractmethod
    def runtime(self) -> Runtime[Any]:
        """The `Runtime` that the node is given."""

    @property
    @abstractmethod
    def execution_info(self) -> ExecutionInfo:
        """The ids of its thread, checkpoint and task, and which attempt this is."""

    @property
    @abstractmethod
    def previous(self) -> Any:
        """What the last turn of an @entrypoint saved."""

    @property
    @abstractmethod
    def control(self) -> RunControl | None:
        """The run's `RunControl`, if it was given one."""

    @property
    @abstractmethod
    def values(self) -> Mapping[str, Any]:
        """The whole state as this step began. Read it, and never change it."""

    @abstractmethod
    def state(self) -> Any:
        """The state in the form of the node's schema, even if a Send gave the node something else."""

    @abstractmethod
    def preview(self, result: Any) -> Mapping[str, Any]:
        """The state as it would be if the node returned this. It raises if the state would refuse it."""

    @property
    @abstractmethod
    def progress(self) -> Progress:
        """How far the node has come in this step."""

    @property
    @abstractmethod
    def is_gated(self) -> bool:
        """Whether `interrupt_before` names the node."""

    @property
    @abstractmethod
    def can_pause(self) -> bool:
        """Whether there is a thread to keep a question."""

    @property
    @abstractmethod
    def middleware(self) -> "tuple[Wrapper, ...]":
        """Its own graph's, then the `nested` ones of the graphs around it, and last the run's."""

    @property
    @abstractmethod
    def wants_tokens(self) -> bool:
        """Whether anyone listens to models' tokens."""

    @abstractmethod
    def emit(self, kind: type[Event], /, **fields: Any) -> None:
        """Tell the observers of an event. It is built only if one listens."""

    @abstractmethod
    def emit_message(self, message: Any, metadata: Mapping[str, Any] | None = None) -> None:
        """Send a message, or a chunk of one, to the `messages` stream, with more metadata if given."""

    @property
    @abstractmethod
    def is_watched(self) -> bool:
        """Whether any observer wants spans."""

    @abstractmethod
    def observed(self, span: Span, work: Flow[T]) -> Flow[T]:
        """Do some work inside each observer's `watch`."""

    @abstractmethod
    def effect(self, function: Function, state: Any) -> Call | Await:
        """The effect that calls a user's function as a node would be called."""

    @abstractmethod
    def skip_edge(self, target: str) -> None:
        """Do not follow the node's plain edge to `target` after this attempt at the node."""

    @abstractmethod
    def next_number(self, counter: str) -> int:
        """0, then 1, and so on: to name calls by their order. Each attempt counts from 0.

        `interrupt` counts its questions as "questions".
        """

    @abstractmethod
    def record(self, key: str, work: "Callable[[Task], Flow[T]]") -> Flow[T]:
        """Do some work once in this step: after a pause, a crash or a retry, its stored result is returned.

        The work gets a task of its own, with its own questions and subgraphs.
        """

    @abstractmethod
    def keep(self, key: str, value: Any) -> None:
        """Store a value as if `record(key, ...)` had given it, safe from the machine's death.

        It blocks, so a flow yields `IO(task.keep, key, value)`. Code that has outlived its run may call
        it too: it then waits for the thread to be free. An empty key stands for this task's own result.
        """

    @abstractmethod
    def recall(self, key: str, default: Any = None) -> Any:
        """What was recorded or kept under a key."""


class Described(Protocol):
    """A compiled graph."""

    def describe(self) -> "treadle.GraphInfo": ...


class FlowNode(ABC):
    """A node that is written as a flow, and so runs natively on both drivers."""

    name: str | None = None
    """What `add_node` calls it, if it is given no other name."""
    destinations: Sequence[str] = ()
    """Nodes that it may go to by Command, in its own graph or in a parent."""
    graphs: Mapping[str, Described] = {}
    """The graphs that it may call, by the labels to draw them with."""
    salvages = False
    """Whether it has a `salvage`."""
    takes_steering: bool | None = None
    """Whether messages from `graph.steer` join the state just before it runs. None goes by its edges."""

    @abstractmethod
    def flow(self, state: Any, task: Task) -> Flow[Any]:
        """Return what a node's function would."""

    def salvage(self, state: Any, task: Task) -> Any:
        """The update that keeps what an unfinished task has recorded, when new input takes its place."""
        return None


class Wrapper:
    """Code that a graph or a run puts around its work, and that may change it. `Middleware` is one."""

    nested = False
    """Whether it also applies in the graphs that this graph's nodes call."""

    takes_subgraph_output = False
    """Whether a subgraph node hands this graph its output, or its `Command.PARENT`, and not its writes."""

    answers_pass_gates = False
    """Whether an answer to a run that stopped with no question, as at a gate, just lets it go on."""

    def bind(self, call: GraphCall) -> "Wrapper":
        """The wrapper to use for one call of the graph, or the one run, that it was given to."""
        return self

    def wrap_graph(self, call: GraphCall, work: Flow[None]) -> Flow[None]:
        """Around a graph's steps, from its input or from where it resumes. The thread is held."""
        return work

    def wrap_task(self, task: Task, work: Flow[T]) -> Flow[T]:
        """Around each attempt at a node, and each recorded call."""
        return work

    def wrap_router(self, task: Task, work: Flow[T]) -> Flow[T]:
        """Around the routers that follow a node."""
        return work

    def enter_run(self, call: GraphCall) -> None:
        """A node is about to run a graph on a thread of its own, where this applies too. Raise to refuse."""

    def confine_thread(self, thread_id: str) -> str:
        """The id to use when a node runs, reads or edits a thread by id. It must accept its own result."""
        return thread_id

    def confine_store(self, store: Any) -> Any:
        """The store to use when a node runs a graph that has one, on a thread of its own."""
        return store
