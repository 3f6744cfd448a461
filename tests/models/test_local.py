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
    # The kernel for a few tokens rounds more coarsely, which would pass for a fault of the prompt's cache.
    monkeypatch.setattr("treadle.models.providers.local_int8._FEW_TOKENS", 0)
    model = init_chat_model(SMALL, max_tokens=6, dtype=dtype)
    reply, chunks = model.invoke("Tell a story."), list(model.stream("Tell a story."))
    assert reply.text and "".join(chunk.text for chunk in chunks) == reply.text and len(chunks) > 2
    assert (reply.stop_reason, reply.usage.output_tokens) == ("length", 6)
    longer = ["Tell a story.", reply, "Name a colour."]
    from_cache = model.invoke(longer).text
    model.invoke([("system", "Unrelated."), "Hi"])
    assert model.invoke(longer).text == from_cache
    assert all(cache.take([1, 2, 3]).get_seq_length() for *_, cache in local._loaded.values())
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
@pytest.mark.parametrize("count", [1, 5, 140])
@pytest.mark.parametrize("kernel", ["multiply_packed", "multiply_integers", "multiply_widened"])
def test_an_int8_layer_agrees_with_float32_despite_a_huge_activation(monkeypatch, kernel, count):
    import torch

    from treadle.models.providers import local_int8

    monkeypatch.setattr(local_int8, "_choose_kernel", lambda _: getattr(local_int8, kernel))
    torch.manual_seed(0)
    if kernel == "multiply_integers" and not local_int8.is_usable(local_int8.multiply_integers, 64):
        pytest.skip("this processor does not use the integer kernel")
    layer, inputs = torch.nn.Linear(128, 2051).requires_grad_(False), torch.randn(2, count, 128)
    layer.weight[7] = layer.weight[:, 3] = 0
    inputs[..., 3] = 300
    outputs = local_int8.Int8Linear(layer.weight, layer.bias)(inputs)
    torch.testing.assert_close(outputs, layer(inputs), atol=0.04, rtol=0)


@needs_torch
def test_a_kernel_that_is_wrong_or_slow_is_not_used(monkeypatch):
    from treadle.models.providers import local_int8

    plain, clock = local_int8.multiply_widened, []

    def costing(seconds, factor=1):
        return lambda *sample: clock.append(seconds) or plain(*sample) * factor

    monkeypatch.setattr(local_int8, "repeat", lambda run, **_: [(run(), clock[-1])[1]])
    monkeypatch.setattr(local_int8, "multiply_widened", costing(2))
    assert local_int8.is_usable(costing(1), 1)
    assert not local_int8.is_usable(costing(9), 1)
    assert not local_int8.is_usable(costing(1, factor=0.9), 1)


def save_tiny_model(folder, kind, **sizes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=99, hidden_size=64, num_hidden_layers=2, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder, max_shard_size="100KB")
    return model


@needs_torch
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt_neox"])
def test_a_folder_in_shards_loads_in_int8(tmp_path, kind):
    import torch

    from treadle.models.providers.local_int8 import Int8Linear, load_int8

    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 100}
    exact, ids = save_tiny_model(tmp_path, kind, **sizes), torch.arange(30)[None]
    model = load_int8(str(tmp_path))
    assert isinstance(model.get_output_embeddings(), Int8Linear)
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, exact(ids).logits, atol=0.02, rtol=0)


@needs_torch
def test_an_architecture_that_cannot_run_in_int8_says_so(tmp_path):
    from treadle.models.providers.local_int8 import load_int8

    save_tiny_model(tmp_path, "mamba")
    with pytest.raises(ModelError, match="Leave that option out"):
        load_int8(str(tmp_path))
