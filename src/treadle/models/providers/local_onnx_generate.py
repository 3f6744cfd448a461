"""Lets transformers' `generate`, with its sampling and stopping options, drive a model under ONNX Runtime.

Import this only once torch is known to be installed.
"""

from contextlib import suppress
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from treadle.models.providers.local_onnx import OnnxModel


class Generator(PreTrainedModel, GenerationMixin):  # type: ignore[misc, unused-ignore]
    device = torch.device("cpu")

    def __init__(self, name: str) -> None:
        super().__init__(AutoConfig.from_pretrained(name, trust_remote_code=False))
        self._onnx_model = OnnxModel(name, torch.get_num_threads())
        with suppress(OSError):  # A model need not have settings for generation.
            self.generation_config = GenerationConfig.from_pretrained(name)

    def generate(self, **options: Any) -> Any:
        # The runtime keeps the attention state. With no cache, `generate` passes all ids each time.
        return super().generate(**{**options, "use_cache": False, "cache_implementation": None})

    def forward(self, input_ids: Any, attention_mask: Any = None, **_: Any) -> Any:
        logits = [torch.from_numpy(self._onnx_model.next_logits(ids)) for ids in input_ids.tolist()]
        return CausalLMOutputWithPast(logits=torch.stack(logits)[:, None])
