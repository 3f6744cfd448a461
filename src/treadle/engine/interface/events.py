"""The typed events of `graph.events()`. Models and tools add their own kinds."""

from dataclasses import dataclass
from typing import Any

from treadle.engine.interface.control import Interrupt


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    path: tuple[str, ...]
    """The node names from the outermost graph down to the node that this is about."""
    agent: str | None
    """The name of the innermost named graph on that path."""
    task_id: str | None
    """Tells apart parallel runs of one node."""

    @property
    def node(self) -> str | None:
        return self.path[-1] if self.path else None


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeStartEvent(Event):
    step: int


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeEndEvent(Event):
    step: int
    update: Any
    error: BaseException | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class InterruptEvent(Event):
    interrupt: Interrupt


@dataclass(frozen=True, slots=True, kw_only=True)
class CustomEvent(Event):
    data: Any


@dataclass(frozen=True, slots=True, kw_only=True)
class DoneEvent(Event):
    """The last event of a run that finished or paused. A run that fails raises instead."""

    values: Any
    interrupts: tuple[Interrupt, ...]
    next: tuple[str, ...]
