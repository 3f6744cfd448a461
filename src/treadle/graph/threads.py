"""ThreadReader: a thread's state, history and steps, with or without the graph that wrote it."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain, pairwise, takewhile
from typing import Any, NamedTuple, cast

from treadle.engine.interface.config import Config
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import isolated
from treadle.engine.run.interrupts import already_answered, match_answers
from treadle.engine.thread import snapshots
from treadle.engine.thread.addresses import is_latest, locate, namespace_of, program_at, reader_at
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.snapshots import StateSnapshot, TaskSnapshot
from treadle.graph.compiled import CompiledGraph
from treadle.storage.codec.trees import Decoder
from treadle.storage.log.reader import Entry, Log
from treadle.storage.log.saver import Saver

Address = Mapping[str, Any]
"""Any of `checkpoint_id` and `checkpoint_ns`. With neither, it is the thread's present."""


class Step(NamedTuple):
    """A checkpoint, with the work that led to it."""

    state: StateSnapshot
    parent: StateSnapshot | None
    ran: tuple[str, ...]
    """The nodes that ran, or that an edit counted as."""
    tasks: tuple[TaskSnapshot, ...]
    """The parent's tasks that made this step. An input, an edit or a fork has none."""
    notes: list[list[Any]]
    """What tasks noted since the checkpoint before it in history, here or in subgraphs, oldest first."""
    was_stopped: bool
    """A task paused or failed on the way, so the time since the parent is not all the graph's."""


class ThreadReader:
    """Reading takes no lease, and every method blocks on the saver."""

    def __init__(self, saver: Saver, thread_id: str, graph: CompiledGraph | None = None) -> None:
        self._saver = saver
        self._thread_id = thread_id
        self._program = cast(Program, graph._program if graph else None)

    def state(self, address: Address | None = None, *, subgraphs: bool = False) -> StateSnapshot:
        return snapshots.get_state(self._program, self._saver, self._config(address), subgraphs)

    def history(
        self,
        address: Address | None = None,
        *,
        before: str | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> Iterator[StateSnapshot]:
        """Newest first, each read when it is asked for. `before` is a checkpoint's id."""
        bound = self._config({"checkpoint_id": before})
        return snapshots.get_history(self._program, self._saver, self._config(address), bound, filter or {})

    def output(self, address: Address | None = None) -> Any:
        """What `invoke` returned if it stopped at that checkpoint, less its interrupts."""
        log, program = self._log(), self._program
        checkpoint = self._checkpoint(log, address)
        if checkpoint is None or program is None:
            return isolated(checkpoint.values) if checkpoint else {}
        is_present = checkpoint.jobs and is_latest(log, checkpoint)
        return program.output.pick(
            snapshots.present_values(program, checkpoint) if is_present else checkpoint.values
        )

    def match_answers(self, resume: Any) -> dict[str, Any]:
        """An answer by the ids of the questions that are open now, or an AnswerError."""
        checkpoint = self._checkpoint(self._log(), None)
        if checkpoint is None:
            raise already_answered(self._thread_id)
        return match_answers(resume, checkpoint, self._thread_id)

    def steps(self, namespace: str = "", *, before: str | None = None) -> Iterator[Step]:
        """A graph's history with what each step did, newest first."""
        log = self._log()
        reader = reader_at(log, self._program, namespace)

        @lru_cache(maxsize=4)  # A checkpoint is mostly read as a parent just before it is read for itself.
        def read(seq: int) -> tuple[Checkpoint, StateSnapshot]:
            checkpoint = reader.checkpoint(log.entry(seq))
            return checkpoint, snapshots._snapshot(
                self._program, log, checkpoint, present=False, subgraphs=False
            )

        bound = locate(log, self._config({"checkpoint_id": before})) if before else None
        entries = log.history(namespace, bound["seq"] if bound else None)
        for seq, since in pairwise(chain((entry["seq"] for entry in entries), [0])):
            checkpoint, state = read(seq)
            parent, earlier = (
                read(checkpoint.parent) if checkpoint.parent and log.get(checkpoint.parent) else (None, None)
            )
            tasks, stopped = list[TaskSnapshot](), False
            if parent and checkpoint.source == "loop":
                program = program_at(self._program, namespace)
                tasks = [
                    snapshots.task_snapshot(program, log.thread_id, log.salt, parent, job)
                    for job in parent.jobs
                    if not job.applied
                ]
                stopped = any(
                    e.get("data", {}).keys() & {"paused", "error"} for e in log.task_entries(parent.seq)
                )
            yield Step(
                state,
                earlier,
                tuple(checkpoint.ran),
                tuple(tasks),
                _notes(log, namespace, since, seq),
                stopped,
            )

    def _config(self, address: Address | None) -> Config:
        return {"configurable": {**(address or {}), "thread_id": self._thread_id}}

    def _log(self) -> Log:
        thread = self._saver.get_thread(self._thread_id)
        return Log(self._saver, self._thread_id, thread.salt if thread else "")

    def _checkpoint(self, log: Log, address: Address | None) -> Checkpoint | None:
        entry = locate(log, self._config(address))
        return None if entry is None else reader_at(log, self._program, namespace_of(entry)).checkpoint(entry)


def _notes(log: Log, namespace: str, since: int, until: int) -> list[list[Any]]:
    def is_own(entry: Entry) -> bool:
        if "notes" not in entry.get("data", ()):
            return False
        planner = log.get(int(entry["scope"][1:]))
        return not namespace or (
            planner is not None and f"{namespace_of(planner)}|".startswith(f"{namespace}|")
        )

    entries = [*takewhile(lambda entry: entry["seq"] > since, log.scan(None, until))]
    decoder = Decoder(lenient=True)
    return [
        note
        for entry in reversed(entries)
        if is_own(entry)
        for note in decoder.decode(log.data(entry)["notes"])
    ]
