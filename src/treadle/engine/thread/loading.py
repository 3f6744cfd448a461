"""Rebuilding checkpoints, with their jobs, from a thread's log. Every read and every run comes this way."""

from collections.abc import Iterator
from typing import Any

from treadle.engine.interface.control import ABSENT, START, Send
from treadle.engine.program.nodes import Program, join_key
from treadle.engine.program.outcomes import Outcome
from treadle.engine.program.state import Update, vouched
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.jobs import Job, writes_of
from treadle.engine.thread.migrations import migrate, pending_migrations
from treadle.engine.thread.programs import programs_at
from treadle.storage.codec.decoding import Decoder
from treadle.storage.codec.trees import Tree
from treadle.storage.log.appender import NEW_CHAIN
from treadle.storage.log.baseline import EMPTY, Baseline
from treadle.storage.log.entries import PRESENT, CheckpointEntry, TaskEntry, bulk_of
from treadle.storage.log.reader import Log


class Loader:
    """Loads one graph's checkpoints, and can do so without the graph. It blocks on the saver."""

    def __init__(self, log: Log, program: Program | None, known: Baseline | None = None) -> None:
        self.log = log
        self.program = program
        self._renamed = program.renamed if program else {}
        self._decoder = Decoder(program.classes, program.channels.keys) if program else Decoder()
        self._known = known or (log.recent.baseline if log.recent else EMPTY)
        """Values that need not be decoded again, where a checkpoint has the very same trees."""

    @classmethod
    def at(cls, log: Log, root: Program | None, entry: CheckpointEntry) -> "Loader":
        """The loader for whichever of the root's subgraphs wrote this entry."""
        return cls(log, next(iter(programs_at(log, root, entry)), None))

    def load(self, entry: CheckpointEntry) -> Checkpoint:
        """The checkpoint, with all that its jobs have done so far."""
        program = self.program
        if program is None or not pending_migrations(program, self.log, entry):
            checkpoint = self._as_stored(entry)
            if program is not None:
                checkpoint.values = program.channels.filled(
                    checkpoint.values, validated="validated" in entry.body
                )
            return checkpoint
        # Old values may be of classes that are gone. A migration gets those as plain dicts.
        old = Loader(self.log, program, EMPTY)
        old._decoder = Decoder(program.classes, lenient=True)
        checkpoint = old._as_stored(entry)
        present = self.log.present(entry, self.log.progress(entry))
        migrate(program, self.log, entry, checkpoint, present and old._decoder.update(present))
        return checkpoint

    def jobs(self, entry: CheckpointEntry) -> list[Job]:
        if "next" not in entry.body:
            return []
        args, progress = iter(self.log.data(entry).get("args", ())), self.log.progress(entry)
        jobs = []
        for node, job_id, marks in entry.jobs:
            job = Job(self._name(node), self._decoder.argument(next(args)) if "arg" in marks else ABSENT)
            job.planned_as, (job.origin, job.index) = node, job_id
            job.jumped, job.doubts = "jumped" in marks, "doubts" in marks
            job.edited = frozenset(marks.get("edited", ()))
            for moved in progress[job_id]:
                if moved.key != PRESENT:
                    job.advance(moved.move, self._value_of(moved), moved.key)
            if "applied" in marks:
                job.advance("applied")
            jobs.append(job)
        return jobs

    def since_input(self, entry: CheckpointEntry) -> Iterator[CheckpointEntry]:
        """A subgraph's checkpoint, and those before it back to the input of its call."""
        earlier: CheckpointEntry | None = entry
        while earlier is not None:
            yield earlier
            earlier = None if earlier.source == "input" else self.log.get(earlier.parent)

    def handed(self, entry: CheckpointEntry) -> list[Update]:
        """Every write of a subgraph between its input and this checkpoint."""
        steps: list[list[Update]] = []
        for each in self.since_input(entry):
            if each.source == "loop":
                writes = writes_of(self.jobs(self.log.checkpoint(each.parent)))
                steps.append([update for node, updates in writes if node != START for update in updates])
            else:
                steps.append([*map(self._decoder.update, self.log.data(each).get("handed", ()))])
            if each.source == "fork" or "restated" in each.body:  # It holds all the earlier ones.
                break
        return [update for step in reversed(steps) for update in step]

    def decode_update(self, tree: Tree) -> Update:
        update: Update = self._decoder.update(tree)
        return update

    def _as_stored(self, entry: CheckpointEntry) -> Checkpoint:
        log, body = self.log, entry.body
        values, self._known = self._known.load(log.state(entry.seq), self._decoder)
        with log.parsing():
            checkpoint = Checkpoint(body["step"], body["source"], values, self.jobs(entry))
            checkpoint.seq, checkpoint.parent, checkpoint.at = entry.seq, entry.parent, body["at"]
            checkpoint.namespace, checkpoint.caller = entry.namespace, entry.caller
            checkpoint.baseline, checkpoint.had_context = self._known, "context" in body
            weight, limit = body.get("chain", NEW_CHAIN)
            # A record cannot state its own size, and a turn's last record is often its largest.
            checkpoint.chain = (0 if "values" in body else weight + bulk_of(entry.size)), limit
            checkpoint.ran = [*map(self._name, body.get("ran", ()))]
            if "joins" in body or "deferred" in body:
                checkpoint.joins = dict(self._joins(body.get("joins", {})))
                checkpoint.deferred = frozenset(map(self._name, body.get("deferred", ())))
            if "data" in body and (data := log.data(entry)):
                checkpoint.metadata = self._decoder.decode(data.get("metadata", {}))
                checkpoint.upward = self._decoder.decode(data.get("upward", []))
                checkpoint.jumps = self._targets(data.get("jumps", []))
        return checkpoint

    def _value_of(self, entry: TaskEntry) -> Any:
        data = self.log.data(entry)
        if entry.move != "writes":
            return self._decoder.decode(data[entry.move])
        return Outcome(
            vouched([*map(self._decoder.update, data["writes"])], data.get("vouched", ())),
            self._targets(data.get("routes", [])),
            self._targets(data.get("jumps", [])),
            self._decoder.decode(data.get("upward", [])),
        )

    def _name(self, name: str) -> str:
        return self._renamed.get(name, name)

    def _targets(self, tree: Tree) -> list[str | Send]:
        found = self._decoder.argument(tree)
        return [self._name(to) if isinstance(to, str) else Send(self._name(to.node), to.arg) for to in found]

    def _joins(self, stored: dict[str, list[str]]) -> Iterator[tuple[str, frozenset[str]]]:
        for old_key, seen in stored.items():
            *sources, target = map(self._name, old_key.split("|"))
            key = join_key(sources, target)
            if self.program is None or key in self.program.joins:
                yield key, frozenset(map(self._name, seen))
