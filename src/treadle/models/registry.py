"""Models by name. A provider's module is imported only when one of its models is asked for."""

from functools import lru_cache
from importlib import import_module
from typing import Any

from treadle.errors import ConfigError, ModelError, did_you_mean

_PROVIDERS = {
    "openai": ("openai_responses", "ResponsesModel"),
    "openai-chat": ("openai_chat", "ChatCompletionsModel"),
    "anthropic": ("anthropic_messages", "AnthropicModel"),
    "ollama": ("openai_chat", "OllamaModel"),
    "local": ("local", "LocalModel"),
}
_FAMILIES = {"gpt-": "openai", "claude-": "anthropic"}


def make_model(model: str, *, model_provider: str | None = None, **options: Any) -> Any:
    """The work of `init_chat_model`."""
    if not isinstance(model, str):
        raise ConfigError(f"A model is a 'provider:name' string or a ChatModel, not {type(model).__name__}.")
    provider, _, name = model.strip().partition(":")
    if model_provider is not None and provider != model_provider:
        provider, name = model_provider, model
    elif family := next((known for prefix, known in _FAMILIES.items() if provider.startswith(prefix)), None):
        provider, name = family, model
    if provider not in _PROVIDERS:
        raise ModelError(
            f"Unknown model provider {provider!r}. Write 'provider:name', such as 'openai:gpt-6-luna', or "
            f"'openai-chat:NAME' for a compatible server. {did_you_mean(provider, _PROVIDERS)}"
        )
    if not name and provider != "local":
        raise ModelError(f"{model!r} names a provider but no model. Write '{provider}:NAME'.")
    module, cls = _PROVIDERS[provider]
    return getattr(import_module(f"treadle.models.providers.{module}"), cls)(name, **options)


# A model reads its environment variables at each call, so it can be kept.
shared_model = lru_cache(maxsize=256)(make_model)
