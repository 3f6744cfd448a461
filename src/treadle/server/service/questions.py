"""Why a thread waits, in words that a protocol can show to a person, and that person's yes or no."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.graph import Interrupt, StateSnapshot
from treadle.server.service.wire import dumps


class Approval(NamedTuple):
    """A call that waits for a yes or a no."""

    tool: str
    args: Any
    call_id: str | None = None
    reason: str = ""

    @property
    def text(self) -> str:
        """The question, in words to show a person."""
        return f"Run {self.tool} with {dumps(self.args).decode()}? {self.reason}".strip()


class Verdict(NamedTuple):
    """A person's yes or no to one call."""

    approved: bool
    args: Any = None
    """The arguments to use in place of the model's."""
    reason: str | None = None


def approval_in(question: Interrupt) -> dict[str, Any] | None:
    """The value of a question, if one of Treadle's own tools asks it for the approval of a call."""
    value = question.value
    is_approval = isinstance(value, dict) and value.get("type") == "approval"
    return value if is_approval and {"tool", "args"} <= value.keys() else None


def approvals_in(question: Interrupt) -> list[Approval]:
    """The calls that a question asks to approve. LangChain's middleware may ask about several at once."""
    if own := approval_in(question):
        return [Approval(own["tool"], own["args"], own.get("call_id"), own.get("reason") or "")]
    match question.value:
        case {"type": "tool_approval", "name": tool, "args": args, "tool_call_id": call_id}:
            return [Approval(tool, args, call_id)]
        case {"action_requests": [*actions], "review_configs": _} if all(map(_is_action, actions)):
            return [Approval(action["name"], action["args"]) for action in actions]
    return []


def _is_action(action: Any) -> bool:
    return isinstance(action, dict) and {"name", "args"} <= action.keys()


def answer_to(question: Interrupt, verdicts: Sequence[Verdict]) -> Any:
    """One verdict for each of a question's approvals, in the shape that its asker reads."""
    decisions = [_decision(*pair) for pair in zip(approvals_in(question), verdicts, strict=True)]
    return decisions[0] if question.value.get("type") == "tool_approval" else {"decisions": decisions}


def _decision(call: Approval, verdict: Verdict) -> dict[str, Any]:
    if not verdict.approved:
        return {"type": "reject", **({"message": verdict.reason} if verdict.reason else {})}
    if verdict.args is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": call.tool, "args": verdict.args}}


def text_of(question: Interrupt) -> str:
    """Any question, in words to show a person."""
    if calls := approvals_in(question):
        return "\n".join(call.text for call in calls)
    return question.value if isinstance(question.value, str) else dumps(question.value).decode()


def gate_id(state: StateSnapshot) -> str:
    """Names a pause at `interrupt_before` or `interrupt_after`, so that one yes cannot pass a later one."""
    return f"gate-{state.config['configurable'].get('checkpoint_id')}"


def gate_text(state: StateSnapshot) -> str:
    return f"Go on to {', '.join(dict.fromkeys(state.next))}?"


def why_it_waits(thread_id: str, questions: Sequence[Interrupt]) -> str:
    """For a client that cannot answer."""
    if not questions:
        return f"This waits for the operator to let it go on, on thread {thread_id}."
    return "\n\n".join([f"This waits for an answer on thread {thread_id}.", *map(text_of, questions)])
