"""Calls that come twice: a retry under the same idempotency key, and a double click."""

from contextlib import suppress
from typing import Any

from treadle.engine.interface.control import Command
from treadle.engine.run.frame import Frame
from treadle.engine.run.interrupts import is_answer, names_its_questions
from treadle.engine.thread.loading import Loader
from treadle.engine.thread.places import thread_id_of
from treadle.errors import ConfigError, StorageError
from treadle.storage.codec.digests import digest_of
from treadle.storage.log.entries import MarkBody
from treadle.storage.log.marks import is_superseded, key_scope
from treadle.storage.log.reader import Log, steadily
from treadle.storage.saver import Saver


class KeyedCall:
    """A call with an idempotency key. If one with that key has begun, this one's input becomes None."""

    def __init__(self, frame: Frame) -> None:
        """It blocks on the saver."""
        assert frame.log is not None
        key = frame.config["configurable"]["idempotency_key"]
        self._log, self._scope = frame.log, key_scope(key)
        self._mark: MarkBody = {"input": _digest(frame.input), "after": self._log.lease.head}
        earlier = self._log.mark(self._scope) if self._log.lease.head else None
        self.began_at = earlier.seq if earlier else 0
        self.has_ended = earlier is not None and "ended" in earlier.body
        if earlier is None:
            return
        if frame.input is not None and earlier.body.get("input", "") not in ("", self._mark["input"]):
            raise ConfigError(
                f"The idempotency_key {key!r:.80} was used on thread {self._log.thread_id!r} with other "
                "input, so this input was not applied. Give each new call a key of its own."
            )
        self._mark, frame.input = earlier.body.copy(), None
        if not self.has_ended and is_superseded(self._log, earlier):
            self.has_ended = True
            if frame.run.control is not None:
                frame.run.control.on_superseded()

    def begin(self) -> None:
        if not self.began_at:
            self._log.add(self._scope, self._mark)

    def reopen(self) -> None:
        """The call goes on after all, so a retry must go on with it."""
        self._mark.pop("ended", None)
        self._mark.pop("superseded", None)
        self._log.add(self._scope, self._mark)

    def end(self) -> None:
        self._log.add(self._scope, {**self._mark, "ended": True})


def _digest(given: Any) -> str:
    if isinstance(given, Command):
        given = given.update, given.goto, [given.resume] if is_answer(given) else []
    with suppress(StorageError):
        return digest_of(given, "the input")[:16]
    # A reducer may turn into data what cannot be stored itself. The rest of the input still counts.
    parts = (
        given.items()
        if isinstance(given, dict)
        else enumerate(given if isinstance(given, list | tuple) else ())
    )
    return digest_of({str(key): _digest(part) for key, part in parts}, "the input")[:16]


class Glimpse:
    """Where a busy thread stood when an answer, or input None, began to wait for it.

    Without it, the second of two simultaneous approvals could approve whatever the thread asks next.
    """

    seq = 0
    open: set[str] | None = None

    def __init__(self, frame: Frame, saver: Saver) -> None:
        self._frame = frame
        self._saver = saver

    @property
    def is_needed(self) -> bool:
        given = self._frame.input
        return given is None or (is_answer(given) and not names_its_questions(given.resume))

    def take(self) -> None:
        steadily(self._saver, thread_id_of(self._frame.config), self._look)

    def _look(self, log: Log) -> None:
        entry = log.latest()
        jobs = Loader(log, self._frame.program).jobs(entry) if entry else []
        self.seq = entry.seq if entry else 0
        self.open = {question.id for job in jobs for question in job.open_questions}
