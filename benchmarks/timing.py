"""Interleaved rounds, medians, agreement of results, and profiles."""

import cProfile
import gc
import json
import math
import os
import pstats
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from benchmarks.libraries import Library

ROOT = Path(__file__).parent.parent


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Plan:
    libraries: tuple[Library, ...]
    scratch: Path
    runs: int = 5
    """Of each benchmark that has a target against LangGraph's time."""
    rounds: int = 5
    round_seconds: float = 0.2
    quick: bool = False

    def folder(self):
        return Path(mkdtemp(dir=self.scratch))


def check_agreement(results):
    """`results` holds each side's list of outcomes. A faster side may have run more trials."""
    (first, expected), *others = results.items()
    for name, outcomes in others:
        for one, other in zip(expected, outcomes, strict=False):
            if one != other:
                raise Disagreement(f"{first} gave {one!r:.200}, but {name} gave {other!r:.200}.")


def race(sides, plan, outcome=None, clock=time.perf_counter):
    """The median seconds that a trial takes on each side. With `outcome`, their results must agree."""
    results = {name: [] for name in sides}
    rounds = {name: [] for name in sides}

    def trial(name):
        run = next(sides[name])
        start = clock()
        result = run()
        elapsed = clock() - start
        if outcome:
            results[name].append(outcome(result))
        return elapsed

    with ExitStack() as stack:
        for name, trials in sides.items():
            stack.enter_context(closing(trials))
            trial(name)
        # The collector stays on, but neither side pays for walking the other's modules.
        gc.collect()
        gc.freeze()
        stack.callback(gc.unfreeze)
        for number in range(plan.rounds):
            for name in reversed(sides) if number % 2 else sides:
                gc.collect()
                deadline = time.perf_counter() + plan.round_seconds
                times = [trial(name)]
                while time.perf_counter() < deadline:
                    times.append(trial(name))
                rounds[name].append(median(times))
    check_agreement(results)
    return {name: median(times) for name, times in rounds.items()}


def python(*arguments):
    """What a new Python process prints."""
    command = [sys.executable, *map(str, arguments)]
    # An installed package has its bytecode, so a checkout must be allowed to keep its own.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def child(module, *arguments):
    """The figures that a module of this package measures in a process of its own."""
    return json.loads(python("-m", module, *arguments))


def profile(trials, seconds=1.5):
    """A profile of the calling thread over several trials, after a warm-up."""
    profiler = cProfile.Profile()
    with closing(trials):
        next(trials)()
        deadline = time.perf_counter() + seconds
        profiler.runcall(next(trials))
        while time.perf_counter() < deadline:
            profiler.runcall(next(trials))
    return pstats.Stats(profiler).strip_dirs()


def in_processes(plan, measure, rounds, seconds=math.inf):
    """Each library's median figures, over interleaved calls of `measure(lib)` whose outcomes must agree.

    A library that has used up its `seconds` sits out the remaining rounds.
    """
    runs = {lib.name: [] for lib in plan.libraries}
    spent = dict.fromkeys(runs, 0.0)
    for _ in range(rounds):
        for lib in plan.libraries:
            if spent[lib.name] < seconds:
                start = time.perf_counter()
                runs[lib.name].append(measure(lib))
                spent[lib.name] += time.perf_counter() - start
    check_agreement({name: [run.pop("outcome", None) for run in runs[name]] for name in runs})
    return {name: {key: median(run[key] for run in runs[name]) for key in runs[name][0]} for name in runs}


def column(figures, key):
    return {name: values[key] for name, values in figures.items()}


def process_counter(file, name):
    """A number that Linux keeps about this process."""
    return int(re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[1])
