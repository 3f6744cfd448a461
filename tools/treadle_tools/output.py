"""Keeping what a tool returns small enough for a model."""

from collections.abc import Iterable

MAX_OUTPUT = 12_000


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… [{len(text) - limit} more characters]"


def capped(lines: Iterable[str], most: int, advice: str) -> str:
    """At most `most` lines and MAX_OUTPUT characters, and the advice if there were more."""
    kept: list[str] = []
    room = MAX_OUTPUT
    for line in lines:
        if len(kept) == most or (kept and len(line) > room):
            kept.append(f"[There is more. {advice}]")
            break
        kept.append(cut(line, room))
        room -= len(line) + 1
    return "\n".join(kept)
