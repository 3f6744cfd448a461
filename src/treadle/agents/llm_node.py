"""The node that asks a model for the next message."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeAlias

from treadle.agents.nodes import MessagesNode, messages_in
from treadle.engine.program.nodes import Program
from treadle.engine.program.state import WHOLE
from treadle.engine.run.context import INJECTABLE, Task
from treadle.errors import ConfigError, GraphDefinitionError, InvalidUpdateError
from treadle.flows import Flow, call
from treadle.graph.functions import read_function
from treadle.messages import AnyMessage, SystemMessage, to_messages
from treadle.messages.frozen import FrozenList
from treadle.messages.repair import repair_history
from treadle.middleware import summary
from treadle.middleware.hooks import HookedModel, hooks_of
from treadle.models import ChatModel, ModelRequest, ToolSpec
from treadle.models.notes import signed
from treadle.models.registry import resolve_model
from treadle.models.request import OutputFormat
from treadle.models.structured import ask_structured
from treadle.models.window import fit_window

Model: TypeAlias = ChatModel | str
Prompt: TypeAlias = str | SystemMessage | Callable[..., Any] | None

STRUCTURED_RESPONSE = "structured_response"


class LLMNode(MessagesNode):
    """Sends the messages to a model and adds its reply. `configurable.model` overrides `model`."""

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
        if not isinstance(model, ChatModel | str | None):
            raise ConfigError(f"A model is a 'provider:name' string or a ChatModel, not {model!r:.80}.")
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
        self._model = model
        # Tools that are bound to the model stay on offer when a run picks another model.
        self._tools = _specs(tools) or (model._bound.tools if isinstance(model, ChatModel) else ())
        self._prompt = _prompt_function(system_prompt) if callable(system_prompt) else None
        self._system = () if callable(system_prompt) else _system_messages(system_prompt)
        self._max_tokens = max_context_tokens
        self._summarizer = summarize
        self._format = _output_format(response_format)
        self._hooks = hooks_of(middleware, "wrap_model_call")

    def _work(self, state: Any, task: Task) -> Flow[Any]:
        model = self._choose_model(task)
        system = self._system if self._prompt is None else _system_messages((yield self._prompt(state, task)))
        history = self._history(state, task)
        if not history and not system:
            raise InvalidUpdateError(f"The model has nothing to answer: {self.messages_key!r} is empty.")
        bound = model._bound
        request = ModelRequest(
            FrozenList([*system, *history]),
            self._tools or bound.tools,
            bound.tool_choice,
            self._format or bound.response_format,
            bound.settings,
            bound.silent or "nostream" in task.config.get("tags", ()),
        )
        more: dict[str, Any] = {}
        if self._max_tokens is not None:
            request, more = yield from self._fit(request, self._max_tokens, model, task)
        if self._hooks:
            model = HookedModel(model, self._hooks, state, task.runtime)
        if self._format is None:
            reply = yield from model.flow(request)
        else:
            reply, value = yield from ask_structured(model.flow, request)
            is_news = not reply.tool_calls or task.checkpoint.values.get(STRUCTURED_RESPONSE) is not None
            if is_news and _takes_a_response(state, task):
                more[STRUCTURED_RESPONSE] = value
        if task.frame.agent is not None and reply.name is None:
            reply = signed(task, reply, task.frame.agent)
        update = self._update(state, [reply])
        return update | more if more else update

    def _choose_model(self, task: Task) -> ChatModel:
        chosen = task.config["configurable"].get("model")
        if isinstance(chosen, Mapping):
            if task.frame.agent not in chosen:
                _warn_of_misspelling(chosen, task)
            chosen = chosen.get(task.frame.agent) or chosen.get("default")
        model = chosen or self._model
        if model is None:
            raise ConfigError(
                f"{f'Agent {task.frame.agent!r}' if task.frame.agent else f'Node {task.node.name!r}'} has no "
                "model. Give it one, or run with {'configurable': {'model': 'provider:name'}}."
            )
        return resolve_model(model)

    def _history(self, state: Any, task: Task) -> list[AnyMessage]:
        """The transcript as providers accept it. Within a run, only what is new is looked over."""
        messages = messages_in(state, self.messages_key)
        sound: list[AnyMessage] = task.frame.locals.get(self, [])
        if messages[: len(sound)] != sound:
            sound = []
        history = sound + repair_history(to_messages(messages[len(sound) :]))
        task.frame.locals[self] = history
        return history

    def _fit(
        self, request: ModelRequest, limit: int, model: ChatModel, task: Task
    ) -> Flow[tuple[ModelRequest, dict[str, Any]]]:
        if not self._summarizer:
            return (yield from fit_window(request, limit)).request, {}
        if not summary.KEYS.keys() <= task.frame.program.channels.keys.keys():
            raise GraphDefinitionError(
                "summarize= keeps its work in the state. Add the keys `summary: str` and "
                "`summarized_through: str` to the schema, or use create_agent."
            )
        summarizer = model if self._summarizer is True else resolve_model(self._summarizer)
        return (yield from summary.fit_with_summary(request, limit, summarizer, task))


def _warn_of_misspelling(models: Mapping[Any, Any], task: Task) -> None:
    """Only a warning, since a node may call an agent that the graph does not show."""
    agent = task.frame.agent or ""
    for name in get_close_matches(agent, [str(name) for name in models if name != "default"], cutoff=0.8):
        *_, root = task.frame.outward()
        if name not in {program.name for program in _graphs_in(root.program, set())}:
            warnings.warn(
                f"configurable.model names {name!r}, which is not an agent here. Did you mean {agent!r}?",
                stacklevel=1,
            )


def _graphs_in(program: Program, found: set[Program]) -> set[Program]:
    found.add(program)
    for node in program.nodes.values():
        for inner in (node.subgraph, *getattr(node.action, "delegates", {}).values()):
            if inner is not None and inner not in found:
                _graphs_in(inner, found)
    return found


def _takes_a_response(state: Any, task: Task) -> bool:
    keys = task.frame.program.channels.keys
    return not isinstance(state, list) and (STRUCTURED_RESPONSE in keys or WHOLE in keys)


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
    rest = list(inspect.signature(prompt).parameters.values())[1:]
    if rest and rest[0].name not in INJECTABLE and rest[0].default is rest[0].empty:
        return lambda state, task: call(prompt, state, task.user_config())
    function = read_function(prompt, "The system prompt")
    return lambda state, task: task.effect(function, state)


def _system_messages(prompt: object) -> tuple[SystemMessage, ...]:
    if isinstance(prompt, SystemMessage):
        return (prompt,)
    if not isinstance(prompt, str | None):
        raise ConfigError(f"A system prompt is text or a SystemMessage, not {prompt!r:.80}.")
    return (SystemMessage(prompt),) if prompt else ()
