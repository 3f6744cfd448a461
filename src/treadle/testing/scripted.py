"""A model that says what it is told to."""

import re
from collections.abc import Callable, Iterable
from itertools import repeat
from threading import Lock
from typing import Any, TypeAlias

from treadle.errors import ConfigError, ModelError
from treadle.flows import Flow, Sleep
from treadle.messages import AIMessage, to_message
from treadle.messages.parts import new_id
from treadle.models import ChatModel, ModelRequest
from treadle.models.events import TokenSink

Reply: TypeAlias = str | AIMessage | dict[str, Any] | BaseException | type[BaseException]
Responder: TypeAlias = Callable[[ModelRequest], Reply]

_words = re.compile(r"\s*\S+\s*|\s+").findall


class ScriptedModel(ChatModel):
    """Gives its replies in order, each after `delay` seconds, and keeps what it was asked in `requests`.

    A reply is text, an `AIMessage` or its dict, an exception to raise, or a function that gives one.
    A function in place of the list answers every request.
    """

    def __init__(
        self, replies: Iterable[Reply | Responder] | Responder, *, delay: float = 0, name: str = "scripted"
    ) -> None:
        if isinstance(replies, str | AIMessage):
            replies = [replies]
        self.name = name
        self.requests: list[ModelRequest] = []
        self._replies = repeat(replies) if callable(replies) else iter(replies)
        self._delay = delay
        self._lock = Lock()

    def reply(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        with self._lock:
            self.requests.append(request)
            number, entry = len(self.requests), next(self._replies, None)
        if entry is None:
            raise ModelError(
                f"The ScriptedModel has no reply left for request {number}. Add one to its list."
            )
        if self._delay:
            yield Sleep(self._delay)
        given = entry(request) if callable(entry) and not isinstance(entry, type) else entry
        reply = given if isinstance(given, AIMessage) else _as_message(given)
        if tokens is not None:
            tokens.message_id = reply.id or tokens.message_id
            for word in _words(reply.reasoning):
                tokens.put(word, reasoning=True)
            for word in _words(reply.text):
                tokens.put(word)
        return reply


def _as_message(reply: Any) -> AIMessage:
    if isinstance(reply, BaseException | type):
        raise reply
    if isinstance(reply, dict):
        reply = to_message({"role": "assistant", **reply})
    if not isinstance(reply, str | AIMessage):
        raise ConfigError(f"A scripted reply is text or an AIMessage, not {reply!r:.100}.")
    return AIMessage(reply, id=new_id()) if isinstance(reply, str) else reply
