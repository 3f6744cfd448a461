"""Running today's graph against a recorded thread."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias, TypedDict, Unpack

from treadle import flows
from treadle.errors import ConfigError, GraphDefinitionError, GraphRecursionError
from treadle.flows import Flow
from treadle.graph import ABSENT, AnyConfig, CompiledGraph, Wrapper, as_task, merge_configs
from treadle.storage.codec.decoding import Decoder
from treadle.storage.log.entries import CheckpointEntry
from treadle.storage.log.export import read_export
from treadle.storage.log.reader import Log
from treadle.storage.stores import InMemoryStore
from treadle.testing.follower import Difference, Follower, Stop
from treadle.testing.playback import Following, Playback
from treadle.testing.scratch import ScratchSaver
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
        all_stretches = list(stretches(recorded))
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
        self._saver = ScratchSaver(recorded, Decoder(graph.describe().classes, lenient=True))
        store = InMemoryStore() if options.get("store") is None else options["store"]
        self._graph = graph.with_settings(checkpointer=self._saver, store=store, cache=None)
        self._recorded = recorded
        self._config = config
        self._context = ABSENT if options.get("context") is None else options["context"]
        self._ignore, self._run = _names(options.get("ignore", ())), _names(options.get("run", ()))

    def play(self, stretch: Stretch, result: Replay) -> None:
        self._saver.wind_back(stretch.start, stretch.after)
        follower = Follower(self._recorded, stretch, self._saver, self._ignore)
        follower.programs[""] = self._graph.describe()
        playback = Playback(follower, self._ignore, self._run)
        with suppress(Stop):
            with suppress(Stop):
                while self._go_on(follower, [Following(playback, follower), playback]):
                    pass
            follower.finish()
        if playback.refusal is not None:
            raise playback.refusal
        result.turns, result.difference = stretch.turn, follower.difference
        result.steps += follower.steps
        result.model_calls += playback.model_calls
        result.tool_calls += playback.tool_calls

    def _go_on(self, follower: Follower, middleware: list[Wrapper]) -> bool:
        """Make one run. Says whether to make another, as the recorded one too was stopped and continued."""
        head, failure = self._saver.head, None
        try:
            flows.run(as_task(None, self._one_run(_latest(follower), follower.today, middleware)))
        except GraphRecursionError:
            pass
        except Exception as error:
            failure = error
        follower.catch_up()
        jobs = _latest(follower).jobs
        if failure is not None and not any(follower.last_move(job.id) == "error" for job in jobs):
            nodes = ", ".join(job.node for job in jobs)
            if isinstance(failure, GraphDefinitionError) and self._saver.head == head:
                follower.differ("routing", nodes, str(failure))
            follower.differ("error", nodes, repr(failure))
        left = [job.id for job in jobs if follower.last_move(job.id) != "writes"]
        return self._saver.head > head and any(map(follower.was_continued, left))

    def _one_run(self, start: CheckpointEntry, log: Log, middleware: list[Wrapper]) -> Flow[None]:
        metadata = Decoder().decode(log.data(start).get("metadata", {}))
        recorded = {"model": metadata.pop("model", None), "metadata": metadata}
        own = {"thread_id": log.thread_id, "checkpoint_id": "", "checkpoint_ns": ""}
        config = merge_configs(recorded, self._config, own)
        config["configurable"].pop("idempotency_key", None)
        yield from self._graph.prepare(None, config, context=self._context, middleware=middleware).flow()


def _latest(follower: Follower) -> CheckpointEntry:
    return follower.today.latest() or follower.stretch.start


def _names(given: Collection[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)
