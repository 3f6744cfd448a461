"""A run's stream as server-sent events."""

from treadle.graph import INTERRUPT
from treadle.server.protocols.langgraph import approvals
from treadle.server.service import Chunk, Ended, Gap, Run, dumps

_MARK_OF_QUESTIONS = f'"{INTERRUPT}":'.encode()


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
