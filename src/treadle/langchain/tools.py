"""Tools both ways: one of LangChain's as Treadle's, and one of Treadle's as LangChain's."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import isroutine
from typing import Any, cast

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, ToolException, tool
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import ValidationError

from treadle import messages as own_messages
from treadle import tools as own
from treadle.flows import Flow, is_async
from treadle.graph import GraphTool, current_task
from treadle.langchain.callbacks import config_for
from treadle.langchain.command import as_tool_output
from treadle.langchain.injection import Injections, ToolRuntime
from treadle.langchain.messages import as_langchain_message, as_own_result
from treadle.langchain.runnables import invoking
from treadle.messages.repair import legal_name
from treadle.tools.results import Result


class ToolInvocationError(ToolException):
    """A model's arguments do not fit the tool. Its text is meant for the model."""

    def __init__(self, tool_name: str, source: ValidationError, tool_kwargs: Mapping[str, Any]) -> None:
        self.tool_name, self.source, self.tool_kwargs = tool_name, source, tool_kwargs
        # Ported agents' prompts and tests know these words.
        problems = "\n".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in source.errors())
        self.message = (
            f"Error invoking tool {tool_name!r} with kwargs {tool_kwargs} with error:\n {problems}\n"
            " Please fix the error and try again."
        )
        super().__init__(self.message)


class LangChainTool(own.BaseTool):
    """LangChain checks the arguments, runs the tool and words its result."""

    def __init__(self, wrapped: BaseTool, *, described: bool = True) -> None:
        """It need not be `described` if LangChain itself tells the model of it."""
        self.wrapped = wrapped
        self._injections = Injections(wrapped)
        schema = self._schema() if described else {}
        super().__init__(
            legal_name(wrapped.name), wrapped.description, schema, return_direct=wrapped.return_direct
        )

    def _schema(self) -> dict[str, Any]:
        schema = dict(convert_to_openai_function(self.wrapped).get("parameters") or {})
        schema["properties"] = self._injections.without(schema.get("properties", {}))
        if "required" in schema:
            schema["required"] = [name for name in schema["required"] if name not in self._injections.marks]
        return schema

    def parse(self, call: own_messages.ToolCall) -> dict[str, Any]:
        if call.error:
            raise ValueError(call.error)
        return call.parsed()

    def run(self, args: dict[str, Any], runtime: own.ToolRuntime) -> Flow[Any]:
        result = yield from self.call_with(args, offered(runtime))
        return as_own_result(result) if isinstance(result, ToolMessage) else result

    def call_with(self, args: Mapping[str, Any], runtime: ToolRuntime) -> Flow[Any]:
        """What LangChain gives for a whole tool call: a ToolMessage, a Command or a list of those."""
        wrapped, whole = self.wrapped, self._injections.without(args) | self._injections.of(runtime)
        call = {"type": "tool_call", "name": wrapped.name, "args": whole, "id": runtime.tool_call_id}
        try:
            return (yield from invoking(_passing_commands(wrapped), call, runtime.config))
        except ValidationError as error:
            raise ToolInvocationError(wrapped.name, error, args) from error

    def to_result(self, call: own_messages.ToolCall, value: Any, messages_key: str = "messages") -> Result:
        if isinstance(value, list):
            value = [as_own_result(part) if isinstance(part, ToolMessage) else part for part in value]
        return super().to_result(call, value, messages_key)

    def _plain_value(self, value: Any) -> Any:
        return value.content if isinstance(value, own_messages.ToolMessage) else value


def offered(runtime: own.ToolRuntime, tools: Sequence[BaseTool] = ()) -> ToolRuntime:
    task = current_task()
    return ToolRuntime(
        runtime.state,
        runtime.context,
        config_for(task) if task else ensure_config(runtime.config),  # type: ignore[arg-type]
        runtime.stream_writer,
        runtime.tool_call_id,
        runtime.store,
        list(tools),
        getattr(task and task.runtime, "execution_info", None),
        idempotency_key=runtime.idempotency_key,
    )


def _passing_commands(given: BaseTool) -> BaseTool:
    """A copy of a function's tool that can also return the Command of `from treadle import Command`."""
    functions = {
        name: vars(given)[name] for name in ("func", "coroutine") if isroutine(vars(given).get(name))
    }
    return given.model_copy(update={k: _marking(f) for k, f in functions.items()}) if functions else given


def _marking(function: Callable[..., Any]) -> Callable[..., Any]:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        return as_tool_output(function(*args, **kwargs))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return as_tool_output(await function(*args, **kwargs))

    return wraps(function)(awaited if is_async(function) else blocking)


class TreadleTool(BaseTool):
    """Treadle checks the arguments, asks for approval if the tool needs it, and runs it."""

    wrapped: Any

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().invoke(_with_call(input), config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await super().ainvoke(_with_call(input), config, **kwargs)

    def _run(self, /, *text: str, **args: Any) -> Any:
        return _converted(self.wrapped.invoke(self._input(text, args), ensure_config()))

    async def _arun(self, /, *text: str, **args: Any) -> Any:
        return _converted(await self.wrapped.ainvoke(self._input(text, args), ensure_config()))

    def _input(self, text: tuple[str, ...], args: dict[str, Any]) -> Any:
        if (call_id := args.pop(_CALL_ID, None)) is None:
            return text[0] if text else args
        return {"type": "tool_call", "name": self.name, "args": args, "id": call_id}


_CALL_ID = "__tool_call_id__"


def _with_call(given: Any) -> Any:
    """LangChain passes a call's id only to a tool whose schema is a class, so here it goes as an argument."""
    if isinstance(given, dict) and given.get("type") == "tool_call":
        return {**given, "args": {**given["args"], _CALL_ID: given["id"]}}
    return given


def _converted(result: Any) -> Any:
    return (
        as_langchain_message(result)
        if isinstance(result, own_messages.ToolMessage)
        else as_tool_output(result)
    )


def as_langchain_tool(given: Any) -> BaseTool:
    """From a tool of either library, or a function."""
    if isinstance(given, BaseTool):
        return given
    if isinstance(given, LangChainTool):
        return given.wrapped
    if not isinstance(given, own.BaseTool | GraphTool):
        return cast(BaseTool, tool(given))
    [made] = own.to_tools([given]).values()
    return TreadleTool(
        name=made.name,
        description=made.description,
        args_schema=dict(made.spec.parameters),
        return_direct=made.return_direct,
        wrapped=made,
    )
