"""`treadle serve` on loopback: time to the first token, many streams at once, and kill -9 under load.

    python benchmarks/server.py [--db URL] [--conversations 500]

It exits with 1 if a target is missed. The server is a process of its own, and serves the graphs below.
"""

import argparse
import asyncio
import operator
import os
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter
from typing import Annotated, TypedDict

import httpx
from langgraph_sdk.client import LangGraphClient

from treadle import START, AIMessage, LLMNode, MessagesState, StateGraph, create_agent
from treadle.flows import Sleep
from treadle.models import ChatModel

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.server import serve_process

TOKENS, TOKEN_SECONDS, TURNS = 50, 0.02, 2
STEPS, RUNS_PER_THREAD = ("one", "two", "three"), 3
FIRST_TOKEN_TARGET_MS = 10


class Counting(ChatModel):
    """Answers "name" with "name.0 name.1 ...". The first token comes at once, and the rest at a pace."""

    def __init__(self, tokens):
        self._tokens = tokens

    def reply(self, request, tokens):
        name = request.messages[-1].text
        words = [f"{name}.{number} " for number in range(self._tokens)]
        for word in words:
            tokens.put(word)
            yield Sleep(TOKEN_SECONDS)
        return AIMessage("".join(words))


class Company:
    """Holds each conversation's first reply until all have begun, so that they really are at once."""

    def __init__(self):
        self._arrived, self._complete = 0, asyncio.Event()

    async def __call__(self, state, config):
        self._arrived += 1
        if self._arrived >= config["configurable"]["conversations"]:
            self._complete.set()
        await self._complete.wait()


class Work(TypedDict):
    name: str
    trace: str
    log: Annotated[list[str], operator.add]


def _step(step):
    async def node(state):
        entry = f"{state['name']}/{step}"
        with open(state["trace"], "a") as trace:
            print(entry, file=trace)
        await asyncio.sleep(0.5)
        return {"log": [entry]}

    return step, node


quick = create_agent(Counting(1), [])
paced = (
    StateGraph(MessagesState)
    .add_sequence([("gather", Company()), ("model", LLMNode(Counting(TOKENS)))])
    .add_edge(START, "gather")
    .compile()
)
work = StateGraph(Work).add_sequence([*map(_step, STEPS)]).add_edge(START, STEPS[0]).compile()
TARGETS = [f"{__file__}:{name}" for name in ("quick", "paced", "work")]


def connect(server):
    """A client for each conversation: httpx's pool is slow to search when it holds hundreds."""
    return LangGraphClient(httpx.AsyncClient(base_url=server.url, timeout=300, verify=False, trust_env=False))


def first_token(server, samples=200):
    """From sending the request to having parsed the token, whose model takes no time: all of it is added."""
    times = []
    for _ in range(samples + 10):
        thread = server.new_thread()
        start = perf_counter()
        stream = server.client.runs.stream(
            thread, "quick", input={"messages": "hi"}, stream_mode="messages-tuple"
        )
        arrivals = [perf_counter() for part in stream if part.event == "messages"]
        times.append((arrivals[0] - start) * 1000)
    times = times[10:]
    print(f"First token: median {median(times):.1f} ms, 95th percentile {quantiles(times, n=20)[-1]:.1f} ms")
    return median(times) < FIRST_TOKEN_TARGET_MS


async def many_streams(server, conversations):
    async def converse(number):
        async with connect(server) as client:
            thread, intact, said = (await client.threads.create())["thread_id"], True, []
            for turn in range(TURNS):
                name = f"c{number}t{turn}"
                stream = client.runs.stream(
                    thread,
                    "paced",
                    input={"messages": name},
                    config={"configurable": {"conversations": conversations}},
                    stream_mode="messages-tuple",
                )
                heard = [part.data[0]["content"] async for part in stream if part.event == "messages"]
                expected = [f"{name}.{token} " for token in range(TOKENS)]
                intact &= list(filter(None, heard)) == expected
                said += [name, "".join(expected)]
            stored = (await client.threads.get_state(thread))["values"]["messages"]
            return intact and [message["content"] for message in stored] == said

    start = perf_counter()
    intact = sum(await asyncio.gather(*map(converse, range(conversations))))
    print(
        f"Streams: {intact} of {conversations} conversations whole and in order, "
        f"{conversations * TURNS * TOKENS} tokens in {perf_counter() - start:.1f} s"
    )
    return intact == conversations


async def load_and_kill(server, threads, trace):
    """Kill the server in the middle of the work, and give the runs that it had accepted, by thread."""
    accepted = {server.new_thread(): {} for _ in range(threads)}
    trace.touch()

    async def submit(number, thread):
        async with connect(server) as client:
            with suppress(httpx.TransportError):
                for turn in range(RUNS_PER_THREAD):
                    name = f"w{number}r{turn}"
                    run = await client.runs.create(thread, "work", input={"name": name, "trace": str(trace)})
                    accepted[thread][name] = run["run_id"]

    async def kill():
        while len(trace.read_text().split()) < threads * RUNS_PER_THREAD * len(STEPS) // 2:
            await asyncio.sleep(0.02)
        server.process.kill()

    await asyncio.gather(kill(), *(submit(number, thread) for number, thread in enumerate(accepted)))
    return accepted


def recover(server, accepted, trace, steps_before):
    start, finished = perf_counter(), 0
    for thread, runs in accepted.items():
        for place, run_id in enumerate(runs.values()):
            expected = [f"{earlier}/{step}" for earlier in [*runs][: place + 1] for step in STEPS]
            finished += server.client.runs.join(thread, run_id).get("log") == expected
    total = sum(map(len, accepted.values()))
    # Only the one step of a thread that the kill cut short may begin twice.
    repeats = Counter()
    for entry, count in Counter(trace.read_text().split()).items():
        repeats[entry.partition("r")[0]] += count - 1
    print(
        f"kill -9 after {steps_before} of {total * len(STEPS)} steps had begun: "
        f"{finished} of {total} accepted runs finished in order, each step stored once, "
        f"{perf_counter() - start:.1f} s after the restart; "
        f"{repeats.total()} steps began again, at most {max(repeats.values())} in a thread"
    )
    return finished == total and max(repeats.values()) <= 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="a scratch database; by default, a temporary SQLite file")
    parser.add_argument("--conversations", type=int, default=500)
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        arguments, trace = [*TARGETS, "--db", options.db or Path(folder, "bench.db")], Path(folder, "trace")
        with serve_process(*arguments) as server:
            met = [first_token(server), asyncio.run(many_streams(server, options.conversations))]
            accepted = asyncio.run(load_and_kill(server, options.conversations, trace))
        steps_before = len(trace.read_text().split())
        with serve_process(*arguments) as server:
            met.append(recover(server, accepted, trace, steps_before))
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
