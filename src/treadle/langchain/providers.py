"""LangChain's models and embeddings by name, for programs that do without the `langchain` package.

That package cannot be installed without LangGraph. If it is there, its own functions are used.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple, cast

from langchain_core.embeddings import Embeddings
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs

from treadle.errors import ConfigError, MissingExtraError, did_you_mean


class _Provider(NamedTuple):
    package: str
    chat: str
    embeddings: str = ""
    families: tuple[str, ...] = ()
    """How the names of its models begin."""


_PROVIDERS = {
    "anthropic": _Provider("anthropic", "ChatAnthropic", families=("claude",)),
    "azure_openai": _Provider("openai", "AzureChatOpenAI", "AzureOpenAIEmbeddings"),
    "bedrock": _Provider("aws", "ChatBedrock", "BedrockEmbeddings", ("amazon.", "anthropic.", "meta.")),
    "bedrock_converse": _Provider("aws", "ChatBedrockConverse"),
    "cohere": _Provider("cohere", "ChatCohere", "CohereEmbeddings", ("command",)),
    "deepseek": _Provider("deepseek", "ChatDeepSeek", families=("deepseek",)),
    "fireworks": _Provider("fireworks", "ChatFireworks", families=("accounts/fireworks",)),
    "google_genai": _Provider("google_genai", "ChatGoogleGenerativeAI", "GoogleGenerativeAIEmbeddings"),
    "google_vertexai": _Provider("google_vertexai", "ChatVertexAI", "VertexAIEmbeddings", ("gemini",)),
    "groq": _Provider("groq", "ChatGroq"),
    "mistralai": _Provider("mistralai", "ChatMistralAI", "MistralAIEmbeddings", ("mistral", "mixtral")),
    "nvidia": _Provider("nvidia_ai_endpoints", "ChatNVIDIA"),
    "ollama": _Provider("ollama", "ChatOllama", "OllamaEmbeddings"),
    "openai": _Provider("openai", "ChatOpenAI", "OpenAIEmbeddings", ("gpt-", "o1", "o3", "o4", "chatgpt")),
    "openrouter": _Provider("openrouter", "ChatOpenRouter"),
    "perplexity": _Provider("perplexity", "ChatPerplexity", families=("sonar",)),
    "together": _Provider("together", "ChatTogether"),
    "xai": _Provider("xai", "ChatXAI", families=("grok",)),
}


def init_chat_model(model: str | None = None, **options: Any) -> Any:
    """LangChain's chat model called `provider:name`, or one whose `configurable_fields` each call may set."""
    if original := _original("langchain.chat_models", "init_chat_model"):
        return original(model, **options)
    fields = options.pop("configurable_fields", None) or (None if model else ("model", "model_provider"))
    prefix = (options.pop("config_prefix", None) or "").removesuffix("_")
    if fields:
        return ConfigurableModel({"model": model, **options}, fields, prefix and f"{prefix}_")
    return _chat_model(model, **options)


def init_embeddings(model: str, *, provider: str | None = None, **options: Any) -> Embeddings:
    """LangChain's embeddings called `provider:name`."""
    if original := _original("langchain.embeddings", "init_embeddings"):
        return cast(Embeddings, original(model, provider=provider, **options))
    if provider is None:
        provider, _, model = model.partition(":")
    options["model_id" if provider == "bedrock" else "model"] = model
    return cast(Embeddings, _class(provider, "embeddings")(**options))


def _original(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name)
    except ImportError:
        return None


def _chat_model(model: str | None, model_provider: str | None = None, **options: Any) -> Any:
    if not model:
        raise ConfigError("No model is named. Give one to init_chat_model, or as the config's 'model'.")
    prefix, colon, name = model.partition(":")
    if not model_provider and colon and prefix in _PROVIDERS:
        model_provider, model = prefix, name
    families = (name for name, each in _PROVIDERS.items() if model.lower().startswith(each.families))
    return _class(model_provider or next(families, prefix), "chat")(model=model, **options)


def _class(provider: str, kind: str) -> Any:
    known = {name: each for name, each in _PROVIDERS.items() if getattr(each, kind)}
    found = known.get(provider.replace("-", "_").lower())
    if found is None:
        raise ConfigError(
            f"Unknown provider {provider!r}. Write 'provider:name'. {did_you_mean(provider, known)} "
            "For any other, make the model from its own class, or install the langchain package."
        )
    try:
        return getattr(import_module(f"langchain_{found.package}"), getattr(found, kind))
    except ModuleNotFoundError:
        package = f"langchain-{found.package}".replace("_", "-")
        raise MissingExtraError(
            f"The provider {provider!r} needs a package. Run: pip install {package}"
        ) from None


@dataclass(eq=False, repr=False)
class ConfigurableModel(Runnable[Any, Any]):
    """A model that is made at each call, from its defaults and the call's `configurable`."""

    defaults: Mapping[str, Any]
    fields: Sequence[str]
    """The options that a config may set, or "any"."""
    prefix: str
    steps: tuple[Callable[[Any], Any], ...] = ()
    """What to do to the model once it is made, such as binding tools."""

    def _chosen(self, config: RunnableConfig | None) -> dict[str, Any]:
        given = ensure_config(config)["configurable"]
        named = {key.removeprefix(self.prefix): given[key] for key in given if key.startswith(self.prefix)}
        return named if self.fields == "any" else {key: named[key] for key in self.fields if key in named}

    def _made(self, config: RunnableConfig | None) -> Any:
        model = _chat_model(**{**self.defaults, **self._chosen(config)})
        for step in self.steps:
            model = step(model)
        return model

    def _then(self, step: Callable[[Any], Any], **changes: Any) -> "ConfigurableModel":
        return replace(self, steps=(*self.steps, step), **changes)

    def bind_tools(self, *args: Any, **kwargs: Any) -> "ConfigurableModel":
        return self._then(lambda model: model.bind_tools(*args, **kwargs))

    def with_structured_output(self, *args: Any, **kwargs: Any) -> "ConfigurableModel":
        return self._then(lambda model: model.with_structured_output(*args, **kwargs))

    def with_config(self, config: RunnableConfig | None = None, **kwargs: Any) -> "ConfigurableModel":
        whole = merge_configs(RunnableConfig(**{**(config or {}), **kwargs}))  # type: ignore[typeddict-item]
        chosen = self._chosen(whole)
        others = {
            k: v
            for k, v in whole.get("configurable", {}).items()
            if k.removeprefix(self.prefix) not in chosen
        }
        rest = {**whole, "configurable": others}
        return self._then(lambda model: model.with_config(rest), defaults={**self.defaults, **chosen})

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._made(config).invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self._made(config).ainvoke(input, config, **kwargs)

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        yield from self._made(config).stream(input, config, **kwargs)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async for chunk in self._made(config).astream(input, config, **kwargs):
            yield chunk
