"""A state that records what ran, and short ways to build graphs on it."""

import operator
from typing import Annotated, TypedDict

from treadle import Record, StateGraph

THREAD = {"configurable": {"thread_id": "t"}}


class Logged(TypedDict, total=False):
    log: Annotated[list, operator.add]
    note: str


def logs(entry):
    return lambda state: {"log": [entry]}


def chain(**nodes):
    """A builder that runs these nodes one after another. None stands for a node that logs its name."""
    named = [(name, node or logs(name)) for name, node in nodes.items()]
    return StateGraph(Logged).add_sequence(named).add_entry(named[0][0])


def side_by_side(**nodes):
    builder = StateGraph(Logged)
    for name, node in nodes.items():
        builder.add_node(name, node or logs(name)).add_entry(name)
    return builder


def count_fetched(saver, monkeypatch):
    """A list that gains every record that the saver reads from now on."""
    fetched = []

    def counted(read):
        def counting(*args, **options):
            found = read(*args, **options)
            fetched.extend(found if type(found) is list else (Record(seq, "", found[seq]) for seq in found))
            return found

        return counting

    for name in ("read", "read_some"):
        monkeypatch.setattr(saver, name, counted(getattr(saver, name)))
    return fetched
