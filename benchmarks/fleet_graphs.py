"""The graphs that benchmarks.fleet gives to its servers and workers."""

import asyncio
import operator
import os
import time
from typing import Annotated, TypedDict
from uuid import uuid4

from treadle import END, START, AIMessage, StateGraph, create_agent
from treadle.flows import Sleep
from treadle.models import ChatModel

STEPS = ("one", "two", "three")
MODEL_SECONDS, TOKENS = 0.2, 50


class Ledger(TypedDict):
    name: str
    trace: str
    seconds: float
    then: str
    """The node to go to after the last step."""
    log: Annotated[list[list[str]], operator.add]


def _step(step):
    async def node(state):
        """Each execution leaves a mark in a file, and the one that counts leaves it in the thread too."""
        entry, mark = f"{state['name']}/{step}", uuid4().hex
        with open(state["trace"], "a") as trace:
            trace.write(f"{entry} {mark} {os.getpid()} {time.time()}\n")
        await asyncio.sleep(state["seconds"])
        return {"log": [[entry, mark]]}

    return step, node


class Waiting(ChatModel):
    """Answers after a wait, or with its tokens spread over 1 s if asked to talk, or 10 s to talk on."""

    def reply(self, request, tokens):
        seconds = {"talk": 1, "talk on": 10}.get(request.messages[-1].text)
        if seconds is None:
            yield Sleep(MODEL_SECONDS)
            return AIMessage("word " * TOKENS)
        for _ in range(TOKENS):
            tokens.put("word ")
            yield Sleep(seconds / TOKENS)
        return AIMessage("word " * TOKENS)


def ledger_with(*extras):
    builder = StateGraph(Ledger).add_sequence([*map(_step, STEPS)]).add_edge(START, STEPS[0])
    for extra in extras:
        builder.add_node(*_step(extra))
    return builder.add_conditional_edges(STEPS[-1], lambda state: state.get("then", END)).compile()


ledger = ledger_with()
agent = create_agent(Waiting(), [])
TARGETS = [f"{__name__}:ledger", f"{__name__}:agent"]
