"""Calls, questions and answers as text."""

import json
from collections.abc import Mapping
from typing import Any

from treadle.cli.chat.conversation import is_approval
from treadle.cli.text import one_line
from treadle.graph import Interrupt


def as_text(value: Any, indent: int | None = None) -> str:
    return value if isinstance(value, str) else as_json(value, indent)


def as_json(value: Any, indent: int | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent, default=str)
    except TypeError:  # A key that JSON cannot hold.
        return str(value)


def call_line(name: str, args: Mapping[str, Any], limit: int = 200) -> str:
    return one_line(f"{name}({', '.join(f'{key}={as_json(value)}' for key, value in args.items())})", limit)


def question_line(question: Interrupt) -> str:
    if is_approval(question):
        return f"approval of {call_line(question.value['tool'], question.value['args'])}"
    return f"an answer to: {one_line(as_text(question.value), 500)}"


def read_answer(text: str, question: Interrupt) -> Any:
    """What was typed, read as JSON where it is JSON, unless the question asks for text."""
    kind = (question.response_schema or {}).get("type")
    if kind == "string":
        return text
    if kind == "boolean" and text.lower() in ("y", "yes", "n", "no"):
        return text.lower().startswith("y")
    try:
        return json.loads(text)
    except ValueError:
        return text
