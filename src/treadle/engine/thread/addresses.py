"""Finding things in a thread: the checkpoint that a config names, and the subgraphs under a job.

A subgraph's namespace is its parent's, then "|node:task id", then ":call" if the job calls several.
One that keeps its state has no task ids in it.
"""

from collections.abc import Iterator

from treadle.engine.interface.config import Config
from treadle.engine.interface.control import START
from treadle.engine.program.nodes import Program
from treadle.engine.thread.checkpoint import Checkpoint, Job, writes_of
from treadle.engine.thread.journal import Reader
from treadle.errors import ConfigError
from treadle.storage.log.baseline import EMPTY
from treadle.storage.log.reader import HIDDEN, Entry, Log
from treadle.storage.log.turns import check_thread_id


def thread_id_of(config: Config) -> str:
    thread_id = config["configurable"].get("thread_id")
    if thread_id is None:
        raise ConfigError(
            "This graph has a checkpointer, so each call must name its thread: "
            "pass {'configurable': {'thread_id': '...'}} as the config."
        )
    return check_thread_id(thread_id)


def locate(log: Log, config: Config) -> Entry | None:
    """The checkpoint with the config's id, or else the latest in its namespace."""
    checkpoint_id = config["configurable"].get("checkpoint_id")
    if not checkpoint_id:
        return log.latest(config["configurable"].get("checkpoint_ns") or "")
    entry = log.find(str(checkpoint_id))
    if entry is None:
        raise ConfigError(
            f"Thread {log.thread_id!r} has no checkpoint {checkpoint_id!r}; it may have been pruned. "
            "Take a config from get_state_history."
        )
    return entry


def namespace_of(entry: Entry) -> str:
    return str(entry["scope"]).removeprefix(HIDDEN)


def is_latest(log: Log, checkpoint: Checkpoint) -> bool:
    latest = log.latest(checkpoint.namespace)
    return latest is not None and latest["seq"] == checkpoint.seq


def child_namespace(namespace: str, node: str, task_id: str, call: str = "") -> str:
    own = f"{node}:{task_id}:{call}" if call else f"{node}:{task_id}"
    return f"{namespace}|{own}" if namespace else own


def node_path(namespace: str) -> list[str]:
    return [part.partition(":")[0].partition("@")[0] for part in namespace.split("|") if part]


def program_at(root: Program, namespace: str) -> Program | None:
    """The graph that runs in a namespace, if that is known. A node's later calls may be of any graph."""
    program = None if "#" in namespace else root
    for name in node_path(namespace):
        node = program.nodes.get(program.renamed.get(name, name)) if program else None
        program = node.subgraph if node and not node.calls_several else None
    return program


def reader_at(log: Log, root: Program, namespace: str) -> Reader:
    """A reader that starts from the thread's cached state, if there is one."""
    recent = log.saver._cache.get(log.thread_id, log.salt)
    if recent is not None:
        log.remember(recent.seq, recent.baseline.trees)
    return Reader(log, program_at(root, namespace), recent.baseline if recent else EMPTY)


def callers(log: Log, entry: Entry) -> Iterator[Entry]:
    """The checkpoints whose jobs called this one's graph, innermost first."""
    while "up" in entry and (caller := log.get(entry["up"][0])) is not None:
        yield (entry := caller)


def waiting_callers(log: Log, root: Program, entry: Entry) -> list[tuple[Checkpoint, Job]] | None:
    """The latest checkpoint and job of each graph above a subgraph's, or None if one has moved on."""
    found = []
    for caller in callers(log, entry):
        namespace = namespace_of(caller)
        latest = reader_at(log, root, namespace).checkpoint(log.latest(namespace) or caller)
        job = next((job for job in latest.jobs if [job.origin, job.index] == entry["up"][:2]), None)
        if job is None or job.outcome is not None:
            return None
        found.append((latest, job))
        entry = caller
    return found


def handed_so_far(reader: Reader, entry: Entry) -> list[dict[str, object]]:
    """Every write of a subgraph between its input and this checkpoint."""
    log, steps = reader.log, []
    while entry["source"] != "input":
        if entry["source"] == "loop":
            earlier = log.entry(entry["parent"])
            writes = writes_of(reader.jobs(earlier, log.data(earlier)))
            steps.append([update for node, updates in writes if node != START for update in updates])
        else:
            steps.append(reader.part(entry, "handed"))
        if entry["source"] == "fork":  # It holds all the earlier ones.
            break
        entry = log.entry(entry["parent"])
    return [update for step in reversed(steps) for update in step]
