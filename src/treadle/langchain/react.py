"""`create_react_agent`, with the nodes, keys and hooks that ported code knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, TypeAlias

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableSequence
from langchain_core.tools import BaseTool
from pydantic import BaseModel
from typing_extensions import TypedDict

from treadle import flows
from treadle.agents.roles import AsksModel
from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.graph import END, START, FlowNode, RemainingSteps, Send, Task, never_blocks
from treadle.langchain.callbacks import config_for
from treadle.langchain.graphs import CompiledGraph, StateGraph
from treadle.langchain.loans import with_loan
from treadle.langchain.messages import as_langchain_message, as_langchain_messages
from treadle.langchain.providers import init_chat_model
from treadle.langchain.reducer import add_messages
from treadle.langchain.runnables import RunnableCallable, invoking
from treadle.langchain.tool_node import ToolNode
from treadle.langchain.transcripts import last_exchange, latest_first, with_calls_closed
from treadle.tools.runtime import read_key

__all__ = [
    "AgentState",
    "AgentStatePydantic",
    "AgentStateWithStructuredResponse",
    "AgentStateWithStructuredResponsePydantic",
    "Prompt",
    "StateSchemaType",
    "StructuredResponse",
    "StructuredResponseSchema",
    "_should_bind_tools",
    "create_react_agent",
]

StructuredResponse: TypeAlias = dict[str, Any] | BaseModel
"""An agent's typed answer."""
StructuredResponseSchema: TypeAlias = dict[str, Any] | type[BaseModel]
"""The JSON schema or pydantic class that a typed answer must fit."""
StateSchemaType: TypeAlias = type[Any]
"""The class of an agent's state."""
Prompt: TypeAlias = SystemMessage | str | Callable[..., Any] | Runnable[Any, Any]
"""A system prompt, or a function or runnable that turns the state into the model's input."""

OUT_OF_STEPS = "Sorry, need more steps to process this request."
_MODEL_INPUT = "llm_input_messages"


class AgentState(TypedDict):
    """The default state of `create_react_agent`."""

    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: NotRequired[RemainingSteps]


class AgentStateWithStructuredResponse(AgentState):
    """The default state of an agent that has a `response_format`."""

    structured_response: StructuredResponse


class AgentStatePydantic(BaseModel):
    """`AgentState` as a pydantic model."""

    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: RemainingSteps = 25


class AgentStateWithStructuredResponsePydantic(AgentStatePydantic):
    """`AgentStateWithStructuredResponse` as a pydantic model."""

    structured_response: StructuredResponse | None = None


def create_react_agent(
    model: Any,
    tools: Sequence[Any] | ToolNode,
    *,
    prompt: Prompt | None = None,
    response_format: Any = None,
    pre_model_hook: Any = None,
    post_model_hook: Any = None,
    state_schema: Any = None,
    context_schema: Any = None,
    version: Literal["v1", "v2"] = "v2",
    name: str | None = None,
    config_schema: Any = None,
    state_modifier: Prompt | None = None,
    **options: Any,
) -> CompiledGraph:
    """A model that calls tools until it has an answer. Other `options` go to `compile`.

    `model` is a model, its name, or a function of the state and the runtime that gives one with its tools
    bound. With version "v2" each tool call is a task of its own, and with "v1" one task runs them all.
    """
    if version not in ("v1", "v2"):
        raise ConfigError(f"version must be 'v1' or 'v2', not {version!r}.")
    given = [] if isinstance(tools, ToolNode) else [*tools]
    node = tools if isinstance(tools, ToolNode) else ToolNode(t for t in given if not isinstance(t, dict))
    models = _Models(model, [*node.tools_by_name.values()], [t for t in given if isinstance(t, dict)])
    default = AgentState if response_format is None else AgentStateWithStructuredResponse
    builder = StateGraph(state_schema or default, context_schema or config_schema)
    reads = _with_model_input(state_schema or default) if pre_model_hook else None
    asking = _Agent(models, prompt or state_modifier, name)
    asking.takes_steering = not pre_model_hook
    builder.add_node("agent", asking, input_schema=reads)
    if node.tools_by_name:
        builder.add_node("tools", node)
    first = last = "agent"
    if pre_model_hook:
        first = "pre_model_hook"
        builder.add_node(first, _PreModelHook(pre_model_hook)).add_edge(first, "agent")
    if post_model_hook:
        last = "post_model_hook"
        builder.add_node(last, post_model_hook).add_edge("agent", last)
    finish = END
    if response_format is not None:
        finish = "generate_structured_response"
        builder.add_node(finish, _Answer(models, response_format)).add_edge(finish, END)
    builder.add_edge(START, first)
    _connect(builder, node, first, last, finish, sends=version == "v2")
    agent = builder.compile(name=name, **options)
    for key in ("messages", *(() if response_format is None else ["structured_response"])):
        if key not in agent.describe().keys:
            raise ConfigError(f"The agent's state_schema needs the key {key!r}.")
    return agent


def _connect(builder: StateGraph, tools: ToolNode, first: str, last: str, finish: str, sends: bool) -> None:
    """Join the nodes around the model, from `first` to `last`, to the tools and to the way out."""
    if not tools.tools_by_name:
        builder.add_edge(last, finish)
        return
    direct = {name for name, tool in tools.tools_by_name.items() if tool.return_direct}
    is_hooked = last != "agent"

    @never_blocks
    def should_continue(state: Any) -> Any:
        if calls := last_exchange(state).unanswered:
            return [Send("tools", [call]) for call in calls] if sends or is_hooked else "tools"
        return first if is_hooked and isinstance(next(latest_first(state), None), ToolMessage) else finish

    @never_blocks
    def after_tools(state: Any) -> str:
        calls = last_exchange(state).calls
        return END if any(call["name"] in direct for call in calls) else first

    builder.add_conditional_edges(last, should_continue, ["tools", finish, *[first] * is_hooked])
    if direct:
        builder.add_conditional_edges("tools", after_tools, [first, END])
    else:
        builder.add_edge("tools", first)


class _Models:
    """Gives the model for a call: always the same, or the one that the user's function picks."""

    def __init__(self, model: Any, tools: list[BaseTool], hosted: list[dict[str, Any]]) -> None:
        model = init_chat_model(model) if isinstance(model, str) else model
        self._picks = callable(model) and not isinstance(model, Runnable)
        if not self._picks and (tools or hosted) and _should_bind_tools(model, tools, len(hosted)):
            if not hasattr(model, "bind_tools"):
                raise ConfigError(
                    f"The model, a {type(model).__name__}, cannot be given tools. Give a LangChain chat "
                    "model or its name, or call bind_tools on the model inside your chain."
                )
            model = model.bind_tools([*tools, *hosted])
        self._model = model

    def pick(self, state: Any, task: Task) -> Flow[Any]:
        return (yield flows.call(self._model, state, task.runtime)) if self._picks else self._model


def _should_bind_tools(model: Any, tools: Sequence[BaseTool], num_builtin: int = 0) -> bool:
    """False if the model has them already. `langgraph-supervisor` imports this by its private name."""
    bound = getattr(_chat_model_in(model), "kwargs", {}).get("tools")
    if bound is None:
        return True
    # Each provider has its own shape for a tool. Gemini's may hold several.
    shapes = [each for each in bound if isinstance(each, dict)]
    names = {(shape.get("function") or shape).get("name") for shape in shapes}
    missing = [tool.name for tool in tools if tool.name not in names]
    if missing and len(names - {None}) + num_builtin >= len(bound):
        raise ConfigError(
            f"The model's own bind_tools() left out {', '.join(missing)}. Bind the same tools that the "
            "agent is given, or give it a model with none bound."
        )
    return False


def _chat_model_in(model: Any) -> Any:
    steps = model.steps if isinstance(model, RunnableSequence) else ()
    return next((step for step in steps if isinstance(step, RunnableBinding | BaseChatModel)), model)


class _Agent(FlowNode, AsksModel):
    def __init__(self, models: _Models, prompt: Prompt | None, name: str | None) -> None:
        self._models, self._agent_name = models, name
        self._opening = [SystemMessage(prompt)] if isinstance(prompt, str) else []
        self._prompt = None
        if isinstance(prompt, BaseMessage):
            self._opening = [prompt]
        elif prompt is not None and not isinstance(prompt, str):
            self._prompt = _as_runnable(prompt, "prompt")

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        model = yield from self._models.pick(state, task)
        chosen = _get(state, _MODEL_INPUT)
        history = as_langchain_messages(chosen) if chosen else read_key(state, "messages")
        messages = with_calls_closed(history)
        request = [*self._opening, *messages]
        if self._prompt is not None:
            request = yield from _running(self._prompt, _with_messages(state, messages), task)
        answered = yield from invoking(*with_loan(model, request), config_for(task))
        reply: Any = as_langchain_message(answered)
        reply.name = self._agent_name
        steps = _get(state, "remaining_steps")
        if steps is not None and steps < 2 and reply.tool_calls:
            reply = AIMessage(OUT_OF_STEPS, id=reply.id)
        return {"messages": [reply]}


class _PreModelHook(FlowNode):
    """What the hook chose for one model call is dropped at the next, so that the model never misses news."""

    takes_steering = True

    def __init__(self, hook: Any) -> None:
        self._hook = _as_runnable(hook, "pre_model_hook")

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        update = yield from _running(self._hook, state, task)
        if task.values.get(_MODEL_INPUT) and isinstance(update, dict | None):
            return {_MODEL_INPUT: [], **(update or {})}
        return update


class _Answer(FlowNode):
    """One more model call, which turns the conversation into the structured response."""

    def __init__(self, models: _Models, response_format: Any) -> None:
        self._models = models
        *prompt, self._schema = response_format if isinstance(response_format, tuple) else [response_format]
        self._opening = [*map(SystemMessage, prompt)]

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        bound = _chat_model_in((yield from self._models.pick(state, task)))
        model: Any = bound.bound if isinstance(bound, RunnableBinding) else bound
        messages = [*self._opening, *with_calls_closed(read_key(state, "messages"))]
        answer = yield from invoking(model.with_structured_output(self._schema), messages, config_for(task))
        return {"structured_response": answer}


def _as_runnable(given: Any, role: str) -> Runnable[Any, Any]:
    if not isinstance(given, Runnable) and not callable(given):
        raise ConfigError(f"{role} cannot be {given!r:.80}. Give a function of the state, or a runnable.")
    return given if isinstance(given, Runnable) else RunnableCallable(given, name=role)


def _running(runnable: Runnable[Any, Any], state: Any, task: Task) -> Flow[Any]:
    if isinstance(runnable, RunnableCallable):
        return runnable.flow(state, task)
    return invoking(runnable, state, config_for(task))


def _get(state: Any, key: str) -> Any:
    return state.get(key) if isinstance(state, dict) else getattr(state, key, None)


def _with_messages(state: Any, messages: list[Any]) -> Any:
    if isinstance(state, dict):
        return {**state, "messages": messages}
    object.__setattr__(state, "messages", messages)  # The object was built for this node alone.
    return state


def _with_model_input(schema: Any) -> Any:
    """The state's schema, with the key by which `pre_model_hook` chooses what the model sees."""
    members = {"__annotations__": {_MODEL_INPUT: Sequence[Any]}, "__module__": schema.__module__}
    if issubclass(schema, dict):
        return type(schema)("ModelInput", (schema,), members)
    made = type(schema)("ModelInput", (schema,), {**members, _MODEL_INPUT: ()})
    return (
        made if issubclass(schema, BaseModel) else dataclass(made, frozen=schema.__dataclass_params__.frozen)
    )
