"""One call of `run_code`, which may be made many times before it ends.

Nothing of the interpreter is stored. After a pause or a crash the code runs again from its start, and is told
just what it was told before: each finished tool call gives its recorded result, and the clock and random
bytes give their recorded readings. So it comes to the same place, with no call repeated.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from treadle.flows import Call, Flow
from treadle.graph import Task
from treadle.long_tasks.code_mode.sandbox import Asked, CodeError, Limits, Sandbox
from treadle.long_tasks.code_mode.values import UnfitError, to_data
from treadle.messages import TextPart, ToolMessage
from treadle.models import ToolSpec
from treadle.tools import ToolRuntime
from treadle.tools.notes import recalled
from treadle.tools.results import to_content

LONGEST_ARGUMENTS = 2_000_000
_ERROR_LENGTH = 2000
_CALLS_SHOWN = 20
_MOST_ATTACHMENTS = 10


class Program:
    def __init__(
        self, functions: Mapping[str, ToolSpec], limits: Limits, runtime: ToolRuntime, task: Task
    ) -> None:
        self._functions = functions
        self._limits = limits
        self._runtime = runtime
        self._task = task
        self._sandbox = Sandbox(functions, limits)
        self._done: list[str] = []
        """A line for each call that worked."""
        self._attachments: list[Any] = []

    def run(self, code: str) -> Flow[ToolMessage]:
        try:
            with closing(self._sandbox):
                value = yield from self._drive(code)
            text = self._output(value)
        except (CodeError, UnfitError) as error:
            return ToolMessage(self._failure(str(error)), self._runtime.tool_call_id, status="error")
        content = [text, *self._attachments] if self._attachments else text
        return ToolMessage(to_content(content), self._runtime.tool_call_id)

    def _drive(self, code: str) -> Flow[Any]:
        number = 0
        step = yield from self._advance(self._sandbox.start, code, number)
        while isinstance(step, Asked):
            if number == self._limits.max_calls:
                raise CodeError(f"The code was stopped at its limit of {number:,} tool calls.")
            result = yield from self._call(step)
            number += 1
            step = yield from self._advance(self._sandbox.answer, result, number)
        return step.value

    def _advance(self, go_on: Callable[[Any, list[Any]], Any], given: Any, number: int) -> Flow[Any]:
        """Run up to the next call, and store the readings before anything is done on account of them."""
        key, sandbox = f"readings-{number}", self._sandbox
        try:
            step = yield Call(go_on, given, recalled(self._task, key, []))
        except CodeError as error:
            step = error
        if sandbox.readings:
            yield from self._task.record(key, lambda _: _given(sandbox.readings))
        if isinstance(step, CodeError):
            raise step
        return step

    def _call(self, asked: Asked) -> Flow[Any]:
        """Gives the result as data, or the exception to raise in the code."""
        spec = self._functions[asked.name]
        placed = dict(zip(spec.parameters.get("properties", ()), asked.args, strict=False))
        if len(placed) < len(asked.args) or not placed.keys().isdisjoint(asked.kwargs):
            return TypeError(f"{asked.name}() got too many arguments, or one twice. Pass them by name.")
        args = to_data(
            placed | asked.kwargs, LONGEST_ARGUMENTS, f"The input of {asked.name}()", allow_nan=False
        )
        message = yield from self._runtime.call_tool_flow(spec.name, args)
        if message.status == "error":
            return RuntimeError(f"{asked.name}: {message.text}")
        shown = ", ".join(f"{name}={value!r:.60}" for name, value in args.items())
        self._done.append(f"- {asked.name}({shown:.200}) gave {message.text:.100}")
        self._attach(message)
        if message.response_metadata.get("is_json"):
            with suppress(ValueError):  # A hook may have put other text in its place.
                return json.loads(message.text)
        return message.text

    def _attach(self, message: ToolMessage) -> None:
        """Code cannot hold an image or a file, so those go to the model with the code's result."""
        if not isinstance(message.content, str):
            self._attachments += [part for part in message.content if not isinstance(part, TextPart)]
        if len(self._attachments) > _MOST_ATTACHMENTS:
            raise CodeError(
                f"The tools gave more than {_MOST_ATTACHMENTS} images or files. Ask for fewer at once."
            )

    def _output(self, value: Any) -> str:
        limit, printed = self._limits.max_output, self._sandbox.printed
        text = "" if value is None else _as_text(to_data(value, limit, "The code ran, but its value"))
        if len(printed) + len(text) > limit:
            raise UnfitError(
                f"The code ran, but its output is longer than the limit of {limit:,} characters."
            )
        if printed and text:
            return f"Printed:\n{printed.removesuffix(chr(10))}\nValue:\n{text}"
        return printed or text or "The code ran. It printed nothing, and its last line has no value."

    def _failure(self, error: str) -> str:
        """The model must know what was done before the error, or it would do that again."""
        # It may quote a tool's exception. It opens as one does, so that a server keeps it from end users.
        lines = [f"Error: CodeError: {_shortened(error)}"]
        if printed := self._sandbox.printed:
            lines += ["Printed:", _shortened(printed)]
        if done := self._done:
            lines.append(f"These {len(done)} tool calls had finished, and new code would make them again:")
            left_out = len(done) - _CALLS_SHOWN
            half = _CALLS_SHOWN // 2
            lines += [*done[:half], f"- {left_out} more", *done[-half:]] if left_out > 0 else done
        return "\n".join(lines)


def _as_text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _given(value: Any) -> Flow[Any]:
    yield from ()
    return value


def _shortened(text: str) -> str:
    half = _ERROR_LENGTH // 2
    return text if len(text) <= _ERROR_LENGTH else f"{text[:half]}\n[…]\n{text[-half:]}"
