"""Answering a LangChain model's call from a recording.

A callback handler cannot take a call's place, but LangChain's cache can, and a model asks it just after it
has told its handlers. So a cache is put before the program's own for as long as an answer waits in it.
"""

from threading import Lock
from typing import Any

from langchain_core.caches import RETURN_VAL_TYPE, BaseCache
from langchain_core.globals import get_llm_cache, set_llm_cache
from langchain_core.load import dumps
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration

from treadle.graph import Task, current_task
from treadle.langchain.messages import as_langchain_message
from treadle.messages import AIMessage

_lock = Lock()


class _Answers(BaseCache):
    def __init__(self, behind: BaseCache | None) -> None:
        self.waiting: list[tuple[Task, str, AIMessage]] = []
        self._behind = behind

    def lookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        running = current_task()
        with _lock:
            own = [each for each in self.waiting if running in (each[0], None)]
            # A model may have reworded the messages for its handlers, so the task alone can also decide.
            found = next((each for each in own if each[1] == prompt), own[0] if own and running else None)
            self.waiting = [each for each in self.waiting if each is not found and not each[0].ended]
            if not self.waiting and get_llm_cache() is self:
                set_llm_cache(self._behind)
        if found is not None:
            return [ChatGeneration(message=as_langchain_message(found[2]))]
        return self._behind.lookup(prompt, llm_string) if self._behind else None

    def update(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if self._behind:
            self._behind.update(prompt, llm_string, return_val)

    def clear(self, **options: Any) -> None:
        if self._behind:
            self._behind.clear(**options)


def answer_next_call(task: Task, messages: list[BaseMessage], reply: AIMessage) -> None:
    prompt = dumps([message.model_copy(update={"id": None}) for message in messages])
    with _lock:
        if not isinstance(cache := get_llm_cache(), _Answers):
            set_llm_cache(cache := _Answers(cache))
        cache.waiting.append((task, prompt, reply))
