"""A Hugging Face model in this process, under transformers: `local:`."""

import os
from collections.abc import Callable
from itertools import takewhile
from operator import eq
from threading import Lock
from typing import Any

from treadle.errors import ConfigError, ModelError, import_extra
from treadle.flows import Call, Flow, check_cancelled
from treadle.messages import AIMessage, Usage
from treadle.messages.repair import repair_history
from treadle.models.base import ChatModel
from treadle.models.events import TokenSink
from treadle.models.providers.draft import Json
from treadle.models.providers.encoding import rename
from treadle.models.providers.faults import TOO_LONG
from treadle.models.providers.fitting import with_schema_in_prompt
from treadle.models.providers.local_prompt import ReplyReader, native_chat, prompted_chat, tool_schemas
from treadle.models.request import ModelRequest

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_TOKENS = 1024

_loaded: dict[tuple[str, str | None, str | None], tuple[Any, Any, "_PromptCache"]] = {}
# One generation already uses every core, or the whole GPU.
_turn = Lock()


class LocalModel(ChatModel):
    def __init__(self, name: str, *, device: str | None = None, dtype: str | None = None, **settings: Any):
        for option in settings.keys() & {"base_url", "api_key", "client"}:
            raise ConfigError(
                f"A local: model runs in this process and takes no {option}. For a server, use openai-chat:."
            )
        if dtype == "int8" and device not in (None, "cpu"):
            raise ConfigError(
                f'dtype="int8" runs only on a CPU, not on {device!r}. Leave out one of the two.'
            )
        self.name = f"local:{name or DEFAULT_MODEL}"
        self._weights = (os.path.expanduser(name or DEFAULT_MODEL), device, dtype)
        self._settings = settings

    def reply(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        if not request.messages:
            raise ModelError(f"{self.name} was called with no messages. Give it at least one.")
        for tool in request.tools:
            if tool.native is not None:
                raise ConfigError(f"{tool.name!r} is a provider's own tool, which {self.name} cannot run.")
        request = request.replace(
            messages=tuple(repair_history(request.messages)),
            tools=() if request.tool_choice == "none" else request.tools,
        )
        reply: AIMessage = yield Call(self._take_turn, with_schema_in_prompt(request), tokens)
        return reply.replace(model=self.name)

    def _take_turn(self, request: ModelRequest, tokens: TokenSink | None) -> AIMessage:
        while not _turn.acquire(timeout=0.1):
            check_cancelled()
        try:
            if self._weights not in _loaded:
                _loaded[self._weights] = _load(*self._weights)
            return self._generate(*_loaded[self._weights], request, tokens)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise ModelError(
                f"{self.name}: {_first_line(error)} Check its settings, or try a smaller model."
            ) from error
        finally:
            _turn.release()

    def _generate(
        self,
        tokenizer: Any,
        model: Any,
        cache: "_PromptCache",
        request: ModelRequest,
        tokens: TokenSink | None,
    ) -> AIMessage:
        prompt = render_prompt(tokenizer, request)
        inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=False, verbose=False).to(
            model.device
        )
        length = inputs["input_ids"].shape[1]
        settings = _generation_settings({**self._settings, **request.settings})
        if context := getattr(model.config, "max_position_embeddings", None):
            if length >= context:
                raise ModelError(f"{self.name} takes {context} tokens, and was given {length}. {TOO_LONG}")
            settings["max_new_tokens"] = min(settings["max_new_tokens"], context - length)
        ends = model.generation_config.eos_token_id
        ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        reader = ReplyReader(
            request.tools, tokens.put if tokens else None, prompt.rstrip().endswith("<think>")
        )
        cache_name = _cache_name()
        chooses_cache = settings.keys() & {"use_cache", "cache_implementation"}
        state = None if chooses_cache else cache.take(inputs["input_ids"][0].tolist())
        generated = model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            streamer=_Streamer(tokenizer, ends, reader.feed),
            tokenizer=tokenizer,
            **{cache_name: state},
            return_dict_in_generate=True,
            **{"eos_token_id": list(ends), "pad_token_id": tokenizer.eos_token_id, **settings},
        )
        ids = generated.sequences[0].tolist()
        cache.keep(ids, getattr(generated, cache_name, None))
        output = ids[length:]
        cut_off = len(output) >= settings["max_new_tokens"] and output[-1] not in ends
        return reader.message(cut_off, Usage(length, len(output)))


def render_prompt(tokenizer: Any, request: ModelRequest) -> str:
    """Use the model's own tool template if it has one, which shows in tools changing the prompt."""
    if not tokenizer.chat_template:
        raise ModelError(
            f"local:{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model."
        )
    jinja2 = import_extra("jinja2", "local")

    def render(chat: list[Json], tools: list[Json] | None = None) -> str:
        return str(
            tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, add_generation_prompt=True)
        )

    probe, tools = [{"role": "user", "content": "Hello"}], tool_schemas(request.tools)
    try:
        if tools and render(probe, tools) != render(probe):
            return render(native_chat(request), tools)
        return render(prompted_chat(request))
    except jinja2.TemplateError as error:
        raise ModelError(
            f"The chat template of local:{tokenizer.name_or_path} refused this conversation: {error}"
        ) from error


def _generation_settings(given: Json) -> Json:
    settings = {key: value for key, value in given.items() if value is not None}
    rename(settings, "max_new_tokens", "max_tokens", "max_output_tokens", "max_completion_tokens")
    rename(settings, "stop_strings", "stop")
    if not settings.get("temperature"):
        settings.pop("temperature", None)
    return {"max_new_tokens": MAX_TOKENS, "do_sample": "temperature" in settings, **settings}


def _load(name: str, device: str | None, dtype: str | None) -> tuple[Any, Any, "_PromptCache"]:
    torch, transformers = import_extra("torch", "local"), import_extra("transformers", "local")
    gpu = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    device, dtype = choose_placement(name, device, dtype, gpu)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if dtype == "int8":
            from treadle.models.providers.local_onnx_generate import Generator

            return tokenizer, Generator(name), _PromptCache()
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"local:{name} could not be loaded: {_first_line(error)} Give a Hugging Face name or a folder; "
            "the first use of a name needs the network."
        ) from error
    return tokenizer, model.to(device), _PromptCache()


def choose_placement(name: str, device: str | None, dtype: str | None, gpu: str | None) -> tuple[str, str]:
    """The device and the type to run in. Only the default model is known to answer as well in int8."""
    if dtype == "int8":
        return "cpu", dtype
    device = device or gpu or "cpu"
    on_cpu = "int8" if name == DEFAULT_MODEL else "float32"  # Most CPUs are slow at half precision.
    return device, dtype or (on_cpu if device == "cpu" else "auto")


def _cache_name() -> str:
    """transformers renamed this, in the arguments and the output of `generate`, during version 5."""
    from transformers.generation import GenerateDecoderOnlyOutput

    return "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."


class _PromptCache:
    """The last call's attention state. Each turn repeats the one before, and on a CPU that is most of it."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._state: Any = None

    def take(self, ids: list[int]) -> Any:
        """The state for as much of this prompt as it covers. A failed call leaves none behind."""
        state, self._state = self._state, None
        shared = sum(takewhile(bool, map(eq, self._ids, ids[:-1])))
        if state is None or not shared:
            return None
        if extra := state.get_seq_length() - shared:
            state.crop(-extra)
        return state

    def keep(self, ids: list[int], state: Any) -> None:
        # Sliding windows and recurrent layers cannot be wound back.
        if {type(layer).__name__ for layer in getattr(state, "layers", ())} == {"DynamicLayer"}:
            self._ids, self._state = ids[: state.get_seq_length()], state


class _Streamer:
    """Takes token ids from `generate`, the prompt's first, and passes on the new text."""

    def __init__(self, tokenizer: Any, ends: set[int], write: Callable[[str], None]) -> None:
        self._tokenizer = tokenizer
        self._ends = ends
        self._write = write
        self._ids: list[int] | None = None
        self._sent = 0

    def put(self, ids: Any) -> None:
        check_cancelled()
        if self._ids is None:
            self._ids = []
            return
        self._ids += [id for id in ids.flatten().tolist() if id not in self._ends]
        # Special tokens stay, as a call's tag may be one. A character may span several tokens.
        text = self._tokenizer.decode(self._ids, clean_up_tokenization_spaces=False).rstrip("\ufffd")
        self._write(text[self._sent :])
        self._sent = max(self._sent, len(text))

    def end(self) -> None:
        pass
