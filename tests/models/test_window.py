import threading

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import (
    AIMessage,
    HumanMessage,
    ModelRequest,
    SystemMessage,
    ToolCall,
    ToolMessage,
    ToolSpec,
    flows,
)
from treadle.messages.repair import repair_history
from treadle.models import tokens
from treadle.models.tokens import TokenCounter
from treadle.models.window import cut_to, fit_window

SYSTEM = SystemMessage("Be brief.")
COUNTER = TokenCounter(lambda text: len(text) // 4)


def size(request):
    return COUNTER.schemas(request) + sum(map(COUNTER.message, request))


def exchange(*lengths):
    calls = [ToolCall("read") for _ in lengths]
    return [
        AIMessage(tool_calls=calls),
        *(ToolMessage("x" * n, c.id) for n, c in zip(lengths, calls, strict=True)),
    ]


_turns = st.lists(
    st.lists(st.lists(st.integers(0, 9000), min_size=1, max_size=3), max_size=5), min_size=1, max_size=6
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(turns=_turns, limit=st.integers(1, 4000))
def test_a_window_is_valid_and_fits(turns, limit):
    history = []
    for number, turn in enumerate(turns):
        history.append(question := HumanMessage(f"Question {number}"))
        history += [message for lengths in turn for message in exchange(*lengths)]
    request, dropped = cut_to(
        ModelRequest((SYSTEM, *history), (ToolSpec("read", "d" * 200),)), limit, COUNTER
    )
    assert request[0] is SYSTEM and request[1].type == "human" and question in request.messages
    assert repair_history(request.messages) == list(request)
    assert list(dropped) == history[: len(dropped)]
    assert len(dropped) + len(request) - 1 - (question in dropped) == len(history)
    assert limit < 250 or size(request) <= limit


def test_the_start_moves_in_blocks_and_each_text_is_counted_once():
    counted = []
    counter = TokenCounter(lambda text: counted.append(text) or 20)
    history, starts = [SYSTEM], set()
    for number in range(200):
        history += [HumanMessage(f"q{number}"), AIMessage(f"a{number}")]
        request, _ = cut_to(ModelRequest(tuple(history)), 2000, counter)
        starts.add(request[1].text)
        assert len(request) >= min(len(history), 50)
    assert len(starts) < 15 and len(counted) == len(history)


def test_only_the_oversized_result_is_shortened():
    history = (HumanMessage("Read"), *exchange(100_000, 40))
    request, dropped = cut_to(ModelRequest(history), 1000, COUNTER)
    assert "characters left out" in request[2].text and request[3] is history[3] and not dropped


def test_tiktoken_has_a_deadline_and_is_used_once_it_loads(monkeypatch, caplog):
    arrived = threading.Event()
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding(
        "bytes", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={"<|end|>": 256}
    )
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: arrived.wait(60) and encoding)
    monkeypatch.setattr(tokens, "LOAD_SECONDS", 0.01)
    monkeypatch.setattr(tokens, "_loader", loader := tokens._Loader())
    request = ModelRequest((HumanMessage("<|end|>" * 30), HumanMessage("Hi")))
    assert [flows.run(fit_window(request, 100)).dropped for _ in range(2)] == [(), ()]
    assert caplog.text.count("cautious estimate") == 1
    arrived.set()
    flows.scope.block_on(loader._loaded, 60)
    assert flows.run(fit_window(request, 100)).dropped == request.messages[:1]
    with pytest.raises(ValueError, match="at least 1"):
        fit_window(request, 0).send(None)


def test_a_request_whose_bytes_fit_loads_no_encoding(monkeypatch):
    monkeypatch.setattr(tokens, "_loader", loader := tokens._Loader())
    request = ModelRequest((HumanMessage("Hi"),))
    assert flows.run(fit_window(request, 100)) == (request, ()) and not loader.started
