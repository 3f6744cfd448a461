"""Replacing the older part of a long conversation with a summary, in the state itself."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, RemoveMessage, ToolMessage, get_buffer_string, trim_messages
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.runnables.base import coerce_to_runnable
from typing_extensions import TypedDict

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.langchain.middleware.base import AgentMiddleware
from treadle.langchain.middleware.failures import default_retry_on
from treadle.langchain.middleware.forms import as_model, aside, node_forms
from treadle.langchain.runnables import invoking
from treadle.langchain.transcripts import last_exchange
from treadle.messages import REMOVE_ALL_MESSAGES

ContextSize: TypeAlias = tuple[Literal["messages", "tokens", "fraction"], float]
"""A length of history: in messages, in tokens, or as a fraction of what the model can read."""

DEFAULT_SUMMARY_PROMPT = """\
The conversation below is about to be removed, and your notes will take its place. Write what someone needs to
carry on the work: what the user wants, the facts and decisions so far, what has been done and with which
files or tools, and what is left to do. Keep names, numbers and paths exact. Reply with the notes alone.

{messages}"""
"""What `SummarizationMiddleware` asks its model, unless it is given another prompt."""


class TriggerClause(TypedDict, total=False):
    """Sizes that must all be reached."""

    tokens: int
    messages: int
    fraction: float


class SummarizationMiddleware(AgentMiddleware):
    """Once any `trigger` is reached, all but the messages to `keep` are summarized.

    A fraction is of the model's window. A call is never parted from its results.
    """

    def __init__(
        self,
        model: Any,
        *,
        trigger: ContextSize | TriggerClause | list[ContextSize | TriggerClause] | None = None,
        keep: ContextSize = ("messages", 20),
        token_counter: Callable[..., int] = count_tokens_approximately,
        summary_prompt: str = DEFAULT_SUMMARY_PROMPT,
        trim_tokens_to_summarize: int | None = 4000,
        summarizer: Any = None,
        max_tokens_before_summary: int | None = None,
        messages_to_keep: int | None = None,
    ) -> None:
        self.model, self.summary_prompt = as_model(model), summary_prompt
        self.trim_tokens_to_summarize = trim_tokens_to_summarize
        self.trigger = trigger or (max_tokens_before_summary and ("tokens", max_tokens_before_summary)) or []
        self.keep = ("messages", messages_to_keep) if messages_to_keep else keep
        clauses: list[Any] = self.trigger if isinstance(self.trigger, list) else [self.trigger]
        self._clauses = [
            [self._size(*size) for size in (each.items() if isinstance(each, Mapping) else [each])]
            for each in clauses
        ]
        if not all(self._clauses):
            raise ConfigError("A trigger is empty. Give it 'messages', 'tokens' or 'fraction'.")
        self._kept = self._size(*self.keep)
        self.token_counter = self._count_part = token_counter
        if token_counter is count_tokens_approximately:
            is_claude = getattr(self.model, "_llm_type", "").startswith("anthropic")
            self._count_part = partial(count_tokens_approximately, chars_per_token=3.3 if is_claude else 4.0)
            # The usage that a reply reports is of all that came before it, so it cannot scale a part.
            self.token_counter = partial(self._count_part, use_usage_metadata_scaling=True)
        summarizer = as_model(summarizer)
        is_model = summarizer is None or isinstance(summarizer, BaseChatModel)
        self._writer = summarizer if summarizer is not None and is_model else self.model
        self.summarizer = None if is_model else coerce_to_runnable(summarizer)

    def _size(self, unit: str, amount: float) -> tuple[str, int]:
        """A size in messages or in tokens."""
        if (
            unit not in ("messages", "tokens", "fraction")
            or amount <= 0
            or (unit == "fraction" and amount > 1)
        ):
            raise ConfigError(
                f"{(unit, amount)} is not a size. Give ('messages', 9), ('tokens', 900) or ('fraction', 0.9)."
            )
        if unit != "fraction":
            return unit, int(amount)
        window = (getattr(self.model, "profile", None) or {}).get("max_input_tokens")
        if not window:
            raise ConfigError(
                "A fraction needs the size of the model's window. Give a number of tokens instead, or make "
                "the model with profile={'max_input_tokens': ...}."
            )
        return "tokens", max(1, int(window * amount))

    def _before_model(self, state: Any, runtime: Any) -> Flow[Any]:
        messages = state["messages"]
        if not any(all(self._reaches(messages, *size) for size in clause) for clause in self._clauses):
            return None
        messages = [*messages]
        if not (cut := self._cut(messages)):
            return None
        summary = yield from self._summary(self._trimmed(messages[:cut]))
        note = HumanMessage(
            f"Here is a summary of the conversation to date:\n\n{summary}",
            additional_kwargs={"lc_source": "summarization"},
        )
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), note, *messages[cut:]]}

    before_model, abefore_model = node_forms(_before_model)

    def _reaches(self, messages: Sequence[Any], unit: str, amount: int) -> bool:
        if unit == "messages":
            return len(messages) >= amount
        return self._reported(messages) >= amount or self.token_counter(messages) >= amount

    def _reported(self, messages: Sequence[Any]) -> int:
        """The tokens of the last call, if they were counted by the provider of this middleware's model."""
        reply = last_exchange(messages).reply
        if not reply or not reply.usage_metadata or not isinstance(self.model, BaseChatModel):
            return 0
        provider = reply.response_metadata.get("model_provider", "").removesuffix("_converse")
        is_same = provider and provider in self.model._get_ls_params().get("ls_provider", "")
        return reply.usage_metadata["total_tokens"] if is_same else 0

    def _cut(self, messages: list[Any]) -> int:
        """The place of the first message to keep."""
        unit, amount = self._kept
        if unit == "messages":
            cut = max(0, len(messages) - amount)
        else:
            places = range(len(messages) - 1)
            cut = bisect_left(places, True, key=lambda start: self._count_part(messages[start:]) <= amount)
        while cut and isinstance(messages[cut], ToolMessage):
            cut -= 1
        return cut

    def _trimmed(self, messages: list[Any]) -> list[Any]:
        """The latest of the messages that the summary may read, or all if no whole turn would fit."""
        if self.trim_tokens_to_summarize is None:
            return messages
        latest = trim_messages(
            messages,
            max_tokens=self.trim_tokens_to_summarize,
            token_counter=self.token_counter,
            start_on="human",
            include_system=True,
            allow_partial=True,
        )
        return latest if any(isinstance(message, HumanMessage) for message in latest) else messages

    def _summary(self, messages: list[Any]) -> Flow[str]:
        config = aside("summarization")
        if self.summarizer is not None:
            summary = yield from invoking(self.summarizer, messages, config)
            if not isinstance(summary, str):
                raise TypeError(f"The summarizer must give text, and gave {summary!r:.80}.")
            return summary.strip()
        writer = self._writer.with_retry(retry_if_exception_type=default_retry_on)
        text = get_buffer_string(messages, format="xml")
        while True:
            try:
                reply = yield from invoking(
                    writer, self.summary_prompt.format(messages=text).rstrip(), config
                )
                return str(reply.text).strip()
            except ContextOverflowError:
                if len(text) < 1000:
                    raise
            eighth = len(text) // 8
            text = f"{text[:eighth]}\n\n[The middle is left out.]\n\n{text[-3 * eighth :]}"
