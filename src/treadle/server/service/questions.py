"""Why a thread waits, in words that a protocol can show to a person."""

from typing import Any

from treadle.graph import Interrupt, StateSnapshot
from treadle.server.service.wire import dumps


def approval_in(question: Interrupt) -> dict[str, Any] | None:
    """The `tool`, `args` and `call_id` of the call that a question asks to approve, if it asks that."""
    value = question.value
    is_approval = (
        isinstance(value, dict) and value.get("type") == "approval" and {"tool", "args"} <= set(value)
    )
    return value if is_approval else None


def text_of(question: Interrupt) -> str:
    if call := approval_in(question):
        return f"Run {call['tool']} with {dumps(call['args']).decode()}? {call.get('reason', '')}".strip()
    return question.value if isinstance(question.value, str) else dumps(question.value).decode()


def gate_id(state: StateSnapshot) -> str:
    """Names a pause at `interrupt_before` or `interrupt_after`, so that one yes cannot pass a later one."""
    return f"gate-{state.config['configurable'].get('checkpoint_id')}"


def gate_text(state: StateSnapshot) -> str:
    return f"Go on to {', '.join(dict.fromkeys(state.next))}?"
