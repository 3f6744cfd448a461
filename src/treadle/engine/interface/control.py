"""The values with which nodes and callers steer a run."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, ClassVar, Final, Generic, NamedTuple, TypeVar

from treadle.frozen import frozen_dataclass
from treadle.storage.codec.trees import register_type

START: Final = "__start__"
"""The source of the edges that begin a run."""
END: Final = "__end__"
"""The target of an edge after which nothing runs."""
INTERRUPT: Final = "__interrupt__"
"""The key under which a paused run's result holds its questions."""

N = TypeVar("N")


class _Absent(Enum):
    ABSENT = "absent"

    def __repr__(self) -> str:
        return "<absent>"

    def __bool__(self) -> bool:
        return False


ABSENT: Final[Any] = _Absent.ABSENT
"""No value at all, where None is a value."""


@frozen_dataclass(init=False, slots=True)
class Send:
    """Run `node` in the next step with `arg` in place of the state."""

    node: str
    arg: Any

    def __init__(self, node: str, arg: Any) -> None:
        _set_node(self, node)
        _set_arg(self, arg)


# Twice as quick as a frozen dataclass's own way, and a fan-out makes thousands.
_set_node, _set_arg = vars(Send)["node"].__set__, vars(Send)["arg"].__set__


@frozen_dataclass(kw_only=True)
class Command(Generic[N]):
    """From a node: update the state and choose what runs next. As input: answer an interrupt.

    `update` is written to the state, `goto` names the nodes or Sends to run, and `resume` is the answer.
    With `graph=Command.PARENT`, a subgraph ends and its parent takes the update and the goto.
    """

    PARENT: ClassVar[str] = "__parent__"

    update: Any = None
    goto: str | Send | Sequence[str | Send] = ()
    resume: Any = ABSENT
    graph: str | None = None


@frozen_dataclass(slots=True)
class Overwrite:
    """Set a key to `value`, bypassing its reducer."""

    value: Any


@frozen_dataclass(slots=True)
class Interrupt:
    """A question that a paused thread waits on."""

    value: Any
    id: str = ""
    response_schema: dict[str, Any] | None = None


class NodeError(NamedTuple):
    """What an `error_handler` is told."""

    node: str
    error: BaseException


class GraphBubbleUp(BaseException):
    """Unwinds a task without being a failure. It is no Exception, so `except Exception` lets it pass."""


class Pause(GraphBubbleUp):
    """Unwinds a task that waits for an answer."""

    def __init__(self, interrupts: Sequence[Interrupt] = ()) -> None:
        self.interrupts = tuple(interrupts)


class ParentCommand(GraphBubbleUp):
    """Carries Commands from a graph that was called inside a node to that node's own graph."""

    def __init__(self, commands: Sequence[Command[Any]]) -> None:
        self.commands = list(commands)


class RunControl:
    """A handle on a run from outside it. Pass it as `control=`."""

    opens_gates = True
    """If false, going on does not pass an `interrupt_before` or `interrupt_after` that a graph declares."""

    def __init__(self) -> None:
        self.draining = False

    def drain(self) -> None:
        """Let the present step finish and be stored, then end the run with RunDrainedError."""
        self.draining = True

    def on_hold(self) -> None:
        """Called, off the loop, once the run holds its thread. It may raise to end the run untouched."""

    def on_superseded(self) -> None:
        """Called, off the loop, if the run repeats a call that was cut short and can no longer go on.

        Other input or an edit has come since. Unless this raises, the run returns the thread's state.
        """


for _stored in (Send, Command, Overwrite, Interrupt):
    register_type(_stored, name=_stored.__name__, sparse=True)
