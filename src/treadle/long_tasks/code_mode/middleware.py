"""The middleware that offers an agent's tools as functions, and the tool that runs the model's code."""

from collections.abc import Iterable
from typing import Any

from treadle.agents import ToolNode
from treadle.agents.handoffs import Handoff
from treadle.errors import ConfigError, import_extra
from treadle.flows import Flow
from treadle.graph import Task, require_task
from treadle.long_tasks.code_mode.program import Program
from treadle.long_tasks.code_mode.sandbox import Limits
from treadle.long_tasks.code_mode.stubs import function_name, stub
from treadle.messages import ToolMessage
from treadle.middleware import Middleware, ModelCallRequest
from treadle.tools import BaseTool, ToolRuntime

RUN_CODE = "run_code"

_ALWAYS_DIRECT = (RUN_CODE, "search_tools", "use_tool")
_DESCRIPTION = """\
Run Python in a sandbox, where your tools are plain functions. You get back what it printed and the value \
of its last expression, so do loops, filters and sums here and give back only what you need. Call tools in \
loops or comprehensions, not through map() or a sort key, and without await. A tool that fails or is \
rejected raises RuntimeError. No variable lasts from one run to the next. You can import json, re, math, \
datetime and random. There is no open(), network, yield or third-party package."""
_NAMES = "A function has its tool's name, with _ for -, and with _ added to a name that Python itself uses."
_HEADING = (
    f"Your code for {RUN_CODE} can call these functions, and any tool that you have searched for. {_NAMES}"
)
_LISTED = f"Your code for {RUN_CODE} can call your other tools, with their arguments by name. {_NAMES}"


class _RunCode(BaseTool):
    only_steers = True

    def __init__(self, direct: frozenset[str], limits: Limits) -> None:
        schema = {
            "properties": {"code": {"type": "string"}},
            "required": ["code"],
            "additionalProperties": False,
        }
        super().__init__(RUN_CODE, _DESCRIPTION, schema, sequential=True)
        self._direct = direct
        self._limits = limits

    def run(self, args: dict[str, Any], runtime: ToolRuntime) -> Flow[ToolMessage]:
        task = require_task(RUN_CODE)
        tools = _tools_of(task)
        functions = {
            function_name(name): spec
            # Where two tools would share a function's name, the one that really has that name gets it.
            for name, spec in sorted(
                runtime.tools.items(), key=lambda each: function_name(each[0]) == each[0]
            )
            if name not in self._direct and not _leaves_the_loop(tools.get(name))
        }
        return (yield from Program(functions, self._limits, runtime, task).run(args["code"]))


class CodeMode(Middleware):
    """Gives the model `run_code`, whose code calls the agent's tools. Those named in `direct` stay tools.

    Each run of code gets `timeout` seconds, not counting its tool calls, of which it may make `max_calls`.
    It may give back `max_output` characters. With `keep_listed`, the model can also call each tool itself.
    """

    innermost = True

    def __init__(
        self,
        *,
        direct: Iterable[str] = (),
        keep_listed: bool = False,
        timeout: float = 5,
        max_memory_mb: int = 128,
        max_calls: int = 1000,
        max_output: int = 20_000,
    ) -> None:
        import_extra("pydantic_monty", "code")
        limits = Limits(timeout, max_memory_mb, max_calls, max_output)
        for name, limit in limits._asdict().items():
            if not (isinstance(limit, int | float if name == "timeout" else int) and 0 < limit < 1e9):
                raise ConfigError(f"CodeMode's {name} must be a number above 0, not {limit!r:.60}.")
        names = [direct] if isinstance(direct, str) else list(direct)
        if not all(isinstance(name, str) for name in names):
            raise ConfigError(f"direct takes the names of tools, not {names!r:.80}.")
        self._direct = frozenset([*names, *_ALWAYS_DIRECT])
        self._keep_listed = keep_listed
        self.instructions = _LISTED if keep_listed else ""
        self.tools = (_RunCode(self._direct, limits),)

    def wrap_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[Any]:
        offered = {getattr(each, "name", ""): each for each in request.tools}
        if self._keep_listed or RUN_CODE not in offered:  # Another hook may have taken it away.
            return (yield from handler(request))
        tools = _tools_of(request.task)
        stubs = {
            name: self._stub(getattr(given, "spec", given), tools[name], request.task)
            for name, given in offered.items()
            if name in tools
            and name not in (*self._direct, request.tool_choice)
            and not _leaves_the_loop(tools[name])
            and (function_name(name) == name or function_name(name) not in tools)
        }
        prompt = "\n\n".join(filter(None, [request.system_prompt, _HEADING, *stubs.values()]))
        listed = [each for each in request.tools if getattr(each, "name", "") not in stubs]
        return (yield from handler(request.replace(tools=tuple(listed), system_prompt=prompt)))

    def _stub(self, spec: Any, tool: BaseTool, task: Task) -> str:
        """Reading a return annotation is slow, so each tool's text is kept for the run."""
        known: dict[str, tuple[Any, str]] = task.graph_call.scratch.setdefault(self, {})
        if tool.name not in known or known[tool.name][0] != spec:
            known[tool.name] = spec, stub(spec, tool)
        return known[tool.name][1]


def _tools_of(task: Task) -> dict[str, BaseTool]:
    nodes = (node.action for node in task.graph_call.graph.nodes.values())
    return {
        name: tool
        for node in nodes
        if isinstance(node, ToolNode)
        for name, tool in node.tools_by_name.items()
    }


def _leaves_the_loop(tool: BaseTool | None) -> bool:
    """Such a tool ends the turn or hands it on, which only the model's own call can do."""
    return tool is not None and (tool.return_direct or isinstance(tool, Handoff))
