"""A lease is judged by whether it is still renewed, whatever the clock does."""

import pytest

from tests.storage.savers.test_processes import connect, eventually
from treadle.storage.savers import Record, claims
from treadle.storage.savers.claims import Claim, Watch, new_holder_name
from treadle.storage.sql.database import is_postgres


def step_clock(saver, db, seconds):
    """To the leases, a clock that steps one way is the same as their moving the other."""
    amount = f"interval '{seconds} seconds'" if is_postgres(db) else f"({seconds})"
    saver._db.execute(f"UPDATE treadle_threads SET expires_at = expires_at - {amount}")


@pytest.mark.parametrize("seconds", [60, -3600])
def test_a_live_holder_keeps_its_thread(db, seconds):
    with connect(db) as holder, connect(db, lease_seconds=0.01) as rival:
        lease = holder.acquire("t")
        assert rival.acquire("t") is None
        step_clock(rival, db, seconds)
        assert rival.acquire("t") is None
        holder.release(lease, "idle", [Record(1, "", b"")])
        assert rival.acquire("t").head == 1


@pytest.mark.parametrize("seconds", [60, -3600])
def test_a_silent_holder_loses_its_thread(db, seconds):
    with connect(db, lease_seconds=0.1) as holder, connect(db) as rival:
        holder._renew = lambda thread_ids: None
        holder.acquire("t")
        step_clock(rival, db, seconds)
        # When the lease is overdue, even a caller that asks only once gets it.
        assert rival.acquire("t") if seconds > 0 else eventually(lambda: rival.acquire("t"))


@pytest.mark.parametrize(
    "holder",
    [new_holder_name(4), new_holder_name(float("inf")), "0123456789abcdef"],
    ids=["renewed", "slow", "released"],
)
def test_time_in_which_nobody_could_renew_counts_for_little(monkeypatch, holder):
    now, claim = 0, Claim(holder, 1.0, is_overdue=True)
    monkeypatch.setattr(claims, "monotonic", lambda: now)
    watch = Watch(claim)
    now += 8 * 3600
    assert not watch.has_lapsed(claim)
    verdicts = []
    for _ in range(8):
        now += 0.125
        verdicts.append(watch.has_lapsed(claim))
    assert verdicts == [False] * 5 + [True] * 3
