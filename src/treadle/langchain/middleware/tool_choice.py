"""Offering the model only some of many tools: those that another call picks, or that its provider finds."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import BaseTool

from treadle.errors import ConfigError, ModelError
from treadle.flows import Flow
from treadle.langchain.middleware.base import AgentMiddleware, ModelRequest
from treadle.langchain.middleware.forms import Handler, as_model, aside, names_of, wrap_forms
from treadle.langchain.runnables import invoking

_SEARCH_TOOLS = {
    "anthropic": {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
    "openai": {"type": "tool_search"},
}


class LLMToolSelectorMiddleware(AgentMiddleware):
    """Before each model call, a model picks the tools that suit the user's last message.

    If its answer is unreadable, `on_parsing_failure` is "error", "none", "all", names, or a function of it.
    """

    def __init__(
        self,
        *,
        model: Any = None,
        system_prompt: str = "Pick the tools that would help with the user's request.",
        max_tools: int | None = None,
        always_include: Sequence[str] | None = None,
        max_retries: int = 1,
        on_parsing_failure: str | Sequence[str] | Callable[[Any], Sequence[str]] = "error",
    ) -> None:
        if max_retries < 0:
            raise ConfigError("max_retries cannot be negative.")
        self.model, self.system_prompt, self.max_tools = as_model(model), system_prompt, max_tools
        self.always_include, self.max_retries = [*(always_include or ())], max_retries
        self.on_parsing_failure = on_parsing_failure

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        tools = _by_name(request, self.always_include if request.tools else (), "always_include")
        optional = {name: tool for name, tool in tools.items() if name not in self.always_include}
        question = next((m for m in reversed(request.messages) if isinstance(m, HumanMessage)), None)
        if not optional or question is None:
            return (yield handler(request))
        picked = yield from self._pick(self.model or request.model, optional, question)
        offered = [
            *(tool for name, tool in optional.items() if name in picked),
            *(tool for name, tool in tools.items() if name not in optional),
            *(tool for tool in request.tools if not isinstance(tool, BaseTool)),
        ]
        return (yield handler(request.override(tools=offered)))

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)

    def _pick(self, model: Any, tools: dict[str, BaseTool], question: HumanMessage) -> Flow[Sequence[str]]:
        limit = "" if self.max_tools is None else f"\nOnly the first {self.max_tools} that you name are used."
        messages = [SystemMessage(self.system_prompt + limit), question]
        picker = model.with_structured_output(_schema(tools))
        for _ in range(self.max_retries + 1):
            reply = yield from invoking(picker, messages, aside("tool_selection"))
            if isinstance(reply, dict) and isinstance(reply.get("tools"), list):
                return [name for name in dict.fromkeys(map(str, reply["tools"])) if name in tools][
                    : self.max_tools
                ]
        fallback = self.on_parsing_failure
        if fallback == "error":
            raise ModelError(
                f"The model that picks tools gave {reply!r:.200}. Set on_parsing_failure to go on."
            )
        if isinstance(fallback, str):
            return [*tools] if fallback == "all" else []
        return fallback(reply) if callable(fallback) else fallback


def _schema(tools: dict[str, BaseTool]) -> dict[str, Any]:
    names = [
        {"const": name, "description": tool.description, "type": "string"} for name, tool in tools.items()
    ]
    listed = {
        "type": "array",
        "items": {"anyOf": names},
        "description": "Their names, the most useful first.",
    }
    return {
        "title": "ToolSelectionResponse",
        "description": "The tools to offer.",
        "type": "object",
        "properties": {"tools": {"title": "Tools", **listed}},
        "required": ["tools"],
    }


def _by_name(request: ModelRequest, needed: Any, option: str) -> dict[str, BaseTool]:
    tools = {tool.name: tool for tool in request.tools if isinstance(tool, BaseTool)}
    if missing := sorted(set(needed) - tools.keys()):
        raise ConfigError(
            f"{option} names {', '.join(missing)}, and the agent's tools are {', '.join(tools)}."
        )
    return tools


class ProviderToolSearchMiddleware(AgentMiddleware):
    """Anthropic or OpenAI holds these tools back until the model searches for them."""

    def __init__(self, *, searchable_tools: Sequence[Any] | None = None) -> None:
        self.searchable_tool_names = names_of(searchable_tools) or frozenset()

    def _around_model(self, request: ModelRequest, handler: Handler) -> Flow[Any]:
        deferred = {
            name: tool.model_copy(update={"extras": {**(tool.extras or {}), "defer_loading": True}})
            for name, tool in _by_name(request, self.searchable_tool_names, "searchable_tools").items()
            if name in self.searchable_tool_names or (tool.extras or {}).get("defer_loading")
        }
        if not deferred:
            return (yield handler(request))
        provider = getattr(request.model, "_llm_type", "").partition("-")[0]
        if provider not in _SEARCH_TOOLS:
            raise ConfigError(
                f"Only Anthropic and OpenAI search for tools, and not {type(request.model).__name__}. "
                "Use LLMToolSelectorMiddleware instead."
            )
        tools = [deferred.get(getattr(tool, "name", ""), tool) for tool in request.tools]
        return (yield handler(request.override(tools=[*tools, dict(_SEARCH_TOOLS[provider])])))

    wrap_model_call, awrap_model_call = wrap_forms(_around_model)
