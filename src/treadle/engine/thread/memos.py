"""Memos in the log. Each save is a mark with the whole value, so only the newest is ever read."""

from typing import Any

from treadle.engine.interface.task import Memo
from treadle.storage.codec.decoding import decode
from treadle.storage.codec.trees import encode
from treadle.storage.log.appender import Appender
from treadle.storage.log.marks import current_memo


class StoredMemo(Memo):
    """Without a log, it lasts as long as the run."""

    def __init__(self, log: Appender | None, scope: str, *, is_new: bool) -> None:
        """It blocks on the saver unless `is_new`."""
        self._log = log
        self._scope = scope
        mark = None if log is None or is_new else current_memo(log, scope)
        self.value = decode(mark.body["memo"]) if mark else None

    def save(self, value: Any) -> None:
        self.value = value
        if self._log is not None:
            self._log.add(self._scope, {"memo": encode(value, "a memo")})
