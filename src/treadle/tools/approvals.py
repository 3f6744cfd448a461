"""Asking a person before a tool runs, and reading the answer."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

from treadle.errors import ConfigError, GraphDefinitionError, did_you_mean
from treadle.flows import Await, Call, Flow, is_async
from treadle.graph import Interrupt, Task, interrupt
from treadle.messages import ToolCall
from treadle.signatures import signature
from treadle.tools.executable import Executable

_FORMS = (
    "answer True, False, {'type': 'approve'}, {'type': 'reject', 'reason': ...} "
    "or {'type': 'edit', 'args': {...}}"
)


class Rejection(NamedTuple):
    reason: str = ""
    doubt: str = ""
    """Why the person was asked a second time, if they were."""

    @property
    def text(self) -> str:
        verdict = "The user rejected this call, so it did not run."
        if self.doubt:
            verdict = f"{self.doubt} The user chose not to run it again."
        return verdict + (self.reason and f" Reason: {self.reason}")


def is_asked(call: ToolCall, questions: Iterable[Interrupt]) -> bool:
    """Whether one of these questions is about approving this tool with these arguments."""
    return any(
        isinstance(value := question.value, dict)
        and (value.get("type"), value.get("tool"), value.get("args")) == ("approval", call.name, call.args)
        for question in questions
    )


def must_ask(tool: Executable, call: ToolCall, kwargs: dict[str, Any], task: Task | None) -> Flow[bool]:
    # Once a question is out, its answer counts, even if the rule that asked it has changed since.
    if task is not None and (questions := task.progress.questions) and is_asked(call, questions):
        return True
    rule = tool.needs_approval
    if not callable(rule):
        return bool(rule)
    return bool((yield (Await if is_async(rule) else Call)(_applied(rule, kwargs))))


def check_rule(rule: object, name: str, arguments: Collection[str] | None) -> None:
    """Refuse a rule that could never be called, which would otherwise fail only in the model's sight."""
    if not callable(rule):
        if not isinstance(rule, bool | None):
            raise ConfigError(f"needs_approval is True, False or a function, not {rule!r:.60}.")
        return
    needed = [
        each.name
        for each in signature(rule).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if arguments is not None and len(needed) > 1:
        for unknown in (each for each in needed if each not in arguments):
            raise ConfigError(
                f"The approval rule of {name!r} takes {unknown!r}, which is none of that tool's arguments. "
                f"Name only those, or take them all as one dict. {did_you_mean(unknown, arguments)}"
            )


def _applied(rule: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """A rule names the arguments that it wants, or takes them all as one dict."""
    parameters = signature(rule).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return partial(rule, **kwargs)
    if all(name in kwargs for name, each in parameters.items() if each.default is each.empty):
        return partial(rule, **{name: kwargs[name] for name in parameters if name in kwargs})
    return partial(rule, dict(kwargs))


def asking_task(tool: Executable, task: Task | None) -> Task:
    """The task that can ask for approval. Where there is none, the tool must not run."""
    if task is None or task.ended:
        raise GraphDefinitionError(
            f"The tool {tool.name!r} needs approval, and no run is here to ask. On a thread that a node or "
            "a tool has started, pass on its config: tool.invoke(args, config). To run it unasked, call it "
            "as a function."
        )
    if not task.can_pause:
        raise GraphDefinitionError(
            f"The tool {tool.name!r} needs approval, but there is no checkpointer to keep the thread while "
            "it waits. Give the outermost graph one, such as InMemorySaver(), and use a thread_id."
        )
    return task


def ask(
    tool: Executable, call: ToolCall, task: Task, key: str | None, doubt: str, shown: Mapping[str, Any]
) -> ToolCall | Rejection:
    """Pause until there is an answer. Gives the call to run, which may have been edited."""
    from pydantic import AfterValidator, WithJsonSchema

    question = {
        **shown,
        "type": "approval",
        "tool": call.name,
        "args": call.parsed(),
        "call_id": call.id,
        "agent": task.graph_call.agent,
        **({"reason": f"{doubt} Approve it to run it again."} if doubt else {}),
    }
    answers: Any = Annotated[
        Any, AfterValidator(lambda answer: _read(tool, call, answer)), WithJsonSchema(_SCHEMA)
    ]
    decision: ToolCall | Rejection = interrupt(question, response_schema=answers, key=key)
    return decision._replace(doubt=doubt) if isinstance(decision, Rejection) else decision


_SCHEMA: dict[str, Any] = {
    "anyOf": [
        {"type": "boolean"},
        {"enum": ["approve", "reject"]},
        {
            "type": "object",
            "properties": {
                "type": {"enum": ["approve", "reject", "edit"]},
                "reason": {"type": "string"},
                "args": {"type": "object"},
            },
        },
    ]
}


def _unwrapped(answer: Any, call: ToolCall) -> Any:
    """An answer as LangChain's approval middleware spells it, in Treadle's words."""
    match answer:
        case {"decisions": [{**only}], **rest} if not rest:
            return _unwrapped(only, call)
        case {"message": reason, **rest} if "reason" not in rest:
            return {**rest, "reason": reason}
        case {"edited_action": {"name": call.name, "args": args}, **rest} if "args" not in rest:
            return {**rest, "args": args}
    return answer


def _read(tool: Executable, call: ToolCall, answer: Any) -> ToolCall | Rejection:
    """Anything doubtful is refused, so that no slip is taken for a yes."""
    answer = _unwrapped(answer, call)
    if not isinstance(answer, Mapping):
        answer = {"approved" if isinstance(answer, bool) else "type": answer}
    rest = {key: value for key, value in answer.items() if value is not None}
    verdicts = [rest.pop(key) for key in ("type", "action", "decision") if key in rest]
    if isinstance(rest.get("approved"), bool):
        verdicts.append(("edit" if "args" in rest else "approve") if rest.pop("approved") else "reject")
    match verdicts:
        case ["approve"] if rest.keys() <= {"reason"}:
            return call
        case ["reject"] if rest.keys() <= {"reason"} and isinstance(rest.get("reason", ""), str):
            return Rejection(rest.get("reason", ""))
        case ["edit"] if rest.keys() <= {"args", "reason"} and isinstance(rest.get("args"), Mapping):
            edited = ToolCall(call.name, dict(rest["args"]), call.id)
            try:
                tool.parse(edited)
            except ValueError as error:
                raise ValueError(f"the edited arguments do not fit {tool.name!r}: {error}") from None
            return edited
    raise ValueError(_FORMS)
