"""Handing a finished run's last checkpoint on to the thread's next run in this process.

That run would parse the checkpoint's record and build the same checkpoint again, which is a tenth of a short
turn. It takes the old one only if the thread still ends in that very record, byte for byte.
"""

from typing import NamedTuple
from weakref import ref

from treadle.engine.program.nodes import Program
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.storage.log.appender import Appender
from treadle.storage.log.backend import Record
from treadle.storage.log.entries import LARGE_RECORD


class Left(NamedTuple):
    record: Record
    program: "ref[Program]"
    checkpoint: Checkpoint


def to_leave(log: Appender, program: Program, checkpoint: Checkpoint) -> Left | None:
    """For a closed log. A state with validators or marked keys differs from what a load of it gives."""
    record, channels = log.last_record, program.channels
    if record is None or record.seq != checkpoint.seq or len(record.body) > LARGE_RECORD:
        return None
    if checkpoint.jobs or checkpoint.namespace or channels.model or channels.input or channels.marks:
        return None
    return Left(record, ref(program), checkpoint)


def as_left(log: Appender, program: Program) -> Checkpoint | None:
    """The thread's latest checkpoint, if a run of this program has left it."""
    left = log.recent.left if log.recent else None
    if not isinstance(left, Left) or left.record != log.lease.last or left.program() is not program:
        return None
    return left.checkpoint if left.checkpoint.baseline.is_read_back(program.classes) else None
