"""Processes that want the same thread at once."""

import os
import signal
import time
from pathlib import Path

from benchmarks.reliability.processes import Rule, Worker, chat, crowd, on, saver_on, turns_of
from treadle import AIMessage, AnswerError, Command, ThreadBusyError, create_agent, get_config, tool
from treadle.storage.sql.database import is_postgres
from treadle.storage.sql.file_locks import whole_file_lock


def _take_turns(pipe, number, barrier, db, turns):
    with saver_on(db) as saver:
        graph, longest = chat(saver), 0
        barrier.wait()
        for turn in range(turns):
            started = time.monotonic()
            graph.invoke({"messages": f"process {number} turn {turn}"}, on("shared"))
            longest = max(longest, time.monotonic() - started)
    pipe.send(longest)


def one_thread(db, processes, turns):
    with crowd(processes, _take_turns, db, turns) as workers:
        longest = max(worker.hear() for worker in workers)
    with saver_on(db) as saver:
        said = turns_of(chat(saver), "shared")
    assert len(said) == processes * turns
    for number in range(processes):
        own = [text for text in said if text.startswith(f"process {number} ")]
        assert own == [f"process {number} turn {turn}" for turn in range(turns)]
    return f"All {len(said)} turns are present, each with its reply. Longest wait: {longest:.1f} s."


def _cashier(saver, folder):
    @tool(needs_approval=True)
    def refund() -> str:
        with Path(folder, get_config()["configurable"]["thread_id"]).open("a") as ledger:
            ledger.write("paid\n")
        return "paid"

    def reply(request):
        return (
            AIMessage("Done.") if request[-1].type == "tool" else AIMessage(tool_calls=[{"name": "refund"}])
        )

    return create_agent(Rule(reply), [refund], checkpointer=saver)


def _approve(pipe, number, barrier, db, folder, threads):
    with saver_on(db) as saver:
        graph = _cashier(saver, folder)
        for thread_id in threads:
            barrier.wait()
            try:
                pipe.send(graph.invoke(Command(resume=True), on(thread_id))["messages"][-1].text)
            except AnswerError as error:
                pipe.send(str(error))


def one_approval(db, folder, processes, rounds):
    threads = [f"refund-{number}" for number in range(rounds)]
    with saver_on(db) as saver:
        for thread_id in threads:
            _cashier(saver, folder).invoke({"messages": "Refund me."}, on(thread_id))
    with crowd(processes, _approve, db, folder, threads) as workers:
        for thread_id in threads:
            told = [worker.hear() for worker in workers]
            assert told.count("Done.") == 1, told
            assert sum("already answered" in text for text in told) == processes - 1, told
            assert Path(folder, thread_id).read_text() == "paid\n"
    return (
        f"In each of {rounds} rounds the action ran once, and {processes - 1} were told that it was answered."
    )


def _hold(pipe, db, lease):
    def reply(request):
        pipe.send("inside the node")
        pipe.recv()
        return AIMessage("stale")

    with saver_on(db, lease) as saver:
        try:
            create_agent(Rule(reply), [], checkpointer=saver).invoke({"messages": "first"}, on("frozen"))
            pipe.send("wrote")
        except ThreadBusyError:
            pipe.send("refused")


def _freeze(pid, db):
    """Not in the middle of a heartbeat: frozen inside a commit, it would keep SQLite's one write lock."""
    while True:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.05)
        if is_postgres(db):
            return
        with open(f"{db}-wal", "r+b") as wal:
            if whole_file_lock(wal.fileno()).acquire():
                return
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.01)


def frozen_holder(db, lease=None):
    with Worker(_hold, db, lease) as holder, saver_on(db) as saver:
        holder.hear()
        _freeze(holder.process.pid, db)
        started = time.monotonic()
        chat(saver).invoke(None, on("frozen"))
        waited, records = time.monotonic() - started, saver.read("frozen")
        os.kill(holder.process.pid, signal.SIGCONT)
        holder.pipe.send("go on")
        assert holder.hear() == "refused"
        assert saver.read("frozen") == records
        assert turns_of(chat(saver), "frozen") == ["first"]
        assert saver.get_thread("frozen").status == "idle"
    return f"Replaced after {waited:.1f} s. Woken, it got ThreadBusyError and wrote nothing."


def killed_holder(db, lease=None):
    with saver_on(db) as saver:
        with Worker(_hold, db, lease) as holder:
            holder.hear()
        started = time.monotonic()
        chat(saver).invoke(None, on("frozen"))
        waited = time.monotonic() - started
        assert turns_of(chat(saver), "frozen") == ["first"]
    return f"Another process finished the turn {waited:.2f} s after the kill."
