import importlib.util

import pytest

from treadle import AIMessage, MissingExtraError, ModelError, ToolMessage, ToolSpec, Usage, init_chat_model
from treadle.models.providers import local
from treadle.models.providers.local_prompt import ReplyReader, native_chat, prompted_chat

SMALL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = (ToolSpec("add", "Add."),)
CALL = '{"name": "add", "arguments": {"a": 1}}'
HAS_TORCH = importlib.util.find_spec("torch") is not None
needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="the 'local' extra is not installed")


def read(text, step, cut_off=False):
    streamed = {False: "", True: ""}
    reader = ReplyReader(TOOLS, lambda piece, thought: streamed.update({thought: streamed[thought] + piece}))
    for start in range(0, len(text), step):
        reader.feed(text[start : start + step])
    reply = reader.message(cut_off, Usage())
    assert (streamed[False], streamed[True]) == (reply.text, reply.reasoning)
    return reply


@pytest.mark.parametrize("step", [1, 5, 1000])
@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        ("a < b and [c] <tool", "a < b and [c] <tool", 0),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (f"Sure. <tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}", "Sure.", 2),
        (f"<think>Hmm</think>\n[TOOL_CALLS] [{CALL}]", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        ('{"name": "Ada"}', '{"name": "Ada"}', 0),
        ("<tool_call>[]</tool_call>", "", 0),
    ],
)
def test_calls_are_read_and_never_streamed_as_text(written, text, calls, step):
    reply = read(written, step)
    assert reply.text == text
    assert [(call.name, call.args) for call in reply.tool_calls] == [("add", {"a": 1})] * calls


@pytest.mark.parametrize("cut_off", [True, False])
def test_an_unfinished_call_cannot_run(cut_off):
    [call] = read('<tool_call>[{"name": "add", "arguments": {"a": 1', 3, cut_off).tool_calls
    assert call.name == "add" and call.error


def tool_request():
    call = AIMessage(tool_calls=[{"name": "add", "args": {"a": 1}, "id": "c"}])
    return init_chat_model(SMALL).request(
        [("system", "Hi."), "Add", call, ToolMessage("42", "c")], tools=TOOLS
    )


def test_prompts():
    system, _, call, result = prompted_chat(tool_request())
    assert system["content"].startswith("Hi.") and '"name": "add"' in system["content"]
    assert call["content"] == f"<tool_call>[{CALL}]</tool_call>"
    assert result["role"] == "user" and "42" in result["content"]
    assert [turn["role"] for turn in native_chat(tool_request())] == ["system", "user", "assistant", "tool"]


@pytest.mark.skipif(HAS_TORCH, reason="the 'local' extra is installed")
def test_a_missing_extra_says_what_to_install():
    with pytest.raises(MissingExtraError, match="'local' extra"):
        init_chat_model(SMALL).invoke("Hi")


@needs_torch
def test_a_small_model_answers_and_streams(tmp_path):
    model = init_chat_model(SMALL, max_tokens=6)
    reply, chunks = model.invoke("Tell a story."), list(model.stream("Tell a story."))
    assert reply.text and "".join(chunk.text for chunk in chunks) == reply.text and len(chunks) > 2
    assert (reply.stop_reason, reply.usage.output_tokens) == ("length", 6)
    longer = ["Tell a story.", reply, "Name a colour."]
    from_cache = model.invoke(longer).text
    model.invoke([("system", "Unrelated."), "Hi"])
    assert model.invoke(longer).text == from_cache
    assert all(cache.take([1, 2, 3]) is not None for *_, cache in local._loaded.values())
    with pytest.raises(ModelError, match="max_context_tokens"):
        model.invoke("word " * 9000)
    with pytest.raises(ModelError, match="could not be loaded"):
        init_chat_model(f"local:{tmp_path}").invoke("Hi")


@needs_torch
def test_a_models_own_tool_template_is_used():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL.removeprefix("local:"))
    assert "<tools>" in local.render_prompt(tokenizer, tool_request())
    tokenizer.chat_template = (
        "{% for t in tools or [] %}{{ t.function.name }}:{% endfor %}{{ messages[-1].role }}"
    )
    assert local.render_prompt(tokenizer, tool_request()) == "add:tool"
