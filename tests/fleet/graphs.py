"""Graphs for workers, beside those of tests.server.graphs."""

import os
import signal

from tests.server.graphs import Job, _line, _note, memory
from treadle import InMemorySaver, InMemoryStore


def kill(state):
    _note(state, "kill")
    os.kill(os.getpid(), signal.SIGKILL)


poison = _line(Job, kill)
laptop = memory.with_storage(InMemorySaver(), InMemoryStore())
