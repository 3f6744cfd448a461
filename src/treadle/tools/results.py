"""From what a tool returned or raised to the result that the model reads."""

import inspect
import json
from collections import UserList
from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, get_args, get_type_hints

from treadle.errors import (
    BudgetExceededError,
    ConfigError,
    GraphDefinitionError,
    RunDrainedError,
    ThreadVersionError,
)
from treadle.graph import END, Command
from treadle.messages import FilePart, ImagePart, TextPart, ToolCall, ToolMessage, parts, to_messages
from treadle.messages.media import media_type_of
from treadle.messages.parts import new_id
from treadle.signatures import signature

ErrorPolicy: TypeAlias = bool | str | type[Exception] | tuple[type[Exception], ...] | Callable[[Any], Any]
Result: TypeAlias = ToolMessage | list[Any]
"""A call's message; or a list of that and the Commands that came with it."""

ENDS_THE_RUN = (BudgetExceededError, GraphDefinitionError, RunDrainedError, ThreadVersionError)
"""No model can do anything about these."""

_PARTS = (TextPart, ImagePart, FilePart)
_BLOCK_TYPES = ("text", "image", "image_url", "file")
_BLOCK_KEYS = {"type", "image_url", "file", "url", "source", "source_type", "base64", "data", "mime_type"}


class ErrorHandler(NamedTuple):
    """Which of a tool's exceptions become results, and in what words."""

    catches: tuple[type[Exception], ...]
    describe: Callable[[Any], Any] = lambda error: f"Error: {type(error).__name__}: {error}"


def error_handler(policy: ErrorPolicy) -> ErrorHandler:
    if isinstance(policy, bool):
        return ErrorHandler((Exception,) if policy else ())
    if isinstance(policy, str):
        return ErrorHandler((Exception,), lambda error: policy)
    if isinstance(policy, type | tuple):
        return ErrorHandler(policy if isinstance(policy, tuple) else (policy,))
    if not callable(policy):
        raise ConfigError(
            f"handle_tool_errors is a bool, a text, exception classes or a function, not {policy!r:.80}."
        )
    hint = _first_hint(policy)
    named = get_args(hint) or (hint,)
    caught = tuple(kind for kind in named if isinstance(kind, type) and issubclass(kind, Exception))
    return ErrorHandler(caught or (Exception,), policy)


def _first_hint(handler: Callable[..., Any]) -> Any:
    """Its other annotations are not evaluated, as they may name what exists only for type checkers."""
    first = next(iter(signature(handler).parameters.values()), None)
    code = inspect.unwrap(getattr(handler, "func", handler))
    names = getattr(code if inspect.isroutine(code) else type(code).__call__, "__globals__", {})
    only = SimpleNamespace(__annotations__={"error": first and first.annotation})
    try:
        return get_type_hints(only, names)["error"]
    except NameError as error:
        raise ConfigError(
            f"Cannot tell which errors handle_tool_errors takes: {error}. Import that name at module level."
        ) from None


def failure(call: ToolCall, content: Any) -> ToolMessage:
    return ToolMessage(to_content(content), call.id, id=new_id(), name=call.name, status="error")


def to_result(call: ToolCall, value: Any, messages_key: str = "messages") -> Result:
    """Whatever a tool or a hook gave, with exactly one message that answers the call."""
    if type(value) in (str, int):
        return ToolMessage(str(value), call.id, id=new_id(), name=call.name)
    given = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(part, Command) for part in given):
        return _answer(call, value)
    answers = [_answer(call, part) for part in given if not isinstance(part, Command)]
    commands = [_split(call, part, messages_key, answers) for part in given if isinstance(part, Command)]
    answer = answers[0] if answers else _answer(call, "Done.")
    return [annotated(answer, ends_turn=True) if any(map(_goes_to_end, commands)) else answer, *commands]


def ends_turn(message: ToolMessage) -> bool:
    """Whether the tool that gave this result returned `Command(goto=END)` with it."""
    return bool(message.extras and message.response_metadata.get("ends_turn"))


def _goes_to_end(command: Command[Any]) -> bool:
    targets = command.goto if isinstance(command.goto, list | tuple) else [command.goto]
    return command.graph is None and END in targets


def annotated(message: ToolMessage, **facts: Any) -> ToolMessage:
    """The message with more in its `response_metadata`, which no model sees."""
    return message.replace(response_metadata=message.response_metadata | facts)


def commands_of(result: Result) -> list[Command[Any]]:
    return [] if isinstance(result, ToolMessage) else result[1:]


def joined(message: ToolMessage, commands: list[Command[Any]]) -> Result:
    return [message, *commands] if commands else message


def message_of(result: Result) -> ToolMessage:
    return result if isinstance(result, ToolMessage) else result[0]


def _answer(call: ToolCall, value: Any) -> ToolMessage:
    if isinstance(value, ToolMessage):
        return value.replace(tool_call_id=call.id, id=value.id or new_id(), name=value.name or call.name)
    return ToolMessage(to_content(value), call.id, id=new_id(), name=call.name)


def _split(call: ToolCall, command: Command[Any], key: str, answers: list[ToolMessage]) -> Command[Any]:
    """Move the call's answer out of a Command's update, so that results stay together and in order."""
    if not isinstance(command.update, dict) or not command.update.get(key):
        return command
    others = []
    for message in to_messages(command.update[key]):
        if isinstance(message, ToolMessage) and message.tool_call_id == call.id:
            answers.append(_answer(call, message))
            if command.graph is not None:  # The parent may see nothing but this Command.
                others.append(answers[-1])
        else:
            others.append(message)
    return replace(command, update={**command.update, key: others})


def to_content(value: Any) -> Any:
    """Text, images and files stay as they are. Anything else is written as JSON."""
    if isinstance(value, (str, *_PARTS)):
        return value
    if (media := _as_media(value)) is not None:
        return media
    if isinstance(value, list | tuple) and value:
        if any(isinstance(part, _PARTS) or (type(part) is bytes and _as_media(part)) for part in value):
            return [to_content(part) for part in value]
        if all(map(_is_block, value)):
            with suppress(ValueError):
                return parts.to_content(value)
    try:
        return _to_json(value)
    except TypeError:  # Keys that JSON does not have, such as dates.
        return _to_json(as_data(value))
    except ValueError:  # A cycle, or bytes that are not text.
        return str(value)


def _as_media(value: Any) -> ImagePart | FilePart | None:
    """The part for the bytes of an image or a PDF, or for a Pillow image."""
    if type(value).__module__.startswith("PIL.") and hasattr(value, "_repr_png_"):
        value = value._repr_png_()
    if not isinstance(value, bytes | bytearray) or not (kind := media_type_of(bytes(value[:32]), "")):
        return None
    return (ImagePart if kind.startswith("image/") else FilePart).from_bytes(bytes(value), kind)


def as_data(value: Any) -> Any:
    """The nearest JSON data to any value."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=_whole)


def _whole(value: Any) -> Any:
    """Tables and arrays cut their text short, and a database row has none, so each is asked for its data."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    if "pandas" in packages and hasattr(value, "reset_index"):
        return _pandas_rows(value)
    if "numpy" in packages and getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
        value = value.astype(str)  # As a list, times would be counts of nanoseconds.
    if not packages.isdisjoint(("numpy", "pandas", "polars", "pyarrow", "torch", "array")):
        for method in ("to_dicts", "to_pylist", "to_list", "tolist"):
            if hasattr(value, method):
                return getattr(value, method)()
    if hasattr(type(value), "_asdict"):
        return value._asdict()
    if isinstance(value, Mapping) or (type(value).__name__ in ("Row", "Record") and hasattr(value, "keys")):
        return dict(value)
    return list(value) if isinstance(value, Iterator | ValuesView | Set | UserList) else str(value)


def _pandas_rows(table: Any) -> Any:
    """A DataFrame or a Series as a list of rows, with its index unless that only numbers them."""
    frame = table.to_frame("value" if table.name is None else table.name) if table.ndim == 1 else table
    if any(frame.index.names) or frame.index.tolist() != list(range(len(frame))):
        frame = frame.reset_index(allow_duplicates=True)
    names = [" ".join(map(str, name)).strip() if type(name) is tuple else str(name) for name in frame.columns]
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    if len(set(names)) < len(names):
        return {"columns": names, "rows": rows}
    return [dict(zip(names, row, strict=True)) for row in rows]


_to_json = json.JSONEncoder(ensure_ascii=False, default=as_data).encode


def _is_block(value: Any) -> bool:
    """A part as providers spell it, and not a record that happens to have a `type`."""
    if not isinstance(value, dict) or value.get("type") not in _BLOCK_TYPES:
        return False
    return value.keys() <= ({"type", "text"} if value["type"] == "text" else _BLOCK_KEYS)
