import importlib.util

import pytest

from treadle import (
    AIMessage,
    ConfigError,
    MissingExtraError,
    ModelError,
    ToolMessage,
    ToolSpec,
    Usage,
    init_chat_model,
)
from treadle.models.providers import local
from treadle.models.providers.local_onnx import OnnxModel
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
@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_small_model_answers_and_streams(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(local, "_loaded", {})
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    model = init_chat_model(SMALL, max_tokens=6, dtype=dtype)
    reply, chunks = model.invoke("Tell a story."), list(model.stream("Tell a story."))
    assert reply.text and "".join(chunk.text for chunk in chunks) == reply.text and len(chunks) > 2
    assert (reply.stop_reason, reply.usage.output_tokens) == ("length", 6)
    longer = ["Tell a story.", reply, "Name a colour."]
    from_cache = model.invoke(longer).text
    model.invoke([("system", "Unrelated."), "Hi"])
    assert model.invoke(longer).text == from_cache
    if dtype is None:  # In int8, the runtime keeps the state.
        assert all(cache.take([1, 2, 3]).get_seq_length() for *_, cache in local._loaded.values())
    last_word = reply.text.split()[-1]
    stopped = init_chat_model(SMALL, max_tokens=20, dtype=dtype, stop=[last_word]).invoke("Tell a story.")
    assert stopped.text.endswith(last_word) and reply.text.startswith(stopped.text)
    for option in ({"use_cache": False}, {"cache_implementation": "dynamic"}):
        assert init_chat_model(SMALL, max_tokens=2, dtype=dtype, **option).invoke("Hi").text
    with pytest.raises(ModelError, match="max_context_tokens"):
        model.invoke("word " * 9000)
    with pytest.raises(ModelError, match="could not be loaded"):
        init_chat_model(f"local:{tmp_path}", dtype=dtype).invoke("Hi")


@needs_torch
def test_a_models_own_tool_template_is_used():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL.removeprefix("local:"))
    assert "<tools>" in local.render_prompt(tokenizer, tool_request())
    tokenizer.chat_template = (
        "{% for t in tools or [] %}{{ t.function.name }}:{% endfor %}{{ messages[-1].role }}"
    )
    assert local.render_prompt(tokenizer, tool_request()) == "add:tool"


@pytest.mark.parametrize(
    ("name", "device", "dtype", "gpu", "expected"),
    [
        (local.DEFAULT_MODEL, None, None, None, ("cpu", "int8")),
        (local.DEFAULT_MODEL, "cpu", None, "cuda", ("cpu", "int8")),
        (local.DEFAULT_MODEL, None, "float32", None, ("cpu", "float32")),
        (local.DEFAULT_MODEL, None, None, "cuda", ("cuda", "auto")),
        (local.DEFAULT_MODEL, None, None, "mps", ("mps", "auto")),
        ("other/model", None, None, None, ("cpu", "float32")),
        ("other/model", None, "int8", "cuda", ("cpu", "int8")),
    ],
)
def test_only_the_default_model_on_a_cpu_is_quantized_unasked(name, device, dtype, gpu, expected):
    assert local.choose_placement(name, device, dtype, gpu) == expected


def test_int8_on_a_gpu_is_refused():
    with pytest.raises(ConfigError, match="only on a CPU"):
        init_chat_model(SMALL, dtype="int8", device="cuda")


@needs_torch
@pytest.mark.parametrize(
    "settings",
    [{"tie_word_embeddings": True}, {"num_key_value_heads": 2, "head_dim": 32, "rope_theta": 50.0}],
)
def test_int8_agrees_with_transformers_on_a_folder_in_shards(tmp_path, monkeypatch, settings):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    torch.manual_seed(0)
    sizes = {"vocab_size": 199, "hidden_size": 64, "intermediate_size": 150, "num_hidden_layers": 2}
    config = LlamaConfig(num_attention_heads=4, initializer_range=0.1, **sizes, **settings)
    exact = LlamaForCausalLM(config).requires_grad_(False)
    exact.save_pretrained(tmp_path, max_shard_size="100KB")
    logits = torch.from_numpy(OnnxModel(str(tmp_path)).next_logits(list(range(150))))
    torch.testing.assert_close(logits, exact(torch.arange(150)[None]).logits[0, -1], atol=0.15, rtol=0)
