"""Marks that give a key of the state a special life, as in `Annotated[str, EphemeralValue]`."""

from typing import Annotated, Any, TypeAlias


class KeyMark:
    """Use the class itself, or an instance. With `guard=False`, the last of one step's writes wins."""

    def __init__(self, typ: Any = None, guard: bool = True) -> None:
        self.guard = guard

    def __class_getitem__(cls, typ: Any) -> type["KeyMark"]:
        return cls


class EphemeralValue(KeyMark):
    """The key keeps a value only for the step after the one that wrote it."""


class UntrackedValue(KeyMark):
    """The key is never stored or copied, so it may hold any object, until the run ends or pauses."""


class StepsLeft(KeyMark):
    """The engine gives the key how many steps may follow this one."""


class OneStepLeft(KeyMark):
    """The engine gives the key whether just one step may follow this one."""


RemainingSteps: TypeAlias = Annotated[int, StepsLeft]
"""The type of a state key that tells a node how many steps the recursion limit leaves."""
IsLastStep: TypeAlias = Annotated[bool, OneStepLeft]
"""The type of a state key that tells a node whether the recursion limit is about to end the run."""
