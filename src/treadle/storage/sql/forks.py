"""Keeping savers, stores and their connections sound across `fork`.

A child starts with a copy of its parent's memory and open files, and with none of its other threads.
So a lock that one of those threads held is held for ever, data that it was changing is half changed,
and the child believes that its parent's connections, leases and file locks are its own.
"""

import os
from threading import RLock
from weakref import WeakSet


class ForkAware:
    """Guards its state with `_lock`. A fork waits for that lock, so the child's copy is whole."""

    def __init__(self) -> None:
        """Call this last, as another thread may fork at once."""
        self._lock = RLock()
        with _registry_lock:
            _registered.add(self)

    def _before_fork(self) -> None:
        """Give up whatever must not be copied."""

    def _in_child(self) -> None:
        """Forget whatever stays the parent's, without disturbing it."""


_registered: WeakSet[ForkAware] = WeakSet()
_registry_lock = RLock()
_paused: list[ForkAware] = []


def _pause() -> None:
    _registry_lock.acquire()
    while not all(map(_take_lock_of, list(_registered))):
        # Whoever has that lock may be waiting for one of the others, so start again.
        _release_locks()
    for each in _paused:
        each._before_fork()


def _take_lock_of(each: ForkAware) -> bool:
    if taken := each._lock.acquire(timeout=1):
        _paused.append(each)
    return taken


def _release_locks() -> None:
    while _paused:
        _paused.pop()._lock.release()


def _resume() -> None:
    _release_locks()
    _registry_lock.release()


def _resume_in_child() -> None:
    try:
        for each in _paused:
            each._in_child()
    finally:
        _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
