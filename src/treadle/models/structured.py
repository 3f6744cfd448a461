"""Replies as typed values, asked for again when they do not fit."""

import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from treadle import flows
from treadle.errors import ModelError
from treadle.flows import Flow, Parallel
from treadle.messages import AIMessage, HumanMessage
from treadle.messages.convert import Messages
from treadle.models.base import ChatModel, Config
from treadle.models.request import ModelRequest

ATTEMPTS = 3

_fenced = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def ask_structured(
    ask: Callable[[ModelRequest], Flow[AIMessage]], request: ModelRequest
) -> Flow[tuple[AIMessage, Any]]:
    """Call `ask` (a model's `flow`) until the reply fits the request's `response_format`.

    Gives the reply, whose usage includes the failed attempts, and its value. A reply that calls tools
    is not the answer yet, so its value is None.
    """
    output, spent, problem = request.response_format, None, ""
    assert output is not None
    for _ in range(ATTEMPTS):
        reply = yield from ask(request)
        if spent is not None:
            reply = reply.replace(usage=spent + reply.usage)
        if _calls_the_format(reply, request, output.name):
            reply = reply.replace(content=reply.tool_calls[0].arguments, tool_calls=(), provider_data=None)
        if reply.tool_calls:
            return reply, None
        if reply.stop_reason == "refusal":
            raise _invalid(reply, f"The model refused to give {output.name}: {reply.text!r:.300}")
        if reply.stop_reason == "length":
            raise _invalid(
                reply, f"The model ran out of tokens before it finished {output.name}. Raise max_tokens."
            )
        text = reply.text.strip()
        try:
            return reply, output.parse(fence[1] if (fence := _fenced.fullmatch(text)) else text)
        except ValueError as error:
            spent, problem = reply.usage, str(error)
        again = HumanMessage(f"That does not fit the schema: {problem}\nReply with only the corrected JSON.")
        request = request.replace(messages=(*request.messages, reply, again))
    raise _invalid(
        reply,
        f"The model gave no valid {output.name} in {ATTEMPTS} attempts ({problem}). "
        "Describe the fields better, simplify the schema, or use a stronger model.",
    )


def _calls_the_format(reply: AIMessage, request: ModelRequest, name: str) -> bool:
    """Whether the answer came as a call of a tool with the format's name, which was never on offer."""
    called = [call.name for call in reply.tool_calls]
    return called == [name] and all(tool.name != name for tool in request.tools)


def _invalid(reply: AIMessage, problem: str) -> ModelError:
    """The model did answer, so the error keeps the reply for `include_raw`."""
    error = ModelError(problem)
    vars(error)["reply"] = reply
    return error


class StructuredModel:
    """What `with_structured_output` gives: a model whose replies are values."""

    def __init__(self, model: ChatModel, include_raw: bool) -> None:
        self._model = model
        self._include_raw = include_raw

    def _flow(self, input: Messages, config: Config, settings: dict[str, Any]) -> Flow[Any]:
        request = self._model._request_for(input, config, settings)
        try:
            reply, value = yield from ask_structured(self._model.flow, request)
        except ModelError as error:
            if not (self._include_raw and "reply" in vars(error)):
                raise
            return {"raw": vars(error)["reply"], "parsed": None, "parsing_error": error}
        if self._include_raw:
            return {"raw": reply, "parsed": value, "parsing_error": None}
        if reply.tool_calls:
            raise ModelError(
                f"The model called {reply.tool_calls[0].name!r} instead of answering. "
                "To use tools on the way to a typed answer, use create_agent(response_format=...)."
            )
        return value

    def invoke(self, input: Messages, config: Config = None, **settings: Any) -> Any:
        return flows.run(self._flow(input, config, settings))

    async def ainvoke(self, input: Messages, config: Config = None, **settings: Any) -> Any:
        return await flows.arun(self._flow(input, config, settings))

    def batch(self, inputs: Iterable[Messages], config: Config = None, **settings: Any) -> list[Any]:
        return flows.run(self._batch(inputs, config, settings))

    async def abatch(self, inputs: Iterable[Messages], config: Config = None, **settings: Any) -> list[Any]:
        return await flows.arun(self._batch(inputs, config, settings))

    def _batch(self, inputs: Iterable[Messages], config: Config, settings: dict[str, Any]) -> Flow[list[Any]]:
        calls = [self._flow(input, config, settings) for input in inputs]
        values: list[Any] = yield Parallel(calls, (config or {}).get("max_concurrency"))
        return values

    def stream(self, input: Messages, config: Config = None, **settings: Any) -> Iterator[Any]:
        """Yield the value once, as only a whole reply can be validated."""
        yield self.invoke(input, config, **settings)

    async def astream(self, input: Messages, config: Config = None, **settings: Any) -> AsyncIterator[Any]:
        yield await self.ainvoke(input, config, **settings)

    def with_config(self, config: Config = None, **keys: Any) -> "StructuredModel":
        return StructuredModel(self._model.with_config(config, **keys), self._include_raw)

    def with_fallbacks(
        self, fallbacks: Iterable["StructuredModel | ChatModel | str"], **options: Any
    ) -> "StructuredModel":
        models = [other._model if isinstance(other, StructuredModel) else other for other in fallbacks]
        return StructuredModel(self._model.with_fallbacks(models, **options), self._include_raw)
