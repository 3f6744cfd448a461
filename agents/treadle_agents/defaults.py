"""What the ready-made agents use when they are told nothing."""

import os

from treadle import ChatModel

_BY_KEY = {"ANTHROPIC_API_KEY": "anthropic:claude-sonnet-5-6", "OPENAI_API_KEY": "openai:gpt-6-luna"}
_LOCAL = "local:HuggingFaceTB/SmolLM2-1.7B-Instruct"


def default_model() -> str:
    """TREADLE_MODEL, or a model of the provider whose key is set, or else the local one."""
    keyed = (model for key, model in _BY_KEY.items() if os.environ.get(key, "").strip())
    return os.environ.get("TREADLE_MODEL") or next(keyed, _LOCAL)


def window_for(model: ChatModel | str) -> int:
    """The most tokens to send. Models on the user's own machine have little room."""
    name = model if isinstance(model, str) else model.name
    return 6_000 if name.startswith(("local:", "ollama:")) else 100_000
