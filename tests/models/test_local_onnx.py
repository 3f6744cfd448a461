"""The int8 runtime needs no torch, so these run with only the development packages."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from treadle import ModelError
from treadle.models.providers import local_onnx
from treadle.models.providers.local_onnx import OnnxModel

REQUIRED = os.environ.get("TREADLE_REQUIRE_SERVICES") == "1"
pytestmark = pytest.mark.skipif(
    not (REQUIRED or find_spec("onnxruntime")), reason="onnxruntime is not installed"
)
TINY = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    return tmp_path / "assets"


def save_tiny(folder, seed=0, **settings):
    import numpy as np
    from safetensors.numpy import save_file

    linear = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    shapes = {f"layers.0.{name}": (32, 32) for name in linear} | {"embed_tokens": (300, 32), "norm": 32}
    shapes |= {f"layers.0.{name}_layernorm": 32 for name in ("input", "post_attention")}
    random = np.random.default_rng(seed)
    weights = {
        f"model.{name}.weight": random.random(shape, "float32") - 0.5 for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(TINY | settings))
    return str(folder)


def stop_at(call):
    calls = iter(range(1, 1000))

    def check():
        if next(calls) == call:
            raise KeyboardInterrupt

    return check


def test_a_real_model_writes_what_it_does_in_float32():
    from huggingface_hub import hf_hub_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        with open(hf_hub_download(name, "vocab.json"), "rb") as file:
            vocabulary = json.load(file)
    except OSError as error:
        (pytest.fail if REQUIRED else pytest.skip)(f"{name} could not be downloaded: {error}")
    # The word is further back than one chunk of the prompt.
    text = "The secret word is pineapple ." + " It was very cold ." * 30 + " Remember , the secret word is"
    ids = [vocabulary[word if word in ".," else f"Ġ{word}"] for word in text.split()]
    model = OnnxModel(name)
    for word in ("Ġpineapple", "."):
        ids.append(int(model.next_logits(ids).argmax()))
        assert ids[-1] == vocabulary[word]


def test_only_new_tokens_are_read_and_the_result_is_the_same(tmp_path, monkeypatch):
    name, ids, chunks = save_tiny(tmp_path), list(range(300)), []
    expected, model = OnnxModel(name).next_logits(ids), OnnxModel(name)
    assert model.next_logits([*ids[:280], *[7] * 100]) != pytest.approx(expected, abs=0.02)
    monkeypatch.setattr(local_onnx, "check_cancelled", lambda: chunks.append(1))
    for _ in range(2):
        assert model.next_logits(ids) == pytest.approx(expected, abs=0.02)
    assert len(chunks) == 2
    assert model.next_logits([9]) == pytest.approx(OnnxModel(name).next_logits([9]))


def test_a_prompt_can_be_cancelled_midway(tmp_path, monkeypatch):
    name, ids = save_tiny(tmp_path), list(range(300))
    model = OnnxModel(name)
    model.next_logits([7] * 200)
    monkeypatch.setattr(local_onnx, "check_cancelled", stop_at(2))
    with pytest.raises(KeyboardInterrupt):
        model.next_logits(ids)
    assert model.next_logits([7] * 201) == pytest.approx(OnnxModel(name).next_logits([7] * 201))


def test_a_model_is_converted_once_and_again_when_it_changes(tmp_path, assets, monkeypatch):
    from treadle.models.providers import local_onnx_export

    name, exports, export = save_tiny(tmp_path), [], local_onnx_export.export
    monkeypatch.setattr(local_onnx_export, "export", lambda *given: exports.append(export(*given)))
    with ThreadPoolExecutor() as pool:
        before, same = pool.map(lambda _: OnnxModel(name).next_logits([1, 2]), range(2))
    assert len(exports) == 1 and before == pytest.approx(same)
    save_tiny(tmp_path, seed=1)
    assert OnnxModel(name).next_logits([1, 2]) != pytest.approx(before)
    assert len(list(assets.rglob("weights"))) == 1


def test_a_cancelled_conversion_starts_over(tmp_path, assets, monkeypatch):
    name = save_tiny(tmp_path)
    monkeypatch.setattr("treadle.models.providers.local_onnx_export.check_cancelled", stop_at(3))
    with pytest.raises(KeyboardInterrupt):
        OnnxModel(name)
    assert list(assets.rglob("weights")) and not list(assets.rglob("*.onnx"))
    assert len(OnnxModel(name).next_logits([1])) == 300


def test_a_damaged_copy_or_an_unwritable_cache_names_the_fix(tmp_path, assets, monkeypatch):
    OnnxModel(name := save_tiny(tmp_path))
    [graph] = assets.rglob("*.onnx")
    graph.write_bytes(b"damaged")
    with pytest.raises(ModelError, match=f"Delete .*{graph.parent.name}"):
        OnnxModel(name)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", graph)
    with pytest.raises(ModelError, match="HF_ASSETS_CACHE"):
        OnnxModel(name)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mamba"},
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"head_dim": 24},
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_parameters": {"rope_type": "llama3"}},
    ],
)
def test_a_model_that_the_graph_does_not_fit_is_refused(tmp_path, settings):
    with pytest.raises(ModelError, match="Leave that option out"):
        OnnxModel(save_tiny(tmp_path, **settings))


def test_telemetry_is_turned_off_before_the_runtime_is_imported(monkeypatch):
    def import_extra(module, extra):
        raise ImportError(f"{module} with {os.environ.get('ORT_DISABLE_TELEMETRY')}")

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(local_onnx, "import_extra", import_extra)
    with pytest.raises(ImportError, match="onnxruntime with 1"):
        OnnxModel("any")
