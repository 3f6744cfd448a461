"""The small things that every saver does alike."""

import os
from typing import get_args

import orjson  # noqa: F401  (Whoever loads a saver needs it, and should not wait for it in the first turn.)

from treadle.errors import ConfigError, ThreadBusyError, did_you_mean
from treadle.storage.log.backend import Lease, ThreadStatus

MAX_SEQ = 2**32 - 1


def new_salt() -> str:
    return os.urandom(10).hex()


def lease_lost(lease: Lease) -> ThreadBusyError:
    return thread_lost(lease.thread_id)


def thread_lost(thread_id: str) -> ThreadBusyError:
    return ThreadBusyError(
        f"This run no longer holds thread {thread_id!r}, so its write was refused. "
        "Another run takes a thread over when its holder is frozen or cut off for too long."
    )


def check_listing(status: ThreadStatus | None, limit: int | None, offset: int) -> None:
    if status not in (None, *get_args(ThreadStatus)):
        raise ConfigError(
            f"{status!r} is not a thread status. {did_you_mean(status, get_args(ThreadStatus))}"
        )
    if min(limit or 0, offset) < 0:
        raise ConfigError("limit and offset cannot be negative.")
