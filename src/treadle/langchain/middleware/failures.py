"""What to do when a model or a tool fails: try again, try another model, or tell the model.

A pause, a spent budget and a stop are not failures, and pass through all of these.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from langchain_core.exceptions import ModelError, ModelRefusalError
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import BaseTool

from treadle.errors import ConfigError
from treadle.flows import Flow, Sleep
from treadle.flows.methods import Method
from treadle.langchain.middleware.base import AgentMiddleware, ModelRequest, ModelResponse
from treadle.langchain.middleware.forms import Handler, as_model, names_of, wrap_forms
from treadle.langchain.structured_output import StructuredOutputValidationError
from treadle.langchain.tool_node import ToolCallRequest
from treadle.langchain.transcripts import answer
from treadle.tools.results import ENDS_THE_RUN

Errors: TypeAlias = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]

_OLD_NAMES = {"raise": "error", "return_message": "continue"}


def default_retry_on(error: BaseException) -> bool:
    """Every error, but a model's that is known to be permanent."""
    if isinstance(error, ModelError):
        return bool(error.is_retryable)
    return isinstance(error, Exception) and not isinstance(error, ENDS_THE_RUN)


def _is_among(error: Exception, errors: Errors) -> bool:
    if isinstance(error, ENDS_THE_RUN):
        return False
    return isinstance(error, errors) if isinstance(errors, type | tuple) else errors(error)


@dataclass(kw_only=True, eq=False)
class _Retry(AgentMiddleware):
    max_retries: int = 2
    retry_on: Errors = field(default_factory=lambda: default_retry_on)
    on_failure: str | Callable[[Exception], str] = "continue"
    """After the last attempt: "continue" with a message, that of a function, or raise the "error"."""
    backoff_factor: float = 2.0
    initial_delay: float = 1.0
    max_delay: float = 60.0
    jitter: bool = True

    def __post_init__(self) -> None:
        for name in ("max_retries", "backoff_factor", "initial_delay", "max_delay"):
            if getattr(self, name) < 0:
                raise ConfigError(f"{name} cannot be negative.")
        if isinstance(self.on_failure, str):
            self.on_failure = _OLD_NAMES.get(self.on_failure, self.on_failure)
            if self.on_failure not in ("continue", "error"):
                raise ConfigError(
                    f"on_failure must be 'continue', 'error' or a function, not {self.on_failure!r}."
                )

    _advice = ""

    def _attempts(self, request: Any, handler: Handler, what: str, failed: Callable[[str], Any]) -> Flow[Any]:
        delay, retries = self.initial_delay, 0
        while True:
            try:
                return (yield handler(request))
            except Exception as error:
                if not _is_among(error, self.retry_on):
                    raise
                if retries >= self.max_retries:
                    return failed(self._last_words(error, what))
            yield Sleep(min(delay, self.max_delay) * (random.uniform(0.75, 1.25) if self.jitter else 1))
            delay, retries = delay * (self.backoff_factor or 1), retries + 1

    def _last_words(self, error: Exception, what: str) -> str:
        if self.on_failure == "error":
            raise error
        if callable(self.on_failure):
            return self.on_failure(error)
        attempts = f"{self.max_retries + 1} attempt{'s' if self.max_retries else ''}"
        return f"{what} failed after {attempts} with {type(error).__name__}: {error}{self._advice}"


class ModelRetryMiddleware(_Retry):
    """Tries a failed model call again, after growing waits."""

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        return self._attempts(request, handler, "Model call", lambda text: ModelResponse([AIMessage(text)]))

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)


class ToolRetryMiddleware(_Retry):
    """Tries a failed call of any tool, or of those in `tools`, again after growing waits."""

    _advice = ". Please try again."

    def __init__(self, *, tools: Sequence[Any] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._names = names_of(tools)

    def _around_tool(self, request: ToolCallRequest, handler: Handler) -> Flow[Any]:
        call = request.tool_call
        if self._names is not None and call["name"] not in self._names:
            return (yield handler(request))
        return (
            yield from self._attempts(
                request, handler, f"Tool '{call['name']}'", lambda text: answer(call, text)
            )
        )

    wrap_tool_call, awrap_tool_call = wrap_forms(_around_tool)


class ToolErrorMiddleware(AgentMiddleware):
    """`on_error(error, request)` words a tool's failure for the model, or gives None to let it be raised."""

    def __init__(
        self, on_error: Any = None, *, aon_error: Any = None, tools: Sequence[Any] | None = None
    ) -> None:
        describe = Method.of(on_error, aon_error)
        if describe is None:
            raise ConfigError("ToolErrorMiddleware needs on_error, a function of the error and the request.")
        self._describe, self._names = describe, names_of(tools)

    def _around_tool(self, request: ToolCallRequest, handler: Handler) -> Flow[Any]:
        try:
            return (yield handler(request))
        except Exception as error:
            is_taken = self._names is None or request.tool_call["name"] in self._names
            if not is_taken or isinstance(error, ENDS_THE_RUN):
                raise
            if (content := (yield from self._describe.call(error, request))) is None:
                raise
            return answer(request.tool_call, content)

    wrap_tool_call, awrap_tool_call = wrap_forms(_around_tool)


class ModelFallbackMiddleware(AgentMiddleware):
    """When the agent's model fails, each of these is tried in turn."""

    def __init__(self, first_model: Any, *additional_models: Any, fallback_on: Errors = (Exception,)) -> None:
        self.models = [*map(as_model, (first_model, *additional_models))]
        self.fallback_on = fallback_on

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        attempt = request
        for model in self.models:
            try:
                return (yield handler(attempt))
            except Exception as error:
                if not _is_among(error, self.fallback_on):
                    raise
            attempt = _for_model(request, model)
        return (yield handler(attempt))

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)


def _for_model(request: ModelRequest, model: Any) -> ModelRequest:
    """The request, less the settings for prompt caching that only another provider takes."""
    kind = getattr(model, "_llm_type", "")
    settings = dict(request.model_settings)
    if "openai" not in kind and "fireworks" not in kind:
        settings.pop("prompt_cache_key", None)
    if "anthropic" in kind:
        return request.override(model=model, model_settings=settings)
    parts = {name: _uncached(getattr(request, name)) for name in ("system_message", "messages", "tools")}
    return request.override(model=model, model_settings=_uncached(settings), **parts)


def _uncached(part: Any) -> Any:
    if isinstance(part, list):
        return [*map(_uncached, part)]
    if isinstance(part, dict):
        kept = {key: value for key, value in part.items() if key != "cache_control"}
        return kept | {key: _uncached(kept[key]) for key in kept.keys() & {"extras", "metadata"}}
    if isinstance(part, BaseMessage) and isinstance(part.content, list):
        return part.model_copy(update={"content": _uncached(part.content)})
    if isinstance(part, BaseTool) and part.extras:
        return part.model_copy(update={"extras": _uncached(part.extras)})
    return part


class ModelRefusalMiddleware(AgentMiddleware):
    """A reply in which the model refuses is raised as LangChain's `ModelRefusalError`."""

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        try:
            response = yield handler(request)
        except StructuredOutputValidationError as error:
            _raise_refusal([error.ai_message])
            raise
        _raise_refusal(response.result)
        return response

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)


def _raise_refusal(messages: Sequence[Any]) -> None:
    for message in messages:
        for block in message.content_blocks:
            if block["type"] == "refusal":
                raise ModelRefusalError.from_refusal(block, raw_message=message)
