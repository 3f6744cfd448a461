"""A Llama model on a CPU in int8, under ONNX Runtime. Nothing here needs torch.

float32 takes four bytes a weight, and most CPUs are slow at half precision. The int8 layers that libraries
offer for torch are slower than float32 without AVX-512. ONNX Runtime has kernels for AVX2 and Arm too.
"""

import json
import math
import mmap
import os
import shutil
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from treadle.errors import ModelError, import_extra
from treadle.flows import check_cancelled

# Raise this when the exported graph changes, so that the copies on disk are made again.
_EXPORT_VERSION = 1
# A prompt is read this many tokens at a time, which bounds both memory and the wait for a cancellation.
_CHUNK = 128


class OnnxModel:
    """Predicts the next token. It keeps its attention state, and reads only the ids that are new."""

    def __init__(self, name: str, threads: int = 1) -> None:
        # ONNX Runtime reports to its maker unless this is set before it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime, self._numpy = import_extra("onnxruntime", "local"), import_extra("numpy", "local")
        folder = _download(name)
        config = json.loads((folder / "config.json").read_bytes())
        path = _converted(name, folder, config)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        # Idle threads would otherwise keep the cores busy.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A plan would be kept for each length of input.
        options.enable_mem_pattern = False
        try:
            self._session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no base of their own.
            raise ModelError(
                f"The int8 copy of local:{name} could not be loaded. Delete {path.parent} to have it made "
                f"again. {error}"
            ) from error
        self._binding = self._session.io_binding()
        self._states = []
        for state in self._session.get_inputs()[2:]:
            # The runtime adds to this buffer in place. As a mapping, it takes up memory only as it fills.
            shape = (*state.shape[:2], config["max_position_embeddings"], state.shape[3])
            memory = mmap.mmap(-1, 2 * math.prod(shape), access=mmap.ACCESS_COPY)
            buffer = runtime.OrtValue.ortvalue_from_numpy(self._numpy.ndarray(shape, "float16", memory))
            self._binding.bind_ortvalue_input(state.name, buffer)
            self._binding.bind_ortvalue_output(f"next_{state.name}", buffer)
            self._states.append(buffer)
        self._ids: list[int] = []

    def next_logits(self, ids: list[int]) -> Any:
        shared = sum(takewhile(bool, map(eq, self._ids, ids[:-1])))
        del self._ids[shared:]
        while chunk := ids[len(self._ids) : len(self._ids) + _CHUNK]:
            check_cancelled()
            self._binding.bind_cpu_input("ids", self._numpy.array([chunk], "int64"))
            self._binding.bind_cpu_input("length", self._numpy.array(len(self._ids) + len(chunk), "int32"))
            self._binding.bind_output("logits")
            self._session.run_with_iobinding(self._binding)
            self._ids += chunk
        return self._binding.get_outputs()[-1].numpy()[0, 0].copy()


def _download(name: str) -> Path:
    if os.path.isdir(name):
        return Path(name)
    hub = import_extra("huggingface_hub", "local")
    return Path(hub.snapshot_download(name, allow_patterns=["config.json", "model*.safetensors"]))


def _converted(name: str, folder: Path, config: dict[str, Any]) -> Path:
    """The model's int8 copy in Hugging Face's cache. It is made again if the model changes."""
    for module in ("onnx", "safetensors"):
        import_extra(module, "local")
    from treadle.models.providers.local_onnx_export import export, is_plain_llama

    if not is_plain_llama(config):
        raise ModelError(
            f'local:{name} cannot run with dtype="int8", which is for plain Llamas. Leave that option out.'
        )
    files = sorted(folder.glob("model*.safetensors"))
    stamps = [(file.resolve().name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    assets = Path(import_extra("huggingface_hub.constants", "local").HF_ASSETS_CACHE)
    home = assets / "treadle" / _digest(os.path.realpath(name) if os.path.isdir(name) else name)
    path = home / _digest([_EXPORT_VERSION, config, stamps]) / "model.onnx"
    if path.exists():
        return path
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with _wait_for_lock(home.with_suffix(".lock")):
            if not path.exists():
                shutil.rmtree(home, ignore_errors=True)  # An older or unfinished copy may be there.
                path.parent.mkdir(parents=True)
                export(config, files, path)
    except OSError as error:
        raise ModelError(
            f"The int8 copy of local:{name} could not be written: {error}. Make room in {assets}, set "
            'HF_ASSETS_CACHE to another folder, or pass dtype="float32".'
        ) from error
    return path


def _wait_for_lock(path: Path) -> Any:
    filelock = import_extra("filelock", "local")
    while True:
        with suppress(filelock.Timeout):
            return filelock.FileLock(path).acquire(timeout=0.1)
        check_cancelled()


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:16]
