"""Finding a phrase as a reader would see it, whatever the letter case, spacing and typography."""

import re
import time
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from treadle.files.paging import cap_lines, cut_text, split_lines

MAX_MATCHES = 50
SEARCH_SECONDS = 10

# Word processors put these in place of what was typed, or between letters where nobody sees them.
_AS_TYPED = {
    **dict.fromkeys("\u2018\u2019\u201a\u02bc", "'"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u2010\u2012\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff", ""),
}
_TYPOGRAPHY = re.compile(f"[{''.join(_AS_TYPED)}]")


def search_texts(phrase: str, files: Iterable[tuple[str, str]]) -> str:
    """The names and the numbered lines that contain the phrase, among pairs of a name and its text.

    The pairs are taken one at a time, until there are 50 matches or 10 seconds have passed.
    """
    if not (wanted := _folded(phrase)):
        raise ValueError("Give some text to search for.")
    found = cap_lines(_matches(wanted, files), MAX_MATCHES, "Search for something narrower.")
    return found or f"Nothing contains {phrase!r}."


def _folded(text: str) -> str:
    if not text.isascii():
        text = _TYPOGRAPHY.sub(lambda found: _AS_TYPED[found[0]], unicodedata.normalize("NFKC", text))
    return " ".join(text.casefold().split())


def _matches(wanted: str, files: Iterable[tuple[str, str]]) -> Iterator[str]:
    deadline = time.monotonic() + SEARCH_SECONDS
    for name, text in files:
        if time.monotonic() > deadline:
            yield f"[The search stopped after {SEARCH_SECONDS} seconds. Search a smaller folder.]"
            return
        if wanted in _folded(name):
            yield name
        yield from (f"{name}:{number}: {shown}" for number, shown in _matching_lines(wanted, text))


def _matching_lines(wanted: str, text: str) -> Iterator[tuple[int, str]]:
    """The lines on which the phrase begins. It may run on to the next, as it does in wrapped text."""
    if wanted not in _folded(text):
        return
    lines = split_lines(text)
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        own = _folded(line)
        at = f"{own} {_folded(following)}".find(wanted)
        if 0 <= at < len(own):
            is_wrapped = at + len(wanted) > len(own)
            yield number, _excerpt(f"{line.rstrip()} {following.lstrip()}" if is_wrapped else line, at)


def _excerpt(line: str, at: int) -> str:
    """The part of a line around the place `at`, which counts the characters of the folded line."""
    if len(line) <= 300 or at < 100:
        return cut_text(" ".join(line.split()) if len(line) > 300 else line.strip(), 300)
    start = bisect_right(range(len(line)), at - 100, key=lambda end: len(_folded(line[:end])))
    return cut_text(f"…{line[start:]}", 300)
