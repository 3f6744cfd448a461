"""Memos in the log. Each save is a record with the whole value, so only the newest is ever read."""

from itertools import takewhile
from typing import Any

from treadle.engine.interface.task import Memo
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.storage.codec.trees import decode, encode
from treadle.storage.log.appender import Appender


class StoredMemo(Memo):
    def __init__(self, log: Appender | None, key: str, value: Any) -> None:
        self._log = log
        self._key = key
        self.value = value

    def save(self, value: Any) -> None:
        self.value = value
        if self._log is not None:
            self._log.add(f"!@{self._key}", {"memo": encode(value, f"the memo {self._key!r}")})


def read_memo(log: Appender, key: str, present: Checkpoint) -> Any:
    entry = log.latest(f"!@{key}")
    if entry is None:
        return None
    if key.startswith("turn:"):
        log.flush()
        later = takewhile(lambda each: each["seq"] > entry["seq"], log.scan(""))
        if any(each["source"] in ("input", "fork") and "replaces" not in each for each in later):
            return None
    return decode(entry["memo"])
