"""Real providers' replies, from the folder that TREADLE_RECORDINGS names."""

import json
import os
from pathlib import Path

import pytest

from tests.support.fake_provider import Raw
from tests.support.provider_rules import objects_in
from treadle import ModelError, init_chat_model, message_to_dict, to_message

FOLDER = os.environ.get("TREADLE_RECORDINGS")
FILES = sorted(Path(FOLDER).glob("*.json")) if FOLDER else [None]

pytestmark = pytest.mark.skipif(not FOLDER, reason="TREADLE_RECORDINGS names no folder of recordings")


def expected_text(api, body):
    if isinstance(body, dict):
        if api == "openai-chat":
            thought, tag, answer = (body["choices"][0]["message"].get("content") or "").partition("</think>")
            return answer.lstrip() if tag else thought
        parts = objects_in(body["output"]) if api == "openai" else body["content"]
        return "".join(part["text"] for part in parts if part.get("type") in ("text", "output_text"))
    if api == "openai":
        return "".join(event["delta"] for event in body if event["type"] == "response.output_text.delta")
    deltas = [each["delta"] for each in objects_in(body) if "delta" in each]
    return "".join(delta.get("text") or delta.get("content") or "" for delta in deltas)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file and file.stem)
def test_recording(fake, file):
    for exchange in json.loads(file.read_text(encoding="utf-8")):
        api, body = exchange["api"], exchange["response"]
        model = init_chat_model(f"{api}:recorded", max_retries=0)
        fake.script(Raw(body, exchange["status"]))
        if streamed := isinstance(body, str):
            body = [json.loads(line[5:]) for line in body.splitlines() if line.startswith("data: {")]

        def ask(model=model, streamed=streamed):
            first, *rest = model.stream("Hi") if streamed else [model.invoke("Hi")]
            return to_message(sum(rest, first))

        if failure := (body[-1] if streamed else body).get("error"):
            with pytest.raises(ModelError) as caught:
                ask()
            assert failure["message"][:40] in str(caught.value)
            continue

        reply = ask()
        assert reply.text == expected_text(api, body)
        assert reply.stop_reason == ("tool_calls" if reply.tool_calls else "stop")
        assert to_message(message_to_dict(reply)) == reply
        found = list(objects_in(body))
        calls = [o for o in found if o.get("type") in ("tool_use", "function_call") or "function" in o]
        assert {call.id for call in reply.tool_calls} == {o.get("call_id") or o["id"] for o in calls}
        assert not any(call.error for call in reply.tool_calls)
        if any(o.get("usage") for o in found):
            assert reply.usage.input_tokens > 0 and reply.usage.output_tokens > 0

        # The fake provider cannot verify real signatures, so look at the first request that carries them.
        sent = len(fake.requests)
        model.invoke(["Hi", reply, "More"])
        finished = (
            [e for e in body if api != "openai" or e["type"].endswith("item.done")] if streamed else body
        )
        for each in objects_in(finished):
            for key in ("signature", "encrypted_content", "phase"):
                if each.get(key):
                    assert each[key] in json.dumps(fake.requests[sent].body)
