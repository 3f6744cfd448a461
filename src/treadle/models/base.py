"""What all chat models share. Every call, of every kind, goes through `ChatModel.flow`."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from copy import copy
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from treadle import flows
from treadle.engine.run.context import current_task
from treadle.errors import ConfigError, did_you_mean
from treadle.flows import Flow, Outbox, Parallel
from treadle.messages import AIMessage, AIMessageChunk, to_messages
from treadle.messages.convert import Messages, copy_as
from treadle.messages.parts import new_id
from treadle.messages.repair import repair_history
from treadle.models.events import TokenSink, UsageEvent
from treadle.models.notes import note_call, playback
from treadle.models.request import ModelRequest, OutputFormat, ToolSpec

if TYPE_CHECKING:
    from treadle.models.structured import StructuredModel

Config: TypeAlias = Mapping[str, Any] | None
Interceptor: TypeAlias = Callable[
    ["ChatModel", ModelRequest, Callable[..., Flow[AIMessage]]], Flow[AIMessage]
]

# Each wraps every model call in this context, outermost first. It goes on with
# `yield from proceed(request)`, or `proceed(request, other_model)`, or answers by itself.
interceptors: ContextVar[tuple[Interceptor, ...]] = ContextVar("treadle_model_interceptors", default=())


class ChatModel:
    """A model that answers messages. A subclass writes `_reply`; the rest is here."""

    name: str = "model"
    """`provider:name`."""
    _bound = ModelRequest()

    def _reply(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        """Get one reply, putting its text in `tokens` as it comes if that is given."""
        raise NotImplementedError

    def request(
        self,
        input: Messages,
        *,
        tools: tuple[ToolSpec, ...] = (),
        response_format: OutputFormat | None = None,
        settings: Mapping[str, Any] | None = None,
        silent: bool = False,
    ) -> ModelRequest:
        """The request for these messages: their history repaired, and what is bound filled in."""
        bound = self._bound
        return ModelRequest(
            tuple(repair_history(to_messages(input))),
            tools or bound.tools,
            bound.tool_choice,
            response_format or bound.response_format,
            {**bound.settings, **settings} if settings else bound.settings,
            silent or bound.silent,
        )

    def flow(
        self, request: ModelRequest, reader: Callable[[AIMessageChunk], None] | None = None
    ) -> Flow[AIMessage]:
        """Make one call. It streams if the run has a token listener, or a `reader` is given."""
        task = current_task()
        listening = task if task is not None and task.wants_tokens and not request.silent else None
        tokens = TokenSink(listening, reader) if listening is not None or reader is not None else None
        reply = yield from self._intercepted(request, tokens, interceptors.get())
        if tokens is not None:
            return tokens.finish(reply)
        return reply if reply.id else copy_as(type(reply), reply, new_id())

    def _intercepted(
        self, request: ModelRequest, tokens: TokenSink | None, chain: tuple[Interceptor, ...]
    ) -> Flow[AIMessage]:
        if not chain:
            return self._attempt(request, tokens)

        def proceed(request: ModelRequest, model: ChatModel = self) -> Flow[AIMessage]:
            return model._intercepted(request, tokens, chain[1:])

        return chain[0](self, request, proceed)

    def _attempt(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        if tokens is not None:
            tokens.restart()  # A fallback or an interceptor may be asking for the second time.
        task, recording = current_task(), playback.get()
        try:
            reply = recording(request) if recording else (yield from self._reply(request, tokens))
        except Exception as error:
            note_call(task, request, type(error).__name__)
            raise
        # It gets its last id now, so that the note and the state hold one message, which is stored once.
        own_id = tokens.id_for(reply) if tokens is not None else reply.id or new_id()
        reply = reply if reply.id == own_id else copy_as(type(reply), reply, own_id)
        note_call(task, request, reply)
        if reply.usage is not None and task is not None:
            task.emit(UsageEvent, model=reply.model or self.name, usage=reply.usage)
        return reply

    def _request_for(self, input: Messages, config: Config, settings: Mapping[str, Any]) -> ModelRequest:
        return self.request(input, settings=settings, silent=_is_silent(config))

    def invoke(self, input: Messages, config: Config = None, **settings: Any) -> AIMessage:
        """Get a whole reply. Inside a run that has a token listener, it also streams to that."""
        return flows.run(self.flow(self._request_for(input, config, settings)))

    async def ainvoke(self, input: Messages, config: Config = None, **settings: Any) -> AIMessage:
        return await flows.arun(self.flow(self._request_for(input, config, settings)))

    def stream(self, input: Messages, config: Config = None, **settings: Any) -> Iterator[AIMessageChunk]:
        """Get the reply in chunks that add up to it."""
        return flows.stream(*self._streaming(self._request_for(input, config, settings)))

    def astream(
        self, input: Messages, config: Config = None, **settings: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return flows.astream(*self._streaming(self._request_for(input, config, settings)))

    def _streaming(self, request: ModelRequest) -> tuple[Flow[Any], Outbox]:
        outbox = Outbox()
        return _side_by_side([self.flow(request, outbox.put)]), outbox

    def batch(self, inputs: Iterable[Messages], config: Config = None, **settings: Any) -> list[AIMessage]:
        """Get a reply to each input, side by side."""
        return flows.run(self._batch(inputs, config, settings))

    async def abatch(
        self, inputs: Iterable[Messages], config: Config = None, **settings: Any
    ) -> list[AIMessage]:
        return await flows.arun(self._batch(inputs, config, settings))

    def _batch(
        self, inputs: Iterable[Messages], config: Config, settings: Mapping[str, Any]
    ) -> Flow[list[AIMessage]]:
        calls = [self.flow(self._request_for(input, config, settings)) for input in inputs]
        return _side_by_side(calls, (config or {}).get("max_concurrency"))

    def _binding(self, **changes: Any) -> Self:
        model = copy(self)
        model._bound = self._bound.replace(**changes)
        return model

    def bind(self, **settings: Any) -> Self:
        """A copy that sends these provider parameters with each call."""
        return self._binding(settings={**self._bound.settings, **settings})

    def with_config(self, config: Config = None, **keys: Any) -> Self:
        """A copy for which the tag `nostream` keeps tokens out of the run's streams."""
        return self._binding(silent=self._bound.silent or _is_silent({**(config or {}), **keys}))

    def bind_tools(self, tools: Iterable[Any], *, tool_choice: Any = None, **settings: Any) -> Self:
        """A copy that offers these tools: functions, `@tool`s, pydantic classes, schemas or `ToolSpec`s."""
        from treadle.models.schema import to_tool_specs

        specs = to_tool_specs(tools)
        choices = ["auto", "none", "required", *(spec.name for spec in specs)]
        match tool_choice:
            case True | "any" if tool_choice not in choices:
                tool_choice = "required"
            case False:
                tool_choice = None
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                tool_choice = name
        if tool_choice is not None and tool_choice not in choices:
            raise ConfigError(f"tool_choice cannot be {tool_choice!r}. {did_you_mean(tool_choice, choices)}")
        return self.bind(**settings)._binding(tools=specs, tool_choice=tool_choice)

    def with_structured_output(
        self, schema: Any, *, include_raw: bool = False, method: str | None = None, strict: bool | None = None
    ) -> "StructuredModel[Any]":
        """A model that gives values of this type. `method` and `strict` are for ported code, and unused."""
        from treadle.models.schema import to_output_format
        from treadle.models.structured import StructuredModel

        return StructuredModel(self._binding(response_format=to_output_format(schema)), include_raw)

    def with_fallbacks(
        self,
        fallbacks: Iterable["ChatModel | str"],
        *,
        exceptions_to_handle: tuple[type[Exception], ...] = (Exception,),
    ) -> "ChatModel":
        """A model that tries each of these in turn when this one fails."""
        from treadle.models.fallback import FallbackModel

        return FallbackModel(self, fallbacks, exceptions_to_handle)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def _is_silent(config: Config) -> bool:
    return config is not None and "nostream" in (config.get("tags") or ())


def _side_by_side(calls: list[Flow[AIMessage]], limit: int | None = None) -> Flow[Any]:
    return (yield Parallel(calls, limit))
