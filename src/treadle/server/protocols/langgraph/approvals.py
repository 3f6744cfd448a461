"""Approvals in the shape that LangGraph's chat UIs draw, beside Treadle's own.

Treadle asks one question for each call that needs approval. Those UIs expect one interrupt that lists every
call under `action_requests`, and answer it with one list of `decisions`. So the first approval among some
questions gains that list, and keeps its own fields. Where a UI looks, the other approvals are left out.
Everywhere else they stay, for programs that answer each by its id.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle.graph import INTERRUPT, Interrupt, StateSnapshot
from treadle.server.service import ConflictError, wire

Question = dict[str, Any]
"""An interrupt as JSON."""


def listed(questions: Iterable[Interrupt | Question]) -> list[Question]:
    """Every question, with all the calls that wait on the first approval."""
    shown: list[Question] = wire.plain(list(questions))
    if approvals := [question for question in shown if _is_approval(question["value"])]:
        actions = [*map(_action, approvals)]
        reviews = [
            {"action_name": name, "allowed_decisions": ["approve", "edit", "reject"]}
            for name in dict.fromkeys(action["name"] for action in actions)
        ]
        approvals[0]["value"] |= {"action_requests": actions, "review_configs": reviews}
    return shown


def gathered(questions: Iterable[Interrupt | Question]) -> list[Question]:
    """Like `listed`, with the first approval standing for all."""
    return [
        question
        for question in listed(questions)
        if not _is_approval(question["value"]) or "action_requests" in question["value"]
    ]


def in_output(output: Any, *, gather: bool = False) -> Any:
    """A state, an update or a run's output, with any questions that it carries in the UIs' shape."""
    if isinstance(output, dict) and isinstance(questions := output.get(INTERRUPT), list | tuple):
        return {**output, INTERRUPT: (gathered if gather else listed)(questions)}
    return output


def has_decisions(resume: Any) -> bool:
    return isinstance(resume, dict) and any(map(_decisions, (resume, *resume.values())))


def by_question(resume: dict[str, Any], state: StateSnapshot) -> Any:
    """The answer, with each decision under the id of its own question. Other answers stay as they are."""
    waiting = _approval_ids(state.interrupts)
    if _decisions(resume):
        return _spread(resume, waiting) if waiting and len(waiting) == len(state.interrupts) else resume
    groups = [
        waiting,
        *(_approval_ids(q for q in task.interrupts if q.id in waiting) for task in state.tasks),
    ]
    answers: dict[str, Any] = {}
    for id, answer in resume.items():
        if id in waiting and (decisions := _decisions(answer)):
            choices = [group for group in (*groups, [id]) if group[:1] == [id]]
            fitting = next((group for group in choices if len(group) == len(decisions)), choices[0])
            answers |= {
                key: each for key, each in _spread(answer, fitting).items() if key == id or key not in resume
            }
        else:
            answers[id] = answer
    return answers


def _spread(answer: Mapping[str, Any], ids: Sequence[str]) -> dict[str, Any]:
    decisions = _decisions(answer)
    if len(decisions) != len(ids):
        raise ConflictError(
            f"Got {len(decisions)} decisions for {len(ids)} calls that wait. "
            "Send one for each of the interrupt's action_requests, in their order."
        )
    return {id: {"decisions": [_in_one_spelling(each)]} for id, each in zip(ids, decisions, strict=True)}


def _decisions(answer: Any) -> list[Any]:
    decisions = answer.get("decisions") if isinstance(answer, dict) and len(answer) == 1 else None
    return decisions if isinstance(decisions, list) else []


def _in_one_spelling(decision: Any) -> Any:
    """The JavaScript clients send an edit under two names."""
    if not isinstance(decision, dict) or "editedAction" not in decision:
        return decision
    rest = {key: value for key, value in decision.items() if key != "editedAction"}
    return {"edited_action": decision["editedAction"], **rest}


def _approval_ids(questions: Iterable[Interrupt]) -> list[str]:
    return [question.id for question in questions if _is_approval(question.value)]


def _is_approval(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and value.get("type") == "approval"
        and {"tool", "args", "call_id"} <= value.keys()
    )


def _action(question: Question) -> dict[str, Any]:
    value = question["value"]
    description = value.get("reason") or f"{value.get('agent') or 'The agent'} wants to call {value['tool']}."
    action = {"name": value["tool"], "args": value["args"], "description": description}
    return {**action, "call_id": value["call_id"], "interrupt_id": question["id"]}
