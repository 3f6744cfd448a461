"""A request cut to a number of tokens."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from treadle.errors import ConfigError
from treadle.flows import Flow
from treadle.graph.steering import STEER_ID
from treadle.messages import AnyMessage, TextPart, ToolMessage
from treadle.models.content import parts_of
from treadle.models.request import ModelRequest
from treadle.models.tokens import PER_MESSAGE, TokenCounter, counter_for

BLOCKS = 3
"""The start of the window moves by a third of its size at a time, so prompt caches hit in between."""


class Window(NamedTuple):
    request: ModelRequest
    dropped: tuple[AnyMessage, ...]
    """The history before the cut, in order. If the user's last message is among it, it is still sent."""


def fit_window(request: ModelRequest, max_tokens: int) -> Flow[Window]:
    """Cut a request, as `ChatModel.request` makes it, to `max_tokens`."""
    if max_tokens < 1:
        raise ConfigError(f"max_context_tokens must be at least 1, not {max_tokens}.")
    return cut_to(request, max_tokens, (yield from counter_for(request, max_tokens)))


def less_reserved(max_tokens: int, reserved: int) -> int:
    """What is left of a window when some is set aside. The conversation keeps at least half."""
    return max_tokens - min(reserved, max_tokens // 2)


def cut_to(request: ModelRequest, max_tokens: int, counter: TokenCounter) -> Window:
    """Keep the system prompt, the user's last message and the last exchange, even if they do not fit."""
    system = tuple(takewhile(lambda message: message.type == "system", request.messages))
    original = request.messages[len(system) :]
    room = max_tokens - counter.schemas(request) - sum(map(counter.message, system))
    sizes = list(map(counter.message, original))
    if sum(sizes) <= room or not original:
        return Window(request, ())

    history = list(original)
    starts = [index for index, message in enumerate(history) if message.type != "tool"]
    for start, end in zip(starts, [*starts[1:], len(history)], strict=True):
        if end > start + 1:
            _shorten_results(history, sizes, range(start + 1, end), room // 2, counter)

    totals = [0, *accumulate(sizes)]
    questions, wishes = _questions(history, sizes, room // 2)
    for cut in _cuts(totals, starts, questions, room):
        pinned = [index for index in wishes if index < cut]
        excess = totals[-1] - totals[cut] + sum(sizes[index] for index in pinned) - room
        if excess <= 0:
            break
    else:
        results = range(starts[-1] + 1, len(history))
        _shorten_results(history, sizes, results, sum(sizes[results.start :]) - excess, counter)
    kept = (*system, *(history[index] for index in pinned), *history[cut:])
    return Window(request.replace(messages=kept), original[:cut])


def _questions(history: Sequence[AnyMessage], sizes: Sequence[int], room: int) -> tuple[list[int], list[int]]:
    """Where each turn starts, and the user's messages that are always sent.

    A message that steers a turn means little without the one that began it. So all those of the last turn
    are sent, or as many as `room` holds: the last, then the first, then the newest of the rest.
    """
    questions: list[int] = []
    steers: list[int] = []
    for index, message in enumerate(history):
        if message.type != "human":
            continue
        if questions and history[index - 1].type != "ai" and (message.id or "").startswith(STEER_ID):
            steers.append(index)
        else:
            questions.append(index)
            steers.clear()
    wanted = [*steers[-1:], *questions[-1:], *reversed(steers[:-1])]
    totals = accumulate(sizes[index] for index in wanted)
    fitting = (index for index, total in zip(wanted, totals, strict=True) if total <= room)
    return questions, sorted({*wanted[:1], *fitting})


def _cuts(totals: Sequence[int], starts: Sequence[int], questions: Sequence[int], room: int) -> Iterator[int]:
    """Where the window may start, earliest first. Blocks count from the start, so they never shift."""
    block = max(room // BLOCKS, 1)
    if totals[-1] <= room:
        yield 0
    for blocks in range(-((room - totals[-1]) // block), totals[-1] // block + 1):
        index = bisect_left(totals, blocks * block)
        boundaries = questions if questions and questions[-1] >= index else starts
        yield boundaries[min(bisect_left(boundaries, index), len(boundaries) - 1)]
    yield starts[-1]


def _shorten_results(
    history: list[AnyMessage], sizes: list[int], results: range, budget: int, counter: TokenCounter
) -> None:
    """Share a budget among the results of one reply's calls. Small ones leave more for the large."""
    for done, index in enumerate(sorted(results, key=sizes.__getitem__)):
        share, result = budget // (len(results) - done), history[index]
        if sizes[index] > share and isinstance(result, ToolMessage):
            shorter = _shortened(result, share - PER_MESSAGE, counter)
            if (size := counter.message(shorter)) < sizes[index]:
                history[index], sizes[index] = shorter, size
        budget -= sizes[index]


def _shortened(result: ToolMessage, tokens: int, counter: TokenCounter) -> ToolMessage:
    parts = parts_of(result)
    text = "".join(part.text if isinstance(part, TextPart) else f"[{part.type} left out]" for part in parts)
    keep, shorter = len(text), text
    while keep and (size := counter.text(shorter)) > tokens:
        keep = max(0, min(keep * tokens // max(size, 1), keep * 19 // 20))
        tail = keep // 4
        marker = f"\n[... truncated: {len(text) - keep} characters left out to fit the context ...]\n"
        shorter = text[: keep - tail] + marker + text[len(text) - tail :]
    return result.replace(content=shorter)
