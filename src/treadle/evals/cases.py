"""Cases made from what an agent has done before."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic_evals import Case

from treadle.errors import ConfigError
from treadle.graph import StateSnapshot, ThreadReader
from treadle.messages import AIMessage, AnyMessage, to_messages
from treadle.storage.saver import Saver
from treadle.tools.results import as_data

TOOL_CALLS = "tool_calls"
_NOT_INPUT = {"messages", "structured_response"}


def cases_from_threads(
    saver: Saver, thread_ids: Iterable[str] | None = None, *, every_turn: bool = False
) -> list[Case[Any, Any, Any]]:
    """A case for the last answered turn of each thread, or for every one. By default it reads all threads.

    The input is the state as the user's message left it. The stored answer is the expected output.
    """
    if thread_ids is None:
        thread_ids = [info.thread_id for info in saver.list_threads()]
    cases: list[Case[Any, Any, Any]] = []
    for thread_id in [thread_ids] if isinstance(thread_ids, str) else thread_ids:
        reader = ThreadReader(saver, thread_id)
        state = reader.state()
        if state.created_at is None and saver.get_thread(thread_id) is None:
            raise ConfigError(f"There is no thread {thread_id!r:.80} in {saver!r}.")
        if isinstance(state.values, Mapping):
            cases += _cases_of(thread_id, reader, state, every_turn)
    return cases


def calls_in(messages: Sequence[AnyMessage]) -> list[dict[str, Any]]:
    replies = (message for message in messages if isinstance(message, AIMessage))
    return [{"name": call.name, "args": call.parsed()} for reply in replies for call in reply.tool_calls]


def _cases_of(
    thread_id: str, reader: ThreadReader, state: StateSnapshot, every_turn: bool
) -> Iterator[Case[Any, Any, Any]]:
    values = state.values
    messages = to_messages(values.get("messages") or [])
    plain = [
        {key: value for key, value in each.model_dump().items() if value or key == "content"}
        for each in messages
    ]
    turns = list(enumerate(_answered_turns(messages), 1))
    turns = turns if every_turn else turns[-1:]
    others = _other_keys(reader, state, {messages[start - 1].id for _, (start, _) in turns})
    for number, (start, end) in turns:
        # The state holds only the latest typed answer.
        typed = values.get("structured_response") if end == len(messages) else None
        yield Case(
            name=f"{thread_id} #{number}",
            inputs={**others.get(messages[start - 1].id, {}), "messages": plain[:start]},
            expected_output=messages[end - 1].text if typed is None else as_data(typed),
            metadata={"thread_id": thread_id, TOOL_CALLS: calls_in(messages[start:end])},
        )


def _other_keys(
    reader: ThreadReader, state: StateSnapshot, questions: set[str | None]
) -> dict[str | None, dict[str, Any]]:
    """For each question's id, the rest of the state when it arrived, such as the files that it is about."""
    found: dict[str | None, dict[str, Any]] = {}
    if not questions or state.values.keys() <= _NOT_INPUT:
        return found
    while state.parent_config is not None:
        last = to_messages((state.values.get("messages") or [])[-1:])
        if last and last[0].id in questions:  # The oldest such checkpoint is read last, and counts.
            found[last[0].id] = {k: v for k, v in state.values.items() if k not in _NOT_INPUT and _is_data(v)}
        elif len(found) == len(questions):
            break
        state = reader.state(state.parent_config["configurable"])
    return found


def _is_data(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def _answered_turns(messages: Sequence[AnyMessage]) -> Iterator[tuple[int, int]]:
    """The bounds of what follows each of the user's messages, if that ends in an answer."""
    asked = [place for place, message in enumerate(messages) if message.type == "human"]
    for question, end in zip(asked, [*asked[1:], len(messages)], strict=False):
        last = messages[end - 1]
        if isinstance(last, AIMessage) and not last.tool_calls:
            yield question + 1, end
