"""A paused thread's questions as forms that an MCP client shows to its user, and the filled forms as answers.

Only a person answers. No tool takes answers, or the calling model could approve its own calls.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson
from mcp import types

from treadle.errors import AnswerError
from treadle.graph import END, Interrupt, StateSnapshot
from treadle.server.service import dumps, wire
from treadle.server.service.questions import Verdict, answer_to, approvals_in, gate_id, gate_text, text_of

DECLINED = "mcp_declined"
"""The key in the metadata of a run that ends a turn because the user would not answer."""

GIVE_UP: dict[str, Any] = {"command": {"goto": END}, "metadata": {DECLINED: True}}

_SIMPLE = ("string", "number", "integer", "boolean")
_FIELD_KEYS = ("type", "title", "description", "enum", "minimum", "maximum", "minLength", "maxLength")


def forms_of(state: StateSnapshot) -> dict[str, types.ElicitRequestFormParams]:
    """By the ids of their questions."""
    if not state.interrupts:
        return {gate_id(state): _form(gate_text(state), _one("approve", {"type": "boolean"}))}
    return {question.id: _form(text_of(question), _fields(question)) for question in state.interrupts}


def action_for(state: StateSnapshot, filled: Mapping[str, types.ElicitResult]) -> dict[str, Any]:
    """The part of a run's request that carries out what the user said."""
    if not state.next or not filled or not filled.keys() <= forms_of(state).keys():
        raise AnswerError("This question was already answered, or was never asked.")
    if not state.interrupts:
        return {"input": None} if _approves(filled[gate_id(state)]) else GIVE_UP
    answers = {}
    for question in state.interrupts:
        if (form := filled.get(question.id)) is None:
            continue
        if approvals_in(question) and form.action != "cancel":
            answers[question.id] = answer_to(
                question, [Verdict(_approves(form, each)) for each in _boxes(question)]
            )
        elif form.action == "accept":
            answers[question.id] = _answer(question, form.content or {})
        else:
            return GIVE_UP
    return {"command": {"resume": answers}}


def _approves(form: types.ElicitResult, box: str = "approve") -> bool:
    return form.action == "accept" and (form.content or {}).get(box) is True


def _boxes(question: Interrupt) -> dict[str, Any]:
    """A field to tick for each call that the question asks to approve."""
    calls = approvals_in(question)
    if len(calls) == 1:
        return {"approve": {"type": "boolean"}}
    return {f"approve_{n}": {"type": "boolean", "title": call.text} for n, call in enumerate(calls, 1)}


def _form(message: str, schema: dict[str, Any]) -> types.ElicitRequestFormParams:
    return types.ElicitRequestFormParams(message=message, requested_schema=schema)


def _one(name: str, field: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {name: field}, "required": [name]}


def _fields(question: Interrupt) -> dict[str, Any]:
    """A form holds only simple fields, so any other answer is typed in as JSON."""
    if boxes := _boxes(question):
        return {"type": "object", "properties": boxes, "required": [*boxes]}
    schema = _schema(question)
    if _is_flat(schema):
        fields = {name: _field(field) for name, field in schema["properties"].items()}
        return {"type": "object", "properties": fields, "required": schema.get("required", [])}
    if _is_simple(schema):
        return _one("answer", _field(schema))
    return _one("answer", {"type": "string", "description": f"JSON that fits {dumps(schema).decode()}"})


def _answer(question: Interrupt, content: Mapping[str, Any]) -> Any:
    schema, answer = _schema(question), content.get("answer")
    if _is_flat(schema):
        return dict(content)
    if isinstance(answer, str) and not _is_simple(schema):
        with suppress(orjson.JSONDecodeError):
            return wire.loads(answer)
    return answer


def _schema(question: Interrupt) -> dict[str, Any]:
    schema = question.response_schema
    return schema if schema and isinstance(schema, dict) else {"type": "string"}


def _is_simple(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") in (("string",) if "enum" in schema else _SIMPLE)


def _is_flat(schema: dict[str, Any]) -> bool:
    return bool(schema.get("properties")) and all(map(_is_simple, schema["properties"].values()))


def _field(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: schema[key] for key in _FIELD_KEYS if key in schema}
