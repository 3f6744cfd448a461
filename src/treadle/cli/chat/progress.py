"""A plan and a diff, in colour."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text

from treadle.cli.text import one_line, safe

_STEPS = {"done": ("✓", "dim"), "in_progress": ("▸", "bold cyan"), "pending": ("○", "")}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan", "\\": "dim"}


def plan_text(holder: Any) -> Text | None:
    """The plan in a state or an artifact. Another graph's key of that name may hold anything else."""
    steps = holder.get("plan") if isinstance(holder, Mapping) else None
    if not (isinstance(steps, list) and steps and all(map(_is_step, steps))):
        return None
    done = sum(step["status"] == "done" for step in steps)
    text = Text.assemble(("● ", "green"), f"Plan, {done} of {len(steps)} done")
    for step in steps:
        mark, style = _STEPS[step["status"]]
        text.append(f"\n  {mark} {one_line(step['text'])}", style)
    return text


def _is_step(step: Any) -> bool:
    return isinstance(step, Mapping) and "text" in step and str(step.get("status")) in _STEPS


def diff_text(diff: str) -> Text:
    lines = safe(diff).split("\n")
    return Text("\n").join(
        Text(line, "bold" if number < 2 else _DIFF_STYLES.get(line[:1], ""))
        for number, line in enumerate(lines)
    )
