"""A model on a CPU in a quarter of float32's memory. Import this only once torch is known to be installed.

Most CPUs are slow at half precision, and float32 takes four bytes a weight. So each linear layer keeps its
weights as int8, with a scale for each row, and is run by torch's int8 kernels. Those are fast only on some
processors and builds; elsewhere the weights are widened to float32 a block at a time.

torch's ready-made int8 layers are deprecated. torchao's write a token several times slower than float32 does
unless they are compiled, which needs a C++ compiler.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from timeit import repeat
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils import cached_file

from treadle.errors import ModelError
from treadle.flows import check_cancelled

# For up to this many tokens, reading the weights costs more than the arithmetic does.
_FEW_TOKENS = 16
# torch's int8 kernel reads each row in whole vectors.
_ROW_MULTIPLE = 64

# Takes a row for each token, the int8 weights and their scales.
Multiply = Callable[[Any, Any, Any], Any]


def load_int8(name: str) -> Any:
    # In its stored type the model is only mapped, and takes no memory until it is read.
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", trust_remote_code=False)
    files = _weight_files(name)
    paths = [path for path, layer in model.named_modules() if _can_quantize(layer)]
    with torch.no_grad():
        for path in paths:
            check_cancelled()
            layer = model.get_submodule(path)
            model.set_submodule(path, Int8Linear(_reread(files, f"{path}.weight", layer.weight), layer.bias))
        model.to(torch.float32)
        try:
            model(torch.zeros(1, 1, dtype=torch.long))
        except AttributeError as error:  # Some architectures reach into a layer for its weights.
            raise ModelError(f'local:{name} cannot run with dtype="int8". Leave that option out.') from error
    return model


def _can_quantize(layer: Any) -> bool:
    return type(layer) is torch.nn.Linear and layer.in_features % _ROW_MULTIPLE == 0


def _weight_files(name: str) -> dict[str, Path]:
    folder = Path(cached_file(name, "config.json", local_files_only=True)).parent
    return {key: file for file in folder.glob("*.safetensors") for key in safe_open(file, "pt").keys()}  # noqa: SIM118


def _reread(files: dict[str, Path], key: str, weight: Any) -> Any:
    """The weight in a mapping of its own. What is read through the model's stays in memory until the end."""
    if key not in files:
        return weight
    stored = safe_open(files[key], "pt").get_tensor(key)
    # transformers rearranges some models' weights as it loads them.
    return stored if stored.shape == weight.shape and torch.equal(stored[1:2], weight[1:2]) else weight


class Int8Linear(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, weight: Any, bias: Any) -> None:
        super().__init__()
        self.bias = bias
        self.levels = torch.empty(weight.shape, dtype=torch.int8)
        self.scales = torch.empty(len(weight), dtype=torch.bfloat16)
        # A few rows at a time stay in the processor's cache.
        for rows, levels, scales in zip(
            *(t.split(64) for t in (weight, self.levels, self.scales)), strict=True
        ):
            rows = rows.float()
            scales.copy_(_steps(rows)[:, 0])
            levels.copy_((rows / scales.float()[:, None]).round_().clamp_(-127, 127))

    def forward(self, inputs: Any) -> Any:
        tokens = inputs.reshape(-1, inputs.shape[-1])
        multiply = _choose_kernel(len(tokens))
        outputs = multiply(tokens, self.levels, self.scales).view(*inputs.shape[:-1], len(self.levels))
        return outputs if self.bias is None else outputs + self.bias


def _steps(rows: Any) -> Any:
    """What one step of int8 is worth in each row. It is never zero, as it is divided by."""
    return (rows.abs().amax(dim=1, keepdim=True) / 127).clamp_(min=1e-30)


def multiply_packed(tokens: Any, levels: Any, scales: Any) -> Any:
    """torch's kernel for int8 weights, which is vectorized only for bfloat16 inputs."""
    return torch._weight_int8pack_mm(tokens.bfloat16().contiguous(), levels, scales).float()


def multiply_integers(tokens: Any, levels: Any, scales: Any) -> Any:
    """torch's integer kernel. A few huge inputs would drown the rest in one byte, so each gets two."""
    outputs = tokens.new_empty(len(tokens), len(levels))
    for block, rows in zip(tokens.split(256), outputs.split(256), strict=True):
        steps = _steps(block)
        scaled = block / steps
        high = scaled.round()
        low = scaled.sub_(high).mul_(254).round_()
        coarse, fine = torch._int_mm(torch.cat([high.char(), low.char()]), levels.T).chunk(2)
        rows.copy_(fine).div_(254).add_(coarse).mul_(steps)
    return outputs.mul_(scales.float())


def multiply_widened(tokens: Any, levels: Any, scales: Any) -> Any:
    """An ordinary float32 product, with a block of the weights widened at a time."""
    size = max(1, (2**17 if len(tokens) <= _FEW_TOKENS else 2**21) // levels.shape[1])
    outputs = tokens.new_empty(len(tokens), len(levels))
    widened = tokens.new_empty(min(size, len(levels)), levels.shape[1])
    for block, columns in zip(levels.split(size), outputs.split(size, dim=1), strict=True):
        torch.mm(tokens, widened[: len(block)].copy_(block).T, out=columns)
    return outputs.mul_(scales.float())


def _choose_kernel(token_count: int) -> Multiply:
    if is_usable(multiply_integers, 64):
        return multiply_integers
    return (
        multiply_packed if token_count <= _FEW_TOKENS and is_usable(multiply_packed, 1) else multiply_widened
    )


@cache
def is_usable(kernel: Multiply, token_count: int) -> bool:
    """On some processors a kernel is slow, or overflows. torch does not say on which, so it is tried."""
    seeded = torch.Generator().manual_seed(0)
    sample = (
        torch.rand(token_count, 2048, generator=seeded),
        torch.randint(128, (512, 2048), dtype=torch.int8, generator=seeded),
        torch.ones(512, dtype=torch.bfloat16),
    )

    def seconds(multiply: Multiply) -> float:
        return min(repeat(lambda: multiply(*sample), number=1, repeat=10))

    is_right = torch.allclose(kernel(*sample), multiply_widened(*sample), rtol=0.01)
    # A kernel that is not vectorized is several times slower, so a wide margin keeps the choice steady.
    return bool(is_right) and seconds(kernel) < 2 * seconds(multiply_widened)


def empty_cache(model: Any) -> Any:
    """Other architectures may need their own kind of cache, which `generate` makes if it is given none."""
    return _HalfSizeCache() if model.config.model_type == "llama" else None


class _HalfSizeCache(DynamicCache):  # type: ignore[misc, unused-ignore]
    """Attention state kept in float16. In float32, a long chat's would outweigh the model."""

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        keys, values = super().update(keys.half(), values.half(), *args, **kwargs)
        return keys.float(), values.float()
