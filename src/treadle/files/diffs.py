"""Unified diffs, for a person to approve.

`difflib` alone can take quadratic time. So the texts are first tied together at the lines that each has only
once, and it compares only the stretches between those. A very long stretch is shown as replaced whole.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import takewhile

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_CONTEXT = 3
_MOST_COMPARED = 500


def diff_texts(name: str, before: str | None, after: str | None) -> str:
    """A unified diff with nothing left out. None stands for a file that does not exist."""
    old, new = _LINE.findall(before or ""), _LINE.findall(after or "")
    names = "/dev/null" if before is None else f"a/{name}", "/dev/null" if after is None else f"b/{name}"
    return "\n".join([f"--- {names[0]}", f"+++ {names[1]}", *_hunks(old, new)])


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        first, last = group[0], group[-1]
        yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@"
        for kind, start, end, new_start, new_end in group:
            yield from _marked(" " if kind == "equal" else "-", old[start:end])
            yield from _marked("+", [] if kind == "equal" else new[new_start:new_end])


class _Matcher(SequenceMatcher[str]):
    """It finds the matching lines itself, and leaves the grouping into hunks to `difflib`."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, (), ())
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        blocks: list[Match] = []
        for at, new_at, size in _matches(self._old, self._new):
            if blocks and (last := blocks[-1]).a + last.size == at and last.b + last.size == new_at:
                blocks[-1] = Match(last.a, last.b, last.size + size)
            elif size:
                blocks.append(Match(at, new_at, size))
        return [*blocks, Match(len(self._old), len(self._new), 0)]


def _matches(old: list[str], new: list[str]) -> Iterator[tuple[int, int, int]]:
    start = new_start = 0
    for at, new_at in [*_ties(old, new), (len(old), len(new))]:
        if at > start and new_at > new_start:
            between = _matches_between(old[start:at], new[new_start:new_at])
            yield from ((start + one, new_start + other, size) for one, other, size in between)
        yield at, new_at, int(at < len(old))
        start, new_start = at + 1, new_at + 1


def _matches_between(old: list[str], new: list[str]) -> Iterator[tuple[int, int, int]]:
    head = _same_at_start(old, new)
    tail = _same_at_start(old[head:][::-1], new[head:][::-1])
    yield 0, 0, head
    if max(len(old), len(new)) - head - tail <= _MOST_COMPARED:
        matcher = SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail])
        yield from ((head + one, head + other, size) for one, other, size in matcher.get_matching_blocks())
    yield len(old) - tail, len(new) - tail, tail


def _ties(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The places of as many lines as can be that each text has once, and both in the same order."""
    old_counts, new_counts = Counter(old), Counter(new)
    places = {line: at for at, line in enumerate(old) if old_counts[line] == new_counts[line] == 1}
    # This finds a longest rising run. `ends[n]` is the lowest place at which one of n + 1 lines ends.
    ends: list[int] = []
    links: dict[int, tuple[int, int]] = {}
    for new_at, line in enumerate(new):
        if (at := places.get(line)) is not None:
            length = bisect_left(ends, at)
            links[at] = new_at, ends[length - 1] if length else -1
            ends[length : length + 1] = [at]
    ties, at = [], ends[-1] if ends else -1
    while at >= 0:
        ties.append((at, links[at][0]))
        at = links[at][1]
    return ties[::-1]


def _same_at_start(one: list[str], other: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line.rstrip("\r\n")
        if not line.endswith(("\r", "\n")):
            yield "\\ No newline at end of file"
