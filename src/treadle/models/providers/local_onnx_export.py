"""Writes a Llama model as an ONNX graph, with its weights in the format of ONNX Runtime's int8 product.

ONNX Runtime's own exporter holds the whole model in float32, which is the memory that int8 is there to save.
So the graph is laid out here, and each weight is read, rounded and written before the next.

The graph takes `ids`, the new tokens, and `length`, the count of all tokens with those. For each `state_N`,
which is a layer's keys or values, it gives a `next_state_N`. It also gives the last token's `logits`.
"""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import save_external_data, set_external_data
from safetensors import safe_open

from treadle.flows import check_cancelled
from treadle.models.providers.draft import Json

_EMBEDDINGS = "model.embed_tokens"
# The domain of ONNX Runtime's own operators.
_RUNTIME = "com.microsoft"
# This many values share a scale, so a few huge ones do not drown a whole row.
_BLOCK = 128


def is_plain_llama(config: Json) -> bool:
    """Whether the graph computes what transformers would for this `config.json`."""
    rope = _rope(config)
    return (
        config.get("model_type") == "llama"
        and config.get("hidden_act", "silu") == "silu"
        and rope.get("rope_type", rope.get("type", "default")) == "default"
        and not any(config.get(key) for key in ("attention_bias", "mlp_bias", "quantization_config"))
        and _head_size(config) % 16 == 0
    )


def export(config: Json, weight_files: list[Path], target: Path) -> None:
    """The weights go in a file beside `target`, which appears only once they are complete."""
    graph = _Graph(config, weight_files, target.parent)
    hidden = graph.embed("ids")
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        attended = graph.attend(graph.normalize(hidden, f"{name}.input_layernorm"), f"{name}.self_attn")
        hidden = graph.add("Add", hidden, attended)
        fed = graph.feed_forward(graph.normalize(hidden, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        hidden = graph.add("Add", hidden, fed)
    last = graph.add("Gather", hidden, graph.constant(np.array([-1])), axis=1)
    head = _EMBEDDINGS if config.get("tie_word_embeddings") else "lm_head"
    draft = target.with_suffix(".partial")
    draft.write_bytes(graph.finish(graph.linear(graph.normalize(last, "model.norm"), head)))
    draft.replace(target)


def _rope(config: Json) -> Json:
    """transformers 5 moved these settings into `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_theta": config.get("rope_theta", 10_000), **given}


def _head_size(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


class _Graph:
    """Each method adds nodes, and takes and returns the names of values."""

    def __init__(self, config: Json, weight_files: list[Path], folder: Path) -> None:
        self._config = config
        self._files = {key: file for file in weight_files for key in safe_open(file, "np").keys()}  # noqa: SIM118
        self._folder = folder
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._states: list[str] = []
        self._heads = config["num_attention_heads"]
        self._state_heads = config.get("num_key_value_heads") or self._heads
        size = _head_size(config)
        speeds = float(_rope(config)["rope_theta"]) ** (-np.arange(0, size, 2) / size)
        angles = np.outer(np.arange(config["max_position_embeddings"]), speeds)
        self._rotations = [self.constant(wave(angles).astype(np.float16)) for wave in (np.cos, np.sin)]
        self._last_position = self.add("Sub", "length", self.constant(np.array([1], np.int32)))

    def add(self, operator: str, *inputs: str, also: tuple[str, ...] = (), **attributes: Any) -> str:
        output = f"value_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output, *also], **attributes))
        return output

    def constant(self, array: Any) -> str:
        tensor = numpy_helper.from_array(array, f"constant_{len(self._constants)}")
        if array.nbytes > 1024:  # ONNX Runtime needs the small ones at hand to work out shapes.
            set_external_data(tensor, "weights")
            save_external_data(tensor, str(self._folder))
            tensor.ClearField("raw_data")
        # A protobuf message holds on to the memory of a cleared field, so a copy is kept.
        self._constants.append(TensorProto.FromString(tensor.SerializeToString()))
        return str(tensor.name)

    def embed(self, ids: str) -> str:
        rows = self.add("Gather", self.constant(self._read(_EMBEDDINGS)), ids)
        return self.add("Cast", rows, to=TensorProto.FLOAT)

    def normalize(self, hidden: str, name: str) -> str:
        scale = self.constant(self._read(name).astype(np.float32))
        return self.add("RMSNormalization", hidden, scale, epsilon=float(self._config["rms_norm_eps"]))

    def attend(self, hidden: str, name: str) -> str:
        """Keys and values are kept in float16. In float32, a long chat's would outweigh the model."""
        projected = [self.linear(hidden, f"{name}.{part}_proj") for part in "qkv"]
        states = [f"state_{len(self._states) + offset}" for offset in (0, 1)]
        self._states += states
        attended = self.add(
            "GroupQueryAttention",
            *(self.add("Cast", value, to=TensorProto.FLOAT16) for value in projected),
            *states,
            self._last_position,
            "length",
            *self._rotations,
            also=tuple(f"next_{state}" for state in states),
            domain=_RUNTIME,
            num_heads=self._heads,
            kv_num_heads=self._state_heads,
            do_rotary=1,
        )
        return self.linear(self.add("Cast", attended, to=TensorProto.FLOAT), f"{name}.o_proj")

    def feed_forward(self, hidden: str, name: str) -> str:
        gate = self.linear(hidden, f"{name}.gate_proj")
        gate = self.add("Mul", gate, self.add("Sigmoid", gate))
        return self.linear(self.add("Mul", gate, self.linear(hidden, f"{name}.up_proj")), f"{name}.down_proj")

    def linear(self, hidden: str, name: str) -> str:
        check_cancelled()
        weight = self._read(name)
        # A few rows at a time stay in the processor's cache.
        pieces = [_round(weight[start : start + 32]) for start in range(0, len(weight), 32)]
        levels, scales = (self.constant(np.concatenate(parts)) for parts in zip(*pieces, strict=True))
        sizes = {"N": weight.shape[0], "K": weight.shape[1], "bits": 8, "block_size": _BLOCK}
        # At accuracy level 4, the inputs are rounded to int8 as well.
        return self.add("MatMulNBits", hidden, levels, scales, domain=_RUNTIME, accuracy_level=4, **sizes)

    def finish(self, logits: str) -> bytes:
        describe = helper.make_tensor_value_info
        shape = [1, self._state_heads, "capacity", _head_size(self._config)]
        inputs = [describe("ids", TensorProto.INT64, [1, "new"]), describe("length", TensorProto.INT32, [])]
        inputs += [describe(state, TensorProto.FLOAT16, shape) for state in self._states]
        outputs = [describe("logits", TensorProto.FLOAT, None)]
        outputs += [describe(f"next_{state}", TensorProto.FLOAT16, shape) for state in self._states]
        nodes = [*self._nodes, helper.make_node("Identity", [logits], ["logits"])]
        graph = helper.make_graph(nodes, "llama", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_RUNTIME, 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString())

    def _read(self, name: str) -> Any:
        """The file is mapped anew each time, as what is read through a mapping stays in memory with it."""
        if (key := f"{name}.weight") not in self._files:
            raise ValueError(f"It has no {key} in a safetensors file.")
        return safe_open(self._files[key], "np").get_tensor(key)


def _round(rows: Any) -> tuple[Any, Any]:
    """Bytes, where 128 stands for zero, and a scale for each block of them, as `MatMulNBits` takes them.

    ONNX Runtime's quantizer does this several times more slowly, and importing it reconfigures logging.
    """
    if missing := -rows.shape[1] % _BLOCK:
        rows = np.pad(rows, [(0, 0), (0, missing)])
    blocks = rows.astype(np.float32).reshape(len(rows), -1, _BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=2) / 127, 1e-30)
    return (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8), scales
