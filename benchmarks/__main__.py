"""Run the same programs on Treadle and on LangGraph, check that they agree, and print the figures."""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import crowd, page, sdks, startup, writes
from benchmarks.figures import middle, tables
from benchmarks.libraries import LANGGRAPH, TREADLE
from benchmarks.timing import Plan
from benchmarks.workloads import WORKLOADS


class Benchmark(NamedTuple):
    group: str
    measure: Callable
    profile: Callable | None = None


BENCHMARKS = {
    **{name: Benchmark("table", work.measure, work.profile) for name, work in WORKLOADS.items()},
    "import": Benchmark("table", startup.measure_import),
    **{
        f"{name}-x10": Benchmark("x10", work.measure_growth, partial(work.profile, scale=10))
        for name, work in WORKLOADS.items()
    },
    "writes": Benchmark("x10", writes.measure),
    "cold": Benchmark("startup", startup.measure_cold, startup.profile_cold),
    "help": Benchmark("startup", startup.measure_help),
    "sdk-turn": Benchmark("sdks", sdks.measure_turns, sdks.profile_turns),
    "sdk-token": Benchmark("sdks", sdks.measure_tokens, sdks.profile_tokens),
    "crowd-sqlite": Benchmark("crowd", crowd.measure_sqlite, crowd.profile_sqlite),
    "crowd-postgres": Benchmark("crowd", crowd.measure_postgres, crowd.profile_postgres),
}


def parse_options():
    names = [*dict.fromkeys(benchmark.group for benchmark in BENCHMARKS.values()), *BENCHMARKS]
    profiled = [name for name, benchmark in BENCHMARKS.items() if benchmark.profile]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help="any of: %(choices)s")
    parser.add_argument("--treadle-only", action="store_true", help="leave LangGraph and Burr out")
    parser.add_argument("--quick", action="store_true", help="one run, of fewer and shorter rounds")
    parser.add_argument("--profile", choices=profiled, metavar="NAME", help="profile Treadle on: %(choices)s")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its chart")
    options = parser.parse_args()
    if options.write and (options.only or options.treadle_only or options.profile):
        parser.error("--write needs every figure: leave out --only, --treadle-only and --profile")
    return options


def measure(plan, only):
    """Each chosen benchmark's rows, by name. Runs of one are kept apart, as a machine's pace drifts."""
    chosen = [name for name, each in BENCHMARKS.items() if not only or name in only or each.group in only]
    repeated = [name for name in chosen if BENCHMARKS[name].group == "table" or name == "cold"]
    runs = {name: [] for name in chosen}
    for name in chosen + repeated * (plan.runs - 1):
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        start = time.monotonic()
        runs[name].append(list(BENCHMARKS[name].measure(plan)))
        print(f"measured in {time.monotonic() - start:.0f} s", file=sys.stderr)
    return {name: middle(each) for name, each in runs.items()}


def profile_misses(plan, results):
    missed = [name for name, rows in results.items() if any(row.met is False for row in rows)]
    return {name: profile(plan) for name in missed if (profile := BENCHMARKS[name].profile)}


def main():
    options = parse_options()
    with TemporaryDirectory(prefix="treadle-benchmarks-") as scratch:
        plan = Plan((TREADLE,) if options.treadle_only else (TREADLE, LANGGRAPH), Path(scratch))
        if options.quick:
            plan = replace(plan, runs=1, rounds=3, round_seconds=0.05, quick=True)
        if options.profile:
            stats = BENCHMARKS[options.profile].profile(plan)
            stats.sort_stats("tottime").print_stats(30).sort_stats("cumtime").print_stats(30)
            return
        results = measure(plan, options.only)
        rows = [row for rows in results.values() for row in rows]
        print(*tables(rows).values(), sep="\n\n", flush=True)
        if options.write:
            page.write(rows, profile_misses(plan, results), plan)


if __name__ == "__main__":
    main()
