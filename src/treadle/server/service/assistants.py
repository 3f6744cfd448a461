"""Running a saved assistant, which is running its graph with its config and context."""

from typing import Any, TypeVar

from treadle.server.service.requests import ConfigBody, RunRequest, ThreadPatch, validated
from treadle.server.service.tables.assistants import Assistant

R = TypeVar("R", bound=RunRequest)


def applied(assistant: Assistant, request: R) -> R:
    """A request for the assistant's graph. What the request sets goes before what was saved, key by key."""
    saved, asked = assistant.saved.config, request.config
    config = {
        "configurable": saved.configurable | asked.configurable,
        "metadata": saved.metadata | asked.metadata,
        "tags": [*dict.fromkeys((*saved.tags, *asked.tags))],
        "recursion_limit": asked.recursion_limit or saved.recursion_limit,
        "max_concurrency": asked.max_concurrency or saved.max_concurrency,
    }
    metadata = request.metadata | {"assistant_id": request.assistant_id}
    # A request that has grown past a limit could be stored, but never read again.
    changes = {
        "assistant_id": assistant.saved.graph_id,
        "config": validated(ConfigBody, config),
        "context": _merged(assistant.saved.context, request.context),
        "metadata": validated(ThreadPatch, {"metadata": metadata}).metadata,
    }
    return request.model_copy(update=changes)


def _merged(saved: dict[str, Any], asked: Any) -> Any:
    if asked is None:
        return saved or None
    return saved | asked if isinstance(asked, dict) else asked
