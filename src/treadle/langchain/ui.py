"""Generative UI: a node names a component and its props, for the `custom` stream and a key of the state."""

from typing import Any, Literal, TypeAlias
from uuid import uuid4

from typing_extensions import TypedDict

from treadle.errors import InvalidUpdateError
from treadle.langchain.running import get_config, get_runtime
from treadle.langchain.side_writes import CONFIG_KEY_SEND


class UIMessage(TypedDict):
    """A component for the front end to show, by its name and props."""

    type: Literal["ui"]
    id: str
    name: str
    props: dict[str, Any]
    metadata: dict[str, Any]


class RemoveUIMessage(TypedDict):
    """The removal of the component with this id."""

    type: Literal["remove-ui"]
    id: str


AnyUIMessage: TypeAlias = UIMessage | RemoveUIMessage
"""A component to show, or the removal of one."""


def push_ui_message(
    name: str,
    props: dict[str, Any],
    *,
    id: str | None = None,
    metadata: dict[str, Any] | None = None,
    message: Any = None,
    state_key: str | None = "ui",
    merge: bool = False,
) -> UIMessage:
    """Show a component, beside `message` if one is given. With `merge`, it adds to the props of that id."""
    config = get_config()
    about = {
        "merge": merge,
        "run_id": config.get("run_id"),
        "tags": config.get("tags"),
        "name": config.get("run_name"),
        **(metadata or {}),
    }
    if message_id := message.get("id") if isinstance(message, dict) else getattr(message, "id", None):
        about["message_id"] = message_id
    shown = UIMessage(type="ui", id=id or str(uuid4()), name=name, props=props, metadata=about)
    _publish(shown, state_key)
    return shown


def delete_ui_message(id: str, *, state_key: str = "ui") -> RemoveUIMessage:
    """Tell the front end to remove a component, and remove it from the state."""
    removal = RemoveUIMessage(type="remove-ui", id=id)
    _publish(removal, state_key)
    return removal


def _publish(change: AnyUIMessage, state_key: str | None) -> None:
    get_runtime().stream_writer(change)
    if state_key:
        get_config()["configurable"][CONFIG_KEY_SEND]([(state_key, change)])


def ui_message_reducer(left: Any, right: Any) -> list[AnyUIMessage]:
    """Append components. One with a known id replaces the old one, and a removal deletes it."""
    old, new = (each if isinstance(each, list) else [each] for each in (left, right))
    shown, removed = {each["id"]: each for each in old}, set()
    for change in new:
        id = change["id"]
        if change.get("type") == "remove-ui":
            if id not in shown:
                raise InvalidUpdateError(f"No UI message has the id {id!r}, so it cannot be removed.")
            removed.add(id)
            continue
        merges = id in shown and change.get("metadata", {}).get("merge")
        shown[id] = {**change, "props": shown[id]["props"] | change["props"]} if merges else change
        removed.discard(id)
    return [each for id, each in shown.items() if id not in removed]
