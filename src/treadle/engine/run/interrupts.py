"""Asking a question from inside a node, and matching answers to open questions."""

import re
from typing import Any, TypeVar, overload

from treadle.engine.interface.control import ABSENT, Command, Interrupt, Pause
from treadle.engine.interface.current import require_task, running_task
from treadle.engine.program.state import isolated, owned
from treadle.engine.program.state.validation import is_same
from treadle.engine.run.attempt import Attempt
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.errors import AnswerError, GraphDefinitionError

T = TypeVar("T")

_ID = "[0-9a-f]{32}"


@overload
def interrupt(value: Any, response_schema: type[T], *, key: str | None = None) -> T: ...
@overload
def interrupt(value: Any = None, response_schema: Any = None, *, key: str | None = None) -> Any: ...
def interrupt(value: Any = None, response_schema: Any = None, *, key: str | None = None) -> Any:
    """Pause the thread with a question. Once it is answered the node runs again, and this returns the answer.

    `response_schema` is a type that pydantic can check, or a JSON Schema. An answer that does not fit is
    refused, and the question stays open. Questions are told apart by their order, or else by their `key`.
    """
    task = require_task("interrupt()")
    assert isinstance(task, Attempt)
    run = task.frame.run
    if run.log is None:
        raise GraphDefinitionError(
            f"Node {task.node.name!r} called interrupt(), but no graph above it has a checkpointer to "
            "keep the paused thread. Use compile(checkpointer=InMemorySaver()) and give a thread_id."
        )
    question_id = _next_id(task, key)
    if task.job.doubts and any(
        q.id == question_id and not is_same(q.value, value) for q in task.job.questions
    ):
        run.answers.pop(question_id, None)
    if question_id in run.answers:
        try:
            return _checked(isolated(run.answers[question_id]), response_schema)
        except ValueError as error:
            del run.answers[question_id]
            refusal = AnswerError(
                f"The answer does not fit what node {task.node.name!r} asked for: {_summary(error)}. "
                "The question is still open; answer it again."
            )
            refusal.__cause__ = error
            run.refusals.append(refusal)
    raise Pause([Interrupt(owned(value), question_id, _json_schema(response_schema))])


class NodeInterrupt(Pause):
    """Raise it to pause with a message that takes no answer. Input None runs the node again."""

    def __init__(self, value: Any, id: str | None = None) -> None:
        task = running_task.get()
        id = id or (_next_id(task, "NodeInterrupt") if isinstance(task, Attempt) else "")
        super().__init__([Interrupt(owned(value), id)])


def _next_id(task: Attempt, key: str | None) -> str:
    from hashlib import blake2b

    counter = "" if key is None else f"={key}="
    place = f"{_place(task)}/{counter}{task.next_number(f'questions{counter}')}"
    # The salt stays outside the hash, so that a copy of the thread can work out its own ids.
    return blake2b(place.encode(errors="replace"), digest_size=8).hexdigest() + task.frame.salt[:16]


def _place(task: Attempt) -> str:
    """Names a task in the same way each time that it runs."""
    frame = task.frame
    if frame.log is not None or not isinstance(frame.caller, Attempt) or frame.place.caller is None:
        return f"{task.job.origin}/{task.job.index}/{task.key}"
    # A graph that stores nothing starts over at each resume, with new task ids.
    return "/".join(
        map(str, (_place(frame.caller), frame.place.caller.call, task.step - 1, task.job.index, task.key))
    )


def _checked(answer: Any, schema: Any) -> Any:
    if schema is None:
        return answer
    if not isinstance(schema, dict):
        return _adapter(schema).validate_python(answer)
    import jsonschema

    try:
        jsonschema.validate(answer, schema)
    except jsonschema.ValidationError as error:
        raise ValueError(error.message) from None
    return answer


def _json_schema(schema: Any) -> Any:
    return schema if schema is None or isinstance(schema, dict) else _adapter(schema).json_schema()


def _adapter(schema: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(schema)


def _summary(error: ValueError) -> str:
    if not hasattr(error, "errors"):
        return str(error)
    problems = [
        (*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")) for each in error.errors()
    ]
    return "; ".join(map(": ".join, problems))


def is_answer(given: Any) -> bool:
    return isinstance(given, Command) and given.resume is not ABSENT


def names_its_questions(resume: Any) -> bool:
    return (
        type(resume) is dict
        and bool(resume)
        and all(type(key) is str and re.fullmatch(_ID, key) for key in resume)
    )


def match_answers(resume: Any, checkpoint: Checkpoint, thread_id: str) -> dict[str, Any]:
    """The answers by question id, or an error if no open question waits for one of them."""
    waiting = [question.id for question in checkpoint.open_questions]
    if names_its_questions(resume):
        for question_id in resume:
            if question_id not in waiting:
                raise AnswerError(
                    f"Question {question_id} on thread {thread_id!r} was already answered, or was never "
                    f"asked. Open now: {', '.join(waiting) or 'none'}."
                )
        return dict(resume)
    if len(waiting) > 1:
        raise AnswerError(
            f"Thread {thread_id!r} waits on {len(waiting)} questions, so say which one is answered: "
            f"Command(resume={{id: answer}}). Their ids are {', '.join(waiting)}."
        )
    if waiting:
        return {waiting[0]: resume}
    if checkpoint.jobs:
        raise AnswerError(
            f"Thread {thread_id!r} is not paused on a question, or it was already answered. "
            f"Node {checkpoint.jobs[0].node!r} is next; continue with input None."
        )
    raise already_answered(thread_id)


def already_answered(thread_id: str) -> AnswerError:
    return AnswerError(
        f"Thread {thread_id!r} is not paused on this question: it was already answered, or was never asked. "
        "Send new input; or, to be asked again, replay its checkpoint with input None."
    )
