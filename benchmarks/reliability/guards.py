"""Approvals and budgets, in processes that are killed just after the effect that they guard."""

import os
import signal
from pathlib import Path

from benchmarks.reliability.processes import Rule, Worker, on, saver_on
from treadle import AIMessage, Budget, BudgetExceededError, Command, create_agent, tool


def _note_and_die(ledger):
    with Path(ledger).open("a") as file:
        file.write("x")
    os.kill(os.getpid(), signal.SIGKILL)


def _payer(saver, ledger):
    pay = tool("pay", needs_approval=True)(lambda: _note_and_die(ledger))
    return create_agent(
        Rule(lambda request: AIMessage(tool_calls=[{"name": "pay"}])), [pay], checkpointer=saver
    )


def _go_on(pipe, make, db, ledger, given, lease):
    with saver_on(db, lease) as saver:
        try:
            pipe.send(make(saver, ledger).invoke(given, on(make.__name__))["__interrupt__"][0].value)
        except BudgetExceededError:
            pipe.send("stopped")


def _outcome(*args):
    """What a run in another process ended with, or None if it was killed."""
    with Worker(_go_on, *args) as worker:
        try:
            return worker.hear()
        except EOFError:
            return None


def killed_after_approval(db, folder, rounds, lease=None):
    """An approved tool is killed after its effect. Going on must ask again, and run nothing."""
    ledger = Path(folder, "payments")
    _outcome(_payer, db, ledger, {"messages": "Pay."}, lease)
    for approvals in range(1, rounds + 1):
        assert _outcome(_payer, db, ledger, Command(resume=True), lease) is None
        assert "cut off" in _outcome(_payer, db, ledger, None, lease)["reason"]
        assert len(ledger.read_text()) == approvals
    return f"{rounds} approvals led to {len(ledger.read_text())} executions."


def _spender(saver, ledger):
    model = Rule(lambda request: _note_and_die(ledger))
    return create_agent(model, budget=Budget(model_calls=2), checkpointer=saver)


def killed_on_a_budget(db, folder, lease=None):
    """Every model call kills its process, and the turn is restarted until its budget stops it."""
    ledger = Path(folder, "calls")
    endings = [_outcome(_spender, db, ledger, given, lease) for given in ({"messages": "Hi"}, None, None)]
    assert (endings, ledger.read_text()) == ([None, None, "stopped"], "xx")
    return "The turn made 2 model calls, over 3 processes, under a limit of 2."
