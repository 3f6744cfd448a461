"""The kinds of event that the engine itself sends."""

from dataclasses import dataclass
from typing import Any

from treadle.engine.interface.control import Interrupt
from treadle.engine.interface.observer import Event


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeStartEvent(Event):
    """A node has begun."""

    step: int


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeEndEvent(Event):
    """A node has ended, with its update or its error."""

    step: int
    update: Any
    error: BaseException | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class InterruptEvent(Event):
    """The run has paused on this question."""

    interrupt: Interrupt


@dataclass(frozen=True, slots=True, kw_only=True)
class CustomEvent(Event):
    """A node or a tool has passed `data` to its stream writer."""

    data: Any


@dataclass(frozen=True, slots=True, kw_only=True)
class DoneEvent(Event):
    """The last event of a run that finished or paused. A run that fails raises instead."""

    values: Any
    interrupts: tuple[Interrupt, ...]
    next: tuple[str, ...]
