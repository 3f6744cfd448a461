"""Tools: functions that a model may call."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from treadle import flows
from treadle.engine.interface.config import merge, one_of
from treadle.engine.interface.control import ABSENT
from treadle.engine.run.attempts import within
from treadle.engine.run.context import current_task
from treadle.errors import ConfigError, did_you_mean
from treadle.flows import Await, Call, Flow
from treadle.graph.compiled import AnyConfig, CompiledGraph
from treadle.messages import ToolCall, ToolMessage
from treadle.messages.parts import to_tool_call
from treadle.tools import approvals
from treadle.tools.notes import noted_run
from treadle.tools.results import Result, failure, to_content, to_result
from treadle.tools.runtime import ToolRuntime, injected, runtime_for

Interceptor: TypeAlias = Callable[["Tool", ToolCall, Callable[[], Flow[Any]]], Flow[Any]]

# Each wraps every run of a tool in this context, after any approval, outermost first. It goes on with
# `yield from proceed()`, or answers by itself. In a ToolNode that gives a `Result`, with the tool's
# exception already turned into one; under `tool.invoke` it gives, or raises, what the function does.
interceptors: ContextVar[tuple[Interceptor, ...]] = ContextVar("treadle_tool_interceptors", default=())


class ToolOptions(TypedDict, total=False):
    description: str | None
    args_schema: Any
    needs_approval: bool | Callable[..., Any]
    timeout: float | None
    return_direct: bool
    response_format: Literal["content", "content_and_artifact"]
    parse_docstring: bool


class Tool:
    """A function with the name, description and schema that a model sees. Calling it calls the function."""

    _plumbing = False
    """It only steers or runs graphs, and has no side effect of its own."""

    def __init__(
        self,
        func: Callable[..., Any],
        name: str | None = None,
        *,
        description: str | None = None,
        args_schema: Any = None,
        needs_approval: bool | Callable[..., Any] = False,
        timeout: float | None = None,
        return_direct: bool = False,
        response_format: Literal["content", "content_and_artifact"] = "content",
        parse_docstring: bool = True,
    ) -> None:
        """`parse_docstring` is for ported code: the docstring is always read."""
        from treadle.models.schema import FunctionSchema
        from treadle.tools.arguments import GivenSchema

        if not callable(func):
            raise ConfigError(f"{func!r:.100} is not a tool. Use a function, a @tool or agent.as_tool().")
        if timeout is not None and not timeout > 0:
            raise ConfigError(f"A tool's timeout must be more than 0 seconds, not {timeout!r}.")
        update_wrapper(self, func, updated=())
        self._schema: FunctionSchema | GivenSchema = (
            FunctionSchema(func, name, description)
            if args_schema is None
            else GivenSchema(func, name, description, args_schema)
        )
        self._effect = Await if flows.is_async(func) else Call
        self.func = func
        self.spec = self._schema.spec
        self.args_schema = getattr(self._schema, "model", args_schema)
        takes_only_these = args_schema is None and not self.spec.parameters.get("additionalProperties")
        approvals.check_rule(needs_approval, self.name, self.args if takes_only_these else None)
        self.needs_approval = needs_approval
        self.timeout = timeout
        self.return_direct = return_direct
        self.response_format = one_of("response_format", response_format, ("content", "content_and_artifact"))

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def description(self) -> str:
        return self.spec.description

    @property
    def args(self) -> dict[str, Any]:
        """The JSON schema of each argument."""
        return dict(self.spec.parameters.get("properties", {}))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"

    def invoke(self, input: Any, config: AnyConfig | None = None) -> Any:
        """Check some arguments and run the tool. Given a whole tool call, it returns a ToolMessage.

        Inside a graph, a tool that needs approval asks for it.
        """
        return flows.run(self._invoke(input, config))

    async def ainvoke(self, input: Any, config: AnyConfig | None = None) -> Any:
        return await flows.arun(self._invoke(input, config))

    def _invoke(self, given: Any, config: AnyConfig | None) -> Flow[Any]:
        from pydantic_core import to_jsonable_python

        is_call = isinstance(given, ToolCall) or (
            isinstance(given, dict) and given.get("type") == "tool_call"
        )
        task = current_task()
        if is_call:
            call = to_tool_call(given)
            kwargs = self._parse(call)
        else:
            args = given if isinstance(given, Mapping) else dict.fromkeys(list(self.args)[:1], given)
            # In a graph the arguments may be a model's, which must not pass for the state or the config.
            own = {name: args[name] for name in self._schema.injected if name in args and task is None}
            args = {name: value for name, value in args.items() if name not in own}
            kwargs = self._schema.parse(args) | own
            call_id = None if task is None else f"direct_{task.next_number('calls')}"
            call = ToolCall(self.name, json.dumps(to_jsonable_python(args, fallback=str)), call_id)
        if task is not None and (yield from approvals.must_ask(self, call, kwargs, task)):
            decision = approvals.ask(self, call, task)
            if isinstance(decision, approvals.Rejection):
                return failure(call, decision.text) if is_call else decision.text
            if decision is not call:
                call, kwargs = decision, self._parse(decision)
        runtime = partial(runtime_for, call, ABSENT, task, merge(config))
        value = yield from self._intercepted(call, partial(self._run, kwargs, runtime))
        if is_call:
            result = self._result(call, value)
            return result if isinstance(result, ToolMessage) else value
        return value if self.response_format == "content" else value[0]

    def _parse(self, call: ToolCall) -> dict[str, Any]:
        """The function's keyword arguments, or a ValueError whose text is meant for the model."""
        if problem := call.error:
            raise ValueError(problem)
        return self._schema.parse(call.arguments)

    def _intercepted(self, call: ToolCall, proceed: Callable[[], Flow[Any]]) -> Flow[Any]:
        proceed = partial(noted_run, self, call, proceed)
        for interceptor in reversed(interceptors.get()):
            proceed = partial(interceptor, self, call, proceed)
        return proceed()

    def _run(self, kwargs: dict[str, Any], runtime: Callable[[], ToolRuntime]) -> Flow[Any]:
        work = self._perform(kwargs, runtime)
        return work if self.timeout is None else within(self.timeout, f"The tool {self.name!r}", work)

    def _perform(self, kwargs: dict[str, Any], runtime: Callable[[], ToolRuntime]) -> Flow[Any]:
        if wanted := self._schema.injected:
            offered = runtime()
            missing = (name for name in wanted if name not in kwargs)
            kwargs = kwargs | {name: injected(wanted[name], offered) for name in missing}
        return (yield self._effect(self._schema.bind(kwargs)))

    def _result(self, call: ToolCall, value: Any, messages_key: str = "messages") -> Result:
        if self.response_format == "content_and_artifact":
            from pydantic_core import to_jsonable_python

            content, artifact = value
            value = ToolMessage(
                to_content(content), call.id, artifact=to_jsonable_python(artifact, fallback=str)
            )
        return to_result(call, value, messages_key)


ToolLike: TypeAlias = Tool | Callable[..., Any] | CompiledGraph


@overload
def tool(
    source: Callable[..., Any] | CompiledGraph, /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Tool: ...
@overload
def tool(
    source: str, func: Callable[..., Any] | CompiledGraph, /, **options: Unpack[ToolOptions]
) -> Tool: ...
@overload
def tool(
    source: str | None = None, /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(source: Any = None, func: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Make a tool of a function, as `@tool`, `@tool("name")` or `@tool(needs_approval=True, timeout=30)`."""
    for unknown in options.keys() - ToolOptions.__optional_keys__:
        raise TypeError(
            f"A tool has no option {unknown!r}. {did_you_mean(unknown, ToolOptions.__annotations__)}"
        )
    if func is not None:
        return _make(func, source, **options)
    if source is None or isinstance(source, str):
        return partial(_make, name=source or name, **options)
    return _make(source, name, **options)


def _make(source: Any, name: str | None, **options: Any) -> Tool:
    if isinstance(source, CompiledGraph):
        from treadle.agents.delegation import AgentTool

        return AgentTool(source, name, **options)
    return Tool(source, name, **options)


def to_tools(tools: Iterable[ToolLike] | None) -> dict[str, Tool]:
    """Tools by name, from a list of tools, plain functions and agents."""
    if tools is not None and not isinstance(tools, Iterable):
        raise ConfigError(f"tools must be a list, as in tools=[{getattr(tools, '__name__', 'my_tool')}].")
    by_name: dict[str, Tool] = {}
    for given in tools or ():
        made = given if isinstance(given, Tool) else _make(given, None)
        if by_name.setdefault(made.name, made) is not made:
            raise ConfigError(f"Two tools are named {made.name!r}. Rename one, as in @tool('other_name').")
    return by_name
