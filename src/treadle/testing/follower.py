"""Following today's log as it is written, record by record, beside a stretch of the recorded one."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile
from threading import RLock
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

from treadle.graph import START, GraphInfo
from treadle.storage.codec.plain import plain
from treadle.storage.codec.trees import Tree
from treadle.storage.log.entries import PRESENT, Caller, CheckpointEntry, JobId, TaskEntry, node_path
from treadle.storage.log.reader import Log, open_log
from treadle.testing.comparison import Comparison, contrast
from treadle.testing.scratch import ScratchSaver
from treadle.testing.stretches import ENDINGS, Stretch

Kind: TypeAlias = Literal["request", "routing", "state", "question", "error"]


@dataclass(frozen=True, slots=True)
class Difference:
    """The first point at which today's graph leaves the recording."""

    kind: Kind
    turn: int
    """Which input it follows, counting from 1."""
    node: str
    """With the subgraphs that it is in, as in `team/writer/model`."""
    checkpoint_id: str
    """The outermost graph's last recorded checkpoint before it."""
    detail: str

    def __str__(self) -> str:
        return (
            f"The {self.kind} differs in turn {self.turn}, at node {self.node!r} "
            f"(after checkpoint {self.checkpoint_id}): {self.detail}"
        )


class Stop(BaseException):
    """Unwinds a run that has differed, or has come to the end of what was recorded."""


class _Planned(NamedTuple):
    node: str
    job: JobId
    arg: Tree


class Follower:
    def __init__(self, recorded: Log, stretch: Stretch, saver: ScratchSaver, ignore: Collection[str]) -> None:
        self.recorded = recorded
        self.stretch = stretch
        self.difference: Difference | None = None
        self.steps = 0
        self.programs: dict[str, GraphInfo] = {}
        """Today's graph in each namespace."""
        self.lock = RLock()
        self._saver = saver
        self.today = open_log(saver, recorded.thread_id)
        self._ignore = ignore
        self._comparison = Comparison()
        self._seen = stretch.after
        self._checkpoints: dict[int, int] = {}
        self._jobs: dict[JobId, JobId] = {}
        self._endings: dict[JobId, TaskEntry] = {}
        """Of the jobs whose step is not over."""
        self._tries: dict[JobId, list[str]] = {}
        self._results: dict[JobId, list[TaskEntry]] = {}
        self._last_root = stretch.start.seq

    def twin(self, job: JobId) -> JobId | None:
        """The recorded job that one of today's stands for."""
        return job if job[0] <= self.stretch.after else self._jobs.get(job)

    def recorded_key(self, key: str) -> str:
        return self._comparison.recorded_key(key)

    def differ(self, kind: Kind, node: str, detail: str) -> NoReturn:
        with self.lock:
            checkpoint_id = self.recorded.checkpoint_id(self._last_root)
            self.difference = self.difference or Difference(
                kind, self.stretch.turn, node, checkpoint_id, detail
            )
        raise Stop

    def catch_up(self) -> None:
        """Compare all that was committed since the last time. Raises Stop once anything has differed."""
        with self.lock:
            new = [*takewhile(lambda entry: entry.seq > self._seen, self.today.scan())]
            while new and self.difference is None:
                entry = new.pop()
                self._seen = entry.seq
                if isinstance(entry, CheckpointEntry):
                    self._follow(entry)
                elif isinstance(entry, TaskEntry) and entry.move == "result" and entry.key != PRESENT:
                    self._results.setdefault(entry.job, []).append(entry)
                elif isinstance(entry, TaskEntry) and entry.move in ENDINGS:
                    self._tries.setdefault(entry.job, []).append(entry.move)
                    self._endings[entry.job] = entry
            if self.difference is not None:
                raise Stop

    def last_move(self, job: JobId) -> str | None:
        """How one of today's jobs last ended."""
        return self._tries[job][-1] if job in self._tries else None

    def was_continued(self, job: JobId) -> bool:
        """Whether the recorded job went on from where today's has stopped, as at a gate or a budget."""
        twin, tries = self.twin(job), self._tries.get(job)
        if twin is None or not tries:
            return twin in self.stretch.begun
        return self.stretch.endings.get(twin, [])[:-1].count(tries[-1]) >= tries.count(tries[-1])

    def finish(self) -> None:
        """Compare the jobs of the steps that a pause or an error has left open."""
        self.catch_up()
        for job, entry in self._endings.items():
            self._compare_ending(job, entry, with_writes=True)
            if entry.move != "writes":  # The next stretch starts from the recorded results.
                for result in self._results.get(job, ()):
                    self._compare_result(job, result)

    def _compare_result(self, job: JobId, entry: TaskEntry) -> None:
        twin = self.twin(job)
        if twin and (old := self.stretch.records.get((twin, self.recorded_key(entry.key)))):
            was, now = self.recorded.data(old)["result"], self.today.data(entry)["result"]
            if found := self._comparison.of(was, now, "a call's result"):
                self.differ("state", self._node_of(entry), found)

    def _node_of(self, entry: TaskEntry) -> str:
        checkpoint = self.today.checkpoint(entry.data_base)
        return self._where(checkpoint, next(job.node for job in checkpoint.jobs if job.id == entry.job))

    def _follow(self, entry: CheckpointEntry) -> None:
        ran = self._where(entry, ", ".join(entry.body.get("ran", ())) or START)
        old = self._recorded_twin(entry, ran)
        if old is None:
            return
        states = self.recorded.state(old.seq), self.today.state(entry.seq)
        if "restated" not in entry.body and (found := self._comparison.of_keys(*states, self._ignore)):
            self.differ("state", ran, found)
        before, now = _planned(self.recorded, old, self._renamed(entry)), _planned(self.today, entry, {})
        if [each.node for each in before] != [each.node for each in now]:
            names = (", ".join(each.node for each in jobs) or "END" for jobs in (before, now))
            self.differ("routing", ran, contrast("what runs next", *names))
        for was, new in zip(before, now, strict=True):
            found = self._compare_values(was.arg, new.arg, f"the input of {new.node}")
            if found and "restated" not in entry.body:
                self.differ("state" if new.node == START else "routing", ran, found)
            self._jobs[new.job] = was.job
        self._checkpoints[entry.seq] = old.seq
        self.steps += entry.body.get("ran", [START]) != [START]
        if entry.caller is None:
            self._last_root = old.seq

    def _recorded_twin(self, entry: CheckpointEntry, ran: str) -> CheckpointEntry | None:
        """The recorded checkpoint that one of today's stands for."""
        if "restated" in entry.body:  # Today's graph has migrated it.
            return self.recorded.get(entry.body["replaces"])
        if entry.caller and entry.source == "input":
            job = self.twin(entry.caller[:2])
            old = (
                self.stretch.subgraphs.get(Caller(*job, self.recorded_key(entry.caller.call)))
                if job
                else None
            )
            if old is None and job and (job, "") in self.stretch.records:
                self.differ("routing", ran, "it calls a graph that the recorded node did not call.")
            return old
        for planned in self.today.checkpoint(entry.parent).jobs:
            if planned.id in self._endings:
                self._compare_ending(planned.id, self._endings.pop(planned.id), with_writes=False)
        return self.stretch.successors.get(self._recorded_seq(entry.parent))

    def _compare_ending(self, job: JobId, entry: TaskEntry, *, with_writes: bool) -> None:
        twin, planner = self.twin(job), entry.data_base
        old = self.stretch.records.get((twin, "")) if twin else None
        if old is None:
            # The input step leaves no record when it goes well. Any other job with none was cut short.
            if entry.move == "error" and self._recorded_seq(planner) in self.stretch.successors:
                now = _ending(self.today.data(entry))
                self.differ("error", self._node_of(entry), contrast("how it ends", "finishes", now))
        elif with_writes or old.move != "writes" or entry.move != "writes":
            was, renamed = self.recorded.data(old), self._renamed(self.today.checkpoint(planner))
            self._compare_data(was, self.today.data(entry), self._node_of(entry), renamed)

    def _compare_data(
        self, was: dict[str, Tree], now: dict[str, Tree], node: str, renamed: dict[str, str]
    ) -> None:
        if "writes" in was and "writes" in now:
            self._compare_outcomes(was, now, node, renamed)
        elif "paused" in was and "paused" in now:
            if found := self._comparison.of(_questions(was), _questions(now), "questions"):
                self.differ("question", node, found)
        elif "error" not in was or "error" not in now:
            kind: Kind = "error" if "error" in was or "error" in now else "question"
            self.differ(kind, node, contrast("how it ends", _ending(was), _ending(now)))

    def _recorded_seq(self, seq: int) -> int:
        return seq if seq <= self.stretch.after else self._checkpoints.get(seq, -1)

    def _compare_outcomes(
        self, was: dict[str, Tree], now: dict[str, Tree], node: str, renamed: dict[str, str]
    ) -> None:
        writes = ({k: v for update in each["writes"] for k, v in update.items()} for each in (was, now))
        if found := self._comparison.of_keys(next(writes), next(writes), self._ignore):
            self.differ("state", node, found)
        before, after = ([*each.get("jumps", ()), *each.get("routes", ())] for each in (was, now))
        before = [renamed.get(target, target) if isinstance(target, str) else target for target in before]
        if found := self._comparison.of(before, after, "what runs next"):
            self.differ("routing", node, found)

    def _compare_values(self, was: Tree, now: Tree, what: str) -> str | None:
        if not all(isinstance(each, dict) and "$" not in each for each in (was, now)):
            return self._comparison.of(was, now, what)
        found = self._comparison.of_keys(was, now, self._ignore)
        return found and f"{what}, at {found}"

    def _renamed(self, checkpoint: CheckpointEntry) -> dict[str, str]:
        program = self.programs.get(checkpoint.namespace)
        return dict(program.renamed) if program else {}

    def _where(self, checkpoint: CheckpointEntry, node: str) -> str:
        return "/".join([*node_path(checkpoint.namespace), node])


def _planned(log: Log, entry: CheckpointEntry, renamed: dict[str, str]) -> list[_Planned]:
    args = iter(log.data(entry).get("args", ()))
    jobs = [
        _Planned(renamed.get(job.node, job.node), job.id, next(args) if "arg" in job.marks else None)
        for job in entry.jobs
    ]
    return sorted(jobs, key=lambda each: each.node)


def _questions(data: dict[str, Tree]) -> list[Any]:
    """In a steady order, and without the call id in an approval."""
    values = [each["v"]["value"] for each in data["paused"]]
    values = [
        {k: v for k, v in each.items() if k != "call_id"} if isinstance(each, dict) else each
        for each in values
    ]
    return [value for _, value in sorted({repr(value): value for value in values}.items())]


def _ending(data: dict[str, Tree]) -> str:
    if "paused" in data:
        return f"asks {plain(_questions(data))}" if data["paused"] else "stops at a gate"
    return f"fails with {plain(data['error'])}" if "error" in data else "finishes"
