"""Replies as typed values, asked for again when they do not fit."""

import json
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeAlias, TypedDict, TypeVar, cast

from treadle import flows
from treadle.errors import ModelError
from treadle.flows import Flow, Parallel
from treadle.messages import AIMessage, HumanMessage
from treadle.messages.convert import Messages
from treadle.models.request import ModelRequest

T = TypeVar("T")
Config: TypeAlias = Mapping[str, Any] | None

ATTEMPTS = 3

_end_of_thought = re.compile(r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]")
_opening_fence = re.compile(r"^[ \t]*```(?:json)?", re.IGNORECASE | re.MULTILINE)


class RawAndParsed(TypedDict, Generic[T]):
    """What `with_structured_output(T, include_raw=True)` gives."""

    raw: AIMessage
    parsed: T | None
    parsing_error: ModelError | None


class Answerer(Protocol):
    """As much of a `ChatModel` as a typed reply needs."""

    def request(
        self, input: Messages, *, settings: Mapping[str, Any] | None = None, silent: bool = False
    ) -> ModelRequest: ...

    def flow(self, request: ModelRequest) -> Flow[AIMessage]: ...

    def with_config(self, config: Config = None, **keys: Any) -> "Answerer": ...

    def with_fallbacks(
        self, fallbacks: Iterable[Any], *, exceptions_to_handle: tuple[type[Exception], ...] = ...
    ) -> "Answerer": ...


def ask_structured(
    ask: Callable[[ModelRequest], Flow[AIMessage]], request: ModelRequest
) -> Flow[tuple[AIMessage, Any]]:
    """Call `ask` (a model's `flow`) until the reply fits the request's `response_format`.

    Gives the reply, whose usage includes the failed attempts, and its value. A reply that calls tools
    is not the answer yet, so its value is None.
    """
    output, spent, problem = request.response_format, None, ""
    assert output is not None
    for attempt in range(1, ATTEMPTS + 1):
        if attempt == ATTEMPTS and request.tools:  # Many servers can enforce a schema only without tools.
            request = request.replace(tool_choice="none")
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
        try:
            return reply, output.parse(_json_in(reply.text))
        except ValueError as error:
            spent, problem = reply.usage, str(error)
        again = HumanMessage(f"That does not fit the schema: {problem}\nReply with only the corrected JSON.")
        request = request.replace(messages=(*request.messages, reply, again))
    raise _invalid(
        reply,
        f"The model gave no valid {output.name} in {ATTEMPTS} attempts ({problem}). "
        "Describe the fields better, simplify the schema, or use a stronger model.",
    )


def _json_in(text: str) -> str:
    """The answer, without the thoughts, the remarks and the code fence that a model may put around it."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        text = _end_of_thought.split(text, maxsplit=1)[-1].strip()
        if len(fences := list(_opening_fence.finditer(text))) in (1, 2):
            text = text[fences[0].end() :].rpartition("```")[0]
        elif "{" in text and "}" in text and not text.startswith("["):
            text = text[text.index("{") : text.rindex("}") + 1]
    return text.strip()


def _calls_the_format(reply: AIMessage, request: ModelRequest, name: str) -> bool:
    """Whether the answer came as a call of a tool with the format's name, which was never on offer."""
    called = [call.name for call in reply.tool_calls]
    return called == [name] and all(tool.name != name for tool in request.tools)


def _invalid(reply: AIMessage, problem: str) -> ModelError:
    """The model did answer, so the error keeps the reply for `include_raw`."""
    error = ModelError(problem)
    vars(error)["reply"] = reply
    return error


class StructuredModel(Generic[T]):
    """What `with_structured_output` gives: a model whose replies are values."""

    def __init__(self, model: Answerer, include_raw: bool) -> None:
        self._model = model
        self._include_raw = include_raw

    def _flow(self, input: Messages, config: Config, settings: dict[str, Any]) -> Flow[T]:
        return cast("Flow[T]", self._answer(input, config, settings))

    def _answer(self, input: Messages, config: Config, settings: dict[str, Any]) -> Flow[object]:
        model = self._model.with_config(config)
        try:
            reply, value = yield from ask_structured(model.flow, model.request(input, settings=settings))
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

    def invoke(self, input: Messages, config: Config = None, **settings: Any) -> T:
        return flows.run(self._flow(input, config, settings))

    async def ainvoke(self, input: Messages, config: Config = None, **settings: Any) -> T:
        return await flows.arun(self._flow(input, config, settings))

    def batch(self, inputs: Iterable[Messages], config: Config = None, **settings: Any) -> list[T]:
        return flows.run(self._batch(inputs, config, settings))

    async def abatch(self, inputs: Iterable[Messages], config: Config = None, **settings: Any) -> list[T]:
        return await flows.arun(self._batch(inputs, config, settings))

    def _batch(self, inputs: Iterable[Messages], config: Config, settings: dict[str, Any]) -> Flow[list[Any]]:
        calls = [self._flow(input, config, settings) for input in inputs]
        values: list[Any] = yield Parallel(calls, (config or {}).get("max_concurrency"))
        return values

    def stream(self, input: Messages, config: Config = None, **settings: Any) -> Iterator[T]:
        """Yield the value once, as only a whole reply can be validated."""
        yield self.invoke(input, config, **settings)

    async def astream(self, input: Messages, config: Config = None, **settings: Any) -> AsyncIterator[T]:
        yield await self.ainvoke(input, config, **settings)

    def with_config(self, config: Config = None, **keys: Any) -> "StructuredModel[T]":
        return StructuredModel(self._model.with_config(config, **keys), self._include_raw)

    def with_fallbacks(
        self, fallbacks: Iterable["StructuredModel[T] | Answerer | str"], **options: Any
    ) -> "StructuredModel[T]":
        models = [other._model if isinstance(other, StructuredModel) else other for other in fallbacks]
        return StructuredModel(self._model.with_fallbacks(models, **options), self._include_raw)
