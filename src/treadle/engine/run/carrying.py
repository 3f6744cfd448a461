"""What an edit means for the subgraphs that were begun before it.

A subgraph works on a copy of what it was given. If an edit only adds to that, as by appending to a list or
setting a key that had no value, the addition is passed down and the subgraph goes on. If the edit changes
or removes any of it, all that the subgraph has worked out since is in doubt, and it starts afresh.
"""

from collections.abc import Sequence
from typing import Any

from treadle.engine.interface.control import ABSENT
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import Update, Values
from treadle.engine.program.state.validation import is_same
from treadle.engine.thread.jobs import Job


def carried_past(program: Program, job: Job, edits: Sequence[Update], before: Values, after: Values) -> Job:
    """The job that goes on after an edit of the state: this one, or a new one like it.

    What a node's code gives to a graph is known only when that code runs again, which `edited` waits for.
    """
    node = program.nodes.get(job.node)
    keys = {
        key for edit in edits for key in edit if not is_same(before.get(key, ABSENT), after.get(key, ABSENT))
    }
    if node is None or not job.origin or job.outcome is not None or job.is_sent:
        return job
    if node.graph is not None:
        keys &= {*node.view.keys} & {*node.graph.input.keys}
        if not all(only_adds(before.get(key, ABSENT), after.get(key, ABSENT)) for key in keys):
            return job.afresh()
    job.edited |= keys
    return job


def only_adds(old: Any, new: Any) -> bool:
    if old is ABSENT or is_same(old, new):
        return True
    if isinstance(old, list) and isinstance(new, list):
        return is_same(old, new[: len(old)])
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and only_adds(value, new[key]) for key, value in old.items())
    return isinstance(old, set) and isinstance(new, set) and old <= new
