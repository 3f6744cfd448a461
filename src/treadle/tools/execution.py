"""One call of a tool, from its checked arguments to its outcome.

An approval is good for one execution, yet a node runs again after every pause, retry and crash. So an
approved call stores that it has begun before it does anything, and stores its outcome as soon as it has one,
even if its run has been stopped by then. Run again, it gives that outcome. If there is none, nobody knows
whether it took effect, and the person is asked again and told why.

A tool may show the person what it would do. That preview is stored, since the approval is for what was seen.
If the tool then finds that the world has moved on, it says so, and the person is asked about a new preview.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from types import CoroutineType, GeneratorType
from typing import Any, Literal, TypeAlias

from treadle.errors import ApprovalOutdatedError, ConfigError
from treadle.flows import IO, Cancelled, Flow, check_cancelled
from treadle.flows.methods import Method
from treadle.graph import AnyConfig, ParentCommand, Pause, Span, Task, Wrapper, current_task, merge_configs
from treadle.messages import ToolCall
from treadle.models.notes import noting_task
from treadle.tools import approvals
from treadle.tools.executable import Executable
from treadle.tools.idempotency import CallKey, hides_the_outcome
from treadle.tools.notes import is_storable, noted_run
from treadle.tools.runtime import ToolRuntime, digest
from treadle.tools.timeouts import in_time

Proceed: TypeAlias = Callable[[], Flow[Any]]
Caller: TypeAlias = Literal["tool node", "task's code", "task's own thread"]
"""A tool node gives each call a task to itself. Calls from a task's code share one, and come in any order."""

APPROVED = "approved-"
"""How the key of an approved execution's record starts. The record is `[outcome]`, or `[]`."""
DOUBT = ".doubt"
"""How the key of its mark ends. The mark says why it may not simply run again, and is empty if it may."""
OUTDATED = "What this call would change has changed since it was approved, so it did not run."
"""The outcome of an execution that found its preview to be no longer true."""

_CUT_OFF = "This call was approved and began, but was cut off. It may or may not have taken effect."
_FAILED = "This call was approved and ran, but failed with {}. It may or may not have taken effect."
_NOT_STORED = "This call was approved and ran, but its result could not be stored."
_NO_RUNTIME: ToolRuntime = ToolRuntime()


class Execution:
    """As it stands, it serves `tool.invoke`. A tool node overrides the four methods at the top."""

    def __init__(
        self,
        tool: Executable,
        call: ToolCall,
        args: dict[str, Any],
        task: Task | None,
        *,
        config: AnyConfig | None = None,
        caller: Caller = "tool node",
    ) -> None:
        self.tool = tool
        self.call = call
        """An answer that edits the arguments replaces it."""
        self.args = args
        self.task = task
        self._config = config
        self._caller = caller
        self._shown: dict[str, Any] | None = None

    def runtime(self, idempotency_key: str = "") -> ToolRuntime:
        if (task := current_task()) is not None:
            return ToolRuntime.of(task, task.state(), self.call, idempotency_key)
        return ToolRuntime(
            config=merge_configs(self._config),
            tool_call_id=self.call.id,
            idempotency_key=digest(self.call.id),
        )

    def starting(self) -> None:
        """Called once nothing stands in the call's way."""

    def returned(self, value: Any) -> Any:
        """The outcome for what the tool gave."""
        return value

    def raised(self, error: Exception | ParentCommand) -> Any:
        """The outcome for what the tool raised, unless that is raised on."""
        raise error

    def flow(self) -> Flow[Any]:
        """Ask if need be, and run. Gives the outcome, or a `Rejection`."""
        try:
            asks = yield from approvals.must_ask(self.tool, self.call, self.args, self.task)
        except Exception as error:
            return self.raised(error)
        if asks:
            return (yield from self._with_approval(approvals.asking_task(self.tool, self.task)))
        return (yield from self._wrapped(self._perform))

    def _with_approval(self, task: Task) -> Flow[Any]:
        proposed, keeper = self.call, noting_task(task) or task
        # A graph that stores nothing starts over at each resume, so a stored task above it keeps the marks.
        place = () if keeper is task else (*task.graph_call.path, str(task.step), str(task.job_id[1]))
        name = APPROVED + digest(*place, proposed.name, proposed.arguments)[:12]
        name, doubt = f"{name}-{task.next_number(name)}", ""
        if (previewer := self.tool.previewer()) is not None:
            return (yield from self._with_previews(previewer, task, keeper, name))
        starts_by_order = yield from self._asks_by_order(task, keeper, name)
        for number in count():
            key = f"{name}-{number}"
            by_order = starts_by_order and not number
            decision = approvals.ask(self.tool, self.call, task, None if by_order else key, doubt, {})
            if isinstance(decision, approvals.Rejection):
                return decision
            ending, earlier_doubt = keeper.recall(key), keeper.recall(key + DOUBT)
            is_new = ending is None and earlier_doubt is None
            if by_order and is_new and _was_for_another(proposed, keeper):
                yield IO(keeper.keep, key + DOUBT, earlier_doubt := False)
            if earlier_doubt is False:  # The answer at this place was given for another call.
                continue
            if decision is not self.call:
                self.call, self.args = decision, self.tool.parse(decision)
            if ending:
                return ending[0]
            doubt = _NOT_STORED if ending == [] else earlier_doubt
            if not doubt:
                break
        return (yield from self._once(task, keeper, key))

    def _with_previews(self, previewer: Method, task: Task, keeper: Task, name: str) -> Flow[Any]:
        doubt = ""
        for number in count():
            key = f"{name}-{number}"
            if not doubt:  # A call that may have taken effect would now preview a second effect.
                preview = yield from self._preview(previewer, task, keeper, f"{key}.preview")
                if "outcome" in preview:
                    return preview["outcome"]
                self._shown = preview["shown"]
            shown = {**(self._shown or {}), **({"reason": OUTDATED} if number else {})}
            decision = approvals.ask(self.tool, self.call, task, key, doubt, shown)
            if isinstance(decision, approvals.Rejection):
                return decision
            if decision is not self.call:
                self.call, self.args = decision, self.tool.parse(decision)
            ending = keeper.recall(key)
            doubt = "" if ending else _NOT_STORED if ending == [] else keeper.recall(key + DOUBT, "")
            if not doubt:
                outcome = ending[0] if ending else (yield from self._once(task, keeper, key))
                if not is_outdated(outcome):
                    return outcome

    def _preview(self, previewer: Method, task: Task, keeper: Task, key: str) -> Flow[dict[str, Any]]:
        """What is to be shown, or the outcome of a call that fails before there is anything to ask."""

        def work(inner: Task) -> Flow[dict[str, Any]]:
            try:
                return {"shown": dict((yield from previewer.call(self.args, self.runtime())))}
            except Exception as error:
                return {"outcome": self.raised(error)}

        preview: dict[str, Any] | None = keeper.recall(key)
        if preview is None:
            preview = yield from task.record(key, work)
            if keeper is not task:
                yield IO(keeper.keep, key, preview)
        return preview

    def _asks_by_order(self, task: Task, keeper: Task, name: str) -> Flow[bool]:
        """Calls that share a task ask by key, so that none can take another's answer.

        In threads of format 1 they asked by order, and a question that is open there must still count.
        """
        if self._caller != "task's code":
            return self._caller == "tool node"
        by_order: bool | None = keeper.recall(key := f"{name}.by_order")
        if by_order is None:
            by_order = approvals.is_asked(self.call, keeper.progress.questions)
            yield IO(keeper.keep, key, by_order)
        if not by_order:
            task.next_number("questions")  # The task's other questions keep their places.
        return by_order

    def _once(self, task: Task, keeper: Task, key: str) -> Flow[Any]:
        if self.tool.only_steers:  # Its graph goes on from its own checkpoints.
            yield IO(keeper.keep, key + DOUBT, "")
            return (yield from self._wrapped(self._perform))
        outcomes = []

        def work(inner: Task) -> Flow[list[Any]]:
            outcomes.append((yield from self._wrapped(partial(self._marked, keeper, key))))
            return _ending(outcomes[0])

        ending = yield from task.record(key, work)
        if keeper is not task:
            yield IO(keeper.keep, key, ending)
        return (outcomes or ending)[0]  # In a replay, only the record is there.

    def _marked(self, keeper: Task, key: str) -> Flow[Any]:
        def keep_if_late(value: Any) -> None:
            try:
                check_cancelled()
            except Cancelled:
                with suppress(Exception):  # The mark that it began still stands.
                    if keeper.recall(key) is None:
                        keeper.keep(key, _ending(self.returned(value)))

        yield IO(keeper.keep, key + DOUBT, _CUT_OFF)
        try:
            outcome = yield from self._perform(keep_if_late)
        except Pause:  # It has a question of its own, and is written to run again from its start.
            yield IO(keeper.keep, key + DOUBT, "")
            raise
        except Exception as error:
            yield IO(keeper.keep, key + DOUBT, _FAILED.format(type(error).__name__))
            raise
        if is_outdated(outcome):
            yield IO(keeper.keep, key + DOUBT, "")
        return outcome

    def _wrapped(self, perform: Proceed) -> Flow[Any]:
        """Put the note, the span and the run's middleware around the work, from the inside out."""
        self.starting()
        task = current_task()
        if task is None:
            return perform()
        proceed: Proceed = partial(noted_run, self.tool, self.call, task, perform)
        if task.is_watched:
            proceed = partial(_watched, task, Span("tool", self.tool.name, self.tool, self.call), proceed)
        if task.middleware:
            wrappers = [each for each in task.middleware if isinstance(each, ToolWrapper)]
            for wrapper in sorted(wrappers, key=lambda each: each.innermost)[::-1]:
                proceed = partial(wrapper.wrap_tool, task, self, proceed)
        return proceed()

    def _perform(self, on_return: Callable[[Any], None] | None = None) -> Flow[Any]:
        tool, task, key = self.tool, self.task, None
        if tool.reads_runtime and not tool.only_steers and task is not None:
            key = yield from CallKey.of(task, task.key, self.call, tool.spec)
        try:
            runtime = self.runtime(key.value if key else "") if tool.reads_runtime else _NO_RUNTIME
            if self._shown is not None:
                runtime = replace(runtime, approved=self._shown)
            work = _run(tool, self.args, runtime, on_return)
            if tool.timeout is not None:
                work = in_time(tool, tool.timeout, self.call, task, work)
            value = yield from work
            if key is not None:
                key.settle()
            return self.returned(value)
        except (Exception, ParentCommand) as error:
            if self._shown is not None and isinstance(error, ApprovalOutdatedError):
                return OUTDATED
            if key is not None and hides_the_outcome(error):
                key.leave_open()
            return self.raised(error)


class ToolWrapper(Wrapper):
    """How middleware, which is a layer above, gets around each run of a tool, after any approval."""

    innermost = False
    """Whether it goes inside all the others, as whatever stands in for the tool must."""

    def wrap_tool(self, task: Task, execution: Execution, proceed: Proceed) -> Flow[Any]:
        return proceed()


def _was_for_another(call: ToolCall, task: Task) -> bool:
    """Whether the answer at this place was given for other arguments than a hook now gives."""
    progress = task.progress
    if approvals.is_asked(call, progress.questions):
        return False
    marked = f"{task.key}/{APPROVED}".removeprefix("/")
    asked = [each.value.get("call_id") for each in progress.questions if isinstance(each.value, dict)]
    return call.id in asked or any(key.startswith(marked) for key in progress.recorded)


def is_outdated(outcome: Any) -> bool:
    return type(outcome) is str and outcome == OUTDATED


def _ending(outcome: Any) -> list[Any]:
    return [outcome] if is_storable(outcome) else []


def _watched(task: Task, span: Span, proceed: Proceed) -> Flow[Any]:
    return task.observed(span, proceed())


def _run(
    tool: Executable, args: dict[str, Any], runtime: ToolRuntime, on_return: Callable[[Any], None] | None
) -> Flow[Any]:
    """`on_return` is called on a blocking tool's own thread, which may outlive the flow."""
    method = tool.method()
    if method is None:
        raise ConfigError(f"{type(tool).__name__} cannot run. Give it a method `run(args, runtime)`.")
    if on_return is not None and method.blocking is not None:
        method = replace(method, blocking=partial(_reporting, method.blocking, on_return))
    return method.call(args, runtime)


def _reporting(run: Callable[..., Any], on_return: Callable[[Any], None], *args: Any) -> Any:
    value = run(*args)
    if type(value) not in (CoroutineType, GeneratorType):  # These have yet to do the work.
        on_return(value)
    return value
