"""Asking a person before some tools run, in the shapes that LangChain's front ends know."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired, TypeAlias, get_args

from langchain_core.messages import ToolCall, ToolMessage, add_notification_metadata
from pydantic import AfterValidator, Discriminator
from typing_extensions import TypedDict

from treadle import graph
from treadle.errors import ConfigError, did_you_mean
from treadle.flows import Flow
from treadle.graph import get_config, get_runtime, interrupt
from treadle.langchain.injection import ToolRuntime
from treadle.langchain.middleware.base import AgentMiddleware, AgentState, PrivateStateAttr
from treadle.langchain.middleware.forms import Handler, async_form, wrap_forms
from treadle.langchain.tool_node import ToolCallRequest
from treadle.langchain.transcripts import answer, last_exchange

DecisionType: TypeAlias = Literal["approve", "edit", "reject", "respond"]
"""The kinds of decision about a call."""

_EDITS = "hitl_edited_tool_calls"
_EDIT_NOTICE = "A person who reviews your calls changed this one on purpose, so do not repeat it as it was."


class Action(TypedDict):
    """A tool's name and the arguments for it."""

    name: str
    args: dict[str, Any]


class ActionRequest(Action):
    """A call that waits for a person's decision."""

    description: NotRequired[str]


class ReviewConfig(TypedDict):
    """The decisions that a person may make about a tool's call."""

    action_name: str
    allowed_decisions: list[DecisionType]
    args_schema: NotRequired[dict[str, Any]]


class HITLRequest(TypedDict):
    """The question that `HumanInTheLoopMiddleware` pauses with."""

    action_requests: list[ActionRequest]
    review_configs: list[ReviewConfig]


class ApproveDecision(TypedDict):
    """Run the call as it is."""

    type: Literal["approve"]


class EditDecision(TypedDict):
    """Run this call in place of the model's."""

    type: Literal["edit"]
    edited_action: Action


class RejectDecision(TypedDict):
    """Do not run the call. The model gets the message as the reason."""

    type: Literal["reject"]
    message: NotRequired[str | None]


class RespondDecision(TypedDict):
    """Do not run the call. The model gets the message as its result."""

    type: Literal["respond"]
    message: str


Decision: TypeAlias = ApproveDecision | EditDecision | RejectDecision | RespondDecision
"""A person's answer about one call."""
_Tagged: TypeAlias = Annotated[Decision, Discriminator("type")]


class HITLResponse(TypedDict):
    """One decision for each call, in order."""

    decisions: list[_Tagged]


class InterruptOnConfig(TypedDict):
    """When to ask about a tool's calls, what to show, and which decisions to allow."""

    allowed_decisions: list[DecisionType]
    description: NotRequired[str | Callable[[ToolCall, Any, Any], str]]
    args_schema: NotRequired[dict[str, Any]]
    when: NotRequired[Callable[[ToolCallRequest], bool]]


class _State(AgentState):
    hitl_edited_tool_calls: NotRequired[Annotated[dict[str, Action], PrivateStateAttr]]


class HumanInTheLoopMiddleware(AgentMiddleware):
    """It pauses once for all of a reply's calls or, with `interrupt_mode="per_call"`, once for each.

    An answer that does not fit is refused, and the question stays open.
    """

    state_schema = _State

    def __init__(
        self,
        interrupt_on: Mapping[str, bool | InterruptOnConfig],
        *,
        description_prefix: str = "Tool execution requires approval",
        edit_notice: str | None = _EDIT_NOTICE,
        interrupt_mode: Literal["batched", "per_call"] = "batched",
    ) -> None:
        if interrupt_mode not in ("batched", "per_call"):
            raise ConfigError(f"interrupt_mode must be 'batched' or 'per_call', not {interrupt_mode!r}.")
        self.interrupt_on = {name: _rule(name, on) for name, on in interrupt_on.items() if on is not False}
        self.description_prefix, self.edit_notice = description_prefix, edit_notice
        self.interrupt_mode = interrupt_mode

    def after_model(self, state: Any, runtime: Any) -> Any:
        exchange = last_exchange(state)
        waiting = exchange.unanswered if self.interrupt_mode == "batched" else []
        calls = [call for call in waiting if self._asks_about(_request(call, state, runtime))]
        if not calls:
            return {_EDITS: {}} if waiting and state.get(_EDITS) else None
        question = HITLRequest(
            action_requests=[self._action(call, state, runtime) for call in calls],
            review_configs=[
                {"action_name": call["name"], "allowed_decisions": self._allowed(call)} for call in calls
            ],
        )
        check = AfterValidator(lambda given: self._checked(calls, given["decisions"]))
        decided = [*zip(calls, interrupt(question, Annotated[HITLResponse, check]), strict=True)]
        results = [_result(call, each) for call, each in decided if each["type"] in ("reject", "respond")]
        edits = {call["id"]: each["edited_action"] for call, each in decided if each["type"] == "edit"}
        return {"messages": [exchange.reply, *results], _EDITS: edits}

    aafter_model = async_form("after_model")

    def _around_tool(self, request: ToolCallRequest, handler: Handler) -> Flow[Any]:
        call = request.tool_call
        edit = request.state.get(_EDITS, {}).get(call["id"])
        if self.interrupt_mode == "per_call" and self._asks_about(request):
            action = self._action(call, request.state, get_runtime())
            check = AfterValidator(lambda given: self._checked([call], [given])[0])
            question = {"type": "tool_approval", "tool_call_id": call["id"], **action}
            decision = interrupt(question, Annotated[_Tagged, check])
            if decision["type"] in ("reject", "respond"):
                return _result(call, decision)
            edit = decision.get("edited_action")
        if edit is None:
            return (yield handler(request))
        # An unknown name gives None, and the model is then told which tools there are.
        named = next((tool for tool in request.runtime.tools if tool.name == edit["name"]), None)
        tool = request.tool if edit["name"] == call["name"] else named
        result = yield handler(request.override(tool_call={**call, **edit}, tool=tool))
        return self._with_notice(result, call, edit) if self.edit_notice else result

    wrap_tool_call, awrap_tool_call = wrap_forms(_around_tool)

    def _asks_about(self, request: ToolCallRequest) -> bool:
        rule = self.interrupt_on.get(request.tool_call["name"])
        return rule is not None and ("when" not in rule or rule["when"](request))

    def _allowed(self, call: ToolCall) -> list[DecisionType]:
        return self.interrupt_on[call["name"]]["allowed_decisions"]

    def _action(self, call: ToolCall, state: Any, runtime: Any) -> ActionRequest:
        name, args = call["name"], call["args"]
        text = self.interrupt_on[name].get("description")
        if text is None:
            text = f"{self.description_prefix}\n\nTool: {name}\nArgs: {args}"
        return {
            "name": name,
            "args": args,
            "description": text(call, state, runtime) if callable(text) else text,
        }

    def _checked(self, calls: Sequence[ToolCall], decisions: list[Any]) -> list[Any]:
        if len(decisions) != len(calls):
            raise ValueError(
                f"it needs one decision for each of {len(calls)} calls, and has {len(decisions)}"
            )
        for call, decision in zip(calls, decisions, strict=True):
            if decision["type"] not in self._allowed(call):
                raise ValueError(f"{call['name']} takes {self._allowed(call)}, and not {decision['type']!r}")
        return decisions

    def _with_notice(self, result: Any, call: ToolCall, edit: Action) -> Any:
        """The transcript keeps the model's own call, so its result must say what ran."""
        if isinstance(result, list):
            return [self._with_notice(part, call, edit) for part in result]
        if isinstance(result, graph.Command) and isinstance(update := result.update, dict):
            changed = {
                key: self._with_notice(update[key], call, edit) for key in update.keys() & {"messages"}
            }
            return replace(result, update=update | changed)
        if not isinstance(result, ToolMessage) or result.tool_call_id != call["id"]:
            return result
        notice = f"{self.edit_notice} What ran: {edit['name']} with {json.dumps(edit['args'], default=str)}."
        content = result.content
        noted = (
            f"{notice}\n\n{content}"
            if isinstance(content, str)
            else [{"type": "text", "text": notice}, *content]
        )
        return result.model_copy(update={"content": noted})


def _rule(tool: str, given: Any) -> InterruptOnConfig:
    kinds = get_args(DecisionType)
    if given is True:
        return {"allowed_decisions": [*kinds]}
    allowed = given.get("allowed_decisions") if isinstance(given, Mapping) else None
    if not allowed:
        raise ConfigError(f"interrupt_on[{tool!r}] must be True, False or {{'allowed_decisions': [...]}}.")
    for kind in allowed:
        if kind not in kinds:
            raise ConfigError(f"interrupt_on[{tool!r}] allows {kind!r}. {did_you_mean(kind, kinds)}")
    return {key: value for key, value in given.items() if value is not None}  # type: ignore[return-value]


def _request(call: ToolCall, state: Any, runtime: Any) -> ToolCallRequest:
    config: Any = get_config()
    offered = ToolRuntime(state, runtime.context, config, runtime.stream_writer, call["id"], runtime.store)
    return ToolCallRequest(call, None, state, offered)


def _result(call: ToolCall, decision: Any) -> ToolMessage:
    if decision["type"] == "respond":
        result = answer(call, decision["message"], "success")
    else:
        reason = decision.get("message")
        unexplained = (
            f"id {call['id']}. The tool was not executed. Do not retry this tool call unless the user "
            "explicitly requests it."
        )
        detail = f"reason: {reason}" if reason else unexplained
        result = answer(call, f"User rejected the tool call for `{call['name']}` with {detail}")
    return add_notification_metadata(
        result, source="hitl_interrupt_decision", data={"decision": decision["type"]}
    )
