"""A long task on files whose process is killed again and again. It must end as an undisturbed one does.

Every edit adds a line before a marker, so one that is lost, repeated or out of order shows in the files.
"""

import os
import random
import signal
import time
from pathlib import Path
from tempfile import mkdtemp
from threading import Timer

from benchmarks.reliability.processes import Rule, Worker, on, saver_on
from treadle import AIMessage, Command, InMemorySaver, Plan, Workspace, create_agent

PLACES = ("thread", "folder", "approved folder")
LONGEST_FUSE = 0.02


def _call(name, **args):
    return {"name": name, "args": args}


def _adding(path, marker, line):
    return _call("edit_file", path=path, old_text=marker, new_text=f"{line}\n{marker}")


def _calls_at(step):
    if step == 0:
        return [
            _call("write_file", path="log", text="END"),
            _call("write_file", path="team", text="<a>\n<b>"),
        ]
    more = [
        [_call("update_plan", steps=[{"text": f"Step {step}", "status": "in_progress"}])],
        [_call("write_file", path=f"parts/{step}", text="END"), _adding(f"parts/{step}", "END", step)],
        [_call("helper", task=f"{name} {step}") for name in "ab"],
        [_call("delete_file", path=f"parts/{step - 2}")] if step % 2 else [_call("read_file", path="team")],
        [_adding("log", "END", f"{step} again")],
    ]
    return [_adding("log", "END", step), *more[step % 5]]


def _help(request):
    if request[-1].type == "tool":
        return AIMessage(request[-1].text)
    return AIMessage(tool_calls=[_adding("team", f"<{request[-1].text[0]}>", request[-1].text)])


def _agent(saver, place, folder, steps, at_step):
    def lead(request):
        step = sum(message.type == "ai" for message in request)
        at_step(step)
        return AIMessage(tool_calls=_calls_at(step)) if step < steps else AIMessage("Done.")

    workspace = Workspace(None if place == "thread" else folder, needs_approval=place == "approved folder")
    helper = create_agent(Rule(_help), name="helper", middleware=[workspace])
    return create_agent(Rule(lead), [helper], middleware=[workspace, Plan()], checkpointer=saver)


def _finish(saver, place, folder, steps, at_step=lambda step: None):
    """Go on from wherever the thread is, and approve whatever it asks. Gives the files, plan and results."""
    agent, thread = _agent(saver, place, folder, steps, at_step), on(place)
    state = agent.invoke(None if agent.get_state(thread).created_at else {"messages": "Go"}, thread)
    while questions := state.get("__interrupt__"):
        state = agent.invoke(Command(resume={question.id: True for question in questions}), thread)
    on_disk = {str(p.relative_to(folder)): p.read_text() for p in Path(folder).rglob("*") if p.is_file()}
    results = [(each.status, each.text) for each in state["messages"] if each.type == "tool"]
    return state["files"] | on_disk, state["plan"], results


def _run_until_killed(pipe, db, lease, place, folder, steps, fatal_step, fuse):
    def at_step(step):
        if step >= fatal_step and not timer.ident:
            timer.start()
        if step >= min(fatal_step + 4, steps):
            time.sleep(600)  # However quick the machine, the kill comes before the next one is due.

    timer = Timer(fuse, os.kill, [os.getpid(), signal.SIGKILL])
    _finish(saver_on(db, lease), place, folder, steps, at_step)


def killed_again_and_again(db, scratch, steps, kills, lease=None, places=PLACES):
    chance = random.Random(18)
    expected = _finish(InMemorySaver(), "thread", mkdtemp(dir=scratch), steps)
    files, _, results = expected
    assert {status for status, _ in results} == {"success"} and len(files["log"].splitlines()) > steps
    for place in places:
        folder = mkdtemp(dir=scratch)
        for kill in range(kills):
            fatal = kill * steps // kills + chance.randrange(5), chance.uniform(0, LONGEST_FUSE)
            with Worker(_run_until_killed, db, lease, place, folder, steps, *fatal) as worker:
                worker.process.join()
                assert worker.process.exitcode == -signal.SIGKILL
        with saver_on(db) as saver:
            assert _finish(saver, place, folder, steps) == expected, place
    return (
        f"{steps} steps with {len(results)} tool calls and {kills} kills, in each of: {', '.join(places)}. "
        f"All ended with the {len(files)} files, the plan and the results of an undisturbed run."
    )
