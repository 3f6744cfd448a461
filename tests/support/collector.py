"""Importing this makes the garbage collector run seldom, which saves a test process a tenth of its time.

The SDKs bring millions of objects that never become garbage. By default the collector walks them again and
again, and each walk stalls every thread for up to a second.
"""

import gc
from contextlib import contextmanager

_USUAL, _SELDOM = gc.get_threshold(), (50_000, 20, 100)

gc.set_threshold(*_SELDOM)


@contextmanager
def collecting_as_usual():
    """For a test that measures memory, which garbage would distort."""
    gc.set_threshold(*_USUAL)
    try:
        gc.collect()
        yield
    finally:
        gc.set_threshold(*_SELDOM)
