"""Starting a run that one of LangGraph's clients asked for, by whichever route."""

from typing import Any

from treadle.server.protocols.langgraph import approvals
from treadle.server.service import Run, RunRequest, Session
from treadle.server.service.end_users import is_placeholder
from treadle.server.service.requests import StateQuery


async def start(session: Session, thread_id: str | None, request: RunRequest) -> Run:
    request.input = _without_placeholders(request.input)
    command = request.command
    if thread_id is not None and command is not None and approvals.has_decisions(command.resume):
        asked_at = StateQuery(checkpoint=request.checkpoint, checkpoint_id=request.checkpoint_id)
        command.resume = approvals.by_question(
            command.resume, await session.threads.state(thread_id, asked_at)
        )
    return await session.runs.start(thread_id, request)


def _without_placeholders(given: Any) -> Any:
    if not isinstance(given, dict) or not isinstance(messages := given.get("messages"), list):
        return given
    return {**given, "messages": [message for message in messages if not is_placeholder(message)]}
