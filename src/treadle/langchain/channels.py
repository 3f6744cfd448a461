"""The channels that ported code names in a key's `Annotated`, as reducers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.graph import Reducer
from treadle.langchain.reducer import add_messages


@dataclass
class BinaryOperatorAggregate:
    """A reducer in the form of LangGraph's channel class. It calls `operator(current, write)`."""

    typ: Any
    operator: Callable[[Any, Any], Any]

    def __call__(self, current: Any, write: Any) -> Any:
        return self.operator(current, write)


@dataclass
class DeltaChannel(Reducer):
    """Its function takes the value and a list of writes. Treadle stores any key by its changes."""

    reducer: Callable[[Any, list[Any]], Any]
    typ: Any = None
    snapshot_frequency: int | None = None

    def __call__(self, current: Any, write: Any) -> Any:
        return self.reducer(current, [write])

    def first(self, write: Any) -> Any:
        return self(None, write)

    def prepare(self, write: Any) -> Any:
        """Such functions leave it to the graph to give messages their ids."""
        parts = write if isinstance(write, list) else [write]
        return add_messages.prepare(write) if parts and all(map(_is_message, parts)) else write


def _is_message(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() >= {"role", "content"}
    return hasattr(value, "additional_kwargs")
