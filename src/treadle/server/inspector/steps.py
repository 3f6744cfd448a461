"""The words and figures of the timeline's rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from treadle.graph import START
from treadle.messages import AIMessage
from treadle.server.inspector.markdown import unmarked
from treadle.server.inspector.values import clipped, one_line
from treadle.server.service.conversation import messages_in

_SOURCES = {"update": "Edit", "fork": "Fork", "steer": "Steer"}


def worded(row: dict[str, Any]) -> dict[str, Any]:
    counts = Counter("Input" if task["node"] == START else task["node"] for task in row["ran"])
    names = [
        f"{name} \N{MULTIPLICATION SIGN}{count}" if count > 1 else name for name, count in counts.items()
    ]
    return row | {
        "title": _SOURCES.get(row["source"], ", ".join(names or row["follows"])),
        "gist": _gist([task["update"] for task in row["ran"] if task["update"] is not None]),
        "spent": " · ".join(spent(row["usage"])),
        "time": _duration(row["duration_ms"]),
        "pending": [task | {"spent": " · ".join(spent(task["usage"]))} for task in row["pending"]],
    }


def totals(steps: int, usage: Mapping[str, Any] | None) -> str:
    return " · ".join([f"{steps} step{'s' * (steps != 1)}", *spent(usage)]) if steps else ""


def spent(usage: Mapping[str, Any] | None) -> list[str]:
    """The tokens, and their cost if every model's price is known."""
    if usage is None:
        return []
    tokens, cost = f"{usage['input_tokens'] + usage['output_tokens']:,} tok", usage["cost_usd"]
    if cost is None:
        return [tokens]
    return [tokens, "<$0.0001" if 0 < cost < 0.0001 else f"${cost:.{4 if 0 < cost < 1 else 2}f}"]


def _gist(updates: list[Any]) -> str:
    for message in reversed(messages_in(updates)):
        calls = message.tool_calls if isinstance(message, AIMessage) else ()
        text = unmarked(message.text) if isinstance(message, AIMessage) else clipped(message.text)
        if said := text or " ".join(f"{call.name}()" for call in calls):
            return said
    return clipped(", ".join(filter(None, map(one_line, updates))))


def _duration(ms: float | None) -> str:
    if ms is None:
        return ""
    if ms < 1000:
        return "<1 ms" if ms < 1 else f"{ms:.0f} ms"
    if ms < 60_000:
        return f"{ms / 1000:.1f} s"
    return f"{ms / 60_000:.0f} min" if ms < 3_600_000 else f"{ms / 3_600_000:.1f} h"
