"""The node that asks a model for the next message."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeAlias

from treadle.agents.handoffs import Handoff
from treadle.agents.nodes import MessagesNode, last_results, messages_in
from treadle.agents.roles import AsksModel
from treadle.agents.tool_node import ToolNode
from treadle.errors import ConfigError, InvalidUpdateError
from treadle.flows import Flow, call
from treadle.flows.methods import Method
from treadle.graph import END, Command, Task, read_function
from treadle.messages import AIMessage, AnyMessage, SystemMessage, to_messages
from treadle.messages.frozen import FrozenList
from treadle.messages.repair import repair_history
from treadle.middleware import Middleware, ModelCallRequest, Summary
from treadle.middleware.chains import methods_named, outliving_pauses, through_model_hooks
from treadle.middleware.hooks import Hooks
from treadle.models import ChatModel, ModelRequest, TokenSink, ToolSpec
from treadle.models.base import resolve_model, with_final_id
from treadle.models.notes import signed
from treadle.models.request import OutputFormat
from treadle.models.structured import ask_structured
from treadle.models.tokens import PER_MESSAGE
from treadle.models.window import fit_window, less_reserved
from treadle.signatures import signature
from treadle.tools.results import ends_turn

Model: TypeAlias = ChatModel | str
Prompt: TypeAlias = str | SystemMessage | Callable[..., Any] | None

STRUCTURED_RESPONSE = "structured_response"

_NODE_PARAMETERS = ("config", "runtime", "writer", "store")
_RESERVED_AT_A_TIME = 100


class LLMNode(MessagesNode, AsksModel):
    """Sends the messages to a model and adds its reply. `configurable.model` overrides `model`."""

    follows_members = False
    """In a supervisor, a member's node may lead here although a tool beside it has ended the turn."""

    def __init__(
        self,
        model: Model | None = None,
        tools: Iterable[Any] | None = None,
        *,
        system_prompt: Prompt = None,
        max_context_tokens: int | None = None,
        summarize: bool | Model = False,
        response_format: Any = None,
        middleware: Sequence[object] = (),
        name: str = "llm",
        messages_key: str = "messages",
    ) -> None:
        self.model = model if model is None or isinstance(model, str) else resolve_model(model)
        if max_context_tokens is not None and not (
            isinstance(max_context_tokens, int) and max_context_tokens > 0
        ):
            raise ConfigError(
                f"max_context_tokens must be a whole number above 0, not {max_context_tokens!r}."
            )
        if summarize and max_context_tokens is None:
            raise ConfigError(
                "summarize= folds in what falls out of the window, so set max_context_tokens too."
            )
        self.name = name
        self.messages_key = messages_key
        # Tools that are bound to the model stay on offer when a run picks another model.
        self._tools = _specs(tools) or (self.model.bound.tools if isinstance(self.model, ChatModel) else ())
        self._prompt = _prompt_function(system_prompt) if callable(system_prompt) else None
        self._system = () if callable(system_prompt) else _system_messages(system_prompt)
        self._max_tokens = max_context_tokens
        self._format = _output_format(response_format)
        self._instructions: tuple[str, ...] = ()
        self._middleware: list[Hooks] = []
        self._hooks: list[Method] = []
        # The summary goes outside the user's hooks, and outside the attempts at a typed answer.
        self._summary: list[Method] = []
        if summarize and max_context_tokens is not None:
            summary = Summary(max_context_tokens, None if summarize is True else summarize)
            self._summary = methods_named("wrap_model_call", [summary.hooks()])
        self.takes_steering = messages_key == "messages"
        self._take_on_own(middleware)

    @property
    def window(self) -> int | None:
        """The most tokens that a request may have, by the node's own option or by a `Summary`."""
        summaries = (each.max_tokens for each in self._hook_owners() if isinstance(each, Summary))
        return min(filter(None, [self._max_tokens, *summaries]), default=None)

    @property
    def prompt_keys(self) -> frozenset[str]:
        """The state keys whose text its middleware gives the model as system text."""
        return frozenset(key for each in self._hook_owners() for key in each.prompt_keys)

    def _hook_owners(self) -> list[Middleware]:
        owners = (
            getattr(hook.flow or hook.blocking, "__self__", None) for hook in self._summary + self._hooks
        )
        return [each for each in owners if isinstance(each, Middleware)]

    def _reserved_tokens(self, task: Task) -> int:
        """A cautious count of the reminders. It is rounded up, so that the window's start seldom moves."""
        if not self._hooks or self.window is None:
            return 0
        texts = filter(None, (each.longest_reminder(task) for each in self._hook_owners()))
        tokens = sum(PER_MESSAGE + len(text.encode(errors="replace")) // 3 for text in texts)
        return -(-tokens // _RESERVED_AT_A_TIME) * _RESERVED_AT_A_TIME

    def _take_on(self, middleware: Sequence[Hooks]) -> None:
        self._tools = _specs([*self._tools, *(tool for each in middleware for tool in each.tools)])
        self._instructions += tuple(each.instructions for each in middleware if each.instructions)
        self._middleware = sorted([*middleware, *self._middleware], key=lambda each: each.innermost)
        self._hooks = methods_named("wrap_model_call", self._middleware)

    def _work(self, state: Any, task: Task) -> Flow[Any]:
        history = self._history(state, task)
        if self.follows_members and any(map(ends_turn, last_results(history))):
            return self._with_commands(None, [Command(goto=END)], task)
        model = self._choose_model(task)
        system = self._system if self._prompt is None else _system_messages((yield self._prompt(state, task)))
        if self._instructions:
            system = (SystemMessage("\n\n".join([*(each.text for each in system), *self._instructions])),)
        if not history and not system:
            raise InvalidUpdateError(f"The model has nothing to answer: {self.messages_key!r} is empty.")
        bound = model.bound
        tools = self._tools or bound.tools
        request = ModelRequest(
            FrozenList([*system, *history] if system else history),
            tools,
            bound.tool_choice and _unless_endless(bound.tool_choice, tools, history, task),
            self._format or bound.response_format,
            bound.settings,
            bound.silent or "nostream" in task.config.get("tags", ()),
        )
        commands: list[Command[Any]] = []
        more: dict[str, Any] = {}
        if self._summary or self._max_tokens or self._hooks or self._format:
            answer = partial(self._answer, model, state, task, commands, more)
            reply = yield from self._within_window(request, model, state, task, answer, more)
        else:
            reply = yield from model.flow(request)
        if (agent := task.graph_call.agent) is not None and reply.name is None:
            reply = signed(task, reply, agent)
        update = self._update(state, [reply])
        update = update | more if more else update
        return self._with_commands(update, commands, task) if commands else update

    def _within_window(
        self,
        request: ModelRequest,
        model: ChatModel,
        state: Any,
        task: Task,
        answer: Callable[[ModelRequest], Flow[AIMessage]],
        more: dict[str, Any],
    ) -> Flow[AIMessage]:
        """Get the answer to as much of the request as the window holds. A new summary goes in `more`."""
        if self._summary:
            asked = self._hooks_request(request, model, state, task)
            own: list[Command[Any]] = []
            reply = yield from through_model_hooks(self._summary, asked, lambda fit: answer(fit.plain()), own)
            more.update(*(command.update for command in own))
            return reply
        if self._max_tokens is not None:
            limit = less_reserved(self._max_tokens, self._reserved_tokens(task))
            request = (yield from fit_window(request, limit)).request
        return (yield from answer(request))

    def _answer(
        self,
        model: ChatModel,
        state: Any,
        task: Task,
        commands: list[Command[Any]],
        more: dict[str, Any],
        request: ModelRequest,
    ) -> Flow[AIMessage]:
        """Get the reply. Hooks add to `commands`, and a typed answer goes in `more`."""
        ask = partial(self._through_hooks, model, state, task, commands) if self._hooks else model.flow
        if self._format is None:
            return (yield from ask(request))
        reply, value = yield from ask_structured(ask, request)
        is_news = not reply.tool_calls or task.values.get(STRUCTURED_RESPONSE) is not None
        if is_news and _takes_a_response(state, task):
            more[STRUCTURED_RESPONSE] = value
        return reply

    def _through_hooks(
        self, model: ChatModel, state: Any, task: Task, commands: list[Command[Any]], request: ModelRequest
    ) -> Flow[AIMessage]:
        tokens, streamed = TokenSink.open(task, request.silent), []

        def send(asked: ModelCallRequest) -> Flow[AIMessage]:
            chosen = resolve_model(asked.model)
            reply = yield from chosen.attempt(_as_sent(asked, chosen, model), tokens)
            streamed.append(reply.text)
            return reply

        commands.clear()  # They came with an attempt at a typed answer that did not fit.
        asked = self._hooks_request(request, model, state, task)
        reply: AIMessage = yield from outliving_pauses(
            task, send, lambda once: through_model_hooks(self._hooks, asked, once, commands)
        )
        if tokens is not None and streamed[-1:] != [reply.text]:
            tokens.restart()  # What was streamed is not what the hooks settled on.
            reply = reply.replace(id=None)
        return with_final_id(reply, tokens)

    def _hooks_request(
        self, request: ModelRequest, model: ChatModel, state: Any, task: Task
    ) -> ModelCallRequest:
        asked = ModelCallRequest.of(request, model, state, task, task.graph_call)
        return asked.replace(reserved_tokens=tokens) if (tokens := self._reserved_tokens(task)) else asked

    def _choose_model(self, task: Task) -> ChatModel:
        chosen, agent = task.config["configurable"].get("model"), task.graph_call.agent
        if chosen is not None and isinstance(chosen, Mapping):
            if agent not in chosen:
                _warn_of_misspelling(chosen, task)
            chosen = chosen.get(agent) or chosen.get("default")
        model = chosen or self.model
        if model is None:
            raise ConfigError(
                f"{f'Agent {agent!r}' if agent else f'Node {task.node_name!r}'} has no "
                "model. Give it one, or run with {'configurable': {'model': 'provider:name'}}."
            )
        return resolve_model(model)

    def _history(self, state: Any, task: Task) -> list[AnyMessage]:
        """The transcript as providers accept it. Within a run, only what is new is looked over."""
        messages, scratch = messages_in(state, self.messages_key), task.graph_call.scratch
        sound: list[AnyMessage] = scratch.get(self, [])
        if messages[: len(sound)] != sound:
            sound = []
        history = scratch[self] = sound + repair_history(to_messages(messages[len(sound) :]))
        return history


def _as_sent(asked: ModelCallRequest, model: ChatModel, first: ChatModel) -> ModelRequest:
    """The request that hooks have passed down, made fit for the model that they chose."""
    settings = asked.settings
    if model is not first:  # Settings that are bound to one model may mean nothing to another.
        chosen = {k: v for k, v in settings.items() if (k, v) not in first.bound.settings.items()}
        settings = {**model.bound.settings, **chosen}
    are_specs = all(isinstance(each, ToolSpec) for each in asked.tools)
    return asked.plain().replace(
        messages=tuple(repair_history(to_messages(list(asked.messages)))),
        tools=asked.tools if are_specs else _specs(asked.tools),
        settings=settings,
    )


def _unless_endless(
    choice: str, offered: Sequence[ToolSpec], history: list[AnyMessage], task: Task
) -> str | None:
    """A forced call is asked for once a turn, unless it may be a call that leads out of the loop."""
    if choice in ("auto", "none") or not history or history[-1].type != "tool":
        return choice
    nodes = [node.action for node in task.graph_call.graph.nodes.values()]
    run = {
        name: tool
        for node in nodes
        if isinstance(node, ToolNode)
        for name, tool in node.tools_by_name.items()
    }
    forced = [
        run.get(spec.name) for spec in offered if spec.native is None and choice in ("required", spec.name)
    ]
    has_a_way_out = any(each is None or each.return_direct or isinstance(each, Handoff) for each in forced)
    return choice if has_a_way_out else None


def _warn_of_misspelling(models: Mapping[Any, Any], task: Task) -> None:
    """Only a warning, since a node may call an agent that the graph does not show."""
    root, agent = task.graph_call, task.graph_call.agent or ""
    while root.caller is not None:
        root = root.caller.graph_call
    for name in get_close_matches(agent, [str(name) for name in models if name != "default"], cutoff=0.8):
        if name not in {graph.name for graph in root.graph.walk()}:
            warnings.warn(
                f"configurable.model names {name!r}, which is not an agent here. Did you mean {agent!r}?",
                stacklevel=1,
            )


def _takes_a_response(state: Any, task: Task) -> bool:
    keys = task.graph_call.graph.keys
    return not isinstance(state, list) and (STRUCTURED_RESPONSE in keys or not keys)


def _specs(tools: Iterable[Any] | None) -> tuple[ToolSpec, ...]:
    if not tools:
        return ()
    from treadle.models.schema import to_tool_specs

    return to_tool_specs(tools)


def _output_format(shape: Any) -> OutputFormat | None:
    if shape is None:
        return None
    from treadle.models.schema import to_output_format

    return to_output_format(shape)


def _prompt_function(prompt: Callable[..., Any]) -> Callable[[Any, Task], Any]:
    """The effect that calls a prompt. It takes what a node does, or the config under any second name."""
    rest = list(signature(prompt).parameters.values())[1:]
    if rest and rest[0].name not in _NODE_PARAMETERS and rest[0].default is rest[0].empty:
        return lambda state, task: call(prompt, state, task.user_config())
    function = read_function(prompt, "The system prompt")
    return lambda state, task: task.effect(function, state)


def _system_messages(prompt: object) -> tuple[SystemMessage, ...]:
    if isinstance(prompt, SystemMessage):
        return (prompt,)
    if not isinstance(prompt, str | None):
        raise ConfigError(f"A system prompt is text or a SystemMessage, not {prompt!r:.80}.")
    return (SystemMessage(prompt),) if prompt else ()
