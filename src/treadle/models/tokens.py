"""Token counts: from tiktoken where it loads in time, else from a cautious estimate."""

import json
import logging
from collections.abc import Callable
from threading import Lock, Thread
from time import monotonic
from typing import Any

from treadle.flows import Flow, Promise, Wait
from treadle.messages import AIMessage, BaseMessage, ImagePart, TextPart
from treadle.models.content import parts_of
from treadle.models.request import ModelRequest

ENCODING = "o200k_base"
LOAD_SECONDS = 3.0
PER_MESSAGE = 4
PER_IMAGE = 1_600
PER_FILE = 3_000
REMEMBERED = 200_000


class TokenCounter:
    """Counts each text once. It remembers hashes, so that it keeps no conversation alive."""

    def __init__(self, count: Callable[[str], int]) -> None:
        self.count = count
        self._known: dict[int, int] = {}

    def text(self, text: str) -> int:
        known = self._known.get(hash(text))
        if known is None:
            if len(self._known) >= REMEMBERED:
                self._known.clear()
            known = self._known[hash(text)] = self.count(text)
        return known

    def message(self, message: BaseMessage) -> int:
        total = PER_MESSAGE
        if isinstance(message.content, str):
            total += self.text(message.content)
        else:
            for part in parts_of(message):
                if isinstance(part, TextPart):
                    total += self.text(part.text)
                else:
                    total += PER_IMAGE if isinstance(part, ImagePart) else max(PER_FILE, len(part.url) // 50)
        if isinstance(message, AIMessage):
            for call in message.tool_calls:
                total += PER_MESSAGE + self.text(call.name) + self.text(call.arguments)
            if message.provider_data:
                total += max(
                    self.text(message.reasoning), message.usage.reasoning_tokens if message.usage else 0
                )
        return total

    def schemas(self, request: ModelRequest) -> int:
        schemas: list[Any] = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
        if request.response_format is not None:
            schemas.append(request.response_format.schema)
        return sum(2 * PER_MESSAGE + self.text(json.dumps(schema, default=dict)) for schema in schemas)


class _Loader:
    """tiktoken downloads its encoding at first use, with no timeout, so it gets a thread and a deadline."""

    def __init__(self) -> None:
        self._estimate = TokenCounter(lambda text: (len(text.encode(errors="replace")) + 2) // 3)
        self._loaded: Promise[TokenCounter | None] = Promise()
        self._deadline: float | None = None
        self._lock = Lock()
        self._said = False

    @property
    def started(self) -> bool:
        return self._deadline is not None

    def counter(self) -> Flow[TokenCounter]:
        with self._lock:
            if self._deadline is None:
                self._deadline = monotonic() + LOAD_SECONDS
                Thread(target=self._load, name="treadle-tiktoken", daemon=True).start()
        if not self._loaded.done and (left := self._deadline - monotonic()) > 0:
            yield Wait(self._loaded, left)
        if self._loaded.done and (exact := self._loaded.result()):
            return exact
        if not self._said:
            self._said = True
            logging.getLogger("treadle").warning(
                "tiktoken could not load its encoding, so token counts are a cautious estimate. "
                "To count offline, point TIKTOKEN_CACHE_DIR at a filled cache."
            )
        return self._estimate

    def _load(self) -> None:
        try:
            import tiktoken

            encoding = tiktoken.get_encoding(ENCODING)
        except Exception:
            self._loaded.settle(None)
        else:
            self._loaded.settle(TokenCounter(lambda text: len(encoding.encode_ordinary(text))))


_loader = _Loader()
_bytes = TokenCounter(lambda text: len(text.encode(errors="replace")))


def token_counter() -> Flow[TokenCounter]:
    return _loader.counter()


def counter_for(request: ModelRequest, max_tokens: int) -> Flow[TokenCounter]:
    """A token is at least a byte, so a request whose bytes fit is no reason to load an encoding."""
    if not _loader.started and _bytes.schemas(request) + sum(map(_bytes.message, request)) <= max_tokens:
        return _bytes
    return (yield from token_counter())
