"""Sparing an agent the copying of its whole history at each call of its model.

LangChain's messages can be changed in place, so a model and its middleware get copies of the state's. They
seldom change any. To find that a copy is still like its original takes a tenth of the time of making it,
so the copies of one call are kept for the conversation's next.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, count
from operator import attrgetter, is_not, ne
from typing import Any

_LONG_HISTORY = 64
_CONVERSATIONS_KEPT = 32
_spares: dict[int, tuple[list[Any], list[Any]]] = {}
"""By the identity of a history's first message: the state's own messages, and a copy of each."""
_PARTS = attrgetter("__dict__"), attrgetter("__pydantic_extra__")


@contextmanager
def read_whole(history: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """A node's messages, for one call. No other call is given the same copies until the block has ended."""
    if type(history) is list or not isinstance(history, list) or len(history) < _LONG_HISTORY:
        yield history
        return
    # The list is one that the engine lent. The methods of `list` itself see its messages uncopied.
    originals = list.copy(history)
    known, copies = _spares.pop(id(originals[0]), ([], []))
    del copies[_reusable(originals, known, copies) :]
    history[: len(copies)] = copies
    copies.extend(history[len(copies) :])
    yield copies.copy()
    _spares[id(originals[0])] = originals, copies
    for oldest in [*_spares][:-_CONVERSATIONS_KEPT]:
        _spares.pop(oldest, None)


def _reusable(originals: list[Any], known: list[Any], copies: list[Any]) -> int:
    """How many leading copies are of these very messages, and have not been changed."""
    same = min(len(originals), len(known))
    same = next(compress(count(), map(is_not, originals, known)), same)
    try:
        for part in _PARTS:
            same = next(compress(range(same), map(ne, map(part, originals), map(part, copies))), same)
    except Exception:  # An artifact, such as an array, may be impossible to compare.
        return 0
    return same
