"""Telling a forked child from its parent.

A child gets a copy of every object, but only the thread that forked. Whatever the other threads were
doing is never finished there, and the locks that they held are never released.
"""

import os
from collections.abc import Callable


class Process:
    """A token for a process. Unlike a pid, it is never reused and costs no system call."""

    def __init__(self) -> None:
        self.is_current = True
        """False in a forked child."""


_current = Process()


def this_process() -> Process:
    """The running process's token."""
    return _current


def after_fork(reset: Callable[[], object]) -> None:
    """Call this in each forked child, on the thread that forked."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _renew() -> None:
    global _current
    _current.is_current, _current = False, Process()


after_fork(_renew)
