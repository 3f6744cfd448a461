import subprocess
import sys

import pytest

from treadle import AIMessage, ModelError, Usage, to_message
from treadle.testing import ScriptedModel


def test_replies_come_in_order_and_requests_are_kept(ask):
    model = ScriptedModel(["one two", lambda request: request[-1].text.upper(), KeyError("planned")])
    assert ask(model.bind_tools([{"name": "f"}]), "a").text == "one two"
    assert ask(model, "b").text == "B"
    with pytest.raises(KeyError, match="planned"):
        ask(model, "c")
    with pytest.raises(ModelError, match="no reply left for request 4"):
        ask(model, "d")
    assert [request.messages[0].text for request in model.requests] == list("abcd")
    assert model.requests[0].tools[0].name == "f"


def test_chunks_add_up_to_the_reply():
    reply = AIMessage(" Two\nwords ", id="m", tool_calls=[{"name": "f"}], usage=Usage(1, 2), reasoning="So.")
    first, *rest = ScriptedModel([reply]).stream("Hi")
    assert [chunk.text for chunk in rest] == [" Two\n", "words ", ""]
    assert to_message(sum(rest, first)) == reply


def test_parallel_calls_each_get_one_reply_and_a_new_id():
    replies = ScriptedModel(AIMessage(str(number)) for number in range(50)).batch(["Hi"] * 50)
    assert sorted(int(reply.text) for reply in replies) == list(range(50))
    assert len({reply.id for reply in replies}) == 50


def test_making_a_model_loads_no_heavy_package():
    code = (
        "import sys, treadle.testing; from treadle.models import init_chat_model\n"
        "for api in ('openai', 'openai-chat', 'anthropic', 'local'): init_chat_model(api + ':m')\n"
        "print(sys.modules.keys() & {'openai', 'anthropic', 'pydantic', 'tiktoken', 'tenacity', 'asyncio'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
