"""Tests that every saver must pass. To run them on yours with pytest:

class TestMySaver(SaverConformance):
    @pytest.fixture
    def saver(self):
        with MySaver(...) as empty:
            yield empty
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from time import sleep

import pytest

from treadle.errors import StorageError, ThreadBusyError
from treadle.storage.log.backend import Lease, Letter, Record, ThreadInfo, ThreadStatus
from treadle.storage.saver import Saver


def _records(seqs: Iterable[int], scope: str = "") -> list[Record]:
    return [Record(seq, scope, b"body %d" % seq) for seq in seqs]


def _hold(saver: Saver, thread_id: str = "t", graph: str | None = None) -> Lease:
    lease = saver.acquire(thread_id, graph)
    assert lease is not None, f"thread {thread_id!r} should be free"
    return lease


def _turn(saver: Saver, thread_id: str = "t", status: ThreadStatus = "idle") -> Lease:
    lease = _hold(saver, thread_id, "graph")
    saver.release(lease, status, _records([lease.head + 1]))
    return lease


def _info(saver: Saver, thread_id: str = "t") -> ThreadInfo:
    info = saver.get_thread(thread_id)
    assert info is not None, f"thread {thread_id!r} should exist"
    return info


def _assert_fenced(saver: Saver, stale: Lease) -> None:
    records, info = saver.read(stale.thread_id), saver.get_thread(stale.thread_id)
    writes: list[Callable[[], None]] = [
        lambda: saver.append(stale, _records([99])),
        lambda: saver.append(stale, _records([99]), sync=True),
        lambda: saver.rewrite(stale, []),
        lambda: saver.release(stale, "error", _records([99])),
        lambda: saver.release(stale, "error"),
    ]
    for write in writes:
        with pytest.raises(ThreadBusyError):
            write()
    assert (saver.read(stale.thread_id), saver.get_thread(stale.thread_id)) == (records, info)


class SaverConformance:
    """Subclass this under a name that pytest collects, and give it a `saver` fixture that starts empty."""

    def test_reading_an_unknown_thread_does_not_create_it(self, saver: Saver) -> None:
        assert saver.read("t") == []
        assert saver.get_thread("t") is None
        assert saver.list_threads() == []

    def test_records_come_back_exactly_and_newest_first(self, saver: Saver) -> None:
        bodies = [b"", bytes(range(256)), b"x" * 1_000_000]
        records = [Record(seq, "é'", body) for seq, body in zip([1, 7, 2**32 - 1], bodies, strict=True)]
        lease = _hold(saver)
        saver.append(lease, records[:1])
        saver.append(lease, records[1:2], sync=True)
        assert saver.read("t") == records[1::-1]
        saver.release(lease, "idle", records[2:])
        assert saver.read("t") == records[::-1]
        assert {type(record.body) for record in saver.read("t")} == {bytes}
        assert _hold(saver).head == 2**32 - 1

    def test_a_batch_may_be_empty_or_large(self, saver: Saver) -> None:
        lease = _hold(saver)
        saver.append(lease, [])
        saver.append(lease, [], sync=True)
        saver.append(lease, _records(range(1, 15_001)))
        assert saver.read("t") == _records(range(15_000, 0, -1))

    def test_read_selects_by_scope_before_and_limit(self, saver: Saver) -> None:
        records = [Record(seq, ["", "a", "ab"][seq % 3], b"%d" % seq) for seq in range(2, 40, 2)]
        for thread_id in ("s", "t", "u"):
            saver.release(_hold(saver, thread_id), "idle", records)
        for scope in (None, "", "a", "ab", "unused"):
            for before in (None, 0, 2, 11, 12, 2**40):
                in_scope = [record for record in records[::-1] if scope in (None, record.scope)]
                expected = [record for record in in_scope if before is None or record.seq < before]
                for limit in (None, 0, 1, 3, 100):
                    assert saver.read("t", scope=scope, before=before, limit=limit) == expected[:limit]

    def test_read_some_gives_only_the_records_that_are_named(self, saver: Saver) -> None:
        for thread_id in ("s", "t", "u"):
            saver.release(_hold(saver, thread_id), "idle", _records([1, 2, 4, 5, 9]))
        assert saver.read_some("t", [2, 3, 5, 12]) == {each.seq: each.body for each in _records([2, 5])}
        assert saver.read_some("v", [1]) == {}

    def test_any_text_is_a_thread_id(self, saver: Saver) -> None:
        long = "".join(chr(0x4E00 + n * n % 9973) for n in range(5000))
        thread_ids = [
            "",
            "a",
            "A",
            "a ",
            "1",
            "01",
            "%",
            'it\'s "so"; --',
            "../a\\b\n",
            "🧵",
            long,
            long + "x",
        ]
        for thread_id in thread_ids:
            saver.release(_hold(saver, thread_id), "idle", [Record(1, "", thread_id.encode())])
        assert [saver.read(thread_id)[0].body.decode() for thread_id in thread_ids] == thread_ids
        assert sorted(thread.thread_id for thread in saver.list_threads()) == sorted(thread_ids)

    def test_a_failed_append_adds_nothing(self, saver: Saver) -> None:
        lease = _hold(saver)
        saver.append(lease, _records([1]))
        for batch in ([2, 3, 3], [*range(2, 200), 199]):
            with pytest.raises(StorageError):
                saver.append(lease, _records(batch))
        saver.release(lease, "idle", _records([2]))
        assert saver.read("t") == _records([2, 1])

    def test_a_failed_release_adds_nothing_and_frees_the_thread(self, saver: Saver) -> None:
        _turn(saver)
        with pytest.raises(StorageError):
            saver.release(_hold(saver), "idle", _records([2, 2]))
        assert _info(saver).status == "error"
        assert _hold(saver).head == 1

    def test_a_thread_has_one_holder(self, saver: Saver) -> None:
        first = _hold(saver)
        assert first.head == 0
        assert len(bytes.fromhex(first.salt)) == 10
        assert saver.acquire("t") is None
        assert _hold(saver, "other").salt != first.salt
        saver.release(first, "idle", _records([5]))
        second = _hold(saver)
        assert second.epoch > first.epoch
        assert (second.salt, second.head) == (first.salt, 5)

    def test_a_released_lease_cannot_write(self, saver: Saver) -> None:
        stale = _turn(saver)
        _assert_fenced(saver, stale)
        current = _hold(saver)
        _assert_fenced(saver, stale)
        assert saver.acquire("t") is None
        saver.append(current, _records([2]))

    def test_a_lease_does_not_fit_a_deleted_threads_namesake(self, saver: Saver) -> None:
        stale = _turn(saver)
        lease = _hold(saver)
        saver.rewrite(lease, [])
        saver.release(lease, None)
        assert (saver.get_thread("t"), saver.read("t")) == (None, [])
        _assert_fenced(saver, stale)
        namesake = _hold(saver)
        assert namesake.salt != stale.salt
        assert namesake.head == 0
        _assert_fenced(saver, stale)

    def test_a_thread_left_empty_is_removed(self, saver: Saver) -> None:
        saver.release(_hold(saver), "error")
        assert saver.list_threads() == []

    def test_rewrite_replaces_one_threads_records(self, saver: Saver) -> None:
        _turn(saver, "s")
        lease = _hold(saver)
        _turn(saver, "u")
        saver.append(lease, _records(range(1, 10), "old"))
        kept = [Record(3, "new", b"changed"), *_records([5], "old")]
        with pytest.raises(StorageError):
            saver.rewrite(lease, kept * 2)
        assert len(saver.read("t")) == 9
        saver.rewrite(lease, kept)
        saver.release(lease, None)
        assert saver.read("t") == kept[::-1]
        assert saver.read("t", scope="old") == kept[1:]
        assert saver.read("s") == saver.read("u") == _records([1])
        assert _hold(saver).head == 5

    def test_a_thread_tells_its_status_graph_and_times(self, saver: Saver) -> None:
        lease = _hold(saver, graph="first")
        assert _info(saver).status == "busy"
        saver.release(lease, "interrupted", _records([1]))
        first = _info(saver)
        assert (first.status, first.graph, first.salt) == ("interrupted", "first", lease.salt)
        assert abs(first.created_at - datetime.now(UTC)) < timedelta(minutes=5)
        saver.release(_hold(saver), None)
        assert _info(saver) == first
        sleep(0.02)
        saver.release(_hold(saver, graph="second"), "idle")
        second = _info(saver)
        assert (second.status, second.graph, second.created_at) == ("idle", "second", first.created_at)
        assert second.updated_at > first.updated_at

    def test_threads_are_listed_by_recency_and_status(self, saver: Saver) -> None:
        turns: list[tuple[str, ThreadStatus]] = [("a", "error"), ("b", "idle"), ("c", "error"), ("a", "idle")]
        for thread_id, status in turns:
            _turn(saver, thread_id, status)
            sleep(0.02)
        _hold(saver, "d")

        def names(threads: list[ThreadInfo]) -> str:
            return "".join(thread.thread_id for thread in threads)

        assert names(saver.list_threads()) == "dacb"
        assert names(saver.list_threads(limit=2, offset=1)) == "ac"
        assert names(saver.list_threads(limit=0)) == ""
        assert names(saver.list_threads(status="idle", offset=1)) == "b"
        assert names(saver.list_threads(status="busy")) == "d"
        assert names(saver.list_threads(status="interrupted")) == ""

    def test_rivals_take_turns_and_lose_nothing(self, saver: Saver) -> None:
        def take_turns(_: int) -> None:
            for _ in range(10):
                while (lease := saver.acquire("t")) is None:
                    sleep(0.001)
                saver.append(lease, _records([lease.head + 1]))
                saver.release(lease, "idle", _records([lease.head + 2]))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(take_turns, range(8)))
        assert saver.read("t") == _records(range(160, 0, -1))

    def test_an_inbox_takes_letters_without_a_lease(self, saver: Saver) -> None:
        if type(saver).post is Saver.post:
            pytest.skip("this saver has no inbox")
        first, second, third = (Letter(name, name.encode() + b"\0") for name in "cba")
        assert saver.post("t", first) is None
        _turn(saver, status="interrupted")
        assert saver.post("t", first) == _info(saver).status == "interrupted"
        lease = _hold(saver)
        assert saver.has_seen_letters("t")
        saver.discard("t", [first.id, "unknown"])
        saver.append(lease, _records([2]), sync=True)
        assert saver.post("t", second) == "busy"
        saver.append(lease, _records([3]))
        assert saver.has_seen_letters("t")
        saver.discard("t", [second.id])
        saver.append(lease, _records([4]), sync=True)
        assert [saver.post("t", each) for each in (second, third)] == ["busy", "busy"]
        saver.release(lease, "idle")
        assert saver.has_seen_letters("t")
        assert (saver.inbox("t"), saver.inbox("other")) == ([second, third], [])
        assert saver.list_threads(status="idle") == [_info(saver)]
        saver.delete_thread("t")
        _turn(saver)
        assert saver.inbox("t") == []
