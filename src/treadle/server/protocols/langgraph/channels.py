"""A run's stream modes, retold as the events of the newer protocol's channels.

Clients open several streams on a thread, replace them as their needs change, and drop the events that they
have had. So every stream tells a run from its start, and gives an event the same id whatever it filters.
Clients also order a thread's events by `seq`, which here counts up from when the run was accepted.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from time import time
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from treadle.graph import INTERRUPT, START, StateSnapshot
from treadle.server.protocols.langgraph import approvals, streams
from treadle.server.protocols.langgraph.replies import Replies
from treadle.server.service import Chunk, Ended, Gap, NotFoundError, Run, Session, dumps, off_loop
from treadle.server.service.requests import Body, Offset

RUN_OPTIONS = {
    "stream_mode": ["checkpoints", "messages-tuple", "tools", "lifecycle", "updates", "custom", "tasks"],
    "stream_subgraphs": True,
}
"""A subscriber may come for any channel after the run has begun. A checkpoint's chunk also has its values."""

_CHANNELS_OF_CHUNKS = {"checkpoints": {"checkpoints", "values"}, "tasks": {"tasks", "messages"}}
_TOOL_EVENTS = {
    "on_tool_start": ("tool-started", "input", "input"),
    "on_tool_end": ("tool-finished", "output", "output"),
    "on_tool_error": ("tool-error", "message", "error"),
}


class Event(NamedTuple):
    method: str
    namespace: Sequence[str]
    data: Any
    node: str | None = None


class Subscription(Body):
    channels: Annotated[list[str], Field(min_length=1, max_length=100)]
    namespaces: Annotated[list[list[str]], Field(max_length=1000)] = Field(default_factory=list)
    depth: Offset | None = None
    since: int = 0

    def wants(self, event: Event) -> bool:
        channel = event.method.partition(".")[0]
        named = f"custom:{event.data.get('name')}" if channel == "custom" else channel
        is_near = not self.namespaces or any(
            self._covers(prefix, event.namespace) for prefix in self.namespaces
        )
        return is_near and (channel in self.channels or named in self.channels)

    def _covers(self, prefix: list[str], namespace: Sequence[str]) -> bool:
        """A node's name stands for each of its tasks."""
        below = len(namespace) - len(prefix)
        pairs = zip(prefix, namespace, strict=False)
        is_inside = below >= 0 and all(wanted in (step, step.partition(":")[0]) for wanted, step in pairs)
        return is_inside and (self.depth is None or below <= self.depth)


def first_seq(run: Run) -> int:
    return int(run.created_at * 1e6)


class Subscriber:
    """One open stream."""

    def __init__(self, session: Session, subscription: Subscription) -> None:
        self._session = session
        self._subscription = subscription
        self._channels = {name.partition(":")[0] for name in subscription.channels}
        self._seq = 0

    async def follow(self, run: Run) -> AsyncIterator[bytes]:
        self._seq = max(self._seq, first_seq(run) - 1)
        telling = _Telling(run)
        yield self._encoded(
            run, "running", [Event("lifecycle", (), {"event": "running", "graph_name": run.graph})]
        )
        async for batch in self._session.runs.stream(run):
            pieces = []
            for item in batch:
                if isinstance(item, Ended):
                    pieces += await self._ending(run, item, telling)
                elif isinstance(item, Gap):
                    telling.is_whole = False
                elif item.id is not None:
                    is_wanted = self._channels & _CHANNELS_OF_CHUNKS.get(item.name, {item.name})
                    pieces.append(self._encoded(run, item.id, [*telling.events(item)] if is_wanted else []))
            yield b"".join(pieces)

    async def _ending(self, run: Run, ended: Ended, telling: "_Telling") -> list[bytes]:
        """Questions come from the thread, so that one which has been answered is not asked again."""
        state = None
        with suppress(NotFoundError):
            state = await self._session.threads.state(run.thread_id)
        pieces = [self._encoded(run, "rest", [*telling.unfinished_messages()])]
        if state and state.created_at:
            at = state.config["configurable"]["checkpoint_id"]
            is_news = not telling.is_whole or telling.checkpoint_id != at
            pieces.append(await off_loop(self._encoded, run, at, [*_present(state)] if is_news else []))
        for question in approvals.gathered(state.interrupts if state else ()):
            asked = {"interrupt_id": question["id"], "payload": question["value"], "value": question["value"]}
            pieces.append(self._encoded(run, question["id"], [Event("input.requested", (), asked)]))
        data = {"event": "completed", "graph_name": run.graph}
        if ended.status == "error":
            data |= {"event": "failed", "error": str(ended.failure)}
        elif ended.status != "success" or (await self._session.runs.is_paused(run)):
            data["event"] = "interrupted"
        return [*pieces, self._encoded(run, "end", [Event("lifecycle", (), data)])]

    def _encoded(self, run: Run, label: object, events: list[Event]) -> bytes:
        """The events that one thing gave rise to. They share a `seq`."""
        self._seq += 1
        pieces = []
        counts = Counter[str]()
        for event in events if self._seq > self._subscription.since else ():
            counts[event.method] += 1
            if self._subscription.wants(event):
                params = {"namespace": event.namespace, "timestamp": int(time() * 1000), "data": event.data}
                # Clients read the run's id out of an id of this form.
                id = f"synth:{run.run_id}:{label}:{event.method}:{counts[event.method]}"
                body = {"type": "event", "event_id": id, "seq": self._seq, "method": event.method}
                node = {"node": event.node} if event.node else {}
                pieces.append(streams.event(event.method, dumps({**body, "params": params | node})))
        return b"".join(pieces)


class _Telling:
    """What one stream has heard of one run."""

    def __init__(self, run: Run) -> None:
        self.is_whole = True
        self.checkpoint_id: str | None = None
        """The last of the served graph's own checkpoints whose values were sent."""
        self._has_checkpoints = "checkpoints" in run.request.stream_mode
        self._replies = Replies()

    def events(self, chunk: Chunk) -> Iterator[Event]:
        name, namespace, data = chunk.name, chunk.namespace, chunk.data
        match name:
            case "checkpoints" if START not in data["next"]:
                if not namespace:
                    self.checkpoint_id = _id_in(data["config"])
                yield from _checkpoint(
                    namespace, data["config"], data["parent_config"], data["metadata"], data["values"]
                )
            case "values" if not self._has_checkpoints and not (isinstance(data, dict) and INTERRUPT in data):
                yield Event("values", namespace, data)
            case "messages":
                yield from (Event("messages", *each) for each in self._replies.add(namespace, *data))
            case "tasks":
                if "result" in data:
                    yield from (Event("messages", *each) for each in self._replies.finish(data["id"]))
                yield Event("tasks", namespace, data)
            case _:
                yield from _simple(name, namespace, data)

    def unfinished_messages(self) -> Iterator[Event]:
        return (Event("messages", *each) for each in self._replies.finish())


def _simple(name: str, namespace: Sequence[str], data: Any) -> Iterator[Event]:
    match name:
        case "tools":
            kind, field, source = _TOOL_EVENTS[data["event"]]
            call = {"tool_call_id": data["toolCallId"], "tool_name": data["name"]}
            yield Event("tools", namespace, {"event": kind, **call, field: data[source]})
        case "lifecycle":
            cause = {"type": "toolCall", "tool_call_id": data.get("tool_call_id")}
            yield Event("lifecycle", namespace, data | ({"cause": cause} if "tool_call_id" in data else {}))
        case "updates":
            for node in (name for name in data if name not in (INTERRUPT, "__metadata__")):
                yield Event("updates", namespace, {"node": node, "values": data[node] or {}}, node)
        case "custom":
            is_named = isinstance(data, dict) and data.keys() == {"name", "payload"}
            yield Event("custom", namespace, data if is_named else {"payload": data})


def _present(state: StateSnapshot) -> Iterator[Event]:
    return _checkpoint((), state.config, state.parent_config, state.metadata or {}, state.values)


def _checkpoint(
    namespace: Sequence[str], config: Any, parent: Any, metadata: Any, values: Any
) -> Iterator[Event]:
    # Clients take a lower step for old news, and would keep the messages that an edit has removed. So they
    # get the checkpoint's place in the thread, with which its id begins, and which rises across branches too.
    envelope = {"id": _id_in(config), "step": int(_id_in(config)[:8], 16), "source": metadata["source"]}
    yield Event("checkpoints", namespace, envelope | ({"parent_id": _id_in(parent)} if parent else {}))
    yield Event("values", namespace, values)


def _id_in(config: Any) -> str:
    return str(config["configurable"]["checkpoint_id"])
