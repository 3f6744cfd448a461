"""A paused thread's questions as AG-UI's interrupts, and a client's answers to them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ag_ui import core as ui
from pydantic import BaseModel, Field, StrictBool

from treadle.agents.loans import front_end_call
from treadle.errors import AnswerError
from treadle.graph import Interrupt, StateSnapshot
from treadle.messages import AIMessage, ToolCall
from treadle.server.protocols.ag_ui.messages import content_from_ui, conversation
from treadle.server.service import InvalidRequestError, validated
from treadle.server.service.questions import (
    Approval,
    Verdict,
    answer_to,
    approvals_in,
    gate_id,
    gate_text,
    text_of,
)

_APPROVAL = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "reason": {"type": "string"},
        "editedArgs": {"type": "object"},
    },
    "required": ["approved"],
}


class _Answer(BaseModel, extra="forbid"):
    approved: StrictBool
    reason: str | None = None
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs")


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
    replies = [message for message in conversation(state) if isinstance(message, AIMessage)]
    made = [call for reply in replies[-1:] for call in reply.tool_calls]
    if asked := [
        shown for each in state.interrupts if not front_end_call(each) for shown in _to_ui(each, made)
    ]:
        return ui.RunFinishedInterruptOutcome(interrupts=asked)
    calls = [call["call_id"] for each in state.interrupts if (call := front_end_call(each))]
    return ui.RunFinishedSuccessOutcome(pending_tool_call_ids=calls or None)


def _to_ui(question: Interrupt, unclaimed: list[ToolCall]) -> Iterator[ui.Interrupt]:
    """AG-UI has an interrupt for each call, also where one question asks about several."""
    calls, schema, metadata = approvals_in(question), question.response_schema, {"value": question.value}
    for id, call in zip(ids_of(question), calls, strict=False):
        yield ui.Interrupt(
            id=id,
            reason="tool_call",
            message=call.text,
            tool_call_id=call.call_id or _claim(call, unclaimed),
            response_schema=_APPROVAL,
            metadata=metadata,
        )
    if not calls:
        yield ui.Interrupt(
            id=question.id,
            reason="input_required",
            message=text_of(question),
            response_schema=schema if isinstance(schema, dict) else None,
            metadata=metadata,
        )


def _claim(wanted: Approval, calls: list[ToolCall]) -> str | None:
    """LangChain's question does not give a call's id, so the call is found by what it asks for."""
    for place, call in enumerate(calls):
        if (call.name, call.copy()["args"]) == (wanted.tool, wanted.args):
            return calls.pop(place).id
    return None


def ids_of(question: Interrupt) -> list[str]:
    """Those of the interrupts that stand for a question."""
    return [question.id, *(f"{question.id}.{place}" for place in range(1, len(approvals_in(question))))]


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
    by_id, answers = {entry.interrupt_id: entry for entry in entries}, dict[str, Any]()
    for question in questions:
        ids = ids_of(question)
        given = [by_id.pop(id) for id in ids if id in by_id]
        if given and approvals_in(question) and not _is_in_askers_shape(given[0]):
            if len(given) < len(ids):
                raise InvalidRequestError(f"Answer these interrupts together: {', '.join(ids)}.")
            answers[question.id] = answer_to(question, [*map(_verdict, given)])
        elif given and given[0].status == "resolved":
            answers[question.id] = given[0].payload
    for id in (id for id, entry in by_id.items() if entry.status == "resolved"):
        raise AnswerError(f"Interrupt {id!r:.80} was already answered, or never raised.")
    return answers


def _is_in_askers_shape(entry: ui.ResumeEntry) -> bool:
    """Such as LangChain's `{"decisions": [...]}`, which the node that asked reads and checks itself."""
    payload = entry.payload
    is_ours = isinstance(payload, bool) or (isinstance(payload, dict) and "approved" in payload)
    return entry.status == "resolved" and not is_ours


def confirms(entry: ui.ResumeEntry) -> bool:
    """Anything doubtful is refused, so that no slip is taken for a yes."""
    answer = entry.payload.get("approved") if isinstance(entry.payload, dict) else entry.payload
    if entry.status == "resolved" and not isinstance(answer, bool):
        raise InvalidRequestError(f"Answer interrupt {entry.interrupt_id!r} with true or false.")
    return entry.status == "resolved" and answer is True


def _verdict(entry: ui.ResumeEntry) -> Verdict:
    if entry.status != "resolved":
        return Verdict(False)
    given = validated(
        _Answer, entry.payload if isinstance(entry.payload, dict) else {"approved": entry.payload}
    )
    return Verdict(given.approved, given.edited_args, given.reason)
