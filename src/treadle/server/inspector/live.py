"""A run as the page watches it: the thread's picture whenever that changes, and what is not yet stored.

Events and the log travel apart, and either may be ahead. A reply may also be stored under another id than
it was streamed with. So a streamed reply is shown only beside a picture in which its task is unfinished.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from treadle import StreamRestartEvent, TokenEvent
from treadle.graph import CustomEvent, NodeEndEvent, NodeStartEvent
from treadle.messages import AIMessage
from treadle.server.inspector.pictures import Picture, Place, glance_at
from treadle.server.inspector.values import one_line
from treadle.server.service import Gap, NotFoundError, Run, Session, off_loop
from treadle.server.service.parts import EVENTS
from treadle.server.web import HEARTBEAT, server_event

_NOTES_KEPT = 3
_FRAME_SECONDS = 0.05
_LOOK_SECONDS = 0.5
_REST_PER_WORK = 2
"""A long thread is read less often, so that watching it leaves the server free for the run."""
_LONGEST_REST_SECONDS = 3


@dataclass(slots=True)
class _Reply:
    first: TokenEvent
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)


class _Heard:
    """What a run's events have told so far."""

    def __init__(self) -> None:
        self.running: dict[str | None, NodeStartEvent] = {}
        self.replies: dict[str, _Reply] = {}
        self.notes: list[str] = []
        self.news = asyncio.Event()
        self.may_have_written = True

    async def listen(self, session: Session, run: Run) -> None:
        if EVENTS in run.request.stream_mode:  # Another client's run may have none.
            async for batch in session.runs.events(run):
                for event in batch:
                    self._hear(event)
                self.news.set()

    def _hear(self, event: Any) -> None:
        self.may_have_written |= not isinstance(event, TokenEvent | CustomEvent)
        match event:
            case TokenEvent():
                reply = self.replies.setdefault(event.message_id, _Reply(event))
                (reply.reasoning if event.reasoning else reply.text).append(event.text)
            case StreamRestartEvent():
                self.replies.pop(event.message_id, None)
            case NodeStartEvent():
                self.running[event.task_id] = event
            case NodeEndEvent():
                self.running.pop(event.task_id, None)
            case CustomEvent():
                self.notes = [*self.notes, one_line(event.data)][-_NOTES_KEPT:]
            case Gap():  # What was under way may never end, as after a restart.
                self.running, self.replies = {}, {}

    def unstored(self, picture: Picture) -> list[AIMessage]:
        levels = picture.found.levels
        unfinished = {task.id for level in levels for task in level.unfinished}
        stored_paths = {level.path for level in levels}
        stored_ids = {message.id for message in picture.found.messages}

        def is_shown(token: TokenEvent) -> bool:
            stores_nothing = token.path[:-1] not in stored_paths
            is_open = token.task_id in unfinished or (stores_nothing and token.task_id in self.running)
            return is_open and bool(unfinished) and token.message_id not in stored_ids

        return [
            AIMessage("".join(reply.text), reasoning="".join(reply.reasoning), name=reply.first.agent)
            for reply in self.replies.values()
            if picture.found.is_present and is_shown(reply.first)
        ]

    def doing(self) -> dict[str, Any]:
        paths = {event.path for event in self.running.values()}
        nodes = {":".join(path) for path in paths}
        for event in self.running.values():
            if len(event.path) > 1 and event.agent:
                # An agent that is called as a tool is drawn under its own name, beside its caller.
                beside = ":".join((*event.path[:-2], event.agent))
                nodes |= {beside, f"{beside}:{event.path[-1]}"}
        innermost = sorted(paths - {path[:-1] for path in paths})
        return {"paths": innermost, "nodes": sorted(nodes), "notes": self.notes}


async def frames(session: Session, run: Run, place: Place) -> AsyncGenerator[bytes, None]:
    """Server-sent events, until the run has ended. The last has the picture that it leaves."""
    heard = _Heard()
    listening = asyncio.create_task(heard.listen(session, run))
    try:
        with suppress(NotFoundError):  # The thread was deleted, as the page finds when it next asks.
            async for frame in _frames(session, run, place, heard, listening):
                yield frame
    finally:
        listening.cancel()


async def _frames(
    session: Session, run: Run, place: Place, heard: _Heard, listening: "asyncio.Task[None]"
) -> AsyncGenerator[bytes, None]:
    picture, rests_until, last = None, 0.0, None
    while True:
        began, frame = monotonic(), dict[str, Any]()
        if listening.done():
            listening.result()  # It raises if the server is stopping.
        heard.news.clear()
        if picture is None or began >= rests_until + (0 if heard.may_have_written else _LOOK_SECONDS):
            heard.may_have_written = False
            glance = await glance_at(session, run.thread_id)
            if picture is None or glance.tag != picture.glance.tag:
                picture = await Picture.of(session, glance, place)
                frame["picture"] = await off_loop(picture.as_json)
                heard.may_have_written = True  # Writes come in bursts.
            rests_until = monotonic() + min(_REST_PER_WORK * (monotonic() - began), _LONGEST_REST_SECONDS)
        items = await off_loop(list, picture.transcript.streamed(heard.unstored(picture)))
        live = {"transcript": items, **heard.doing()}
        yield await off_loop(server_event, {**frame, "live": live}) if frame or live != last else HEARTBEAT
        if picture.glance.run is None or picture.glance.run.run_id != run.run_id:
            return
        last = live
        await asyncio.sleep(_FRAME_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(heard.news.wait(), 0 if heard.may_have_written else _LOOK_SECONDS)
