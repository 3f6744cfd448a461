"""Making the LangChain models that nodes call part of the run: their tokens, usage, budgets and spans.

Such a model is the user's own object, and is called by the user's code. All that can be seen of it is what it
tells LangChain's callback handlers. So LangChain is asked, by its hook for that, to add two handlers to every
call that is made while a task runs: one passes tokens on, and one reports the call to the run.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from treadle.errors import ConfigError
from treadle.flows import Cancelled
from treadle.flows.pool import workers
from treadle.graph import Task, current_task
from treadle.langchain.messages import as_own_reply, reasoning_in
from treadle.langchain.replaying import note_whether_cache_is_asked, offer_answer, withdraw_answer
from treadle.langchain.requests import as_own_request
from treadle.models import ReportedCall, StreamRestartEvent, TokenEvent

T = TypeVar("T")

TAG_NOSTREAM = "nostream"
"""The tag that keeps a model's tokens out of the `messages` stream."""
TAG_HIDDEN = "langsmith:hidden"
"""LangChain's tag for a run that traces should not show."""
COUNTED = "treadle_counted"
"""A key in the metadata of a call that Treadle makes itself, and so counts and streams already."""

_SILENT = frozenset({TAG_NOSTREAM, "langsmith:nostream"})


class _ModelHandler(BaseCallbackHandler):
    run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True


def _task_of(metadata: Mapping[str, Any] | None) -> Task | None:
    """LangChain copies a config's `checkpoint_ns`, which carries the task, to the metadata."""
    return None if metadata and COUNTED in metadata else current_task({"configurable": metadata})


class _Stream(NamedTuple):
    task: Task
    metadata: dict[str, Any]
    sent: set[str | None]


class TokenRelay(_ModelHandler):
    def __init__(self) -> None:
        self.streams: dict[UUID, _Stream] = {}

    # A model streams, even under `invoke`, if one of its handlers has these two methods.
    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **about: Any) -> None:
        task, tags = _task_of(about.get("metadata")), about.get("tags") or ()
        if task is None or not _SILENT.isdisjoint(tags):
            return
        metadata = {
            key: value for key, value in about["metadata"].items() if not key.startswith("langgraph_")
        }
        if "checkpoint_ns" in metadata:
            metadata["checkpoint_ns"] = str.__str__(metadata["checkpoint_ns"])
        if shown := [tag for tag in tags if not tag.startswith("seq:step:")]:
            metadata["tags"] = shown
        self.streams[run_id] = _Stream(task, metadata, set())

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **about: Any) -> None:
        if (stream := self.streams.get(run_id)) and hasattr(chunk, "message"):
            _send(stream, chunk.message)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **about: Any) -> None:
        stream, reply = self.streams.pop(run_id, None), _reply_in(response)
        if stream and reply is not None and not stream.sent:
            _send(stream, reply)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **about: Any) -> None:
        if stream := self.streams.pop(run_id, None):
            for message_id in stream.sent:  # A retry or a fallback may follow.
                stream.task.emit(StreamRestartEvent, message_id=message_id)


def _send(stream: _Stream, message: BaseMessage) -> None:
    task = stream.task
    stream.sent.add(message.id)
    task.emit_message(message, stream.metadata)
    if not isinstance(message.content, str) and (reasoning := reasoning_in(message)):
        task.emit(TokenEvent, text=reasoning, message_id=message.id, reasoning=True)
    if text := str(message.text):
        task.emit(TokenEvent, text=text, message_id=message.id)


class _Report(NamedTuple):
    task: Task
    model: str
    call: ReportedCall


_reports: dict[UUID, _Report] = {}


class _CacheCheck(_ModelHandler):
    """It runs before a reporter that middleware may answer, and on the caller's own stack."""

    def on_chat_model_start(self, serialized: Any, messages: Any, **about: Any) -> None:
        note_whether_cache_is_asked()


class Reporter(_ModelHandler):
    raise_error = True  # A spent budget refuses the call.

    def __init__(self, run_inline: bool) -> None:
        self.run_inline = run_inline

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **about: Any
    ) -> None:
        metadata = about.get("metadata") or {}
        if (task := _task_of(metadata)) is None:
            return
        forget_calls(lambda each: each.ended)
        name = f"{metadata.get('ls_provider', 'langchain')}:{metadata.get('ls_model_name', 'model')}"
        call = ReportedCall(task, name, partial(as_own_request, messages[0], about.get("invocation_params")))
        if call.answer is not None:
            offer_answer(run_id, task, messages[0], call.answer)
        else:
            _reports[run_id] = _Report(task, name, call)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **about: Any) -> None:
        _refuse_if_unanswered(run_id)
        if (reply := _reply_in(response)) is not None and (report := _reports.pop(run_id, None)):
            report.call.end(as_own_reply(reply, report.model))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **about: Any) -> None:
        _refuse_if_unanswered(run_id)
        if report := _reports.pop(run_id, None):
            report.call.fail(error if isinstance(error, Exception) else Cancelled())


def _refuse_if_unanswered(run_id: UUID) -> None:
    if withdraw_answer(run_id) is not None:
        raise ConfigError("A LangChain model did not ask its cache, so the recording could not answer it.")


def _reply_in(response: LLMResult) -> BaseMessage | None:
    first = next((each for generations in response.generations for each in generations), None)
    return getattr(first, "message", None)


_RELAY, _CACHE_CHECK = TokenRelay(), _CacheCheck()
_INLINE_REPORTER, _BLOCKING_REPORTER = Reporter(run_inline=True), Reporter(run_inline=False)


def forget_calls(is_over: Callable[[Task], bool]) -> None:
    """Drop the calls of tasks that are over. LangChain tells no handler when an async call is cancelled."""
    for run_id, stream in _RELAY.streams.copy().items():
        if is_over(stream.task):
            _RELAY.streams.pop(run_id, None)
    for run_id, report in _reports.copy().items():
        if is_over(report.task):
            with suppress(KeyError):
                workers.submit(partial(_reports.pop(run_id).call.fail, Cancelled()))


def _relay_for(task: Task) -> TokenRelay | None:
    return _RELAY if task.wants_tokens else None


def _reporter_for(task: Task) -> Reporter:
    """One that waits for middleware must not do so on the event loop."""
    return _BLOCKING_REPORTER if ReportedCall.blocks(task) else _INLINE_REPORTER


def _check_for(task: Task) -> _CacheCheck | None:
    return _CACHE_CHECK if ReportedCall.blocks(task) else None


def handlers_for(task: Task) -> list[BaseCallbackHandler]:
    """They also go into a node's config, which is how they reach a thread that the node starts."""
    return [each for each in (_check_for(task), _reporter_for(task), _relay_for(task)) if each is not None]


def is_own_handler(handler: BaseCallbackHandler) -> bool:
    return isinstance(handler, _ModelHandler)


class _OfRunningTask(NamedTuple):
    """It stands where LangChain's hook expects a context variable that holds a handler."""

    handler_for: Callable[[Task], BaseCallbackHandler | None]

    def get(self) -> BaseCallbackHandler | None:
        task = current_task()
        return None if task is None else self.handler_for(task)


def watch_model_calls() -> None:
    register_configure_hook(cast(Any, _OfRunningTask(_check_for)), False, _CacheCheck)
    register_configure_hook(cast(Any, _OfRunningTask(_reporter_for)), False, Reporter)
    register_configure_hook(cast(Any, _OfRunningTask(_relay_for)), False, TokenRelay)
