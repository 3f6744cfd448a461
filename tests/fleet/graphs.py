"""Graphs for workers, beside those of tests.server.graphs."""

import os
import signal
from pathlib import Path

from tests.server.graphs import Job, _line, _note, memory
from treadle import AIMessage, InMemorySaver, InMemoryStore, create_agent
from treadle.flows import Sleep
from treadle.models import ChatModel

WORDS = [f"word{number}" for number in range(12)]


def kill(state):
    _note(state, "kill")
    os.kill(os.getpid(), signal.SIGKILL)


class Prompted(ChatModel):
    """It says each word once the folder that it is told of has a file of that name, and ends at "stop"."""

    def reply(self, request, tokens):
        for word in [*WORDS, "stop"]:
            while not Path(request.messages[-1].text, word).exists():
                yield Sleep(0.01)
            if word != "stop":
                tokens.put(word)
        return AIMessage("".join(WORDS))


dictation = create_agent(Prompted(), [])
poison = _line(Job, kill)
laptop = memory.with_storage(InMemorySaver(), InMemoryStore())
