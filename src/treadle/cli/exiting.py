"""Ending a server or a worker that has handed all its work on."""

import os
from threading import Timer


def exit_soon() -> None:
    """Give a normal exit three seconds, as a thread may be stuck in a node or on a lost database."""
    last_resort = Timer(3, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()
