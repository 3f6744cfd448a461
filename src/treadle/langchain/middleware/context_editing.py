"""Making a long request shorter. The state keeps every message as it was."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.messages.utils import count_tokens_approximately

from treadle.flows import Call, Flow
from treadle.graph import isolated
from treadle.langchain.middleware.base import AgentMiddleware, ModelRequest
from treadle.langchain.middleware.forms import Handler, wrap_forms


class ContextEdit(Protocol):
    """A change that `ContextEditingMiddleware` makes to the messages of a request."""

    def apply(self, messages: list[Any], *, count_tokens: Callable[[Sequence[Any]], int]) -> None:
        """Change the list in place."""


@dataclass
class ClearToolUsesEdit:
    """Past `trigger` tokens, the tools' results give way to a placeholder, all but the last to `keep`."""

    trigger: int = 100_000
    clear_at_least: int = 0
    """If it is set, clearing stops once this many tokens are freed."""
    keep: int = 3
    clear_tool_inputs: bool = False
    exclude_tools: Sequence[str] = ()
    placeholder: str = "[cleared]"

    def apply(self, messages: list[Any], *, count_tokens: Callable[[Sequence[Any]], int]) -> None:
        """Clear the old results in this list, if it has more tokens than `trigger`."""
        tokens = count_tokens(messages)
        if tokens <= self.trigger:
            return
        results, asked = [], None
        for place, message in enumerate(messages):
            if isinstance(message, AIMessage):
                asked = place
            elif isinstance(message, ToolMessage) and asked is not None:
                results.append((asked, place))
        for asked, place in results[: max(0, len(results) - self.keep)]:
            self._clear(messages, asked, place)
            if self.clear_at_least and tokens - count_tokens(messages) >= self.clear_at_least:
                return

    def _clear(self, messages: list[Any], asked: int, place: int) -> None:
        reply, result = messages[asked], messages[place]
        call = next((each for each in reply.tool_calls if each["id"] == result.tool_call_id), None)
        if call is None or (result.name or call["name"]) in self.exclude_tools:
            return
        metadata = {
            **result.response_metadata,
            "context_editing": {"cleared": True, "strategy": "clear_tool_uses"},
        }
        changes = {"content": self.placeholder, "artifact": None, "response_metadata": metadata}
        messages[place] = result.model_copy(update=changes)
        if self.clear_tool_inputs:
            calls = [{**each, "args": {}} if each is call else each for each in reply.tool_calls]
            messages[asked] = reply.model_copy(update={"tool_calls": calls})


class ContextEditingMiddleware(AgentMiddleware):
    """Edits each request, by default to clear old tool results. The state keeps every message."""

    def __init__(
        self,
        *,
        edits: Iterable[ContextEdit] | None = None,
        token_count_method: Literal["approximate", "model"] = "approximate",
        token_counter: Callable[[Sequence[Any]], int] | None = None,
    ) -> None:
        self.edits = [*(edits or [ClearToolUsesEdit()])]
        self.token_count_method, self.token_counter = token_count_method, token_counter

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        messages = yield Call(self._edited, request)  # Counting may ask the provider.
        return (yield handler(request.override(messages=messages)))

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)

    def _edited(self, request: ModelRequest) -> list[Any]:
        def by_model(messages: Sequence[Any]) -> int:
            opening = [request.system_message] if request.system_message else []
            return int(request.model.get_num_tokens_from_messages([*opening, *messages], request.tools))

        count = by_model if self.token_count_method == "model" else count_tokens_approximately
        messages: list[Any] = isolated([*request.messages])
        for edit in self.edits if messages else ():
            edit.apply(messages, count_tokens=self.token_counter or count)
        return messages
