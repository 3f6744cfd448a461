"""Passing one of an agent's own calls down through its middleware, first in the list outermost.

A hook may return Commands beside its answer. And it may ask a question after its handler has returned. The
node then runs again, so what the handler gave is kept, lest the model or the tool be called a second time.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import CoroutineType
from typing import Any

from treadle.errors import ConfigError
from treadle.flows import IO, Flow
from treadle.flows.methods import Method
from treadle.graph import Command, Pause, Task
from treadle.messages import AIMessage
from treadle.middleware.hooks import Hooks, around
from treadle.middleware.requests import ModelCallRequest, ToolCallRequest
from treadle.models.base import to_reply
from treadle.tools.results import Result, commands_of, failure, message_of, to_result

Inner = Callable[[Any], Flow[Any]]

HANDLED = "handled-"
"""How the key starts under which a handler's outcome is kept across a pause."""


def methods_named(name: str, middleware: Iterable[Hooks]) -> list[Method]:
    return [each.methods[name] for each in middleware if name in each.methods]


def through_model_hooks(
    methods: Sequence[Method], request: ModelCallRequest, innermost: Inner, commands: list[Command[Any]]
) -> Flow[AIMessage]:
    """Each hook's handler gives only the reply. The Commands of its last call go to `commands`."""
    if not methods:
        reply: AIMessage = yield from innermost(request)
        return reply
    start = len(commands)

    def handler(passed: ModelCallRequest) -> Flow[AIMessage]:
        del commands[start:]
        return through_model_hooks(methods[1:], passed, innermost, commands)

    given = _given(methods[0], (yield from around(methods[0], request, handler)))
    if isinstance(given, list | tuple) and given and all(isinstance(each, Command) for each in given[1:]):
        given, *own = given
        commands += own
    return to_reply(given, methods[0].name)


def through_tool_hooks(
    middleware: Sequence[Hooks], request: ToolCallRequest, innermost: Inner, messages_key: str
) -> Flow[Result]:
    if not middleware:
        result: Result = yield from innermost(request)
        return result
    methods, call = middleware[0].methods, request.tool_call
    inner = partial(through_tool_hooks, middleware[1:], innermost=innermost, messages_key=messages_key)
    answer, earlier = None, list[Command[Any]]()
    if before := methods.get("before_tool"):
        answer, earlier = _parts(_checked(before, (yield from before.call(request))))
        if answer is None and any(command.goto for command in earlier):
            answer = failure(call, "This call was stopped before it ran.")
    if answer is None and (wrap := methods.get("wrap_tool_call")):
        answer = _given(wrap, (yield from around(wrap, request, inner)))
    elif answer is None:
        answer = yield from inner(request)
    result = to_result(call, answer, messages_key)
    message, commands = message_of(result), [*earlier, *commands_of(result)]
    if after := methods.get("after_tool"):
        answer, later = _parts(_checked(after, (yield from after.call(request, message))))
        message, commands = message if answer is None else answer, commands + later
    return to_result(call, [message, *commands] if commands else message, messages_key)


def _given(method: Method, returned: Any) -> Any:
    if returned is None:
        raise ConfigError(
            f"The hook {method.name} returned None. "
            "Return what handler(request) gives, or an answer of your own."
        )
    return _checked(method, returned)


def _checked(method: Method, returned: Any) -> Any:
    """These two mistakes would pass for a tool's result, and a request holds the whole state and config."""
    if isinstance(returned, ToolCallRequest | ModelCallRequest):
        raise ConfigError(
            f"The hook {method.name} returned a request. To change a call, write a wrap hook that returns "
            "handler(request.replace(...))."
        )
    if type(returned) is CoroutineType:
        returned.close()
        raise ConfigError(f"The hook {method.name} is async, so it must return `await handler(request)`.")
    return returned


def _parts(returned: Any) -> tuple[Any, list[Command[Any]]]:
    """The answer, if any, and the Commands in what a before or after hook gave. A dict is an update."""
    if isinstance(returned, dict):
        return None, [Command(update=returned)]
    parts = returned if isinstance(returned, list | tuple) else [returned]
    commands = [part for part in parts if isinstance(part, Command)]
    if not commands:
        return returned, []
    return next((part for part in parts if not isinstance(part, Command)), None), commands


def outliving_pauses(task: Task, innermost: Inner, chain: Callable[[Inner], Flow[Any]]) -> Flow[Any]:
    """Run `chain(innermost)`. If it pauses, the calls of `innermost` that had finished are not made again."""
    finished: dict[str, list[Any]] = {}

    def once(request: Any) -> Flow[Any]:
        key = f"{HANDLED}{task.next_number(HANDLED)}"
        if (kept := task.recall(key)) is not None:
            # The questions that it asked are skipped too, so that a later one cannot take their answers.
            while task.next_number("questions") < kept[1]:
                pass
            return kept[0]
        outcome = yield from innermost(request)
        finished[key] = [outcome, task.next_number("questions")]
        return outcome

    try:
        return (yield from chain(once))
    except Pause:
        for key, ending in finished.items():
            yield IO(task.keep, key, ending)
        raise
