"""A thread's checkpoints in the shape that LangGraph's savers give. They are read without their graph."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from treadle.errors import ConfigError
from treadle.storage.codec.decoding import Decoder
from treadle.storage.log.backend import CheckpointTuple, LogBackend
from treadle.storage.log.entries import CheckpointEntry, task_id
from treadle.storage.log.reader import Log, steadily
from treadle.storage.log.turns import check_thread_id

Config = Mapping[str, Any]


def _address(config: Config | None) -> Config:
    return (config or {}).get("configurable", config) or {}


def tuple_at(saver: LogBackend, config: Config) -> CheckpointTuple | None:
    address = _address(config)
    if address.get("thread_id") is None:
        raise ConfigError("Name the thread to read: {'configurable': {'thread_id': '...'}}.")
    # A node's own config names the node, and stands for its thread.
    namespace = address.get("checkpoint_ns") if type(address.get("checkpoint_ns")) is str else ""
    read = partial(_read, address.get("checkpoint_id"), namespace or "")
    return steadily(saver, check_thread_id(address["thread_id"]), read)


def tuples_in(
    saver: LogBackend, config: Config | None, wanted: Config, before: Config | None
) -> Iterator[CheckpointTuple]:
    """With no thread in the config, it goes through them all."""
    address, bound = _address(config), _address(before).get("checkpoint_id")
    given = address.get("thread_id")
    for thread_id in (
        [each.thread_id for each in saver.list_threads()] if given is None else [check_thread_id(given)]
    ):
        for checkpoint_id in steadily(saver, thread_id, partial(_ids, address, bound)):
            found = steadily(saver, thread_id, partial(_read, checkpoint_id, ""))
            if found and all(found.metadata.get(key) == value for key, value in wanted.items()):
                yield found


def _ids(address: Config, before: str | None, log: Log) -> list[str]:
    if address.get("checkpoint_id"):
        return [address["checkpoint_id"]]
    namespaces: list[Any] = [address.get("checkpoint_ns")]
    if namespaces == [None]:
        namespaces = sorted({entry.namespace for entry in log.scan() if isinstance(entry, CheckpointEntry)})
    ids = (log.checkpoint_id(entry.seq) for namespace in namespaces for entry in log.history(namespace or ""))
    return [each for each in ids if before is None or each < before]


def _read(checkpoint_id: str | None, namespace: str, log: Log) -> CheckpointTuple | None:
    entry = (log.find(str(checkpoint_id)) if checkpoint_id else log.latest(namespace)) if log.salt else None
    if entry is None:
        return None

    def config(seq: int) -> dict[str, Any]:
        own = {"checkpoint_ns": entry.namespace, "checkpoint_id": log.checkpoint_id(seq)}
        return {"configurable": {"thread_id": log.thread_id, **own}}

    decoder = Decoder()
    checkpoint = {
        "id": log.checkpoint_id(entry.seq),
        "ts": datetime.fromtimestamp(entry.body["at"] / 1e6, UTC).isoformat(timespec="microseconds"),
        "channel_values": {key: decoder.state_value(key, tree) for key, tree in log.state(entry.seq).items()},
    }
    metadata = decoder.decode(log.data(entry).get("metadata", {}))
    metadata |= {"source": entry.source, "step": entry.body["step"], "parents": _parents(log, entry)}
    parent = config(entry.parent) if entry.parent else None
    return CheckpointTuple(config(entry.seq), checkpoint, metadata, parent, [*_writes(log, entry, decoder)])


def _parents(log: Log, entry: CheckpointEntry) -> dict[str, str]:
    above = log.get(entry.caller.origin) if entry.caller else None
    return {**_parents(log, above), above.namespace: log.checkpoint_id(above.seq)} if above else {}


def _writes(log: Log, entry: CheckpointEntry, decoder: Decoder) -> Iterator[tuple[str, str, Any]]:
    """How each job last ended: with its writes, its questions or its error."""
    for job, moves in log.progress(entry).items():
        endings = [move for move in moves if move.move in ("writes", "paused", "error")]
        if not endings:
            continue
        move, own = endings[-1].move, task_id(log.salt, job)
        tree = log.data(endings[-1])[move]
        if move == "writes":
            yield from ((own, key, value) for each in tree for key, value in decoder.update(each).items())
        else:
            yield own, "__interrupt__" if move == "paused" else "__error__", decoder.decode(tree)
