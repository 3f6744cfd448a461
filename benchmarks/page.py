"""Rewrites the generated parts of docs/performance.md, and its chart."""

import os
import platform
import re
import sqlite3
import subprocess
from importlib.metadata import version
from pathlib import Path

from benchmarks.figures import number, tables
from benchmarks.timing import ROOT

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/images/performance.png"
SECTIONS = {"growth": "At ten times the size: ", "sdks": "CPU time: ", "crowd": "Many conversations, "}
PACKAGES = (
    "treadle",
    "langgraph",
    "langchain",
    "langgraph-checkpoint-sqlite",
    "langgraph-checkpoint-postgres",
    "apache-burr",
    "openai",
    "anthropic",
)


def write(rows, profiles, plan):
    """`profiles` holds a profile for each benchmark that missed a target."""
    parts = {**tables(rows), "setup": setup(plan), "shortfalls": shortfalls(rows, profiles)}
    PAGE.write_text(with_parts(PAGE.read_text(encoding="utf-8"), parts), encoding="utf-8")
    draw([row.bar for row in rows if row.bar])


def with_parts(page, parts):
    for name, text in parts.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, opened, rest = page.partition(opening)
        _, closed, after = rest.partition(closing)
        if not (opened and closed):
            raise ValueError(f"{PAGE.name} needs the markers {opening} and {closing}.")
        page = f"{before}{opening}\n{text}\n{closing}{after}"
    return page


def setup(plan):
    from tests.support.postgres import find_binaries

    models = re.findall(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = models[0] if models else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    postgres = subprocess.check_output([find_binaries() / "postgres", "--version"], text=True).split()[2]
    return "\n".join(
        [
            f"- Hardware: {len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, Linux.",
            f"- Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, PostgreSQL {postgres}.",
            f"- Packages: {', '.join(f'{name} {version(name)}' for name in PACKAGES)}.",
            f"- Runs: {plan.runs}, each of {plan.rounds} rounds of at least {plan.round_seconds} s a side"
            + (" (`--quick`)." if plan.quick else "."),
        ]
    )


def shortfalls(rows, profiles):
    def titles(chosen):
        return [f"- {SECTIONS.get(row.table, '')}{next(iter(row.cells.values()))}" for row in chosen] or [
            "- None."
        ]

    lines = ["Targets missed:", "", *titles(row for row in rows if row.met is False), ""]
    lines += ["Figures that are worse than the other side's:", "", *titles(row for row in rows if row.behind)]
    if profiles:
        lines += ["", "| `--profile` | Largest shares of the calling thread's time |", "|---|---|"]
        lines += [f"| `{name}` | {hot_spots(stats)} |" for name, stats in profiles.items()]
    return "\n".join(lines)


def hot_spots(stats):
    def name(file, line, function):
        method = re.fullmatch(r"<method '(\w+)' of '([\w.]+)' objects>", function)
        return f"{method[2]}.{method[1]}" if method else function if file == "~" else f"{file}:{function}"

    own_times = sorted(((figures[2], place) for place, figures in stats.stats.items()), reverse=True)
    return ", ".join(f"`{name(*place)}` {seconds / stats.total_tt:.0%}" for seconds, place in own_times[:5])


def draw(bars):
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    met, missed, ink = "#7cc4d0", "#f0b860", "#222222"
    labels, ratios, targets = zip(*bars, strict=True)
    figure = Figure(figsize=(8.5, 1.4 + 0.4 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colors = [met if ratio >= target else missed for _, ratio, target in bars]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, height=0.6, color=colors)
    mark = {"marker": "|", "markersize": 20, "markeredgewidth": 2, "color": ink, "linestyle": ""}
    axes.plot(targets, labels, **mark)
    for label, ratio, _ in bars:
        shown = f"{number(ratio)}\N{MULTIPLICATION SIGN}"
        axes.annotate(shown, (1, label), (6, 0), textcoords="offset points", va="center", fontweight="bold")
    axes.set(xscale="log", xlim=(min(1, *ratios), 1.3 * max(*ratios, *targets)))
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200, 500) if tick < axes.get_xlim()[1]]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlabel("LangGraph's time divided by Treadle's (log scale)")
    axes.set_title("Times faster than LangGraph", loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color=met), Patch(color=missed), Line2D([], [], **{**mark, "markersize": 12})]
    axes.legend(keys, ["Target met", "Target missed", "Target"], loc="upper right", frameon=False)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=130)
