"""Following today's log as it is written, record by record, beside a stretch of the recorded one."""

from collections.abc import Collection
from dataclasses import dataclass
from threading import RLock
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

from treadle.engine.interface.control import START
from treadle.engine.thread.addresses import namespace_of, node_path
from treadle.graph import GraphInfo
from treadle.storage.codec.plain import plain
from treadle.storage.codec.trees import Tree
from treadle.storage.log.appender import Appender
from treadle.storage.log.export import jobs_of
from treadle.storage.log.reader import Entry, Log, data_base_of, is_checkpoint
from treadle.testing.comparison import Comparison, contrast
from treadle.testing.stretches import JobId, Stretch, ending_of, job_of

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
    def __init__(self, recorded: Log, stretch: Stretch, writer: Appender, ignore: Collection[str]) -> None:
        self.recorded = recorded
        self.stretch = stretch
        self.difference: Difference | None = None
        self.steps = 0
        self.programs: dict[str, GraphInfo] = {}
        """Today's graph in each namespace."""
        self.lock = RLock()
        self._writer = writer
        self._today = Log(writer.saver, writer.thread_id, writer.salt)
        self._today.remember(stretch.start["seq"], recorded.state(stretch.start["seq"]))
        self._ignore = ignore
        self._comparison = Comparison()
        self._seen = stretch.after
        self._checkpoints: dict[int, int] = {}
        self._jobs: dict[JobId, JobId] = {}
        self._endings: dict[JobId, Entry] = {}
        """Of the jobs whose step is not over."""
        self._tries: dict[JobId, list[str]] = {}
        self._results: dict[JobId, list[Entry]] = {}
        self._last_root = stretch.start["seq"]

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
        """Compare all that was written since the last time. Raises Stop once anything has differed."""
        with self.lock:
            self._writer.flush()
            while self.difference is None and self._seen < self._writer.stored:
                self._seen += 1
                entry = self._today.entry(self._seen)
                if entry["scope"].startswith("!"):  # A memo, such as a budget's.
                    continue
                if is_checkpoint(entry):
                    self._follow(entry)
                elif "result" in entry["data"]:
                    self._results.setdefault(job_of(entry), []).append(entry)
                elif ending := ending_of(entry):
                    self._tries.setdefault(job_of(entry), []).append(ending)
                    self._endings[job_of(entry)] = entry
            if self.difference is not None:
                raise Stop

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
            if "writes" not in entry["data"]:  # The next stretch starts from the recorded results.
                for result in self._results.get(job, ()):
                    self._compare_result(job, result)

    def _compare_result(self, job: JobId, entry: Entry) -> None:
        twin = self.twin(job)
        if twin and (old := self.stretch.records.get((twin, self.recorded_key(entry["key"])))):
            was, now = self.recorded.data(old)["result"], self._today.data(entry)["result"]
            if found := self._comparison.of(was, now, "a call's result"):
                self.differ("state", self._node_of(entry), found)

    def _node_of(self, entry: Entry) -> str:
        checkpoint, job = self._today.entry(data_base_of(entry)), job_of(entry)
        return self._where(checkpoint, next(name for name, each in jobs_of(checkpoint) if each == job))

    def _follow(self, entry: Entry) -> None:
        ran = self._where(entry, ", ".join(entry.get("ran", ())) or START)
        if entry["source"] == "input":
            caller = self.twin((entry["up"][0], entry["up"][1]))
            old = self.stretch.subgraphs.get((*caller, self.recorded_key(entry["up"][2]))) if caller else None
            if old is None and caller and (caller, "") in self.stretch.records:
                self.differ("routing", ran, "it calls a graph that the recorded node did not call.")
        else:
            parent = entry["parent"]
            for _, job in jobs_of(self._today.entry(parent)):
                if job in self._endings:
                    self._compare_ending(job, self._endings.pop(job), with_writes=False)
            old = self.stretch.successors.get(self._recorded_seq(parent))
        if old is None:
            return
        states = self.recorded.state(old["seq"]), self._today.state(entry["seq"])
        if found := self._comparison.of_keys(*states, self._ignore):
            self.differ("state", ran, found)
        renamed = self._renamed(entry)
        before, now = _planned(self.recorded, old, renamed), _planned(self._today, entry, {})
        if [each.node for each in before] != [each.node for each in now]:
            names = (", ".join(each.node for each in jobs) or "END" for jobs in (before, now))
            self.differ("routing", ran, contrast("what runs next", *names))
        for was, new in zip(before, now, strict=True):
            if found := self._compare_values(was.arg, new.arg, f"the input of {new.node}"):
                self.differ("state" if new.node == START else "routing", ran, found)
            self._jobs[new.job] = was.job
        self._checkpoints[entry["seq"]] = old["seq"]
        self.steps += entry.get("ran", [START]) != [START]
        if "up" not in entry:
            self._last_root = old["seq"]

    def _compare_ending(self, job: JobId, entry: Entry, *, with_writes: bool) -> None:
        twin, planner = self.twin(job), data_base_of(entry)
        old = self.stretch.records.get((twin, "")) if twin else None
        if old is None:
            # The input step leaves no record when it goes well. Any other job with none was cut short.
            if "error" in entry["data"] and self._recorded_seq(planner) in self.stretch.successors:
                now = _ending(self._today.data(entry))
                self.differ("error", self._node_of(entry), contrast("how it ends", "finishes", now))
        elif with_writes or "writes" not in old["data"] or "writes" not in entry["data"]:
            was, renamed = self.recorded.data(old), self._renamed(self._today.entry(planner))
            self._compare_data(was, self._today.data(entry), self._node_of(entry), renamed)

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

    def _renamed(self, checkpoint: Entry) -> dict[str, str]:
        program = self.programs.get(namespace_of(checkpoint))
        return dict(program.renamed) if program else {}

    def _where(self, checkpoint: Entry, node: str) -> str:
        return "/".join([*node_path(namespace_of(checkpoint)), node])


def _planned(log: Log, entry: Entry, renamed: dict[str, str]) -> list[_Planned]:
    args, jobs = iter(log.data(entry).get("args", ())), []
    for marks, (node, job) in zip(entry.get("next", ()), jobs_of(entry), strict=True):
        arg = next(args) if isinstance(marks, dict) and "arg" in marks else None
        jobs.append(_Planned(renamed.get(node, node), job, arg))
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
