"""Models by name."""

from functools import lru_cache
from importlib import import_module
from typing import Any

from treadle.errors import ConfigError, ModelError, did_you_mean
from treadle.models.base import ChatModel

_PROVIDERS = {
    "openai": ("openai_responses", "ResponsesModel"),
    "openai-chat": ("openai_chat", "ChatCompletionsModel"),
    "anthropic": ("anthropic_messages", "AnthropicModel"),
    "ollama": ("openai_chat", "OllamaModel"),
    "local": ("local", "LocalModel"),
}
_FAMILIES = {"gpt-": "openai", "claude-": "anthropic"}


def init_chat_model(model: str, *, model_provider: str | None = None, **options: Any) -> ChatModel:
    """The model called `provider:name`.

    The options are `base_url`, `api_key`, `client`, `timeout`, `max_retries`, `default_headers` and
    `profile`. Any other is a parameter of the provider's API, sent with each request.
    """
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
    made: ChatModel = getattr(import_module(f"treadle.models.providers.{module}"), cls)(name, **options)
    return made


# A model reads its environment variables at each call, so it can be kept.
_named = lru_cache(maxsize=256)(init_chat_model)


def resolve_model(model: ChatModel | str) -> ChatModel:
    """A model from a model or its name, cheaply enough to do at each call."""
    if isinstance(model, ChatModel):
        return model
    return _named(model) if isinstance(model, str) else init_chat_model(model)
