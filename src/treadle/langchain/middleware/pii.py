"""Keeping one kind of personal data out of what the model reads, or out of what it says."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import ensure_config

from treadle import graph
from treadle.flows import Flow
from treadle.langchain.callbacks import with_config
from treadle.langchain.messages import as_langchain_messages
from treadle.langchain.middleware.base import AgentMiddleware, ModelRequest
from treadle.langchain.middleware.forms import Handler, async_form, wrap_forms
from treadle.langchain.middleware.redaction import PIIDetectionError, RedactionRule, Strategy
from treadle.langchain.model_calls import TAG_NOSTREAM
from treadle.langchain.tool_node import ToolCallRequest
from treadle.langchain.transcripts import last_exchange
from treadle.tools.runtime import digest

_MOST_KNOWN = 20_000
"""How many clean texts are remembered. The history is checked at every call, and a detector may be slow."""


class PIIMiddleware(AgentMiddleware):
    """The built-in kinds are email, credit_card, ip, mac_address and url. Any other needs a `detector`.

    With `apply_to_output`, a reply is streamed whole, once it is clean, and not token by token.
    """

    def __init__(
        self,
        pii_type: str,
        *,
        strategy: Strategy = "redact",
        detector: Any = None,
        apply_to_input: bool = True,
        apply_to_output: bool = False,
        apply_to_tool_results: bool = False,
    ) -> None:
        self._rule = RedactionRule(pii_type, strategy, detector).resolve()
        self.pii_type, self.strategy, self.detector = pii_type, strategy, self._rule.detector
        self.apply_to_input, self.apply_to_output = apply_to_input, apply_to_output
        self.apply_to_tool_results = apply_to_tool_results
        self._known_clean: set[str] = set()
        self._blocked = f"blocked_{pii_type}"
        kind = re.escape(pii_type)
        self._replacements = re.compile(rf"(\[REDACTED_(?i:{kind})\]|<{kind}_hash:[0-9a-f]{{8}}>)")

    @property
    def name(self) -> str:
        return f"{type(self).__name__}[{self.pii_type}]"

    def screen(self, messages: list[Any]) -> list[Any]:
        """Messages on their way into the state. What `before_model` will refuse is stored redacted."""
        return [self._screened(each) if isinstance(each, HumanMessage) else each for each in messages]

    def _screened(self, message: BaseMessage) -> BaseMessage:
        try:
            return self._clean(message)
        except PIIDetectionError as error:
            hidden = self._redacting._clean(message)
            found = [{**match, "value": ""} for match in error.matches]
            hidden.response_metadata = {**hidden.response_metadata, self._blocked: found}
            return hidden

    def before_model(self, state: Any, runtime: Any) -> Any:
        messages = state["messages"]
        said = [m for m in messages if isinstance(m, HumanMessage)] if self.apply_to_input else []
        # A hook or a person may have given a result, with no tool.
        results = last_exchange(messages).results if self.apply_to_tool_results else []
        task = graph.current_task()
        # A message that was blocked stays on its thread, and must not block every later turn.
        is_thread = task is not None and task.can_pause
        for message in said[-1:] if is_thread else said:
            if found := message.response_metadata.get(self._blocked):
                raise PIIDetectionError(self.pii_type, found)
        if self.strategy == "block" and is_thread:
            return self._update([*said[-1:], *results]) or self._redacting._update(said[:-1])
        return self._update([*said, *results])

    @cached_property
    def _redacting(self) -> "PIIMiddleware":
        return PIIMiddleware(self.pii_type, detector=self.detector)

    def after_model(self, state: Any, runtime: Any) -> Any:
        reply = last_exchange(state).reply
        return self._update([reply]) if reply and self.apply_to_output else None

    abefore_model, aafter_model = async_form("before_model"), async_form("after_model")

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        if not self.apply_to_output:
            return (yield handler(request))
        response = yield from _unstreamed(handler, request)
        return replace(
            response, result=[self._clean(m) if isinstance(m, AIMessage) else m for m in response.result]
        )

    def _around_tool(self, request: ToolCallRequest, handler: Handler) -> Flow[Any]:
        if not self.apply_to_tool_results:
            return (yield handler(request))
        return self._clean_result((yield from _unstreamed(handler, request)))

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)
    wrap_tool_call, awrap_tool_call = wrap_forms(_around_tool)

    def _update(self, messages: list[Any]) -> Any:
        changed = [clean for message in messages if (clean := self._clean(message)) is not message]
        return {"messages": changed} if changed else None

    def _clean_result(self, result: Any) -> Any:
        if isinstance(result, list):
            return [*map(self._clean_result, result)]
        if (
            isinstance(result, graph.Command)
            and isinstance(update := result.update, dict)
            and "messages" in update
        ):
            messages = self._clean_result(as_langchain_messages(update["messages"]))
            return replace(result, update={**update, "messages": messages})
        return self._clean(result) if isinstance(result, ToolMessage) else result

    def _clean(self, message: BaseMessage) -> BaseMessage:
        content = self._hidden(message.content)
        return message if content == message.content else message.model_copy(update={"content": content})

    def _hidden(self, content: Any) -> Any:
        if isinstance(content, str):
            return self._hidden_in_text(content)
        if isinstance(content, list):
            return [*map(self._hidden, content)]
        return (
            {**content, "text": self._hidden(content["text"])}
            if isinstance(content.get("text"), str)
            else content
        )

    def _hidden_in_text(self, text: str) -> str:
        if (key := digest(text)) in self._known_clean:
            return text
        # A pattern such as \d+ would match its own replacement, again at every model call.
        pieces = self._replacements.split(text)
        pieces[::2] = [self._rule.apply(piece)[0] for piece in pieces[::2]]
        if (hidden := "".join(pieces)) == text:
            if len(self._known_clean) >= _MOST_KNOWN:
                self._known_clean.clear()
            self._known_clean.add(key)
        return hidden


def _unstreamed(handler: Handler, request: Any) -> Flow[Any]:
    """Tokens would reach the reader before they could be checked."""

    def asking() -> Flow[Any]:
        return (yield handler(request))

    config = ensure_config()
    return with_config({**config, "tags": [*config["tags"], TAG_NOSTREAM]}, asking())
