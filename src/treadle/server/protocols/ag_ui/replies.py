"""The stream that answers one request: the run as it happens, and then the thread as it stands."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import suppress
from typing import Any

from ag_ui import core as ui

from treadle import Event
from treadle.graph import StateSnapshot
from treadle.server.protocols.ag_ui.messages import WITH_SUBGRAPHS, conversation, to_ui
from treadle.server.protocols.ag_ui.narration import Events, Narrator
from treadle.server.protocols.ag_ui.questions import outcome_of
from treadle.server.protocols.ag_ui.state import shared_state
from treadle.server.protocols.ag_ui.turns import Turn
from treadle.server.service import Chunk, Ended, Gap, NotFoundError, Run, Session, off_loop, wire
from treadle.server.service.parts import EVENTS
from treadle.server.web import HEARTBEAT, server_event


class Reply:
    def __init__(self, session: Session, turn: Turn, run: Run | None) -> None:
        self._session = session
        self._turn = turn
        self._run = run
        self._ids = {"thread_id": turn.given.thread_id, "run_id": turn.given.run_id}
        keys = session.graphs.keys(turn.name, "output")
        self._shows_messages, self._shares_state = "messages" in keys, keys != ["messages"]
        self._narrator = Narrator(turn.given.messages, turn.stored, self._shows_messages)
        self._client_state = turn.given.state
        self._has_gap = False
        self._ended = Ended("success")

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        yield _encoded(
            [ui.RunStartedEvent.model_validate({**self._ids, "protocol_version": ui.PROTOCOL_VERSION})]
        )
        is_at_gate = self._turn.is_at_gate
        if self._run is not None:
            async for chunk in self._follow(self._run):
                yield chunk or HEARTBEAT
        state = None
        with suppress(NotFoundError):
            state = await self._session.threads.state(self._turn.given.thread_id, WITH_SUBGRAPHS)
        if self._run is not None:
            may_be = bool(state and state.next and not state.interrupts)
            is_at_gate = may_be and (await self._session.runs.result(self._run)).paused
        yield await off_loop(_encoded, self._ending(state, is_at_gate))

    async def _follow(self, run: Run) -> AsyncIterator[bytes]:
        runs, modes = self._session.runs, run.request.stream_mode
        if EVENTS not in modes:  # Another protocol started it.
            async for _ in runs.pulses(run):
                yield b""
            result = await runs.result(run)
            self._ended = Ended(result.status, result.failure)
            return
        async for batch in runs.events(run, *{"values"}.intersection(modes)):
            yield _encoded(event for item in batch for event in self._tell(item))

    def _tell(self, item: Event | Chunk | Gap | Ended) -> Events:
        match item:
            case Ended():
                self._ended = item
            case Gap():  # Text with a hole in it would mislead. The snapshots at the end have it whole.
                self._has_gap = True
            case Chunk(namespace=()):
                yield from self._state(item.data)
            case Event() if not self._has_gap:
                yield from self._narrator.tell(item)

    def _state(self, values: Any) -> Events:
        """A snapshot replaces all of a client's state, so keys that the graph does not show go back too."""
        state = wire.plain(shared_state(values))
        if isinstance(state, dict) and isinstance(sent := self._turn.given.state, dict):
            graphs, name = self._session.graphs, self._turn.name
            if shown := graphs.keys(name, "output"):  # A reducer would take its value again with each run.
                own = [key for key in sent if key not in shown and not graphs.has_reducer(name, key)]
                state = {key: sent[key] for key in own} | state
        if state != self._client_state and state is not None:
            self._client_state = state
            yield ui.StateSnapshotEvent(snapshot=state)

    def _ending(self, state: StateSnapshot | None, is_at_gate: bool) -> Events:
        yield from self._narrator.finish()
        if state and state.created_at:
            yield from self._state(state.values) if self._shares_state else ()
            yield from self._messages(state) if self._shows_messages else ()
        usage = self._narrator.usage
        if failure := self._ended.failure:
            yield ui.RunErrorEvent(message=failure.message or failure.error, code=failure.error, usage=usage)
            return
        outcome: ui.RunFinishedOutcome = ui.RunFinishedCancelledOutcome()
        if state and is_at_gate and not self._session.caller.may("release"):
            # An interrupt would ask for a yes that this caller may not give.
            yield ui.CustomEvent(name="waits_for_operator", value={"next": [*state.next]})
            is_at_gate = False
        if self._ended.status == "success":
            outcome = outcome_of(state, is_at_gate) if state else ui.RunFinishedSuccessOutcome()
        yield ui.RunFinishedEvent.model_validate({**self._ids, "outcome": outcome, "usage": usage})

    def _messages(self, state: StateSnapshot) -> Events:
        messages = [*map(to_ui, conversation(state))]
        if state.interrupts and messages:
            # While one call waits, the results of the others in its reply are not yet in the state.
            results, calls = self._narrator.results, getattr(messages[-1], "tool_calls", None) or ()
            messages += [results[call.id] for call in calls if call.id in results]
        # A client keeps its own order, and adds what it lacks at the end. So it first drops the misplaced.
        ids = dict.fromkeys(message.id for message in messages)
        shown = [id for id in self._narrator.shown if id in ids]
        for place, (theirs, ours) in enumerate(zip(shown, ids, strict=False)):
            if theirs != ours:
                yield ui.MessagesSnapshotEvent(messages=messages[:place])
                break
        yield ui.MessagesSnapshotEvent(messages=messages)


def _encoded(events: Iterable[ui.BaseEvent]) -> bytes:
    """The package's own encoder refuses values that a state may hold."""
    return b"".join(server_event(event.model_dump(by_alias=True)) for event in events)
