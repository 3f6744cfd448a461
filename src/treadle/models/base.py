"""What all chat models share, and the contract for writing one.

A subclass writes `reply`. Every call, whether it is whole, streamed or typed, then takes one path:
`flow` finds the run that it belongs to, and `attempt` passes it through that run's middleware and
observers and notes it in the thread.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import partial
from typing import Any, Literal, Self, TypeAlias, TypeVar, overload

from treadle import flows
from treadle.adapters import adapted
from treadle.errors import BudgetExceededError, ConfigError, ModelError, did_you_mean
from treadle.flows import Flow, Outbox, Parallel
from treadle.flows.methods import Method, overriding
from treadle.graph import Span, Task, Wrapper, as_task, current_task
from treadle.messages import AIMessage, AIMessageChunk, to_messages
from treadle.messages.convert import Messages, copy_as
from treadle.messages.parts import new_id
from treadle.messages.repair import repair_history
from treadle.models.events import TokenSink, UsageEvent
from treadle.models.notes import note_call
from treadle.models.registry import make_model, shared_model
from treadle.models.request import ModelRequest, OutputFormat, ToolSpec
from treadle.models.structured import RawAndParsed, StructuredModel

T = TypeVar("T")
Config: TypeAlias = Mapping[str, Any] | None
AskModel: TypeAlias = Callable[["ChatModel", ModelRequest], Flow[AIMessage]]


class ChatModel:
    """A model that answers messages. A subclass sets `name` and writes `reply`; the rest is here."""

    name: str = "model"
    """`provider:name`."""
    bound = ModelRequest()
    """The tools and settings that `bind` and `bind_tools` add to each request."""
    _run_config: Config = None

    def reply(self, request: ModelRequest, tokens: TokenSink | None) -> Any:
        """Give one reply, as an `AIMessage` or as text. It may be plain, async or a flow.

        `tokens` is given if someone reads along. A model that can stream puts its text there as it comes.
        """
        raise NotImplementedError

    async def areply(self, request: ModelRequest, tokens: TokenSink | None) -> AIMessage | str:
        """Write this beside a plain `reply` to have it used under `ainvoke`."""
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
        bound = self.bound
        return ModelRequest(
            tuple(repair_history(to_messages(input))),
            tools or bound.tools,
            bound.tool_choice,
            response_format or bound.response_format,
            {**bound.settings, **settings} if settings else bound.settings,
            silent or bound.silent,
        )

    def flow(
        self,
        request: ModelRequest,
        config: Config = None,
        reader: Callable[[AIMessageChunk], None] | None = None,
    ) -> Flow[AIMessage]:
        """Make one call. It streams if the run has a token listener, or a `reader` is given."""
        task = current_task()
        if task is None and (carried := current_task(config) or current_task(self._run_config)):
            return (yield from as_task(carried, self.flow(request, None, reader)))
        tokens = TokenSink.open(task, request.silent, reader)
        return with_final_id((yield from self.attempt(request, tokens)), tokens)

    def attempt(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        """One call of `reply`, as budgets, spans and replay see it.

        A model that only passes requests on to other models overrides this, and calls their `attempt`.
        """
        task = current_task()
        if task is None or not task.middleware:
            return _answer(task, tokens, self, request)
        ask: AskModel = partial(_answer, task, tokens)
        for wrapper in reversed(model_wrappers(task)):
            ask = partial(wrapper.wrap_model, task, ask)
        return ask(self, request)

    def _call(
        self,
        input: Messages,
        config: Config,
        settings: Mapping[str, Any],
        reader: Callable[[AIMessageChunk], None] | None = None,
    ) -> Flow[AIMessage]:
        return self.flow(self.request(input, settings=settings, silent=_is_silent(config)), config, reader)

    def invoke(self, input: Messages, config: Config = None, **settings: Any) -> AIMessage:
        """Get a whole reply. Inside a run that has a token listener, it also streams to that."""
        return flows.run(self._call(input, config, settings))

    async def ainvoke(self, input: Messages, config: Config = None, **settings: Any) -> AIMessage:
        return await flows.arun(self._call(input, config, settings))

    def stream(self, input: Messages, config: Config = None, **settings: Any) -> Iterator[AIMessageChunk]:
        """Get the reply in chunks that add up to it."""
        return flows.stream(*self._streaming(input, config, settings))

    def astream(
        self, input: Messages, config: Config = None, **settings: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return flows.astream(*self._streaming(input, config, settings))

    def _streaming(
        self, input: Messages, config: Config, settings: Mapping[str, Any]
    ) -> tuple[Flow[Any], Outbox]:
        outbox = Outbox()
        return _side_by_side([self._call(input, config, settings, outbox.put)]), outbox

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
        calls = [self._call(input, config, settings) for input in inputs]
        return _side_by_side(calls, (config or {}).get("max_concurrency"))

    def _binding(self, **changes: Any) -> Self:
        model = copy(self)
        model.bound = self.bound.replace(**changes)
        return model

    def bind(self, **settings: Any) -> Self:
        """A copy that sends these provider parameters with each call."""
        return self._binding(settings={**self.bound.settings, **settings})

    def with_config(self, config: Config = None, **keys: Any) -> Self:
        """A copy that belongs to the run of a node's config. The tag `nostream` keeps its tokens quiet."""
        given = {**(config or {}), **keys}
        model = self._binding(silent=self.bound.silent or _is_silent(given))
        model._run_config = given if "configurable" in given else self._run_config
        return model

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

    @overload
    def with_structured_output(
        self, schema: type[T], *, include_raw: Literal[False] = False, method: Any = None, strict: Any = None
    ) -> StructuredModel[T]: ...
    @overload
    def with_structured_output(
        self, schema: type[T], *, include_raw: Literal[True], method: Any = None, strict: Any = None
    ) -> StructuredModel[RawAndParsed[T]]: ...
    @overload
    def with_structured_output(
        self, schema: Any, *, include_raw: bool = False, method: Any = None, strict: Any = None
    ) -> StructuredModel[Any]: ...
    def with_structured_output(
        self, schema: Any, *, include_raw: bool = False, method: Any = None, strict: Any = None
    ) -> StructuredModel[Any]:
        """A model that gives values of this type. `method` and `strict` are for ported code, and unused."""
        from treadle.models.schema import to_output_format

        return StructuredModel(self._binding(response_format=to_output_format(schema)), include_raw)

    def with_fallbacks(
        self,
        fallbacks: Iterable["ChatModel | str"],
        *,
        exceptions_to_handle: tuple[type[Exception], ...] = (Exception,),
    ) -> "ChatModel":
        """A model that tries each of these in turn when this one fails."""
        return FallbackModel(self, fallbacks, exceptions_to_handle)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class FallbackModel(ChatModel):
    """A model that turns to others when it fails. Middleware sees each one that is tried."""

    def __init__(
        self, first: ChatModel, others: Iterable[ChatModel | str], handled: tuple[type[Exception], ...]
    ) -> None:
        self.name = first.name
        self.bound = first.bound.replace(settings={})
        self._run_config = first._run_config
        listed = [others] if isinstance(others, str | ChatModel) else others
        self._models = (first, *map(resolve_model, listed))
        self._handled = handled

    def attempt(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        failures = []
        for model in self._models:
            # Settings that are bound to one model may mean nothing to the next one's provider.
            own = request.replace(
                tools=request.tools or model.bound.tools,
                settings={**model.bound.settings, **request.settings},
            )
            try:
                return (yield from model.attempt(own, tokens))
            except BudgetExceededError:  # This is no failure of the model's.
                raise
            except self._handled as error:
                if tokens is not None and not tokens.can_restart:
                    raise
                failures.append(error)
        reasons = " ".join(f"({number}) {error}" for number, error in enumerate(failures, 1))
        raise ModelError(f"The model and its fallbacks all failed. {reasons}") from failures[0]


class ModelWrapper(Wrapper):
    """How middleware, which is a layer above, gets around each attempt at a model."""

    innermost = False
    """Whether it goes inside all the others, as whatever stands in for the model must."""
    wraps_models = True
    """False if it would only pass each call on."""

    def wrap_model(
        self, task: Task, ask: AskModel, model: ChatModel, request: ModelRequest
    ) -> Flow[AIMessage]:
        return ask(model, request)


def model_wrappers(task: Task) -> list[ModelWrapper]:
    """Those in force for a task, outermost first."""
    wrappers = [each for each in task.middleware if isinstance(each, ModelWrapper) and each.wraps_models]
    return sorted(wrappers, key=lambda each: each.innermost)


def init_chat_model(model: str, *, model_provider: str | None = None, **options: Any) -> ChatModel:
    """The model called `provider:name`.

    The options are `base_url`, `api_key`, `client`, `timeout`, `max_retries`, `default_headers` and
    `profile`. Any other is a parameter of the provider's API, sent with each request.
    """
    made: ChatModel = make_model(model, model_provider=model_provider, **options)
    return made


def resolve_model(model: object) -> ChatModel:
    """A model from a model, its name or another library's model, cheaply enough to do at each call."""
    if isinstance(model, ChatModel):
        return model
    found = shared_model(model) if isinstance(model, str) else adapted(model, "model")
    if not isinstance(found, ChatModel):
        raise ConfigError(f"A model is a 'provider:name' string or a ChatModel, not {type(model).__name__}.")
    return found


def with_final_id(reply: AIMessage, tokens: TokenSink | None) -> AIMessage:
    """End a call: send the listeners what they have not had, and make sure that the reply has an id."""
    if tokens is not None:
        return tokens.finish(reply)
    return reply if reply.id else copy_as(type(reply), reply, new_id())


def _answer(
    task: Task | None, tokens: TokenSink | None, model: ChatModel, request: ModelRequest
) -> Flow[AIMessage]:
    work = _noted_reply(task, tokens, model, request)
    if task is None or not task.is_watched:
        return work
    return task.observed(Span("model", model.name, model, request), work)


def _noted_reply(
    task: Task | None, tokens: TokenSink | None, model: ChatModel, request: ModelRequest
) -> Flow[AIMessage]:
    method = Method.of(overriding(model.reply, ChatModel.reply), overriding(model.areply, ChatModel.areply))
    if method is None:
        raise ConfigError(f"{type(model).__name__} cannot answer. Give it a method `reply(request, tokens)`.")
    if tokens is not None:
        tokens.restart()  # A fallback or a hook may be asking for the second time.
    try:
        reply: AIMessage = yield from method.call(request, tokens)
    except Exception as error:
        note_call(task, request, type(error).__name__)
        raise
    if type(reply) is not AIMessage:
        reply = to_reply(reply, method.name)
    # It gets its last id now, so that the note and the state hold one message, which is stored once.
    own_id = tokens.id_for(reply) if tokens is not None else reply.id or new_id()
    reply = reply if reply.id == own_id else copy_as(type(reply), reply, own_id)
    note_call(task, request, reply)
    if reply.usage is not None and task is not None:
        task.emit(UsageEvent, model=reply.model or model.name, usage=reply.usage)
    return reply


def to_reply(given: object, source: str) -> AIMessage:
    """The message for what a model or a hook returned."""
    if not isinstance(given, str | AIMessage):
        raise ConfigError(f"{source} must return an AIMessage or text, not {given!r:.80}.")
    return AIMessage(given) if isinstance(given, str) else given


def _is_silent(config: Config) -> bool:
    return config is not None and "nostream" in (config.get("tags") or ())


def _side_by_side(calls: list[Flow[AIMessage]], limit: int | None = None) -> Flow[Any]:
    return (yield Parallel(calls, limit))
