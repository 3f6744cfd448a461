"""The scenarios of docs/reliability.md at a small size. Each asserts its own outcome."""

from benchmarks.reliability import crashes, growth, guards, long_task, mishaps, outages, rivals
from tests.support.backends import private_postgres

SHORT_LEASE = 0.5


def test_random_kills(db, tmp_path):
    crashes.random_kills(db, tmp_path, 4, SHORT_LEASE)


def test_a_long_task_that_is_killed_ends_with_the_same_files(db, tmp_path):
    long_task.killed_again_and_again(db, tmp_path, 20, 2, SHORT_LEASE, ["thread", "approved folder"])


def test_a_failure_at_every_append(db, tmp_path):
    crashes.failing_appends(db, tmp_path, ["refusal"])


def test_processes_share_one_thread(db):
    rivals.one_thread(db, processes=4, turns=8)


def test_simultaneous_answers_act_once(db, tmp_path):
    rivals.one_approval(db, tmp_path, processes=4, rounds=2)


def test_a_kill_lifts_neither_an_approval_nor_a_budget(db, tmp_path):
    guards.killed_after_approval(db, tmp_path, 2, SHORT_LEASE)
    guards.killed_on_a_budget(db, tmp_path, SHORT_LEASE)


def test_a_frozen_holder_cannot_write(db):
    rivals.frozen_holder(db, SHORT_LEASE)


def test_copying_sqlites_files_loses_nothing(tmp_path):
    mishaps.copied_files(str(tmp_path / "copied.db"), tmp_path, rounds=3)
    mishaps.opened_files(str(tmp_path / "opened.db"), processes=3, turns=30)


def test_a_step_of_the_clock_evicts_nobody(db):
    mishaps.clock_steps(db, [-60, 3600])


def test_a_pool_of_processes_leaves_its_parents_thread_alone(db):
    mishaps.pools(db, rounds=1)


def test_a_child_forked_during_a_turn_takes_the_next(db):
    mishaps.forks(db, rounds=2)


def test_an_abandoned_stream_frees_its_thread(db):
    mishaps.abandoned_streams(db, rounds=1)


def test_ctrl_c_leaves_no_thread_held(db):
    mishaps.interrupts(db, rounds=3)


def test_a_restored_backup_is_believed_over_a_cache(db):
    mishaps.restored_backups(db, rounds=1)


def test_pruning_keeps_a_cut_off_turns_key(db):
    mishaps.pruned_resends(db, rounds=2)


def test_a_full_disk_under_sqlite(tmp_path):
    assert "full.db" in outages.full_disk(str(tmp_path / "full.db"))


def test_postgres_crashes_fails_over_and_then_runs_out_of_room():
    with private_postgres() as server:
        outages.restarts(server.create_database(), server, [(True, 0)])
        outages.failover(server.create_database(), server, turns=2)
        assert "could not extend file" in outages.full_disk(server.create_database(), server)


def test_storage_is_linear(tmp_path):
    assert growth.storage_ratio(str(tmp_path / "plain.db"), 200, nested=False) <= 4
    short, long = (growth.storage_ratio(str(tmp_path / f"{n}.db"), n, nested=True) for n in (30, 90))
    assert long <= 1.05 * short


def test_memory_levels_off(db):
    growth.many_threads(db, 256, cached=16)
