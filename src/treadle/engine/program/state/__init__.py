"""A graph's state: what nodes see of it, and how their writes change it."""

from treadle.engine.program.state.channels import (
    Channels,
    Update,
    blamed_keys,
    is_overwrite,
    shallow,
    vouched,
    vouched_keys,
    who,
)
from treadle.engine.program.state.copying import Copies, isolated, owned
from treadle.engine.program.state.lending import lent, without_loans
from treadle.engine.program.state.reducers import Reducer, ReducerLike
from treadle.engine.program.state.views import WHOLE, Values, View

__all__ = [
    "WHOLE",
    "Channels",
    "Copies",
    "Reducer",
    "ReducerLike",
    "Update",
    "Values",
    "View",
    "blamed_keys",
    "is_overwrite",
    "isolated",
    "lent",
    "owned",
    "shallow",
    "vouched",
    "vouched_keys",
    "who",
    "without_loans",
]
