"""Changing a text as a model asks. A model sees every line end as a line feed, and the text keeps its own."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_CONTEXT = 3
_MOST_COMPARED = 4000
"""Comparing lines can take quadratic time, so a longer stretch of changes is shown as replaced whole."""


def _as_read(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def with_line_ends_of(original: str, text: str) -> str:
    """The text with the line end that `original` has most of. If that has only line feeds, it is as given."""
    end = _line_end(original)
    return text if end == "\n" else _as_read(text).replace("\n", end)


def _line_end(text: str) -> str:
    pairs = text.count("\r\n")
    counts = {"\n": text.count("\n") - pairs, "\r\n": pairs, "\r": text.count("\r") - pairs}
    return max(counts, key=counts.__getitem__)


def replace_text(text: str, old: str, new: str, *, everywhere: bool = False, limit: int = 10_000_000) -> str:
    """The text with `old` replaced. A ValueError tells a model if that is missing or ambiguous."""
    if not old:
        raise ValueError("The old text is empty. Give the text to replace, or write the whole file.")
    read, old, new = _as_read(text), _as_read(old), _as_read(new).replace("\n", _line_end(text))
    first = read.find(old)
    if first < 0:
        is_near = " ".join(old.split()) in " ".join(read.split())
        hint = "It is there with other spaces or line breaks. " if is_near else ""
        raise ValueError(f"The old text is missing from the file. {hint}Read the file, and copy it exactly.")
    if not everywhere and (second := read.find(old, first + 1)) >= 0:
        lines = " and ".join(str(read.count("\n", 0, place) + 1) for place in (first, second))
        raise ValueError(
            f"The old text is ambiguous: it occurs {max(read.count(old), 2)} times, first on lines {lines}. "
            "Give more of the text around it, or replace all."
        )
    if len(text) + read.count(old) * (len(new) - len(old)) > limit:
        raise ValueError(f"That would take the file past the limit of {limit:,} characters.")
    # Each pair of a carriage return and a line feed is one character as read, and two in the text.
    pairs = [found.start() - before for before, found in enumerate(re.finditer("\r\n", text))]
    kept, start = [], 0
    for found in re.finditer(re.escape(old), read):
        kept.append(text[start : found.start() + bisect_left(pairs, found.start())])
        start = found.end() + bisect_left(pairs, found.end())
    return new.join([*kept, text[start:]])


def diff_texts(name: str, before: str | None, after: str | None) -> str:
    """A unified diff with nothing left out. None stands for a file that does not exist."""
    old, new = _LINE.findall(before or ""), _LINE.findall(after or "")
    names = "/dev/null" if before is None else f"a/{name}", "/dev/null" if after is None else f"b/{name}"
    return "\n".join([f"--- {names[0]}", f"+++ {names[1]}", *_hunks(old, new)])


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    head = _same_at_start(old, new)
    tail = _same_at_start(old[head:][::-1], new[head:][::-1])
    skipped, cut = max(head - _CONTEXT, 0), max(tail - _CONTEXT, 0)
    old, new = old[skipped : len(old) - cut], new[skipped : len(new) - cut]
    groups: list[list[tuple[str, int, int, int, int]]] = [[("replace", 0, len(old), 0, len(new))]]
    if min(len(old), len(new)) <= _MOST_COMPARED:
        groups = [list(group) for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT)]
    for group in groups:
        first, last = group[0], group[-1]
        yield f"@@ -{_span(skipped, first[1], last[2])} +{_span(skipped, first[3], last[4])} @@"
        for kind, start, end, new_start, new_end in group:
            yield from _marked(" " if kind == "equal" else "-", old[start:end])
            yield from _marked("+", [] if kind == "equal" else new[new_start:new_end])


def _same_at_start(one: list[str], other: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def _span(skipped: int, start: int, end: int) -> str:
    return f"{skipped + start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line.rstrip("\r\n")
        if not line.endswith(("\r", "\n")):
            yield "\\ No newline at end of file"
