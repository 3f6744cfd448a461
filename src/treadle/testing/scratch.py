"""The saver on which a replay runs: the recorded thread up to some point, and whatever is added to that."""

from collections.abc import Sequence
from datetime import UTC, datetime

from treadle.errors import ConfigError
from treadle.storage.codec.decoding import Decoder
from treadle.storage.log.backend import Lease, Record, ThreadInfo, ThreadStatus
from treadle.storage.log.baseline import EMPTY
from treadle.storage.log.cache import Recent
from treadle.storage.log.entries import CheckpointEntry
from treadle.storage.log.export import RecordList
from treadle.storage.log.reader import Log
from treadle.storage.saver import Saver


class ScratchSaver(Saver):
    """It holds one thread, under the recorded salt, which the ids of its subgraphs and questions contain."""

    blocking = False

    def __init__(self, recorded: Log, decoder: Decoder) -> None:
        self.head = 0
        self._recorded = recorded
        self._decoder = decoder
        self._known = EMPTY
        self._added = RecordList([])
        self._after = 0
        self._start = Record(0, "", b"")

    def wind_back(self, start: CheckpointEntry, after: int) -> None:
        """Keep only the records up to `after`, with `start` as the thread's latest checkpoint."""
        recorded = self._recorded
        self.head, self._after, self._added = after, after, RecordList([])
        [record] = recorded.source.read(recorded.thread_id, before=start.seq + 1, limit=1)
        self._start = record._replace(scope="")
        # The cache spares each stretch the reading of all the turns before it.
        self._known = self._known.load(recorded.state(start.seq), self._decoder)[1]
        self.thread_cache.put(
            recorded.thread_id, Recent(recorded.salt, start.seq, start.body["at"], self._known, 0)
        )

    def acquire(self, thread_id: str, graph: str | None = None) -> Lease:
        return Lease(thread_id, 1, self._recorded.salt, self.head)

    def append(self, lease: Lease, records: Sequence[Record], *, sync: bool = False) -> None:
        self._added.extend(records)
        self.head = records[-1].seq if records else self.head

    def release(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record] = ()) -> None:
        self.append(lease, records)

    def rewrite(self, lease: Lease, records: Sequence[Record]) -> None:
        raise ConfigError("A thread cannot be pruned or deleted while it is replayed.")

    def read(
        self, thread_id: str, *, scope: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[Record]:
        added = self._added.read(thread_id, scope=scope, before=before, limit=limit)
        end = min(before or self._after + 1, self._after + 1)
        if scope == "" and end > self._start.seq:  # History may hide it, and there may be later branches.
            added, end = [*added, self._start], self._start.seq
        left = None if limit is None else max(0, limit - len(added))
        return (added + self._recorded.source.read(thread_id, scope=scope, before=end, limit=left))[:limit]

    def get_thread(self, thread_id: str) -> ThreadInfo:
        now = datetime.now(UTC)
        return ThreadInfo(thread_id, "busy", None, now, now, self._recorded.salt)

    def list_threads(
        self, *, status: ThreadStatus | None = None, limit: int | None = None, offset: int = 0
    ) -> list[ThreadInfo]:
        return []
