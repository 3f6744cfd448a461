"""Checkpoints and jobs' progress, to and from a thread's log."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from time import time_ns
from typing import Any

from treadle.engine.interface.control import ABSENT, START
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import Update
from treadle.engine.thread.checkpoint import Checkpoint, Job, Outcome
from treadle.errors import StorageError
from treadle.storage.codec.trees import Decoder, Encoder, Tree
from treadle.storage.log.appender import NEW_CHAIN, Appender
from treadle.storage.log.baseline import EMPTY, Baseline
from treadle.storage.log.delta import Packer
from treadle.storage.log.reader import HIDDEN, Entry, Log, task_scope


def write_checkpoint(
    log: Appender,
    checkpoint: Checkpoint,
    base: Checkpoint | None,
    written: Iterable[str],
    outer: Checkpoint | None,
    extra: Mapping[str, Any] | None,
    replaces: int,
) -> None:
    """Buffer a checkpoint whose state is `base`'s but for the `written` keys, and give it its seq.

    A subgraph's first checkpoints give the calling graph's as `outer`, so as not to copy its history.
    """
    stored, chain = (base.baseline, base.chain) if base else (EMPTY, NEW_CHAIN)
    known = outer.baseline if outer else stored
    encoder = known.encoder(log.memo)
    baseline = data_base = stored.after(checkpoint.values, written, encoder) if written else stored
    checkpoint.at, checkpoint.baseline = time_ns() // 1000, baseline
    entry: Entry = {"step": checkpoint.step, "source": checkpoint.source, "at": checkpoint.at}
    if checkpoint.parent:
        entry["parent"] = checkpoint.parent
    if outer and checkpoint.source == "input":
        entry["against"], data_base = outer.seq, known
    elif outer and base and base.step < 0:
        base, stored, chain, baseline.appended = outer, known, NEW_CHAIN, {}
    if base and base.seq != checkpoint.parent:
        entry["base"] = base.seq
    data: dict[str, Tree] = {}
    if checkpoint.jobs:
        entry["next"] = planned = []
        for job in checkpoint.jobs:
            is_plain = job.arg is ABSENT and not job.origin and not job.jumped
            planned.append(job.planned_as if is_plain else _describe(job))
            if job.arg is not ABSENT:
                if not data:
                    data["args"], encoder = [], data_base.encoder(log.memo)
                data["args"].append(_encode_arg(encoder, job))
    if extra:
        data |= {name: encoder.encode(value, "a write") for name, value in extra.items()}
    if checkpoint.metadata:
        data["metadata"] = encoder.encode(checkpoint.metadata, "the config's metadata")
    if data:
        packer = Packer(data_base.trees, True)
        entry["data"] = {name: packer.data(tree) for name, tree in data.items()}
    if checkpoint.ran:
        entry["ran"] = checkpoint.ran
    if checkpoint.joins:
        entry["joins"] = {key: sorted(seen) for key, seen in checkpoint.joins.items()}
    if checkpoint.deferred:
        entry["deferred"] = sorted(checkpoint.deferred)
    if checkpoint.caller:
        entry["up"] = checkpoint.caller
    if replaces:
        entry["replaces"] = replaces
    checkpoint.seq, checkpoint.chain = log.add_checkpoint(
        checkpoint.namespace, entry, baseline, stored, chain
    )


def _describe(job: Job) -> dict[str, Any]:
    marks = {
        "arg": job.arg is not ABSENT,
        "jumped": job.jumped,
        "applied": job.applied,
        "of": job.origin and (job.origin, job.index),
    }
    return {"node": job.planned_as, **{name: mark for name, mark in marks.items() if mark}}


def _encode_arg(encoder: Encoder, job: Job) -> Tree:
    if job.node == START:
        return _encode_updates(encoder, [job.arg], START)[0]
    return encoder.encode(job.arg, "the argument of Send({!r}, ...)", job.node)


def _encode_updates(encoder: Encoder, updates: list[Update], writer: str) -> Tree:
    try:
        return encoder.encode(updates, "an update")
    except StorageError:
        source = "in the input" if writer == START else f"which node {writer!r} wrote"
        for update in updates:  # Only now is it worth finding out which key is at fault.
            for key, value in update.items():
                encoder.encode(value, f"{key!r}, {source}")
        raise


def write_outcome(log: Appender, checkpoint: Checkpoint, job: Job, outcome: Outcome) -> None:
    encoder, pack = checkpoint.baseline.encoder(log.memo), Packer(checkpoint.baseline.trees, True).data
    data = {"writes": pack(_encode_updates(encoder, outcome.updates, job.node))}
    if routes := outcome.routes:
        is_name = len(routes) == 1 and type(routes[0]) is str
        data["routes"] = routes if is_name else pack(encoder.encode(routes, "a Send's argument"))
    if outcome.jumps:
        data["jumps"] = pack(encoder.encode(outcome.jumps, "a Send's argument"))
    if outcome.upward:
        data["upward"] = pack(encoder.encode(outcome.upward, "a Command for the parent"))
    if job.notes:
        data["notes"] = _stored_notes(job.notes, encoder, pack)
    _write_task(log, checkpoint, job, {"task": job.index, "data": data})


def write_progress(
    log: Appender,
    checkpoint: Checkpoint,
    job: Job,
    name: str,
    value: Any,
    where: str,
    notes: Sequence[Any] = (),
    key: str = "",
) -> None:
    """Buffer one of: "result" (under a `key`), "paused", "answers", "called", "error"."""
    encoder, pack = checkpoint.baseline.encoder(log.memo), Packer(checkpoint.baseline.trees, True).data
    data = {name: pack(encoder.encode(value, where))}
    if notes:
        data["notes"] = _stored_notes(notes, encoder, pack)
    entry: Entry = {"task": job.index, "data": data}
    if key:
        entry["key"] = key
    _write_task(log, checkpoint, job, entry)


def _stored_notes(notes: Sequence[Any], encoder: Encoder, pack: Callable[[Tree], Tree]) -> Tree:
    return [[*note[:-1], pack(encoder.encode(note[-1], "a note"))] for note in notes]


def _write_task(log: Appender, checkpoint: Checkpoint, job: Job, entry: Entry) -> None:
    if job.origin != checkpoint.seq:
        entry["against"] = checkpoint.seq
    log.add(task_scope(job.origin), entry)


class Reader:
    """Rebuilds one graph's checkpoints. It blocks on the saver."""

    def __init__(self, log: Log, program: Program | None, known: Baseline = EMPTY) -> None:
        self.log = log
        self._renamed = program.renamed if program else {}
        self._program = program
        self._decoder = Decoder(program.classes, program.channels.keys) if program else Decoder()
        self._known = known

    def checkpoint(self, entry: Entry) -> Checkpoint:
        """The checkpoint, with all that its jobs have done so far."""
        log = self.log
        values, self._known = self._known.load(log.state(entry["seq"]), self._decoder)
        if self._program is not None:
            values = self._program.channels.filled(values)
        with log.parsing():
            data = log.data(entry)
            checkpoint = Checkpoint(entry["step"], entry["source"], values, self.jobs(entry, data))
            checkpoint.seq, checkpoint.parent = entry["seq"], entry.get("parent", 0)
            checkpoint.namespace = entry["scope"].removeprefix(HIDDEN)
            checkpoint.at, checkpoint.baseline = entry["at"], self._known
            checkpoint.chain = tuple(entry.get("chain", NEW_CHAIN))
            checkpoint.caller = tuple(entry["up"]) if "up" in entry else None
            checkpoint.metadata = self._decoder.decode(data.get("metadata", {}))
            checkpoint.ran = [self._name(name) for name in entry.get("ran", ())]
            checkpoint.deferred = frozenset(map(self._name, entry.get("deferred", ())))
            checkpoint.joins = dict(self._joins(entry.get("joins", {})))
        return checkpoint

    def jobs(self, entry: Entry, data: dict[str, Tree]) -> list[Job]:
        args = iter(data.get("args", ()))
        jobs: dict[tuple[int, int], Job] = {}
        for index, described in enumerate(entry.get("next", ())):
            marks: Any = {"node": described} if type(described) is str else described
            job = Job(
                self._name(marks["node"]), self._decoder.argument(next(args)) if "arg" in marks else ABSENT
            )
            job.planned_as = marks["node"]
            job.jumped, job.applied = "jumped" in marks, "applied" in marks
            job.origin, job.index = marks.get("of", (entry["seq"], index))
            jobs[job.origin, job.index] = job
        for origin in {origin for origin, _ in jobs}:
            for progress in self.log.task_entries(origin):
                if (origin, progress["task"]) in jobs:
                    self._advance(jobs[origin, progress["task"]], progress)
        return list(jobs.values())

    def part(self, entry: Entry, name: str) -> list[Any]:
        """One of a checkpoint's `extra` lists."""
        items: list[Any] = self._decoder.decode(self.log.data(entry).get(name, []))
        return items

    def _advance(self, job: Job, entry: Entry) -> None:
        data = {
            name: self._decode(name, tree) for name, tree in self.log.data(entry).items() if name != "notes"
        }
        if "writes" in data:
            routes, jumps = (list(map(self._target, data.get(name, ()))) for name in ("routes", "jumps"))
            job.outcome, job.error = Outcome(data["writes"], routes, jumps, data.get("upward", ())), None
        elif "result" in data:
            job.recorded = {**job.recorded, entry["key"]: data["result"]}
        elif "answers" in data:
            job.answers = {**job.answers, **data["answers"]}
        elif "called" in data:
            job.called = [*job.called, data["called"]]
        elif "paused" in data:
            # A question that is asked again had its answer refused.
            asked = {question.id for question in data["paused"]}
            job.answers = {key: answer for key, answer in job.answers.items() if key not in asked}
            job.interrupts, job.paused, job.error = tuple(data["paused"]), True, None
        else:
            job.outcome, job.error = None, data["error"]

    def _decode(self, name: str, tree: Tree) -> Any:
        if name == "writes":
            return [*map(self._decoder.update, tree)]
        return self._decoder.argument(tree) if name in ("routes", "jumps") else self._decoder.decode(tree)

    def _name(self, name: str) -> str:
        return self._renamed.get(name, name)

    def _target(self, target: Any) -> Any:
        return (
            self._name(target) if type(target) is str else type(target)(self._name(target.node), target.arg)
        )

    def _joins(self, stored: dict[str, list[str]]) -> Iterable[tuple[str, frozenset[str]]]:
        for old_key, seen in stored.items():
            *sources, target = map(self._name, old_key.split("|"))
            key = join_key(sources, target)
            if self._program is None or key in self._program.joins:
                yield key, frozenset(map(self._name, seen))


def join_key(sources: Iterable[str], target: str) -> str:
    return "|".join([*sorted(sources), target])
