"""Turning what a person made of a state's JSON into an update, and storing that on a branch of its own."""

import json
from base64 import b64decode
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import fields as dataclass_fields
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from treadle.graph import START, StateSnapshot
from treadle.messages import BaseMessage
from treadle.server.service import InvalidRequestError, Session, wire
from treadle.server.service.conversation import as_message, items_in
from treadle.server.service.requests import StateQuery, StateUpdate, describe

COPY = "__copy__"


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
        return _overwrite("The state", stored, changed[""])
    fields = wire.fields_of(stored) or {}
    return {key: _overwrite(key, fields.get(key), value) for key, value in changed.items()}


def _overwrite(name: str, old: Any, edited: Any) -> dict[str, Any]:
    try:
        return {"__overwrite__": _keeping(old, edited)}
    except (TypeError, ValueError) as error:
        problem = describe(error.errors()) if isinstance(error, ValidationError) else str(error)
        raise InvalidRequestError(f"{name:.60} does not fit the type that it has: {problem:.300}") from None


def _keeping(old: Any, edited: Any) -> Any:
    """The edited value in the stored one's types. Each part that was left alone is the stored part."""
    if _text(shown := editable(old)) == _text(edited):
        return old
    if isinstance(shown, dict) and isinstance(edited, dict):
        return _with_fields(old, shown, edited)
    if isinstance(old, list | tuple | set | frozenset | deque) and isinstance(edited, list):
        return _with_items(old, [*map(_keeping, _originals([*old], edited), edited)])
    if not isinstance(old, Enum) and (old is None or isinstance(old, str | int | float | list | dict)):
        return edited
    if isinstance(old, bytes) and isinstance(edited, str):
        return b64decode(edited, validate=True)
    with suppress(PydanticUserError):  # Pydantic does not know the type.
        return None if edited is None else TypeAdapter(type(old)).validate_python(edited)
    return edited


def _with_fields(old: Any, shown: dict[str, Any], edited: dict[str, Any]) -> Any:
    """The empty fields that were not shown stay."""
    fields = wire.message(old) if isinstance(old, BaseMessage) else wire.fields_of(old) or {}
    keys: dict[str, Any] = {next(iter(wire.plain({key: None}))): key for key in fields}
    kept = {
        keys.get(name, name): _keeping(fields.get(keys.get(name, name)), item)
        for name, item in edited.items()
    }
    if as_message(old) and edited.get("type") != shown.get("type"):
        return kept
    kept |= {key: fields[key] for name, key in keys.items() if name not in shown and name not in edited}
    if isinstance(old, BaseMessage):
        return as_message(kept) or kept
    if isinstance(old, BaseModel):
        if old.model_config.get("extra") != "allow" and (unknown := sorted(kept.keys() - dict(old).keys())):
            raise ValueError(f"{type(old).__name__} has no field {unknown[0]!r}")
        hidden = {name: item for name, item in old if name not in fields}
        return type(old).model_validate(hidden | kept, by_name=True)
    if is_dataclass(old) and not isinstance(old, type):
        derived = {field.name for field in dataclass_fields(old) if not field.init}
        return type(old)(**{name: item for name, item in kept.items() if name not in derived})
    return kept


def _with_items(old: Any, items: list[Any]) -> Any:
    if isinstance(old, deque):
        return deque(items, old.maxlen)
    if hasattr(old, "_fields"):
        return type(old)(*items)
    return items if isinstance(old, list) else type(old)(items)


def _originals(old: list[Any], edited: list[Any]) -> list[Any]:
    """The stored item that each edited one came from: an equal one, or else the next that is left over."""
    before, after = [_text(editable(item)) for item in old], [*map(_text, edited)]
    places = defaultdict[str, deque[int]](deque)
    for place, text in enumerate(before):
        places[text].append(place)
    found = [places[text].popleft() if places[text] else None for text in after]
    spare = iter(sorted(place for left in places.values() for place in left))
    equal = dict(zip(before, old, strict=True))
    found = [next(spare, None) if place is None else place for place in found]
    return [equal.get(text) if at is None else old[at] for at, text in zip(found, after, strict=True)]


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
    if edit.as_node == COPY:
        return str(edited["checkpoint_id"])
    copy = StateUpdate(checkpoint_id=edited["checkpoint_id"], as_node=COPY)
    forked = (await session.threads.update_state(thread_id, copy))["configurable"]
    return str((edited if edited.get("checkpoint_ns") else forked)["checkpoint_id"])
