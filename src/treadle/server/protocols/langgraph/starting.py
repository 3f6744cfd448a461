"""Starting a run that one of LangGraph's clients asked for, by whichever route."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle.server.protocols.langgraph import approvals
from treadle.server.service import NotFoundError, Run, RunRequest, Session, wire
from treadle.server.service.forgeries import closing, is_placeholder
from treadle.server.service.requests import StateQuery


async def start(session: Session, thread_id: str | None, request: RunRequest) -> Run:
    asked_at = StateQuery(checkpoint=request.checkpoint, checkpoint_id=request.checkpoint_id)
    given, command = request.input, request.command
    if isinstance(given, dict) and isinstance(messages := given.get("messages"), list):
        open_calls: set[str] = set()
        if thread_id is not None and any(map(is_placeholder, messages)):
            with suppress(NotFoundError):
                open_calls = await session.threads.open_calls(thread_id, asked_at)
        request.input = {**given, "messages": [*_tidied(messages, open_calls)]}
    if thread_id is not None and command is not None and approvals.has_decisions(command.resume):
        command.resume = approvals.by_question(
            command.resume, await session.threads.state(thread_id, asked_at)
        )
    return await session.runs.start(thread_id, request)


def _tidied(messages: list[Any], open_calls: set[str]) -> Iterator[Any]:
    """A made-up result gives way to a true one where the call would stay open, which providers refuse."""
    for message in messages:
        if not is_placeholder(message):
            yield _with_spellings(message)
        elif (call_id := str(message.get("tool_call_id"))) in open_calls:
            open_calls.remove(call_id)
            yield closing(call_id, message.get("name"))


def _with_spellings(message: Any) -> Any:
    """A UI draws an attachment only if it comes back spelled as it was sent, so the message notes how."""
    if not isinstance(message, dict) or not isinstance(blocks := message.get("content"), list):
        return message
    spellings = {
        str(place): {key: value for key, value in block.items() if key != "data"}
        for place, block in enumerate(blocks)
        if isinstance(block, dict) and "data" in block and block.keys() & {"mimeType", "source_type"}
    }
    if not spellings or not isinstance(extras := message.get("additional_kwargs") or {}, dict):
        return message
    return {**message, "additional_kwargs": {**extras, wire.SPELLINGS: spellings}}
