"""ThreadReader: a thread's state, history and steps, with or without the graph that wrote it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from treadle.engine.interface.config import Config
from treadle.engine.program.state import isolated
from treadle.engine.run.interrupts import already_answered, match_answers
from treadle.engine.thread.loading import Loader
from treadle.engine.thread.places import is_latest, locate
from treadle.engine.thread.reading import Step, history_at, listed, recorded_at, state_at, steps_in
from treadle.engine.thread.snapshots import StateSnapshot
from treadle.engine.thread.tree import ThreadTree, tree_of
from treadle.graph.compiled import CompiledGraph
from treadle.storage.log.reader import Log, steadily
from treadle.storage.saver import Saver

T = TypeVar("T")
Address: TypeAlias = Mapping[str, Any]
"""Any of `checkpoint_id` and `checkpoint_ns`. With neither, it is the thread's present."""


class ThreadReader:
    """Reading takes no lease, and every method blocks on the saver."""

    def __init__(self, saver: Saver, thread_id: str, graph: CompiledGraph | None = None) -> None:
        self._saver = saver
        self._thread_id = thread_id
        self._program = graph._program if graph else None

    def state(self, address: Address | None = None, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread's present state, or the one at `address`."""
        return self._read(partial(state_at, self._program, self._config(address), subgraphs))

    def history(
        self,
        address: Address | None = None,
        *,
        before: str | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> Iterator[StateSnapshot]:
        """Newest first, each read when it is asked for. `before` is a checkpoint's id."""
        listing = partial(history_at, self._program, self._config(address), filter or {})
        return listed(self._saver, self._thread_id, listing, before)

    def steps(self, checkpoint_ids: Sequence[str] | None = None) -> Iterator[Step]:
        """The history with what each step did, newest first. Any ids that are given come in that order."""
        return listed(self._saver, self._thread_id, partial(steps_in, self._program, checkpoint_ids), None)

    def tree(self) -> ThreadTree:
        """How all its checkpoints hang together, and what its tasks noted."""
        return self._read(tree_of)

    def recorded(self, address: Address | None = None) -> list[Any]:
        """The results that a checkpoint's unfinished tasks have recorded so far, such as those of tools."""
        return self._read(partial(recorded_at, self._program, self._config(address)))

    def version(self) -> str:
        """Some text that changes whenever anything is written to the thread."""
        return self._read(lambda log: "".join(log.checkpoint_id(each.seq) for each in islice(log.scan(), 1)))

    def output(self, address: Address | None = None) -> Any:
        """What `invoke` returned if it stopped at that checkpoint, less its interrupts."""

        def read(log: Log) -> Any:
            entry, program = locate(log, self._config(address)), self._program
            if entry is None:
                return {}
            checkpoint = Loader(log, program).load(entry)
            if program is None:
                return isolated(checkpoint.values)
            is_present = checkpoint.jobs and is_latest(log, "", entry.seq)
            return program.output.pick(
                checkpoint.present_values(program) if is_present else checkpoint.values
            )

        return self._read(read)

    def match_answers(self, resume: Any) -> dict[str, Any]:
        """An answer by the ids of the questions that are open now, or an AnswerError."""

        def read(log: Log) -> dict[str, Any]:
            if (entry := log.latest()) is None:
                raise already_answered(self._thread_id)
            return match_answers(resume, Loader(log, self._program).load(entry), self._thread_id)

        return self._read(read)

    def _config(self, address: Address | None) -> Config:
        return {"configurable": {**(address or {}), "thread_id": self._thread_id}}

    def _read(self, read: Callable[[Log], T]) -> T:
        return steadily(self._saver, self._thread_id, read)
