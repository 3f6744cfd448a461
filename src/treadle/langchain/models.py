"""A LangChain chat model as one of Treadle's, for `create_agent` and the model node."""

import json
from typing import Any

from langchain_core.messages import BaseMessage, message_chunk_to_message
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from treadle.errors import ModelError
from treadle.graph import current_task
from treadle.langchain.callbacks import config_for
from treadle.langchain.messages import as_langchain_messages, as_own_reply, reasoning_in
from treadle.langchain.model_calls import COUNTED
from treadle.messages import AIMessage
from treadle.models import ChatModel, ModelRequest, register_profile
from treadle.models.events import TokenSink

_SELLERS = {
    "amazon_bedrock": "aws",
    "google_genai|google_vertexai": "google",
    "xai": "x-ai",
    **{name: name for name in ("cohere", "deepseek", "fireworks", "groq", "mistral", "together")},
}
"""Whose prices hold for a provider, by the name that its LangChain models give it."""


def register_sellers() -> None:
    for provider, seller in _SELLERS.items():
        register_profile(provider=provider, seller=seller)


class LangChainModel(ChatModel):
    """Gemini, Bedrock or any other model that LangChain has. It does its own retries."""

    def __init__(self, wrapped: Runnable[Any, Any]) -> None:
        self.wrapped = wrapped
        self.name = _name_of(wrapped)

    def reply(self, request: ModelRequest, tokens: TokenSink | None) -> AIMessage:
        model, messages, config = self._call_for(request)
        if tokens is None or request.response_format:
            return self._reply_from(model.invoke(messages, config), request)
        chunks = [_relayed(chunk, tokens) for chunk in model.stream(messages, config)]
        return self._reply_from(_joined(chunks), request)

    async def areply(self, request: ModelRequest, tokens: TokenSink | None) -> AIMessage:
        model, messages, config = self._call_for(request)
        if tokens is None or request.response_format:
            return self._reply_from(await model.ainvoke(messages, config), request)
        chunks = [_relayed(chunk, tokens) async for chunk in model.astream(messages, config)]
        return self._reply_from(_joined(chunks), request)

    def _call_for(self, request: ModelRequest) -> tuple[Any, list[BaseMessage], RunnableConfig]:
        model: Any = self.wrapped
        tools = [
            spec.native or _function(spec.name, spec.description, spec.parameters) for spec in request.tools
        ]
        choice = "any" if request.tool_choice == "required" else request.tool_choice
        if shape := request.response_format:
            # Every provider can be asked for a tool call, so the typed answer is one more tool.
            tools.append(_function(shape.name, "Give your final answer by calling this.", shape.schema))
            choice = (
                shape.name
                if choice in (None, "auto", "none") and (choice == "none" or len(tools) == 1)
                else choice or "any"
            )
        if tools:
            model = model.bind_tools(tools, **({"tool_choice": choice} if choice else {}))
        config = config_for(task) if (task := current_task()) else ensure_config()
        config["metadata"] = {**config.get("metadata", {}), COUNTED: True}
        model = model.bind(**request.settings) if request.settings else model
        return model, as_langchain_messages([*request.messages]), config

    def _reply_from(self, given: Any, request: ModelRequest) -> AIMessage:
        if not isinstance(given, BaseMessage):
            raise ModelError(
                f"{self.name} gave {given!r:.80}, not a message. Give Treadle the chat model itself."
            )
        reply, shape = as_own_reply(given, self.name), request.response_format
        answer = next((call for call in reply.tool_calls if shape and call.name == shape.name), None)
        if answer is None:
            return reply
        others = [call for call in reply.tool_calls if call.name != answer.name]
        if others:  # It has yet to see their results.
            return reply.replace(tool_calls=others)
        return reply.replace(content=answer.arguments, tool_calls=(), stop_reason="stop", provider_data=None)


def _function(name: str, description: str, parameters: Any) -> dict[str, Any]:
    schema = json.loads(json.dumps(parameters, default=dict))  # Some packages change the schema in place.
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _relayed(chunk: Any, tokens: TokenSink) -> Any:
    if isinstance(chunk, BaseMessage):
        if reasoning := reasoning_in(chunk):
            tokens.put(reasoning, reasoning=True)
        if text := str(chunk.text):
            tokens.put(text)
    return chunk


def _joined(chunks: list[Any]) -> Any:
    if not chunks or not isinstance(chunks[0], BaseMessage):
        return chunks
    whole: Any = chunks[0] + chunks[1:] if chunks[1:] else chunks[0]
    return message_chunk_to_message(whole)


def _name_of(model: Any) -> str:
    """`provider:name`, from what the model tells LangSmith of itself."""
    describe = getattr(model, "_get_ls_params", None)
    about = describe() if describe else {}
    return f"{about.get('ls_provider', 'langchain')}:{about.get('ls_model_name', 'model')}"
