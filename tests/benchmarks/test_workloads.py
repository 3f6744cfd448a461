import asyncio
from contextlib import closing

import pytest

from benchmarks import crowd, page, programs, startup, timing
from benchmarks.figures import faster, middle
from benchmarks.libraries import LANGGRAPH, TREADLE
from benchmarks.workloads import WORKLOADS


@pytest.fixture
def plan(tmp_path):
    return timing.Plan((TREADLE, LANGGRAPH), tmp_path, rounds=1, round_seconds=0)


def outcomes(trials):
    with closing(trials):
        return [programs.outcome(next(trials)()) for _ in range(2)]


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_gives_the_same_result_everywhere(name, plan):
    workload = WORKLOADS[name]
    ours, theirs = (outcomes(workload.program(lib, 4, plan.folder())) for lib in plan.libraries)
    assert ours == theirs
    expected = {
        "step": {"count": 4},
        "task": {"results": [0, 1, 4, 9]},
        "subgraph": {"results": [9, 10, 11, 12]},
        "round trip": {"messages": 10},
        "message held": {"messages": 6},
    }
    assert all(result.items() >= expected[workload.unit].items() for result in ours)
    if workload.rival:
        if workload.rival.name == "Burr":
            pytest.importorskip("burr")
        assert outcomes(workload.rival.program(4, plan.folder())) == ours


def test_the_first_turn_and_the_crowd_agree(plan):
    def results(lib):
        first = startup.first_turn(lib, 2, startup.write_thread(lib, 2, plan.folder()))
        together = asyncio.run(crowd.crowd(lib, crowd.new_file(plan), 3, delay=0))
        return [first["outcome"], *together["outcome"]]

    ours = results(TREADLE)
    assert ours == results(LANGGRAPH)
    assert [result["messages"] for result in ours] == [4] * 4


def test_different_results_stop_the_run():
    with pytest.raises(timing.Disagreement, match="Treadle gave 2, but Burr gave 3"):
        timing.check_agreement({"Treadle": [1, 2, 9], "LangGraph": [1, 2], "Burr": [1, 3]})


def test_a_target_is_judged_by_the_median_run():
    runs = [[faster("speed", "A step", {"Treadle": ours, "LangGraph": 10}, 5)] for ours in (1, 4, 2, 5, 3)]
    [row] = middle(runs)
    assert (row.cells["Treadle"], row.met) == ("3.00 s", False)


def test_a_miss_is_written_between_its_markers():
    rows = [faster("speed", f"Took {ours}", {"Treadle": ours, "LangGraph": 10}, 5) for ours in (2, 3)]
    old = "Before\n<!-- shortfalls -->\nStale\n<!-- /shortfalls -->\nAfter"
    new = page.with_parts(old, {"shortfalls": page.shortfalls(rows, {})})
    assert [word for word in ("Before", "Stale", "Took 2", "Took 3", "After") if word in new] == [
        "Before",
        "Took 3",
        "After",
    ]
    with pytest.raises(ValueError, match="<!-- speed -->"):
        page.with_parts(old, {"speed": ""})
