"""Keeping what a tool returns small enough for a model."""

from collections.abc import Iterable
from itertools import islice

MAX_OUTPUT = 12_000


def cut_text(text: str, limit: int) -> str:
    """The first `limit` characters, and how many more there are."""
    return text if len(text) <= limit else f"{text[:limit]}… [{len(text) - limit} more characters]"


def cap_lines(lines: Iterable[str], most: int, advice: str) -> str:
    """At most `most` lines and about 12,000 characters, and the advice if there were more."""
    kept: list[str] = []
    room = MAX_OUTPUT
    for line in lines:
        if len(kept) == most or (kept and len(line) > room):
            kept.append(f"[There is more. {advice}]")
            break
        kept.append(cut_text(line, room))
        room -= len(line) + 1
    return "\n".join(kept)


def split_lines(text: str) -> list[str]:
    """The lines as an editor numbers them. `str.splitlines` would also break at form feeds and the like."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\n").split("\n") if text else []


def read_page(text: str, start_line: int = 1, start_column: int = 1, *, size: int = MAX_OUTPUT) -> str:
    """About `size` characters of the text from the given place, ending with where to go on from.

    Lines and columns count from 1. A page ends between lines, unless one line alone is longer than a page.
    """
    lines = split_lines(text)
    start, skipped = max(start_line, 1), max(start_column, 1) - 1
    if start > len(lines):
        return f"The file has only {len(lines)} lines." if lines else "The file is empty."
    first = lines[start - 1][skipped:]
    if skipped and not first:
        return f"Line {start} has only {len(lines[start - 1])} characters."
    if len(first) > size:
        onward = f"[Go on with start_line={start}, start_column={skipped + size + 1}.]"
        return f"{first[:size]}\n{onward} [{len(first) - size} more characters]"
    kept, room = [first], size - len(first) - 1
    for number, line in enumerate(islice(lines, start, None), start + 1):
        if len(line) > room:
            kept.append(f"[The file has {len(lines)} lines. Go on with start_line={number}.]")
            break
        kept.append(line)
        room -= len(line) + 1
    return "\n".join(kept)
