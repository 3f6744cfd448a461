"""Runs that are cut off: by kill -9 at any moment, or by a failure of any one write."""

import os
import random
import re
import signal
import time
from collections import Counter
from itertools import count
from pathlib import Path

from benchmarks.reliability.processes import Rule, Worker, on, outcome_of, saver_on
from treadle import START, AIMessage, MessagesState, StateGraph, StorageError, create_agent, get_config

FAN_OUT = 4
INPUT = {"messages": "go"}


def _agent_units(name):
    return [f"{name}.ask", *(f"{name}.tool.{index}" for index in range(FAN_OUT)), f"{name}.answer"]


UNITS = ["step.0", "step.1", *_agent_units("outer"), "sub.0", *_agent_units("inner"), "sub.1", "step.2"]


def build(saver, folder, pause=0.0):
    """Plain steps, an agent with parallel tools, and a subgraph with more of both.

    Each unit of work adds its name to a file, as its side effect, and puts `<name>` in its result.
    """

    def perform(unit):
        with Path(folder, get_config()["configurable"]["thread_id"]).open("a") as effects:
            effects.write(f"{unit}\n")
        time.sleep(random.uniform(0, 2 * pause))
        return f"<{unit}>"

    def work(unit: str) -> str:
        return perform(unit)

    def step(unit):
        return unit, lambda state: {"messages": AIMessage(perform(unit))}

    def agent(name):
        ask, *tools, answer = _agent_units(name)

        def reply(request):
            if request[-1].type == "tool":
                return AIMessage(perform(answer))
            return AIMessage(perform(ask), tool_calls=[{"name": "work", "args": {"unit": u}} for u in tools])

        return name, create_agent(Rule(reply), [work], name=name)

    def sequence(*nodes):
        return StateGraph(MessagesState).add_sequence(nodes).add_edge(START, nodes[0][0])

    sub = sequence(step("sub.0"), agent("inner"), step("sub.1")).compile()
    nodes = step("step.0"), step("step.1"), agent("outer"), ("sub", sub), step("step.2")
    return sequence(*nodes).compile(checkpointer=saver)


def resume_and_check(saver, graph, folder, thread_id):
    """Finish a thread that was cut off. Gives the units that ran twice."""
    stored = b"".join(record.body for record in saver.read(thread_id)).decode()
    recorded = set(re.findall(r"<([\w.]+)>", stored))
    messages = graph.invoke(None if stored else INPUT, on(thread_id))["messages"]
    assert [message.text for message in messages[1:]] == [f"<{unit}>" for unit in UNITS], thread_id
    runs = Counter(Path(folder, thread_id).read_text().split())
    repeated = {unit for unit in UNITS if runs[unit] != 1}
    assert not repeated & recorded, f"{thread_id}: recorded work ran again: {repeated & recorded}"
    # Without this, an engine that recorded nothing would pass.
    steps = {re.sub(r"tool\.\d", "tool", unit) for unit in repeated}
    assert len(steps) <= 1, f"{thread_id}: more than the step in flight ran again: {repeated}"
    return repeated


def _run_until_killed(pipe, db, lease, folder, thread_id):
    graph = build(saver_on(db, lease), folder, pause=0.003)
    pipe.send("ready")
    started = time.monotonic()
    graph.invoke(INPUT, on(thread_id))
    pipe.send(time.monotonic() - started)
    time.sleep(600)


def random_kills(db, folder, kills, lease=None):
    chance, killed, numbers = random.Random(4), [], count()
    with Worker(_run_until_killed, db, lease, folder, "timing") as worker:
        worker.hear()
        duration = worker.hear()
    while len(killed) < kills:
        thread_id = f"random-{next(numbers)}"
        with Worker(_run_until_killed, db, lease, folder, thread_id) as worker:
            worker.hear()
            if worker.pipe.poll(chance.uniform(0, duration)):
                duration = worker.hear()  # The run ended first, so this kill does not count.
            else:
                killed.append(thread_id)
    places = Counter(_place_of_death(Path(folder, thread_id)) for thread_id in killed)
    with saver_on(db) as saver:
        graph = build(saver, folder)
        repeats = [resume_and_check(saver, graph, folder, thread_id) for thread_id in killed]
    where = ", ".join(f"{number} {place}" for place, number in places.most_common())
    return (
        f"{kills} kills ({where}): all resumed to the right end, and no recorded work ran again. "
        f"After {sum(map(bool, repeats))}, unrecorded work of the step in flight ran again."
    )


def _place_of_death(effects):
    last = effects.read_text().split()[-1:] if effects.exists() else []
    if not last:
        return "before the first node"
    if ".tool." in last[0]:
        return "in parallel tools"
    return "in plain steps" if last[0].startswith("step") else "in other nodes of subgraphs"


def _run_with_faults(pipe, db, lease, folder, fault, positions):
    """Fails write n of a run, for each n, until a run has fewer. Sends the threads that it hit."""
    saver = saver_on(db, lease)
    append, release, hit = saver.append, saver.release, []

    def faulty(write, instead):
        if next(writes) != position:
            return write()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        (write if fault == "lost reply" else instead)()
        raise StorageError("injected")

    saver.append = lambda *args, **options: faulty(lambda: append(*args, **options), lambda: None)
    saver.release = lambda lease, *args: faulty(
        lambda: release(lease, *args), lambda: release(lease, "error")
    )
    graph = build(saver, folder)
    for position in positions:
        writes = count()
        try:
            graph.invoke(INPUT, on(f"{fault}-{position}"))
            break
        except StorageError:
            hit.append(f"{fault}-{position}")
    else:
        raise AssertionError("the run never ended")
    assert next(writes) <= position, "a failed write was swallowed"
    pipe.send(hit)


def failing_appends(db, folder, faults, lease=None):
    hit = {}
    for fault in faults:
        if fault != "kill":
            hit[fault] = outcome_of(_run_with_faults, db, lease, folder, fault, range(1000))
            continue
        hit[fault] = []
        for position in count():
            with Worker(_run_with_faults, db, lease, folder, fault, [position]) as worker:
                worker.process.join()
            if worker.process.exitcode == 0:
                break
            assert worker.process.exitcode == -signal.SIGKILL
            hit[fault].append(f"{fault}-{position}")
    with saver_on(db) as saver:
        graph = build(saver, folder)
        for threads in hit.values():
            assert len(threads) >= len(UNITS) - 2 * FAN_OUT
            for thread_id in threads:
                resume_and_check(saver, graph, folder, thread_id)
    counts = ", ".join(f"{len(threads)} by {fault}" for fault, threads in hit.items())
    return (
        f"Each write failed in turn ({counts}): all resumed to the right end, and no recorded work ran again."
    )
