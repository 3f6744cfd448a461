"""A paused thread's questions as AG-UI's interrupts, and a client's answers to them."""

from collections.abc import Iterable, Sequence
from typing import Any

from ag_ui import core as ui

from treadle.errors import AnswerError
from treadle.graph import Interrupt, StateSnapshot
from treadle.server.protocols.ag_ui.messages import content_from_ui
from treadle.server.service import InvalidRequestError
from treadle.server.service.front_end import front_end_call
from treadle.server.service.questions import approval_in, gate_id, gate_text, text_of

_APPROVAL = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "reason": {"type": "string"},
        "editedArgs": {"type": "object"},
    },
    "required": ["approved"],
}


def outcome_of(state: StateSnapshot, is_at_gate: bool) -> ui.RunFinishedOutcome:
    """To AG-UI, a run that waits only for the front end's own tools has succeeded."""
    if is_at_gate:
        gate = ui.Interrupt(
            id=gate_id(state),
            reason="confirmation",
            message=gate_text(state),
            response_schema={"type": "boolean"},
        )
        return ui.RunFinishedInterruptOutcome(interrupts=[gate])
    if asked := [_to_ui(each) for each in state.interrupts if not front_end_call(each)]:
        return ui.RunFinishedInterruptOutcome(interrupts=asked)
    calls = [call["call_id"] for each in state.interrupts if (call := front_end_call(each))]
    return ui.RunFinishedSuccessOutcome(pending_tool_call_ids=calls or None)


def _to_ui(question: Interrupt) -> ui.Interrupt:
    approval, schema = approval_in(question), question.response_schema
    return ui.Interrupt(
        id=question.id,
        reason="tool_call" if approval else "input_required",
        message=text_of(question),
        tool_call_id=approval.get("call_id") if approval else None,
        response_schema=_APPROVAL if approval else schema if isinstance(schema, dict) else None,
        metadata={"value": question.value},
    )


def results_in(messages: Sequence[ui.Message], questions: Iterable[Interrupt]) -> dict[str, Any]:
    """The answers that a client's tool messages give. Some models use an id again in a later reply."""
    results: dict[str, Any] = {}
    for message in messages:
        if isinstance(message, ui.ToolMessage):
            results[message.tool_call_id] = message
        for made in getattr(message, "tool_calls", None) or ():
            results.pop(made.id, None)
    return {
        question.id: {"content": content_from_ui(result.content), "error": result.error}
        for question in questions
        if (call := front_end_call(question)) and (result := results.get(call["call_id"]))
    }


def answers_in(entries: Iterable[ui.ResumeEntry], questions: Iterable[Interrupt]) -> dict[str, Any]:
    """An approval that is cancelled is rejected. Any other question that is cancelled stays open."""
    by_id, answers = {question.id: question for question in questions}, dict[str, Any]()
    for entry in entries:
        question = by_id.get(entry.interrupt_id)
        if question is None and entry.status == "resolved":
            raise AnswerError(f"Interrupt {entry.interrupt_id!r:.80} was already answered, or never raised.")
        if question and approval_in(question):
            answers[question.id] = entry.status == "resolved" and _decision(entry.payload)
        elif entry.status == "resolved":
            answers[entry.interrupt_id] = entry.payload
    return answers


def confirms(entry: ui.ResumeEntry) -> bool:
    """Anything doubtful is refused, so that no slip is taken for a yes."""
    answer = entry.payload.get("approved") if isinstance(entry.payload, dict) else entry.payload
    if entry.status == "resolved" and not isinstance(answer, bool):
        raise InvalidRequestError(f"Answer interrupt {entry.interrupt_id!r} with true or false.")
    return entry.status == "resolved" and answer is True


def _decision(payload: Any) -> Any:
    if not isinstance(payload, dict):
        return payload
    return {"args" if key == "editedArgs" else key: value for key, value in payload.items()}
