"""A graph's state: what nodes see of it, and how their writes change it."""

from treadle.engine.program.state.channels import (
    WHOLE,
    Channels,
    Update,
    Values,
    View,
    blamed_keys,
    is_overwrite,
    isolated,
    shallow,
    who,
)
from treadle.engine.program.state.reducers import Reducer, ReducerLike

__all__ = [
    "WHOLE",
    "Channels",
    "Reducer",
    "ReducerLike",
    "Update",
    "Values",
    "View",
    "blamed_keys",
    "is_overwrite",
    "isolated",
    "shallow",
    "who",
]
