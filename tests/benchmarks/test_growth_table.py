from dataclasses import replace

import pytest

from benchmarks import growth, page


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """Each would walk all that the suite has loaded."""
    monkeypatch.setattr(growth.gc, "collect", lambda: 0)


@pytest.mark.parametrize("name", growth.WORKLOADS)
def test_each_workload_gives_its_figures(name):
    workload = growth.WORKLOADS[name]
    figures = growth.trial(workload, 2, is_traced=False) | growth.trial(workload, 2, is_traced=True)
    assert all(figures[figure] > 0 for figure in workload.grows + workload.stays)


def test_a_cost_that_outgrows_its_job_is_named_and_fails_the_run(tmp_path, monkeypatch):
    def squares(count, saver, folder):
        return lambda: bytes(10_000 * count**2) and None

    copy = tmp_path / "performance.md"
    copy.write_bytes(page.PAGE.read_bytes())
    monkeypatch.setattr(page, "PAGE", copy)
    workloads = {
        "squares": growth.Workload("Squaring {}", squares, 2, grows=(growth.MEMORY,)),
        "dicts": replace(growth.WORKLOADS["dicts"], size=3, grows=(growth.STORED,)),
    }
    monkeypatch.setattr(growth, "WORKLOADS", workloads)
    assert growth.main(["dicts"]) == 0
    assert growth.main(["--write"]) == 1
    assert "faster than their job:\n\n- Squaring 2: Peak memory\n<!-- /costs -->" in copy.read_text("utf-8")


def test_a_rewritten_collection_is_timed_on_both_libraries(monkeypatch):
    monkeypatch.setattr(growth, "ROUNDS", 1)
    rows = [*growth.race(replace(growth.WORKLOADS["merged"], size=1))]
    assert rows[1].cells["Workload"] == "Returning `{**items, key: new}` at each of 10 steps, on SQLite"
    assert len(rows) == 4 and all(row.ratio > 0 for row in rows)
