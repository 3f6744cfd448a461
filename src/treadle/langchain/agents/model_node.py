"""The node "model": one request, through the `wrap_model_call` hooks, to the model and back."""

import re
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import BaseTool

from treadle.agents.roles import AsksModel
from treadle.errors import ConfigError, InvalidUpdateError
from treadle.flows import Flow
from treadle.graph import FlowNode, Task
from treadle.langchain.agents.hooks import Hook, around
from treadle.langchain.command import Command, as_tool_output
from treadle.langchain.loans import with_loan
from treadle.langchain.messages import as_langchain_message
from treadle.langchain.middleware.base import ModelRequest, ModelResponse
from treadle.langchain.runnables import invoking
from treadle.langchain.structured_output import (
    AutoStrategy,
    MultipleStructuredOutputsError,
    ProviderStrategy,
    SchemaSpec,
    StructuredOutputError,
    ToolStrategy,
    as_strategy,
)
from treadle.langchain.transcripts import answer, with_calls_closed

_TAKES_A_SCHEMA = re.compile(
    r"(^|[/:.])(gpt-(4\.1|4o|[5-9])|grok-4|claude-[a-z]+-(4-[5-9]|[5-9]))(?![0-9a-z])", re.IGNORECASE
)
"""The families whose providers hold a reply to a schema, for a model that has no `profile` to say so."""


class ModelNode(FlowNode, AsksModel):
    def __init__(
        self,
        model: Any,
        tools: Sequence[Any],
        system_message: SystemMessage | None,
        response_format: Any,
        hooks: Sequence[Hook],
        agent_name: str | None,
        runs_any_tool: bool,
    ) -> None:
        """It `runs_any_tool` if a `wrap_tool_call` hook could run one that the agent was not given."""
        self._model, self._tools, self._system_message = model, tools, system_message
        self._format, self._hooks, self._agent_name = as_strategy(response_format), hooks, agent_name
        self._runs_any_tool = runs_any_tool
        self._plain: tuple[Any, Any] | None = None
        by_tool = self._format.by_tool if isinstance(self._format, AutoStrategy) else self._format
        specs = by_tool.schema_specs if isinstance(by_tool, ToolStrategy) else []
        self.answer_tools = {spec.name: spec for spec in specs}

    @property
    def answer_classes(self) -> list[type]:
        own = [self._format.schema_spec] if isinstance(self._format, ProviderStrategy) else []
        return [s.schema for s in (*own, *self.answer_tools.values()) if isinstance(s.schema, type)]

    def flow(self, state: Any, task: Task) -> Flow[Any]:
        commands: list[Any] = []
        request: ModelRequest = ModelRequest(
            model=self._model,
            messages=with_calls_closed(state["messages"]),
            system_message=self._system_message,
            tools=[*self._tools],
            response_format=self._format,
            state=state,
            runtime=task.runtime,
        )
        response = yield from self._from(0, request, commands)
        update: dict[str, Any] = {"messages": response.result}
        if self._format is not None or response.structured_response is not None:
            update["structured_response"] = response.structured_response  # None clears an earlier turn's.
        return [Command(update=update), *commands] if commands else update

    def _from(self, place: int, request: ModelRequest, commands: list[Any]) -> Flow[ModelResponse]:
        """The hooks from one inward. Only the last attempt's Commands count, the innermost first."""
        commands.clear()
        if place == len(self._hooks):
            return (yield from self._ask(request))
        hook = self._hooks[place]
        inner: list[Any] = []
        result = yield from around(hook, request, lambda changed: self._from(place + 1, changed, inner))
        commands += inner
        if (command := as_tool_output(getattr(result, "command", None))) is not None:
            if command.goto or command.graph:
                raise InvalidUpdateError(
                    f"The Command of {hook.name} may only update the state. Jump from after_model instead."
                )
            commands.append(command)
        result = getattr(result, "model_response", result)
        if isinstance(result, AIMessage):
            return ModelResponse([result])
        if not hasattr(result, "structured_response"):
            raise InvalidUpdateError(
                f"{hook.name} returned {result!r:.80}. Return what the handler gave, or an AIMessage."
            )
        return result  # type: ignore[no-any-return]

    def _ask(self, request: ModelRequest) -> Flow[ModelResponse]:
        if self._hooks:
            model, strategy = self._bound(request)
        else:  # Every request is alike, and describing the tools is slow.
            model, strategy = self._plain = self._plain or self._bound(request)
        opening = [request.system_message] if request.system_message else []
        reply: Any = yield from invoking(*with_loan(model, [*opening, *request.messages]))
        reply = as_langchain_message(reply)
        reply.name = self._agent_name or reply.name
        if isinstance(strategy, ToolStrategy):
            return self._answered_by_tool(reply, strategy)
        if isinstance(strategy, ProviderStrategy) and not reply.tool_calls:
            return ModelResponse([reply], strategy.schema_spec.parse(str(reply.text), reply))
        return ModelResponse([reply])

    def _bound(self, request: ModelRequest) -> tuple[Any, Any]:
        """The model with the request's tools and settings, and how it will give a structured response."""
        self._check_tools(request.tools)
        model, tools, settings = request.model, request.tools, request.model_settings
        strategy = as_strategy(request.response_format)
        if isinstance(strategy, AutoStrategy):
            strategy = (_takes_a_schema(model, tools) and strategy.by_provider) or strategy.by_tool
        if isinstance(strategy, ProviderStrategy):
            strictness = {"strict": True} if _needs_strict_tools(model) else {}
            return model.bind_tools(tools, **(strategy.to_model_kwargs() | settings | strictness)), strategy
        if isinstance(strategy, ToolStrategy):
            tools = [*tools, *(self._declared(spec).tool for spec in strategy.schema_specs)]
            return model.bind_tools(tools, **({"tool_choice": "any"} | settings)), strategy
        if tools:
            return model.bind_tools(tools, **({"tool_choice": request.tool_choice} | settings)), None
        return (model.bind(**settings) if settings else model), None

    def _check_tools(self, tools: Sequence[Any]) -> None:
        known = {tool.name for tool in self._tools if isinstance(tool, BaseTool)}
        added = [tool.name for tool in tools if isinstance(tool, BaseTool) and tool.name not in known]
        if added and not self._runs_any_tool:
            raise ConfigError(
                f"A middleware offered the model {', '.join(added)}, which the agent cannot run. Give such "
                "tools to create_agent, or run them in wrap_tool_call with request.override(tool=...)."
            )

    def _declared(self, spec: SchemaSpec) -> SchemaSpec:
        if spec.name not in self.answer_tools:
            raise ConfigError(
                f"A middleware asked for the answer {spec.name!r}, which the agent's response_format does "
                "not have. Give create_agent a ToolStrategy of the union of all the answers."
            )
        return self.answer_tools[spec.name]

    def _answered_by_tool(self, reply: AIMessage, strategy: ToolStrategy) -> ModelResponse:
        calls = [call for call in reply.tool_calls if call["name"] in self.answer_tools]
        if not calls:
            return ModelResponse([reply])
        try:
            if len(calls) > 1:
                raise MultipleStructuredOutputsError([call["name"] for call in calls], reply)
            value = self.answer_tools[calls[0]["name"]].parse(calls[0]["args"], reply)
        except StructuredOutputError as error:
            feedback = strategy.feedback(error)
            return ModelResponse([reply, *(answer(call, feedback, "success") for call in calls)])
        receipt = strategy.tool_message_content or f"Returning structured response: {value}"
        return ModelResponse([reply, answer(calls[0], receipt, "success")], value)


def _takes_a_schema(model: Any, tools: Sequence[Any]) -> bool:
    names = (getattr(model, key, None) for key in ("model_name", "model", "model_id"))
    name = next((each for each in names if isinstance(each, str)), "")
    if tools and re.search(r"gemini(?!-[3-9])", name.lower()):  # These take tools or a schema, not both.
        return False
    return bool(
        (getattr(model, "profile", None) or {}).get("structured_output") or _TAKES_A_SCHEMA.search(name)
    )


def _needs_strict_tools(model: Any) -> bool:
    """OpenAI's SDK parses a chat completion by a schema only if every tool is strict."""
    is_openai = any(cls.__name__ == "BaseChatOpenAI" for cls in type(model).__mro__)
    return is_openai and not model.use_responses_api
