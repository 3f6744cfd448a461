"""What all tools share, and the contract for writing one as a class."""

import json
from collections.abc import Callable, Mapping
from inspect import isasyncgenfunction
from typing import Any, Literal, Protocol, TypedDict, Unpack

from treadle import flows
from treadle.errors import ConfigError, did_you_mean
from treadle.flows import Flow
from treadle.flows.methods import Method, overriding
from treadle.graph import AnyConfig, Task, as_task, current_task
from treadle.messages import ToolCall, ToolMessage
from treadle.messages.parts import to_tool_call
from treadle.models import ToolSpec
from treadle.tools import approvals
from treadle.tools.execution import Caller, Execution
from treadle.tools.results import Result, as_data, failure, to_content, to_result
from treadle.tools.runtime import ToolRuntime, digest

_RESPONSE_FORMATS = ("content", "content_and_artifact")


class CallOptions(TypedDict, total=False):
    needs_approval: bool | Callable[..., Any]
    timeout: float | None
    return_direct: bool
    sequential: bool
    response_format: Literal["content", "content_and_artifact"]


class Arguments(Protocol):
    """What a model is told of a tool's arguments, and the check of what it sends."""

    spec: ToolSpec
    injected: dict[str, type]

    def parse(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]: ...


class BaseTool:
    """A tool written as a class: call this `__init__`, and write `run`."""

    only_steers = False
    """It only steers or runs graphs and has no effect of its own, so it may be run again, as in a replay."""
    reads_runtime = True
    """False spares each call the making of a `ToolRuntime`."""

    def __init__(
        self, name: str, description: str = "", args_schema: Any = None, **options: Unpack[CallOptions]
    ) -> None:
        """`args_schema` is a pydantic class, a dataclass, a TypedDict or a JSON schema."""
        from treadle.tools.arguments import GivenSchema

        shape = {"additionalProperties": False} if args_schema is None else args_schema
        self.args_schema = args_schema
        self._set_up(GivenSchema(name, description, shape), options)

    def _set_up(self, arguments: Arguments, options: CallOptions) -> None:
        refuse_unknown(options, CallOptions)
        self._arguments = arguments
        self.spec = arguments.spec
        self.needs_approval = options.get("needs_approval", False)
        self.timeout = options.get("timeout")
        self.return_direct = options.get("return_direct", False)
        self.sequential = options.get("sequential", False)
        self.response_format = options.get("response_format", "content")
        if self.timeout is not None and not self.timeout > 0:
            raise ConfigError(f"A tool's timeout must be more than 0 seconds, not {self.timeout!r}.")
        if self.response_format not in _RESPONSE_FORMATS:
            hint = did_you_mean(self.response_format, _RESPONSE_FORMATS)
            raise ConfigError(f"Unknown response_format {self.response_format!r}. {hint}")
        takes_only_these = self.spec.parameters.get("additionalProperties") is False
        approvals.check_rule(self.needs_approval, self.name, self.args if takes_only_these else None)

    def run(self, args: dict[str, Any], runtime: ToolRuntime) -> Any:
        """Do the work with the checked arguments, and give the result. It may be plain, async or a flow."""
        raise NotImplementedError

    async def arun(self, args: dict[str, Any], runtime: ToolRuntime) -> Any:
        """Write this beside a plain `run` to have it used under `ainvoke`."""
        raise NotImplementedError

    def method(self) -> Method | None:
        """`run`, in the forms that it was written in."""
        forms = overriding(self.run, BaseTool.run), overriding(self.arun, BaseTool.arun)
        if any(form is not None and isasyncgenfunction(form) for form in forms):
            raise ConfigError(f"{type(self).__name__}.run must return its result, and not yield it.")
        return Method.of(*forms)

    def preview(self, args: dict[str, Any], runtime: ToolRuntime) -> Any:
        """A dict to add to the question when the call needs approval, such as a diff. It must not act."""
        raise NotImplementedError

    def previewer(self) -> Method | None:
        """`preview`, if it was written."""
        return Method.of(overriding(self.preview, BaseTool.preview))

    def parse(self, call: ToolCall) -> dict[str, Any]:
        """The arguments for `run`, or a ValueError whose text is meant for the model."""
        text = call.arguments
        try:
            args = self._checked(text)
        except ValueError:
            if call.error is None:
                raise
        else:  # Reading the text twice would slow every call, and pydantic lets only these two through.
            if ("NaN" not in text and "Infinity" not in text) or call.error is None:
                return args
        raise ValueError(call.error)

    def _checked(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._arguments.parse(arguments)
        except ValueError:
            from treadle.tools.arguments import with_json_text_read

            given = ToolCall("", arguments).parsed() if isinstance(arguments, str) else as_data(arguments)
            if (mended := with_json_text_read(given, self.spec.parameters)) == given:
                raise
        return self._arguments.parse(json.dumps(mended))

    def to_result(self, call: ToolCall, value: Any, messages_key: str = "messages") -> Result:
        """What the model and the graph get for the value that `run` gave."""
        if self.response_format == "content_and_artifact":
            content, artifact = value
            value = ToolMessage(to_content(content), call.id, artifact=as_data(artifact))
        return to_result(call, value, messages_key)

    @property
    def name(self) -> str:
        """The name by which a model calls it."""
        return self.spec.name

    @property
    def description(self) -> str:
        """What a model is told that it does."""
        return self.spec.description

    @property
    def args(self) -> dict[str, Any]:
        """The JSON schema of each argument."""
        return dict(self.spec.parameters.get("properties", {}))

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"

    def invoke(self, input: Any, config: AnyConfig | None = None) -> Any:
        """Check some arguments and run the tool. Given a whole tool call, it returns a ToolMessage.

        A tool that needs approval asks the run that it is called in, or that `config` came from.
        """
        return flows.run(self.flow(input, config))

    async def ainvoke(self, input: Any, config: AnyConfig | None = None) -> Any:
        return await flows.arun(self.flow(input, config))

    def flow(self, input: Any, config: AnyConfig | None = None) -> Flow[Any]:
        """`invoke`, as a flow."""
        task = current_task(config)
        # A node's own threads come in any order, so their calls cannot be told apart by counting.
        in_order = task is current_task()
        is_call = isinstance(input, ToolCall) or (
            isinstance(input, dict) and input.get("type") == "tool_call"
        )
        if is_call:
            call = to_tool_call(input)
            args = self.parse(call)
        else:
            call, args = self._call_for(input, task, in_order)
        caller: Caller = "task's code" if in_order else "task's own thread"
        execution = Execution(self, call, args, task, config=config, caller=caller)
        value = yield from as_task(task, execution.flow())
        if isinstance(value, approvals.Rejection):
            return failure(call, value.text) if is_call else value.text
        if not is_call:
            return self._plain_value(value)
        result = self.to_result(call, value)
        return result if isinstance(result, ToolMessage) else value

    def _plain_value(self, value: Any) -> Any:
        return value if self.response_format == "content" else value[0]

    def _call_for(self, given: Any, task: Task | None, in_order: bool) -> tuple[ToolCall, dict[str, Any]]:
        args = given if isinstance(given, Mapping) else dict.fromkeys(list(self.args)[:1], given)
        # In a graph the arguments may be a model's, which must not pass for the state or the config.
        own = {name: args[name] for name in self._arguments.injected if name in args and task is None}
        args = {name: value for name, value in args.items() if name not in own}
        text, call_id = json.dumps(as_data(args)), None
        if task is not None:
            label = "" if in_order else f"{digest(self.name, text)[:12]}_"
            call_id = f"direct_{label}{task.next_number(label or 'calls')}"
        return ToolCall(self.name, text, call_id), self._checked(args) | own


def refuse_unknown(options: Mapping[str, Any], known: Any) -> None:
    for unknown in options.keys() - known.__optional_keys__:
        raise TypeError(f"A tool has no option {unknown!r}. {did_you_mean(unknown, known.__annotations__)}")
