"""Answering a LangChain model's call from a recording.

A callback handler cannot take a call's place, but LangChain's cache can, and a model asks it just after it
has told its handlers. So a cache is put before the program's own for as long as an answer waits in it.
A call that will not ask that cache is refused before it is made, as a replay must never reach a provider.
"""

from contextvars import ContextVar
from inspect import currentframe
from threading import Lock
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.caches import RETURN_VAL_TYPE, BaseCache
from langchain_core.globals import get_llm_cache, set_llm_cache
from langchain_core.language_models import BaseChatModel
from langchain_core.load import dumps
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration

from treadle.errors import ConfigError
from treadle.graph import Task, current_task
from treadle.langchain.messages import as_langchain_message
from treadle.messages import AIMessage

_lock = Lock()
_will_ask_cache = ContextVar("treadle_will_ask_cache", default=False)


class _Answer(NamedTuple):
    task: Task
    prompt: str
    reply: AIMessage


_waiting: dict[UUID, _Answer] = {}
"""By the id of the call's run."""


class _Answers(BaseCache):
    def __init__(self, behind: BaseCache | None) -> None:
        self.behind = behind

    def lookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        running = current_task()
        own = {run_id: each for run_id, each in _waiting.copy().items() if running in (each.task, None)}
        exact = [run_id for run_id, each in own.items() if each.prompt == prompt]
        # A model may have reworded the messages for its handlers, so the task alone can also decide.
        for run_id in exact or (own if running else ()):
            if answer := withdraw_answer(run_id):
                return [ChatGeneration(message=as_langchain_message(answer))]
        return self.behind.lookup(prompt, llm_string) if self.behind else None

    def update(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if self.behind:
            self.behind.update(prompt, llm_string, return_val)

    def clear(self, **options: Any) -> None:
        if self.behind:
            self.behind.clear(**options)


def note_whether_cache_is_asked() -> None:
    """Call it from a handler that runs inline. Only the stack tells which model is calling, and how."""
    frame = currentframe()
    while frame is not None and frame.f_code.co_name not in ("generate", "agenerate", "stream", "astream"):
        frame = frame.f_back
    model = frame.f_locals.get("self") if frame and frame.f_code.co_name.endswith("generate") else None
    _will_ask_cache.set(isinstance(model, BaseChatModel) and model.cache in (None, True))


def offer_answer(run_id: UUID, task: Task, messages: list[BaseMessage], reply: AIMessage) -> None:
    if not _will_ask_cache.get():
        raise ConfigError(
            "A recording cannot answer this call of a LangChain model, so it was not made. Call the model "
            "with invoke, which still streams to the graph, and give it no cache= of its own."
        )
    prompt = dumps([message.model_copy(update={"id": None}) for message in messages])
    with _lock:
        _waiting[run_id] = _Answer(task, prompt, reply)
        if not isinstance(cache := get_llm_cache(), _Answers):
            set_llm_cache(_Answers(cache))


def withdraw_answer(run_id: UUID) -> AIMessage | None:
    """The answer for this call, if one still waits."""
    with _lock:
        answer = _waiting.pop(run_id, None)
        if answer and not _waiting and isinstance(cache := get_llm_cache(), _Answers):
            set_llm_cache(cache.behind)
    return answer.reply if answer else None
