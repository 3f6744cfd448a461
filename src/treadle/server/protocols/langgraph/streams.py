"""A run's stream as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import monotonic

from treadle.graph import INTERRUPT
from treadle.server.protocols.langgraph import approvals
from treadle.server.service import Chunk, Ended, Gap, Run, dumps

_HEARTBEAT_SECONDS = 6
# With a blank line after it, some clients would report an event that has no name.
_HEARTBEAT = b": heartbeat\n"
_MARK_OF_QUESTIONS = f'"{INTERRUPT}":'.encode()


async def kept_alive(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """The pieces, with a heartbeat for an empty one if nothing has been sent for a while.

    JavaScript clients hang up after three times the longest pause that they have seen between heartbeats,
    so two in quick succession would make them leave a run that is only quiet.
    """
    sent_at = monotonic()
    async with aclosing(pieces):
        async for piece in pieces:
            if piece or monotonic() - sent_at >= _HEARTBEAT_SECONDS:
                yield piece or _HEARTBEAT
                sent_at = monotonic()


def opening(run: Run, id: object) -> bytes:
    data = {"run_id": run.run_id, "thread_id": run.thread_id, "attempt": max(run.attempts, 1)}
    return event("metadata", dumps(data), id)


def encoded(item: Chunk | Gap | Ended, id_prefix: str = "") -> bytes:
    if isinstance(item, Ended):
        if item.failure:
            return event("error", dumps(item.failure))
        return event("end", dumps({"status": item.status}))
    id = None if item.id is None else f"{id_prefix}{item.id}"
    if isinstance(item, Gap):
        return event("gap", dumps({"reason": item.reason}), id)
    json = item.json
    if item.name in ("values", "updates") and _MARK_OF_QUESTIONS in json:
        json = dumps(approvals.in_output(item.data, gather=item.name == "values"))
    return event("|".join((item.name, *item.namespace)), json, id)


def event(name: str, json: bytes, id: object = None) -> bytes:
    numbered = b"" if id is None else f"id: {id}\n".encode()
    return b"event: %b\ndata: %b\n%b\n" % (name.encode(), json, numbered)


def number_in(text: str) -> int:
    """The chunk that a client's last event id names. An id that names none gets the client a gap."""
    return int(text) if text.isdecimal() and len(text) < 20 else -1


def names_in(given: list[str] | None) -> set[str]:
    """Some JavaScript clients send a list in a query as one JSON array."""
    return {mode.strip('[]" ') for each in given or () for mode in each.split(",")} - {""}
