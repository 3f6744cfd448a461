"""The streams of runs that have ended, kept for readers who come late."""

from time import monotonic

from treadle.server.runners.feed import Feed
from treadle.server.service.limits import Limits

_FEED_OVERHEAD = 1500


class Replays:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._feeds: dict[str, tuple[float, Feed]] = {}
        self._bytes = 0

    def add(self, run_id: str, feed: Feed) -> None:
        if run_id not in self._feeds:
            self._feeds[run_id] = monotonic() + self._limits.replay_seconds, feed
            self._bytes += feed.size + _FEED_OVERHEAD
        self.forget_old()

    def get(self, run_id: str) -> Feed | None:
        self.forget_old()
        return self._feeds[run_id][1] if run_id in self._feeds else None

    def forget_old(self) -> None:
        while self._feeds:
            run_id, (expiry, feed) = next(iter(self._feeds.items()))
            if expiry > monotonic() and self._bytes <= self._limits.replay_bytes:
                return
            del self._feeds[run_id]
            self._bytes -= feed.size + _FEED_OVERHEAD
