"""A compiled graph's ways to read, edit and steer its threads. Each pair of twins shares one flow."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import (
    Any,
    TypeAlias,
)

from treadle import flows
from treadle.engine.interface.config import Config, merge
from treadle.engine.interface.current import current_task
from treadle.engine.program.nodes import Program
from treadle.engine.run.frame import Frame, Run
from treadle.engine.run.holding import on_thread
from treadle.engine.thread import reading
from treadle.engine.thread.places import thread_id_of
from treadle.engine.thread.snapshots import StateSnapshot, describe
from treadle.errors import ConfigError, InvalidUpdateError, did_you_mean
from treadle.flows import Flow
from treadle.graph.running import (
    AnyConfig,
    StateUpdate,
    confined,
)
from treadle.graph.steering import Steered, send, waiting
from treadle.storage.log.reader import steadily
from treadle.storage.saver import Saver

Supersteps: TypeAlias = Sequence[Sequence[StateUpdate | tuple[Any, str | None]]]


class ThreadMethods:
    """The part of `CompiledGraph` that works on a thread without running it."""

    _program: Program

    def get_state(self, config: AnyConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread's present state, or the one at the config's `checkpoint_id`."""
        return flows.run(self._get_state(config, subgraphs))

    async def aget_state(self, config: AnyConfig, *, subgraphs: bool = False) -> StateSnapshot:
        return await flows.arun(self._get_state(config, subgraphs))

    def get_state_history(
        self,
        config: AnyConfig,
        *,
        limit: int | None = None,
        before: AnyConfig | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> Iterator[StateSnapshot]:
        """The thread's checkpoints, newest first, each read when it is asked for."""
        saver, merged = self._thread(config, "get_state_history")
        listing = partial(reading.history_at, self._program, merged, filter or {})
        bound = merge(before)["configurable"].get("checkpoint_id")
        return islice(reading.listed(saver, thread_id_of(merged), listing, bound), limit)

    async def aget_state_history(
        self,
        config: AnyConfig,
        *,
        limit: int | None = None,
        before: AnyConfig | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[StateSnapshot]:
        history = self.get_state_history(config, limit=limit, before=before, filter=filter)
        saver, _ = self._thread(config, "aget_state_history")
        while snapshot := await flows.arun(saver.perform(next, history, None)):
            yield snapshot

    def update_state(self, config: AnyConfig, values: Any, as_node: str | None = None) -> Config:
        """Write to a thread as `as_node` (by default, the last node to run). Returns the new config."""
        return flows.run(self._update_state(config, values, as_node))

    async def aupdate_state(self, config: AnyConfig, values: Any, as_node: str | None = None) -> Config:
        return await flows.arun(self._update_state(config, values, as_node))

    def steer(self, config: AnyConfig, text: str) -> Steered:
        """Send a user's message to a thread, from any process. Its run's next model call sees it.

        If the result's `is_running` is false, the message waits for the next run, which input None starts.
        """
        return flows.run(self._steer(config, text))

    async def asteer(self, config: AnyConfig, text: str) -> Steered:
        return await flows.arun(self._steer(config, text))

    def waiting_steers(self, config: AnyConfig) -> list[Steered]:
        """The messages from `steer` that no run has taken yet, oldest first."""
        return flows.run(self._waiting_steers(config))

    async def awaiting_steers(self, config: AnyConfig) -> list[Steered]:
        return await flows.arun(self._waiting_steers(config))

    def bulk_update_state(self, config: AnyConfig, supersteps: Supersteps) -> Config:
        """Write several steps, each as a list of the (values, as_node) that count as running side by side."""
        return flows.run(self._bulk_update_state(config, supersteps))

    async def abulk_update_state(self, config: AnyConfig, supersteps: Supersteps) -> Config:
        return await flows.arun(self._bulk_update_state(config, supersteps))

    def _thread(self, config: AnyConfig, method: str) -> tuple[Saver, Config]:
        saver = self._program.checkpointer
        if not isinstance(saver, Saver):
            raise ConfigError(f"{method} needs a checkpointer. Use compile(checkpointer=InMemorySaver()).")
        return saver, confined(merge(self._program.config, config), current_task(config))

    def _get_state(self, config: AnyConfig, subgraphs: bool) -> Flow[StateSnapshot]:
        saver, merged = self._thread(config, "get_state")
        read = partial(reading.state_at, self._program, merged, subgraphs)
        return saver.perform(steadily, saver, thread_id_of(merged), read)

    def _steer(self, config: AnyConfig, text: str) -> Flow[Steered]:
        saver, merged = self._thread(config, "steer")
        return saver.perform(send, self._program, saver, thread_id_of(merged), text)

    def _waiting_steers(self, config: AnyConfig) -> Flow[list[Steered]]:
        saver, merged = self._thread(config, "waiting_steers")
        return saver.perform(waiting, saver, thread_id_of(merged))

    def _bulk_update_state(self, config: AnyConfig, supersteps: Supersteps) -> Flow[Config]:
        steps = [[StateUpdate(*update) for update in step] for step in supersteps]
        if not steps or not all(steps):
            raise InvalidUpdateError("bulk_update_state needs at least one step, and an update in each.")
        for update in (update for step in steps if len(step) > 1 for update in step):
            if update.as_node not in self._program.nodes:
                hint = did_you_mean(update.as_node, self._program.nodes)
                raise InvalidUpdateError(f"In a step of several updates, each as_node must be a node. {hint}")
        latest = merge(config)
        for first, *others in steps:
            beside = [(update.values, str(update.as_node)) for update in others]
            made = yield from self._update_state(latest, first.values, first.as_node, beside)
            latest = merge(latest, made)
        return made

    def _update_state(
        self, config: AnyConfig, values: Any, as_node: str | None, beside: Sequence[tuple[Any, str]] = ()
    ) -> Flow[Config]:
        from treadle.engine.run.edits import edit

        saver, merged = self._thread(config, "update_state")
        frame = Frame.outermost(Run(), self._program, merged)
        frame.equip((), self._program.middleware, of_run=False)
        checkpoint = yield from on_thread(frame, saver, edit(frame, values, as_node, beside))
        assert frame.log is not None
        return describe(frame.log, checkpoint, {})[0]
