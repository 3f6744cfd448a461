"""Marking a request so that Anthropic caches its tools, its system prompt and its history."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.langchain.middleware.base import AgentMiddleware, ModelRequest
from treadle.langchain.middleware.forms import Handler, wrap_forms


@dataclass(eq=False)
class AnthropicPromptCachingMiddleware(AgentMiddleware):
    """Marks the system prompt, the tools and the messages of a request for Anthropic's prompt cache."""

    type: Literal["ephemeral"] = "ephemeral"
    ttl: Literal["5m", "1h"] = "5m"
    min_messages_to_cache: int = 0
    unsupported_model_behavior: Literal["ignore", "warn", "raise"] = "warn"

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        is_long = len(request.messages) + bool(request.system_message) >= self.min_messages_to_cache
        return (yield handler(self._marked(request) if self._suits(request.model) and is_long else request))

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)

    def _suits(self, model: Any) -> bool:
        if any(cls.__name__ == "ChatAnthropic" for cls in type(model).__mro__):
            return True
        problem = f"{self.name} acts only on a ChatAnthropic, and the model is a {type(model).__name__}."
        if self.unsupported_model_behavior == "raise":
            raise ConfigError(problem)
        if self.unsupported_model_behavior == "warn":
            warnings.warn(problem, stacklevel=1)
        return False

    def _marked(self, request: ModelRequest) -> ModelRequest:
        mark = {"cache_control": {"type": self.type, "ttl": self.ttl}}
        tools, prompt = [*request.tools], request.system_message
        if tools and isinstance(tools[-1], BaseTool):
            tools[-1] = tools[-1].model_copy(update={"extras": (tools[-1].extras or {}) | mark})
        if prompt and prompt.content:
            *earlier, last = [prompt.content] if isinstance(prompt.content, str) else prompt.content
            block = {"type": "text", "text": last} if isinstance(last, str) else last
            prompt = SystemMessage([*earlier, block | mark])
        return request.override(
            tools=tools, system_message=prompt, model_settings=request.model_settings | mark
        )
