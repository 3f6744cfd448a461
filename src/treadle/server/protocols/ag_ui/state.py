"""The state that a client shares with a graph. It sends back all that it was sent, with its own changes."""

from typing import Any

from treadle.server.service import InvalidRequestError, Session, wire
from treadle.server.service.wire import fields_of


def shared_state(values: Any) -> Any:
    """A graph's state as AG-UI has it, where the messages are apart."""
    fields = fields_of(values)
    if fields is None:
        return values
    return {key: value for key, value in fields.items() if key not in ("messages", "__interrupt__")}


def changes(session: Session, name: str, given: Any, values: Any) -> dict[str, Any]:
    """The writes for those keys of the graph's input in which the client's state differs from `values`."""
    if given is None or not (keys := session.graphs.keys(name, "input")):
        return {}
    if not isinstance(given, dict):
        raise InvalidRequestError(f"`state` is an object, with some of the keys {keys}.")
    stored = wire.plain(shared_state(values) or {})
    writes: dict[str, Any] = {}
    for key in keys:
        if key != "messages" and key in given and (key not in stored or given[key] != stored[key]):
            is_reduced = session.graphs.has_reducer(name, key) and key in stored
            writes |= _through_reducer(key, stored[key], given[key]) if is_reduced else {key: given[key]}
    return writes


def _through_reducer(key: str, stored: Any, given: Any) -> dict[str, Any]:
    """The write that leads to the client's value, where a reducer would add that value to the stored one."""
    if isinstance(stored, list) and isinstance(given, list):
        if given[: len(stored)] == stored:
            return {key: given[len(stored) :]}
        if stored[: len(given)] == given:  # The client has not heard of the newest items.
            return {}
    return {key: given if isinstance(given, dict) else {"__overwrite__": given}}
