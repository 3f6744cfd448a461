"""Where a graph runs within a thread.

A subgraph's namespace is its parent's, then "|node:task id", then ":call" if the job calls several graphs.
One that keeps its state from call to call has no task ids in it.
"""

import re
from enum import Enum
from typing import NamedTuple

from treadle.engine.interface.config import Config
from treadle.errors import ConfigError
from treadle.storage.log.entries import Caller, CheckpointEntry
from treadle.storage.log.reader import Log
from treadle.storage.log.turns import check_thread_id

LASTING = "="
"""Starts the name of a call that is a whole namespace: that of a subgraph that keeps its state."""


class Role(Enum):
    ROOT = "the outermost graph"
    NODE = "a node of its parent"
    CALLED = "called from a node's code"


NODE = Role.NODE
"""Each step of a subgraph asks for it, and reading an enum's member is slow."""


class Place(NamedTuple):
    role: Role
    namespace: str = ""
    caller: Caller | None = None
    path: tuple[str, ...] = ()
    """The names of the nodes that lead here."""
    stored_path: tuple[str, ...] = ()
    """The same nodes, under their names from before any renaming."""
    stream_path: tuple[str, ...] = ()
    """The namespace that streams show."""
    outer: "Place | None" = None

    def checkpoints_above(self) -> dict[str, int]:
        """The namespace and checkpoint of each graph around this one, outermost first."""
        if self.outer is None or self.caller is None:
            return {}
        return {**self.outer.checkpoints_above(), self.outer.namespace: self.caller.origin}


ROOT = Place(Role.ROOT)


def thread_id_of(config: Config) -> str:
    thread_id = config["configurable"].get("thread_id")
    if thread_id is None:
        raise ConfigError(
            "This graph has a checkpointer, so each call must name its thread: "
            "pass {'configurable': {'thread_id': '...'}} as the config."
        )
    return check_thread_id(thread_id)


def locate(log: Log, config: Config) -> CheckpointEntry | None:
    """The checkpoint with the config's id, or else the latest in its namespace."""
    checkpoint_id = config["configurable"].get("checkpoint_id")
    if not checkpoint_id:
        namespace = config["configurable"].get("checkpoint_ns") or ""
        # A stream's namespace, joined by "|", has a later call's number as a level of its own.
        return log.latest(namespace and re.sub(r"(:[0-9a-f-]{36})\|(\d+)(?=\||$)", r"\1:#\2", namespace))
    entry = log.find(str(checkpoint_id))
    if entry is None:
        raise ConfigError(
            f"Thread {log.thread_id!r} has no checkpoint {checkpoint_id!r}; it may have been pruned. "
            "Take a config from get_state_history."
        )
    return entry


def is_latest(log: Log, namespace: str, seq: int) -> bool:
    latest = log.latest(namespace)
    return latest is not None and latest.seq == seq


def callers(log: Log, entry: CheckpointEntry) -> list[CheckpointEntry]:
    """The checkpoints whose jobs called this one's graph, innermost first, as far as none was pruned."""
    found = []
    while entry.caller and (caller := log.get(entry.caller.origin)) is not None:
        found.append(entry := caller)
    return found


def child_namespace(namespace: str, node: str, task_id: str, call: str = "") -> str:
    if call.startswith(LASTING):
        return call.removeprefix(LASTING)
    own = f"{node}:{task_id}:{call}" if call else f"{node}:{task_id}"
    return f"{namespace}|{own}" if namespace else own
