"""A long text as runs of the text that it replaces, so that editing a document costs what the edit costs.

A true diff can take quadratic time. This takes one pass: it copies for as long as the texts agree, and then
looks for the next line of the new text that the old one has anywhere.
"""

from itertools import accumulate

_SHORTEST_TEXT = 1024
_SHORTEST_RUN = 24
"""About what a run costs to store."""


def text_runs(new: str, old: str) -> list[list[int] | str] | None:
    """Each run is `[start, end]` in `old`, or new text. It gives None if that would not save half."""
    if min(len(new), len(old)) < _SHORTEST_TEXT:
        return None
    head = _agreement(new, 0, old, 0)
    tail = _agreement(new[head:][::-1], 0, old[head:][::-1], 0)
    runs: list[list[int] | str] = [
        [0, head],
        *_middle_runs(new[head : len(new) - tail], old[head : len(old) - tail], head),
        [len(old) - tail, len(old)],
    ]
    cost = sum(len(run) if isinstance(run, str) else _SHORTEST_RUN for run in runs)
    return runs if 2 * cost < len(new) else None


def _middle_runs(new: str, old: str, offset: int) -> list[list[int] | str]:
    lines = old.split("\n")
    starts = dict(zip(lines[::-1], [0, *accumulate(len(line) + 1 for line in lines)][-2::-1], strict=True))
    runs: list[list[int] | str] = []
    copied = at = 0
    for line in new.split("\n"):
        start = starts.get(line) if at >= copied else None
        if start is not None and (length := _agreement(new, at, old, start)) > _SHORTEST_RUN:
            runs += [new[copied:at], [offset + start, offset + start + length]]
            copied = at + length
        at += len(line) + 1
    return [run for run in (*runs, new[copied:]) if run]


def _agreement(one: str, start: int, other: str, other_start: int) -> int:
    """For how many characters two texts agree from these places. The stride doubles, and then halves."""
    most, length, stride = min(len(one) - start, len(other) - other_start), 0, _SHORTEST_RUN
    while stride := min(stride, most - length):
        if other.startswith(one[start + length : start + length + stride], other_start + length):
            length, stride = length + stride, stride * 2
        else:
            most, stride = length + stride - 1, stride // 2
    return length
