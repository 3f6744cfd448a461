"""Run the same programs on Treadle and on LangGraph, check that they agree, and print the figures."""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import tables
from benchmarks.libraries import LANGGRAPH, TREADLE
from benchmarks.timing import Plan
from benchmarks.workloads import WORKLOADS

MEASURES = {
    **{name: workload.measure for name, workload in WORKLOADS.items()},
    **{f"{name}-x10": workload.measure_growth for name, workload in WORKLOADS.items()},
}
GROUPS = {"table": [*WORKLOADS], "x10": [f"{name}-x10" for name in WORKLOADS]}
PROFILES = {
    **{name: workload.profile for name, workload in WORKLOADS.items()},
    **{f"{name}-x10": partial(workload.profile, scale=10) for name, workload in WORKLOADS.items()},
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, *MEASURES], metavar="NAME", help="%(choices)s")
    parser.add_argument("--treadle-only", action="store_true", help="leave the other libraries out")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--profile", choices=PROFILES, metavar="NAME", help="profile Treadle on: %(choices)s")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="treadle-benchmarks-") as scratch:
        plan = Plan((TREADLE,) if options.treadle_only else (TREADLE, LANGGRAPH), Path(scratch))
        if options.quick:
            plan = replace(plan, rounds=3, round_seconds=0.05, quick=True)
        if options.profile:
            PROFILES[options.profile](plan)
            return
        rows = []
        for name in [name for chosen in options.only or MEASURES for name in GROUPS.get(chosen, [chosen])]:
            print(f"Measuring {name}", file=sys.stderr)
            rows += MEASURES[name](plan)
    print(*tables(rows).values(), sep="\n\n")


if __name__ == "__main__":
    main()
