"""Limits on how often an agent calls its model and its tools, in a thread or in one run."""

from typing import Annotated, Any, Literal, NotRequired

from langchain_core.messages import AIMessage, ToolCall

from treadle.errors import ConfigError
from treadle.graph import UntrackedValue
from treadle.langchain.middleware.base import AgentMiddleware, AgentState, PrivateStateAttr
from treadle.langchain.middleware.decorators import hook_config
from treadle.langchain.middleware.forms import async_form
from treadle.langchain.transcripts import answer, last_exchange

_STOPPED = (
    "Execution stopped before this tool call could run because another tool call in the same batch exceeded "
    "the limit."
)


class _LimitExceeded(Exception):
    def _reached(
        self, counts: tuple[int, int], limits: tuple[int | None, int | None], by: int
    ) -> list[tuple[str, str]]:
        """Keep the numbers, and give each span that is at least `by` over its limit, with count/limit."""
        self.thread_count, self.run_count = counts
        self.thread_limit, self.run_limit = limits
        spans = zip(("thread", "run"), counts, limits, strict=True)
        return [
            (span, f"{count}/{limit}")
            for span, count, limit in spans
            if limit is not None and count >= limit + by
        ]


class ModelCallLimitExceededError(_LimitExceeded):
    """A run or a thread has reached its limit of model calls."""

    def __init__(
        self, thread_count: int, run_count: int, thread_limit: int | None, run_limit: int | None
    ) -> None:
        reached = self._reached((thread_count, run_count), (thread_limit, run_limit), by=0)
        limits = ", ".join(f"{span} limit ({used})" for span, used in reached)
        super().__init__(f"Model call limits exceeded: {limits}")


class ToolCallLimitExceededError(_LimitExceeded):
    """A run or a thread has passed its limit of tool calls."""

    def __init__(
        self,
        thread_count: int,
        run_count: int,
        thread_limit: int | None,
        run_limit: int | None,
        tool_name: str | None = None,
    ) -> None:
        self.tool_name = tool_name
        reached = self._reached((thread_count, run_count), (thread_limit, run_limit), by=1)
        limits = " and ".join(f"{span} limit exceeded ({used} calls)" for span, used in reached)
        what = f"'{tool_name}' tool" if tool_name else "Tool"
        super().__init__(f"{what} call limit reached: {limits}.")


class ModelCallLimitState(AgentState):
    """The state keys in which `ModelCallLimitMiddleware` counts."""

    thread_model_call_count: NotRequired[Annotated[int, PrivateStateAttr]]
    run_model_call_count: NotRequired[Annotated[int, UntrackedValue, PrivateStateAttr]]


class ToolCallLimitState(AgentState):
    """The state keys in which `ToolCallLimitMiddleware` counts."""

    thread_tool_call_count: NotRequired[Annotated[dict[str, int], PrivateStateAttr]]
    run_tool_call_count: NotRequired[Annotated[dict[str, int], UntrackedValue, PrivateStateAttr]]


class _Limit(AgentMiddleware):
    def __init__(self, thread_limit: int | None, run_limit: int | None, behavior: str, *known: str) -> None:
        if thread_limit is None and run_limit is None:
            raise ConfigError(f"{type(self).__name__} needs a thread_limit, a run_limit or both.")
        if behavior not in known:
            raise ConfigError(f"exit_behavior must be one of {known}, not {behavior!r}.")
        self.thread_limit, self.run_limit, self.exit_behavior = thread_limit, run_limit, behavior

    def _room(self, thread_count: int, run_count: int) -> int:
        """How many more calls may be made."""
        pairs = ((self.thread_limit, thread_count), (self.run_limit, run_count))
        return max(0, min(limit - count for limit, count in pairs if limit is not None))


class ModelCallLimitMiddleware(_Limit):
    """At the limit the turn ends with a message that says so, or with an error."""

    state_schema = ModelCallLimitState

    def __init__(
        self,
        *,
        thread_limit: int | None = None,
        run_limit: int | None = None,
        exit_behavior: Literal["end", "error"] = "end",
    ) -> None:
        super().__init__(thread_limit, run_limit, exit_behavior, "end", "error")

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: Any, runtime: Any) -> Any:
        counts = state.get("thread_model_call_count", 0), state.get("run_model_call_count", 0)
        if self._room(*counts):
            return None
        error = ModelCallLimitExceededError(*counts, self.thread_limit, self.run_limit)
        if self.exit_behavior == "error":
            raise error
        return {"jump_to": "end", "messages": [AIMessage(str(error))]}

    def after_model(self, state: Any, runtime: Any) -> Any:
        return {key: state.get(key, 0) + 1 for key in ("thread_model_call_count", "run_model_call_count")}

    abefore_model = hook_config(can_jump_to=["end"])(async_form("before_model"))
    aafter_model = async_form("after_model")


class ToolCallLimitMiddleware(_Limit):
    """Calls past the limit do not run. The model is told so, or the turn ends, or it is an error."""

    state_schema = ToolCallLimitState

    def __init__(
        self,
        *,
        tool_name: str | None = None,
        thread_limit: int | None = None,
        run_limit: int | None = None,
        exit_behavior: Literal["continue", "error", "end"] = "continue",
    ) -> None:
        super().__init__(thread_limit, run_limit, exit_behavior, "continue", "error", "end")
        self.tool_name = tool_name

    @property
    def name(self) -> str:
        return type(self).__name__ + (f"[{self.tool_name}]" if self.tool_name else "")

    @hook_config(can_jump_to=["end"])
    def after_model(self, state: Any, runtime: Any) -> Any:
        waiting = last_exchange(state).unanswered
        calls = [call for call in waiting if self.tool_name in (None, call["name"])]
        if not calls:
            return None
        key = self.tool_name or "__all__"
        by_thread, by_run = state.get("thread_tool_call_count", {}), state.get("run_tool_call_count", {})
        in_thread, in_run = by_thread.get(key, 0), by_run.get(key, 0)
        refused = calls[self._room(in_thread, in_run) :]
        update: dict[str, Any] = {"messages": [*map(self._refusal, refused)]} if refused else {}
        made = len(calls) - len(refused)
        if refused and self.exit_behavior != "continue":
            error = ToolCallLimitExceededError(
                in_thread + len(calls), in_run + len(calls), self.thread_limit, self.run_limit, self.tool_name
            )
            if self.exit_behavior == "error":
                raise error
            others = [call for call in waiting if call not in refused]
            stopped = [answer(call, _STOPPED) for call in others]
            update, made = (
                {"jump_to": "end", "messages": [*update["messages"], *stopped, AIMessage(str(error))]},
                0,
            )
        return update | {
            "thread_tool_call_count": {**by_thread, key: in_thread + made},
            "run_tool_call_count": {**by_run, key: in_run + len(calls)},
        }

    aafter_model = hook_config(can_jump_to=["end"])(async_form("after_model"))

    def _refusal(self, call: ToolCall) -> Any:
        what = f"call '{self.tool_name}' again" if self.tool_name else "make additional tool calls"
        return answer(call, f"Tool call limit exceeded. Do not {what}.")
