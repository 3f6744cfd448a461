"""Measured figures, and their tables in Markdown."""

from dataclasses import dataclass

ABSENT = "-"


@dataclass(frozen=True)
class Row:
    table: str
    cells: dict[str, str]
    """The text under each heading."""
    met: bool | None = None
    """None where there is no target, or nothing to compare with."""
    bar: tuple[str, float, float] | None = None
    """For the chart: a label, how many times faster Treadle is, and the target."""
    behind: bool = False
    """Whether Treadle does worse than what it is compared with."""
    ratio: float = 0.0
    """How many times faster Treadle is, where that is what the row says."""

    def shown(self):
        return {**self.cells, "Result": {True: "met", False: "**missed**", None: ABSENT}[self.met]}


def duration(seconds):
    if seconds is None:
        return ABSENT
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{number(seconds * scale)} {unit}"


def number(value):
    if value is None:
        return ABSENT
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def size(count):
    if count is None:
        return ABSENT
    return f"{number(count / 1e6)} MB" if count >= 1e6 else f"{number(count / 1e3)} kB"


def faster(table, title, seconds, target=None, *, rival="LangGraph", label=None):
    """A row that sets Treadle's time against a rival's. With a `label`, it is also a bar in the chart."""
    ours, theirs = seconds["Treadle"], seconds.get(rival)
    ratio = theirs and theirs / ours
    cells = {
        "Workload": title,
        "Treadle": duration(ours),
        "LangGraph": duration(theirs) + ("" if rival == "LangGraph" else f" ({rival})"),
        "Times faster": number(ratio),
        "Target": str(target or ABSENT),
    }
    if not (ratio and target):
        return Row(table, cells, behind=bool(ratio and ratio < 1), ratio=ratio or 0.0)
    return Row(table, cells, ratio >= target, label and (label, ratio, target), ratio < 1, ratio)


def middle(runs):
    """Of several runs of one benchmark, each row as it was in the run that gave its median ratio."""
    return [sorted(rows, key=lambda row: row.ratio)[len(rows) // 2] for rows in zip(*runs, strict=True)]


def tables(rows):
    """Each table's Markdown, by name."""
    grouped = {}
    for row in rows:
        grouped.setdefault(row.table, []).append(row.shown())
    return {name: markdown(lines) for name, lines in grouped.items()}


def markdown(lines):
    widths = {heading: max(len(heading), *(len(line[heading]) for line in lines)) for heading in lines[0]}
    head = [{heading: heading for heading in widths}, {heading: "-" * widths[heading] for heading in widths}]
    return "\n".join(
        "| " + " | ".join(line[heading].ljust(width) for heading, width in widths.items()) + " |"
        for line in head + lines
    )
