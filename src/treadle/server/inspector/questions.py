"""What a paused thread asks, as the cards in which it is answered."""

from typing import Any

from treadle.graph import Interrupt
from treadle.server.inspector import forms, markdown
from treadle.server.inspector.values import one_line, pretty
from treadle.server.service.questions import approval_in, approvals_in

_DECISIONS = ("approve", "edit", "reject", "respond")
_DIFF_MARKS = {"+": "added", "-": "removed", "@": "place"}


def card_of(question: Interrupt) -> dict[str, Any]:
    if call := approval_in(question):
        about = {"agent": call.get("agent"), "reason": call.get("reason"), "diff": _diff(call.get("diff"))}
        return {"id": question.id, "kind": "approval", **_call(call["tool"], call["args"]), **about}
    if calls := _under_review(question.value):
        return {"id": question.id, "kind": "review", "calls": calls}
    value, schema = question.value, question.response_schema
    asked = {"text": markdown.tree_of(value)} if isinstance(value, str) else {"value": value}
    form = forms.form_of(schema or {"type": "string"}, prefilled=False)
    return {"id": question.id, "kind": "question", **asked, "form": form}


def gist_of(question: Interrupt) -> str:
    tools = [str(call.tool) for call in approvals_in(question)]
    return f"Approve {', '.join(tools)}?" if tools else one_line(question.value)


def _call(tool: Any, args: Any) -> dict[str, Any]:
    return {"tool": str(tool), "args": args, "args_text": pretty(args)}


def _under_review(value: Any) -> list[dict[str, Any]]:
    """LangChain's middleware asks about all of a reply's calls at once, and takes a decision for each."""
    match value:
        case {"action_requests": [*calls], "review_configs": [*rules]} if all(
            isinstance(each, dict) for each in (*calls, *rules)
        ):
            allowed = {str(rule.get("action_name")): rule.get("allowed_decisions") or () for rule in rules}
            return [
                {
                    **_call(call.get("name"), call.get("args")),
                    "decisions": [*allowed.get(str(call.get("name")), _DECISIONS)],
                }
                for call in calls
            ]
    return []


def _diff(text: Any) -> list[tuple[str, str]] | None:
    """Each line of a unified diff, after its kind. A removed line may begin as the header's lines do."""
    if not isinstance(text, str) or not text:
        return None
    lines = text.removesuffix("\n").split("\n")
    body = next((place for place, line in enumerate(lines) if line.startswith("@@")), 0)
    return [
        ("place" if at < body else _DIFF_MARKS.get(line[:1], "kept"), line) for at, line in enumerate(lines)
    ]
