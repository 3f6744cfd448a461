"""Turning what a person made of a state's JSON into an update, and storing that on a branch of its own."""

import json
from typing import Any

from treadle.graph import START, StateSnapshot
from treadle.server.service import InvalidRequestError, Session, wire
from treadle.server.service.conversation import as_message, items_in
from treadle.server.service.requests import StateQuery, StateUpdate

_COPY = "__copy__"


def editable(values: Any) -> Any:
    """A state as plain data. Messages lose their empty fields, which would bury the few that matter."""

    def tidied(data: dict[str, Any]) -> dict[str, Any]:
        is_message = {"content", "type", "id"} <= data.keys()
        blank: tuple[Any, ...] = (None, "", [], {}) if is_message else ()
        return {key: item for key, item in data.items() if key == "content" or item not in blank}

    return json.loads(wire.dumps(values), object_hook=tidied)


def changes(stored: Any, edited: Any) -> dict[str, Any]:
    """What was typed for each key that differs. A state that is one bare value has the key ""."""
    before = editable(stored)
    if not isinstance(before, dict):
        before, edited = {"": before}, {"": edited}
    if not isinstance(edited, dict):
        raise InvalidRequestError("The state must be a JSON object.")
    for key in before.keys() - edited.keys():
        raise InvalidRequestError(
            f"A key cannot be removed. Put {key!r} back, with an empty value if you like."
        )
    return {
        key: value for key, value in edited.items() if key not in before or _text(before[key]) != _text(value)
    }


def overwriting(stored: Any, changed: dict[str, Any]) -> Any:
    """The update that replaces those keys, past their reducers."""
    if "" in changed and not isinstance(editable(stored), dict):
        return {"__overwrite__": _keeping(stored, changed[""])}
    fields = wire.fields_of(stored) or {}
    return {key: {"__overwrite__": _keeping(fields.get(key), value)} for key, value in changed.items()}


def _keeping(old: Any, edited: Any) -> Any:
    """The edited value, with each part that was left alone as it was stored: a date, a tuple, a message."""
    if _text(editable(old)) == _text(edited):
        return old
    if isinstance(old, dict) and isinstance(edited, dict):
        keys = {next(iter(wire.plain({key: None}))): key for key in old}
        return {
            keys.get(name, name): _keeping(old.get(keys.get(name)), item) for name, item in edited.items()
        }
    if isinstance(old, list | tuple) and isinstance(edited, list):
        known = {_text(editable(item)): item for item in old}
        in_place = old if len(old) == len(edited) else [None] * len(edited)
        pairs = zip(in_place, edited, strict=True)
        return [known[text] if (text := _text(item)) in known else _keeping(was, item) for was, item in pairs]
    return edited


def _text(data: Any) -> str:
    """Python takes 1, 1.0 and True for equal, and a person who changes one to another does not."""
    return json.dumps(data)


async def with_new_text(
    session: Session, thread_id: str, checkpoint_id: str, place: int, text: str
) -> StateUpdate:
    """The edit that rewords a person's message, at the checkpoint where that message came in."""

    async def read(at: str) -> tuple[StateSnapshot, list[Any]]:
        state = await session.threads.state(thread_id, StateQuery(checkpoint_id=at))
        return state, items_in(state.values)

    state, items = await read(checkpoint_id)
    shown = [(item, message) for item in items if (message := as_message(item))]
    if place >= len(shown) or shown[place][1].type != "human":
        raise InvalidRequestError("This message is still inside a subgraph. Edit that subgraph's step.")
    target, target_id = shown[place][0], shown[place][1].id
    index = next(at for at, item in enumerate(items) if item is target)

    def index_in(earlier: list[Any]) -> int | None:
        if target_id is None:
            return index if wire.dumps(earlier[index : index + 1]) == wire.dumps([target]) else None
        ids = (message and message.id for message in map(as_message, earlier))
        return next((at for at, each in enumerate(ids) if each == target_id), None)

    # The checkpoints that have the message come one after another, so halving finds the first of them.
    lineage = [each.id for each in (await session.threads.branches(thread_id)).lineage(checkpoint_id)]
    has, lacks, found = 0, len(lineage), index
    while lacks - has > 1:
        middle = (has + lacks) // 2
        earlier_state, earlier = await read(lineage[middle])
        if (at := index_in(earlier)) is None:
            lacks = middle
        else:
            has, found, state, items = middle, at, earlier_state, earlier
    messages = [*items[:found], _reworded(items[found], text)]
    # A message that was steered into a turn came in with a node's work, and now begins a turn.
    as_node = START if found < len(items) - 1 or not state.next else None
    values = {"messages": {"__overwrite__": messages}}
    return StateUpdate(checkpoint_id=lineage[has], values=values, as_node=as_node)


def _reworded(item: Any, text: str) -> Any:
    if isinstance(item, str):
        return text
    if isinstance(item, list | tuple):
        return type(item)((item[0], text))
    old = wire.plain(item)["content"]
    kept = (
        []
        if isinstance(old, str)
        else [it for it in old if isinstance(it, dict) and it.get("type") != "text"]
    )
    content = [{"type": "text", "text": text}, *kept] if kept else text
    return (
        {**item, "content": content}
        if isinstance(item, dict)
        else item.model_copy(update={"content": content})
    )


async def store_on_a_new_branch(session: Session, thread_id: str, edit: StateUpdate) -> str:
    """Gives the checkpoint to run from.

    An edit of a branch's last checkpoint would only extend that branch, unless a fork follows it. In a
    subgraph the fork is left behind: a run from any but its last checkpoint forks the graphs above it too.
    """
    edited = (await session.threads.update_state(thread_id, edit))["configurable"]
    copy = StateUpdate(checkpoint_id=edited["checkpoint_id"], as_node=_COPY)
    forked = (await session.threads.update_state(thread_id, copy))["configurable"]
    return str((edited if edited.get("checkpoint_ns") else forked)["checkpoint_id"])
