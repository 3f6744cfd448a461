"""Things that ordinary programs and operators do to a database or a run without meaning harm."""

import asyncio
import gc
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import threading
import time
import warnings
from contextlib import closing, suppress
from pathlib import Path

import psycopg

from benchmarks.reliability.processes import Rule, Worker, chat, crowd, on, outcome_of, saver_on, turns_of
from treadle import (
    START,
    AIMessage,
    Command,
    MessagesState,
    StateGraph,
    ThreadBusyError,
    create_agent,
    interrupt,
)
from treadle.storage.sql.database import is_postgres


def _execute(db, statement):
    if is_postgres(db):
        with psycopg.connect(db) as connection:
            connection.execute(statement)
    else:
        with closing(sqlite3.connect(db, timeout=30)) as connection, connection:
            connection.execute(statement)


def _said(db, thread_id):
    with saver_on(db) as saver:
        return turns_of(chat(saver), thread_id)


def _check_integrity(db):
    with closing(sqlite3.connect(db)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def _take_a_turn(pipe, db, thread_id, text):
    with saver_on(db) as saver:
        chat(saver).invoke({"messages": text}, on(thread_id))
    pipe.send("closed")


def _chat_and_copy(pipe, db, copies):
    graph = chat(saver_on(db))
    while True:
        graph.invoke({"messages": pipe.recv()}, on("copied"))
        for file in Path(db).parent.glob(f"{Path(db).name}*"):
            shutil.copy(file, copies)
        pipe.send("acknowledged")


def copied_files(db, folder, rounds):
    """A process copies its own SQLite files after each turn, others come and go, and it is killed."""
    copies, sent = Path(folder, "copies"), []
    copies.mkdir()
    with Worker(_chat_and_copy, db, copies) as worker:
        for number in range(rounds):
            sent += [f"other {number}", f"copier {number}"]
            outcome_of(_take_a_turn, db, "copied", sent[-2])
            worker.pipe.send(sent[-1])
            worker.hear()
    assert _said(db, "copied") == sent
    _check_integrity(db)
    return f"All {len(sent)} acknowledged turns survived, and the file is sound."


def _chat_while_opening(pipe, number, barrier, db, turns):
    def keep_opening():
        while True:
            for file in Path(db).parent.glob(f"{Path(db).name}*"):
                with suppress(FileNotFoundError):
                    file.open("rb").close()
            time.sleep(0.0002)

    with saver_on(db) as saver:
        graph = chat(saver)
        barrier.wait()
        threading.Thread(target=keep_opening, daemon=True).start()
        for turn in range(turns):
            graph.invoke({"messages": f"turn {turn}"}, on(f"opened-{number}"))
    pipe.send("closed")


def opened_files(db, processes, turns):
    """Processes write at once, while a thread in each opens and closes SQLite's files without a pause."""
    with crowd(processes, _chat_while_opening, db, turns) as workers:
        for worker in workers:
            worker.hear()
    for number in range(processes):
        assert _said(db, f"opened-{number}") == [f"turn {turn}" for turn in range(turns)]
    _check_integrity(db)
    return f"All {processes * turns} turns are present, and the file is sound."


def _hold_until_told(pipe, db):
    def reply(request):
        pipe.send("inside the node")
        pipe.recv()
        return AIMessage(request[-1].text[::-1])

    with saver_on(db) as saver:
        create_agent(Rule(reply), [], checkpointer=saver).invoke({"messages": "first"}, on("clock"))
    pipe.send("finished")


def clock_steps(db, steps):
    """The machine's clock is left alone. The lease moves the other way, which is all that a rival can see."""
    impatient = {"configurable": {"thread_id": "clock", "on_busy": "reject"}}
    with Worker(_hold_until_told, db) as holder, saver_on(db) as saver:
        holder.hear()
        for seconds in steps:
            amount = f"interval '{seconds} seconds'" if is_postgres(db) else f"({seconds})"
            _execute(db, f"UPDATE treadle_threads SET expires_at = expires_at - {amount}")
            try:
                chat(saver).invoke(None, impatient)
            except ThreadBusyError:
                continue
            raise AssertionError(f"a step of {seconds} s evicted a live holder")
        holder.pipe.send("go on")
        assert holder.hear() == "finished"
    assert _said(db, "clock") == ["first"]
    return f"The holder kept its thread through all {len(steps)} steps, and its node ran once."


def _fork_during_turns(pipe, db, rounds):
    warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of a fork beside threads.
    saver, children = saver_on(db), []

    def reply(request):
        if not (child := os.fork()):
            status = 1
            try:
                chat(saver).invoke({"messages": f"child {len(children)}"}, on("forked"))
                status = 0
            finally:
                os._exit(status)
        children.append(child)
        return AIMessage(request[-1].text[::-1])

    graph = create_agent(Rule(reply), [], checkpointer=saver)
    for number in range(rounds):
        graph.invoke({"messages": f"parent {number}"}, on("forked"))
        assert os.waitpid(children[-1], 0)[1] == 0, "a child could not use the thread"
    pipe.send("done")


def forks(db, rounds):
    """A node forks, and the child takes a turn on the same thread with the same saver."""
    outcome_of(_fork_during_turns, db, rounds)
    assert _said(db, "forked") == [f"{who} {n}" for n in range(rounds) for who in ("parent", "child")]
    return f"All {2 * rounds} turns of parent and children are present, in order."


_ECHO = StateGraph(MessagesState).add_node("echo", lambda state: {"messages": state["messages"][0].text})
_ECHO.add_entry("echo")


def _echo(text):
    return _ECHO.compile().invoke({"messages": text})["messages"][-1].text


def _map_over_pools(pipe, db, rounds):
    warnings.simplefilter("ignore", DeprecationWarning)
    multiprocessing.current_process().daemon = False  # A daemon may have no children.

    def fan_out(state):
        with multiprocessing.get_context("fork").Pool(3) as pool:
            echoes = pool.map(_echo, state["messages"][-1].text.split(), chunksize=1)
        interrupt("Keep them?")
        return {"messages": AIMessage(" ".join(echoes))}

    graph = StateGraph(MessagesState).add_node(fan_out).add_entry("fan_out").compile(saver_on(db))
    for number in range(rounds):
        graph.invoke({"messages": " ".join(f"{number}.{item}" for item in range(8))}, on("pooled"))
        asked, echoed = graph.invoke(Command(resume=True), on("pooled"))["messages"][-2:]
        assert echoed.text == asked.text
    pipe.send(rounds)


def pools(db, rounds):
    """A node maps a graph without a saver over a `multiprocessing.Pool`, pauses, and is resumed."""
    assert outcome_of(_map_over_pools, db, rounds) == rounds
    with saver_on(db) as saver:
        assert not any("fan_out" in record.scope for record in saver.read("pooled"))
    return f"All {8 * rounds} items got their own results, and no child wrote to the thread."


def _abandon_streams(pipe, db):
    graph = chat(saver_on(db))

    async def leave(text):
        async for _ in graph.astream({"messages": text}, on("left"), stream_mode="updates"):
            break
        await asyncio.to_thread(lambda: (pipe.send("left"), pipe.poll(None)))

    while True:
        how, text = pipe.recv()
        if how == "async break":
            asyncio.run(leave(text))
            continue
        holder = [graph.stream({"messages": text}, on("left"), stream_mode="updates")]
        next(holder[0])
        if how == "collected":
            holder.append(holder)
        del holder
        gc.collect()
        pipe.send("left")


def abandoned_streams(db, rounds):
    """A process that lives on leaves a stream in each of three ways, and another takes the next turn."""
    sent = []
    with Worker(_abandon_streams, db) as worker, saver_on(db) as saver:
        for number, how in enumerate(["dropped", "collected", "async break"] * rounds):
            sent += [f"{how} {number}", f"next {number}"]
            worker.pipe.send((how, sent[-2]))
            worker.hear()
            chat(saver).invoke({"messages": sent[-1]}, on("left"))
    assert _said(db, "left") == sent
    return f"After each of {len(sent) // 2} abandoned streams the next turn ran, and no turn is missing."


def _chat_until_interrupted(pipe, db):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    graph, chance = chat(saver_on(db)), random.Random(4)
    graph.invoke({"messages": "to load all the code"}, on("other"))
    while True:
        name, acknowledged = pipe.recv(), []
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.01))
            # Python drops an interrupt that strikes in a finalizer, so the loop must also end without one.
            for text in (f"{name}.{turn}" for turn in range(1000)):
                graph.invoke({"messages": text}, on("ctrl-c"))
                acknowledged.append(text)
        pipe.send(acknowledged)


def interrupts(db, rounds):
    """KeyboardInterrupt strikes at a random moment in a process that lives on, and another takes a turn."""
    acknowledged = []
    with Worker(_chat_until_interrupted, db) as worker, saver_on(db) as saver:
        graph = chat(saver)
        for number in range(rounds):
            worker.pipe.send(number)
            acknowledged += [*worker.hear(), f"next {number}"]
            messages = graph.invoke({"messages": acknowledged[-1]}, on("ctrl-c"))["messages"]
    assert [
        message.text for message in messages if message.type == "human" and message.text in acknowledged
    ] == acknowledged
    return f"After each of {rounds} interrupts the next turn ran, and no acknowledged turn is missing."


def pruned_resends(db, rounds):
    """A turn fails after its first step, its thread is pruned, and it is sent again under its key."""
    effects, failures = [], []

    def act(state):
        effects.append(state["messages"][-1].text)

    def reply(state):
        if failures:
            raise failures.pop()
        return {"messages": AIMessage(state["messages"][-1].text[::-1])}

    sent = [f"turn {number}" for number in range(rounds)]
    with saver_on(db) as saver:
        graph = StateGraph(MessagesState).add_sequence([act, reply]).add_edge(START, "act").compile(saver)
        for text in sent:
            config = {"configurable": {"thread_id": "pruned", "idempotency_key": text}}
            failures.append(ConnectionError())
            with suppress(ConnectionError):
                graph.invoke({"messages": text}, config)
            assert saver.prune("pruned", keep_last=1)
            graph.invoke({"messages": text}, config)
    assert effects == _said(db, "pruned") == sent
    return f"In each of {rounds} turns the finished step ran once."


def _tell_what_the_model_saw(pipe, db):
    def reply(request):
        seen[:] = [message.text for message in request if message.type == "human"]
        return AIMessage(request[-1].text[::-1])

    graph, seen = create_agent(Rule(reply), [], checkpointer=saver_on(db)), []
    while True:
        graph.invoke({"messages": pipe.recv()}, on("restored"))
        pipe.send(seen)


def _back_up(db):
    """Gives the function that restores the backup, under the running workers."""
    if is_postgres(db):
        tables = ("threads", "records")
        _execute(db, ";".join(f"CREATE TABLE old_{name} AS TABLE treadle_{name}" for name in tables))
        restore = "DELETE FROM treadle_{0}; INSERT INTO treadle_{0} TABLE old_{0}; DROP TABLE old_{0}"
        return lambda: _execute(db, ";".join(map(restore.format, tables)))

    def copy(source, target):
        with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
            one.backup(other)

    copy(db, f"{db}.backup")
    return lambda: copy(f"{db}.backup", db)


def restored_backups(db, rounds):
    """After a restore, one worker takes a turn as long as the one that the other remembers."""

    def turn(worker, text):
        worker.pipe.send(text)
        return worker.hear()

    with Worker(_tell_what_the_model_saw, db) as one, Worker(_tell_what_the_model_saw, db) as other:
        kept = turn(one, "start")
        for number in range(rounds):
            restore = _back_up(db)
            turn(one, f"gone {number}")
            restore()
            kept += [f"kept {number}", f"then {number}"]
            turn(other, kept[-2])
            assert turn(one, kept[-1]) == kept, "a model was given a turn that is gone"
    assert _said(db, "restored") == kept
    return f"After each of {rounds} restores, the model saw exactly the turns that the database held."
