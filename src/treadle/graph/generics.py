"""The type variables of `StateGraph[State, Context, Input, Output]`, and what may be a node of one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, overload

from treadle.engine.interface.control import Command
from treadle.engine.interface.task import FlowNode

if TYPE_CHECKING:  # Only type checkers need the defaults, and typing_extensions is slow to import.
    from typing_extensions import TypeVar

    StateT = TypeVar("StateT", default=Any)
    ContextT = TypeVar("ContextT", default=object, covariant=True)
    InputT = TypeVar("InputT", default=StateT)
    OutputT = TypeVar("OutputT", default=StateT)
else:
    from typing import TypeVar

    StateT, ContextT, InputT, OutputT = map(TypeVar, ("StateT", "ContextT", "InputT", "OutputT"))

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _Model(Protocol):
    def model_dump(self) -> Any: ...


class _Runnable(Protocol):
    """A compiled graph, or another package's object that an adapter makes a node of."""

    @property
    def invoke(self) -> object: ...


class Takes(Protocol[T_contra]):
    """A function whose first parameter takes this.

    Saying it twice keeps checkers from typing a lambda's parameter as the state, as it may get a Send.
    """

    @overload
    def __call__(self, state: T_contra, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, given: T_contra, /, *args: Any, **kwargs: Any) -> Any: ...  # type: ignore[overload-cannot-match]


class Unknown:
    """No graph has this output, so that it matches only one whose output is `Any`."""


ObjectT = TypeVar("ObjectT", bound=_Dataclass | _Model)
"""A schema whose values `invoke` gives as a dict."""

Action: TypeAlias = Takes[T] | FlowNode | _Runnable
Given: TypeAlias = Mapping[str, Any] | T | Command[Any] | None
"""A graph's input. A dict need not have every key."""
