"""Changing a text as a model asks. A model sees every line end as a line feed, and the text keeps its own."""

import re
from bisect import bisect_left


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
