"""Running today's graph against a recorded thread."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, TypeAlias, TypedDict, Unpack

from treadle import flows
from treadle.engine.interface.control import Pause
from treadle.engine.interface.current import running_task
from treadle.engine.observe.listeners import equip
from treadle.engine.run.context import Frame
from treadle.engine.run.loop import advance, check_nodes_exist
from treadle.engine.thread.journal import Reader
from treadle.errors import ConfigError, GraphDefinitionError, GraphRecursionError
from treadle.graph import Wrapper, add_observer, remove_observer
from treadle.graph.compiled import AnyConfig, CompiledGraph
from treadle.storage.log.appender import Appender
from treadle.storage.log.baseline import EMPTY
from treadle.storage.log.export import jobs_of, read_export
from treadle.storage.log.reader import Entry, Log
from treadle.storage.savers import InMemorySaver
from treadle.storage.stores import InMemoryStore
from treadle.testing.follower import Difference, Follower, Stop
from treadle.testing.playback import Following, Playback
from treadle.testing.stretches import Stretch, stretches

Exported: TypeAlias = str | PathLike[str] | Mapping[str, Any]


class ReplayOptions(TypedDict, total=False):
    context: Any
    store: Any
    """What nodes get as the store. By default an empty one, never the graph's own."""
    ignore: Collection[str]
    """State keys, and parts of a request: "system_prompt", "tools", "settings", "history"."""
    run: Collection[str]
    """Tools and @tasks to run for real. Their own model calls are still replayed."""


@dataclass(slots=True)
class Replay:
    """What was replayed, up to the first difference if there is one."""

    thread_id: str
    turns: int = 0
    steps: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    difference: Difference | None = None

    def __str__(self) -> str:
        counts = {
            "turn": self.turns,
            "step": self.steps,
            "model call": self.model_calls,
            "tool call": self.tool_calls,
        }
        done = ", ".join(f"{number} {noun}{'s' * (number != 1)}" for noun, number in counts.items())
        return str(self.difference or f"Thread {self.thread_id!r} replays with no difference: {done}.")


def replay(
    graph: CompiledGraph, thread: Exported, config: AnyConfig | None = None, **options: Unpack[ReplayOptions]
) -> Replay:
    """Run a graph against an exported thread's model replies and tool results, up to the first difference.

    No model is called, no tool runs, and nothing is stored. The code of the nodes themselves does run.
    """
    return replay_log(graph, read_export(thread), config, **options)


def assert_replays(
    graph: CompiledGraph, thread: Exported, config: AnyConfig | None = None, **options: Unpack[ReplayOptions]
) -> Replay:
    """Fail a test, naming the first difference, unless the graph still does what the thread recorded."""
    __tracebackhide__ = True
    result = replay(graph, thread, config, **options)
    if result.difference is not None:
        raise AssertionError(str(result.difference))
    return result


def replay_log(
    graph: CompiledGraph, recorded: Log, config: AnyConfig | None = None, **options: Unpack[ReplayOptions]
) -> Replay:
    if not isinstance(graph, CompiledGraph):
        raise ConfigError(f"Replay takes a compiled graph, not a {type(graph).__name__}.")
    if unknown := options.keys() - ReplayOptions.__optional_keys__:
        raise TypeError(f"Unexpected argument {unknown.pop()!r}.")
    with recorded.parsing():
        all_stretches = list(stretches(recorded, list(recorded.scan(None))[::-1]))
    if not all_stretches:
        raise ConfigError(
            f"No node ran in what is left of thread {recorded.thread_id!r}, so nothing can replay."
        )
    result, stage = Replay(recorded.thread_id), _Stage(graph, recorded, config, options)
    for stretch in all_stretches:
        stage.play(stretch, result)
        if result.difference is not None:
            break
    return result


class _Stage:
    """A scratch thread, which is wound back to the recorded one before each stretch."""

    def __init__(
        self, graph: CompiledGraph, recorded: Log, config: AnyConfig | None, options: ReplayOptions
    ) -> None:
        self._saver = InMemorySaver()
        self._lease = self._saver.acquire(recorded.thread_id)
        store = InMemoryStore() if options.get("store") is None else options["store"]
        self._graph = CompiledGraph(
            replace(graph._program, checkpointer=self._saver, store=store, cache=None)
        )
        self._recorded = recorded
        self._config = config
        self._context = options.get("context")
        self._ignore, self._run = _names(options.get("ignore", ())), _names(options.get("run", ()))
        self._known = EMPTY

    def play(self, stretch: Stretch, result: Replay) -> None:
        recorded, lease = self._recorded, self._lease
        assert lease is not None
        self._saver.rewrite(lease, recorded.saver.read(recorded.thread_id, before=stretch.after + 1)[::-1])
        log = Appender(self._saver, replace(lease, head=stretch.after))
        log.salt = recorded.salt  # The ids of paused subgraphs and of answered questions hold it.
        log.remember(stretch.start["seq"], recorded.state(stretch.start["seq"]))
        follower = Follower(recorded, stretch, log, self._ignore)
        follower.programs[""] = self._graph.describe()
        playback = Playback(follower, self._ignore, self._run)
        following = Following(playback, follower)
        with _standing_in(following), suppress(Stop):
            start: Entry | None = stretch.start
            with suppress(Stop):
                while start is not None:
                    start = self._go_on(start, log, follower, [following, playback])
            follower.finish()
        if playback.refusal is not None:
            raise playback.refusal
        result.turns, result.difference = stretch.turn, follower.difference
        result.steps += follower.steps
        result.model_calls += playback.model_calls
        result.tool_calls += playback.tool_calls

    def _go_on(
        self, start: Entry, log: Appender, follower: Follower, middleware: list[Wrapper]
    ) -> Entry | None:
        """Make one run. Gives where to start another, if the recorded one too was stopped and continued."""
        frame, head = self._frame(start, log, middleware), log.head
        try:
            check_nodes_exist(frame)
        except GraphDefinitionError as error:
            follower.differ("routing", ", ".join(node for node, _ in jobs_of(start)), str(error))
        try:
            flows.run(advance(frame, resumed=True))
            return None
        except (Pause, GraphRecursionError):
            pass
        except Exception as error:
            if not any(job.error for job in frame.checkpoint.jobs):
                follower.catch_up()
                follower.differ("error", ", ".join(job.node for job in frame.checkpoint.jobs), repr(error))
        follower.catch_up()
        left = [(job.origin, job.index) for job in frame.checkpoint.jobs if job.outcome is None]
        goes_on = log.head > head and any(map(follower.was_continued, left))
        return log.entry(frame.checkpoint.seq) if goes_on else None

    def _frame(self, start: Entry, log: Appender, middleware: list[Wrapper]) -> Frame:
        checkpoint = Reader(log, self._graph._program, self._known).checkpoint(start)
        self._known = checkpoint.baseline
        metadata = dict(checkpoint.metadata)
        recorded = {"model": metadata.pop("model", None), "metadata": metadata, "thread_id": log.thread_id}
        frame = self._graph.with_config(recorded)._frame(
            self._config, {"context": self._context, "middleware": middleware}
        )
        frame.log = frame.run.log = log
        frame.checkpoint = checkpoint
        equip(frame, (), frame.program.middleware)
        for job in checkpoint.jobs:
            frame.run.answers.update(job.answers)
        return frame


def _names(given: Collection[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


@contextmanager
def _standing_in(following: Following) -> Iterator[None]:
    token = running_task.set(None)
    add_observer(following)
    try:
        yield
    finally:
        remove_observer(following)
        running_task.reset(token)
