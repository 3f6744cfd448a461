"""Holding a thread for a run or an edit: take its lease, load it, and commit and free it at the end."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from treadle.engine.interface.config import one_of
from treadle.engine.interface.control import Pause
from treadle.engine.run.frame import Frame
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.handing_on import as_left, to_leave
from treadle.engine.thread.loading import Loader
from treadle.engine.thread.places import locate, thread_id_of
from treadle.errors import RunDrainedError
from treadle.flows import Cancelled, Flow, current_outbox
from treadle.storage.log.appender import Appender
from treadle.storage.log.backend import ThreadStatus
from treadle.storage.log.cache import Recent
from treadle.storage.log.hold import Hold
from treadle.storage.log.shortcuts import add_shortcut
from treadle.storage.log.turns import PATIENCE_SECONDS
from treadle.storage.saver import Saver

T = TypeVar("T")


def on_thread(
    frame: Frame, saver: Saver, work: Flow[T], before_waiting: Callable[[], object] | None = None
) -> Flow[T]:
    """Do the work with `frame.log` set. What it leaves in the buffer is committed as the thread is freed."""
    configurable = frame.config["configurable"]
    thread_id = thread_id_of(frame.config)
    on_busy = one_of("choice for on_busy", configurable.get("on_busy", "wait"), ("wait", "enqueue", "reject"))
    patience = 0 if on_busy == "reject" else configurable.get("busy_timeout", PATIENCE_SECONDS)
    with Hold(saver, thread_id) as hold:
        lease = yield from hold.acquire(frame.program.name, patience, before_waiting)
        log = frame.log = frame.run.log = Appender(saver, lease, hold)
        outbox = current_outbox() if frame.audience.paced else None
        hold.begin(log, outbox, partial(_status, frame, log, Cancelled()), frame.run.lazy)
        try:
            if frame.run.control is not None:
                yield from saver.perform(frame.run.control.on_hold)
            result = yield from work
        except GeneratorExit:  # The driver is gone, so nobody would perform an effect.
            _close(frame, log, None)
            raise
        except BaseException as error:
            hold.cut_short = not isinstance(error, Pause)
            if not (yield from saver.perform(_close, frame, log, error)):
                frame.retract()
            raise
        yield from saver.perform(_close, frame, log, None)
        return result


def _status(frame: Frame, log: Appender, error: BaseException | None) -> ThreadStatus | None:
    """The status to leave the thread with, or None to keep the one that it had."""
    checkpoint: Checkpoint | None = getattr(frame, "checkpoint", None)
    if checkpoint is None or (log.head == log.lease.head and not isinstance(error, Pause)):
        return None
    if isinstance(error, Exception) and not isinstance(error, RunDrainedError):
        return "error"
    if checkpoint.jobs and (error is None or isinstance(error, Pause) or checkpoint.open_questions):
        return "interrupted"
    return "idle"


def _close(frame: Frame, log: Appender, error: BaseException | None) -> bool:
    checkpoint: Checkpoint | None = getattr(frame, "checkpoint", None)
    status = _status(frame, log, error)
    try:
        try:
            # A saver that does not block is in this process's memory, where a thread is seldom loaded anew.
            if log.needs_shortcut and log.saver.blocking and isinstance(error, Pause | None):
                add_shortcut(log)
        finally:  # The last step is still in the buffer, and a Ctrl-C during that reading must not lose it.
            intact = log.close(status, last_only=frame.run.lazy)
    except Exception:
        frame.retract()
        raise
    if intact and checkpoint and checkpoint.seq > log.lease.head:
        weight, subgraphs = max(checkpoint.chain), log.subgraphs
        if subgraphs:
            weight += sum(each.weight for each in subgraphs.copy().values())
        left = to_leave(log, frame.program, checkpoint)
        recent = Recent(log.salt, checkpoint.seq, checkpoint.at, checkpoint.baseline, weight, subgraphs, left)
        log.saver.thread_cache.put(log.thread_id, recent)
    return intact


def load(frame: Frame, *, latest: bool = False) -> Flow[Checkpoint | None]:
    """The checkpoint that the frame's config names, or with `latest` the thread's present one."""
    log = frame.log
    assert log is not None
    configurable = frame.config["configurable"]
    if not configurable.get("checkpoint_id"):
        if not log.lease.head:
            return None
        if not configurable.get("checkpoint_ns") and (left := as_left(log, frame.program)):
            return left
    found: Checkpoint | None = yield from frame.on_saver(_read, frame, log, latest)
    return found


def _read(frame: Frame, log: Appender, latest: bool) -> Checkpoint | None:
    entry = log.latest() if latest else locate(log, frame.config)
    return None if entry is None else Loader.at(log, frame.program, entry).load(entry)
