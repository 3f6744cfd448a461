"""Starting a run that one of LangGraph's clients asked for, by whichever route."""

from typing import Any

from treadle.server.protocols.langgraph import approvals
from treadle.server.service import Run, RunRequest, Session, wire
from treadle.server.service.end_users import is_placeholder
from treadle.server.service.requests import StateQuery


async def start(session: Session, thread_id: str | None, request: RunRequest) -> Run:
    request.input = _tidied(request.input)
    command = request.command
    if thread_id is not None and command is not None and approvals.has_decisions(command.resume):
        asked_at = StateQuery(checkpoint=request.checkpoint, checkpoint_id=request.checkpoint_id)
        command.resume = approvals.by_question(
            command.resume, await session.threads.state(thread_id, asked_at)
        )
    return await session.runs.start(thread_id, request)


def _tidied(given: Any) -> Any:
    if not isinstance(given, dict) or not isinstance(messages := given.get("messages"), list):
        return given
    return {**given, "messages": [_with_spellings(each) for each in messages if not is_placeholder(each)]}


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
