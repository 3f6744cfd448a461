"""The values inside a message: parts of its content, tool calls and token counts."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeAlias

from treadle.errors import InvalidUpdateError
from treadle.frozen import frozen_dataclass, pickled_as_fields, sealed
from treadle.messages.json_text import from_json, to_json
from treadle.messages.media import data_url, file_url, is_media_url, media_type_of_base64
from treadle.messages.read_only import read_only
from treadle.storage.codec.trees import register_type

INVALID_JSON = "INVALID_JSON"
# `dict(call)` and `{**call}` ask for the arguments with this very string, and so get a dict of their own.
_ARGS_OF_A_COPY = "".join(("ar", "gs"))


def new_id() -> str:
    return os.urandom(8).hex()


def checked_text(value: object, what: str) -> str:
    """Anything but text could be changed in place, behind the back of storage."""
    if not isinstance(value, str):
        raise InvalidUpdateError(f"{what} must be text, not {value!r:.60}.")
    return value


class ReadsAsDict:
    """Lets code written for dicts use `value["key"]`, `value.get("key")` and `dict(value)`."""

    __slots__ = ()
    _keys: ClassVar[tuple[str, ...]]

    def keys(self) -> tuple[str, ...]:
        """The names of the fields, as a dict would give them."""
        return self._keys

    def items(self) -> list[tuple[str, Any]]:
        """Each field's name and value."""
        return [(key, getattr(self, key)) for key in self._keys]

    def copy(self) -> dict[str, Any]:
        """A dict, which may be changed."""
        return dict(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return getattr(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        """A field's value, or `default` if there is no such field."""
        return getattr(self, key) if key in self._keys else default


@frozen_dataclass(slots=True)
class TextPart(ReadsAsDict):
    """Text, beside images or files."""

    text: str
    type: ClassVar[str] = "text"
    _keys = ("type", "text")


class _Media(ReadsAsDict):
    __slots__ = ()
    url: str

    def __post_init__(self) -> None:
        # A provider would refuse it on every later turn, so it must not enter a thread.
        if not isinstance(self.url, str) or not is_media_url(self.url):
            raise InvalidUpdateError(
                f"{self.url!r:.60} is neither a web address nor a base64 data: URL. "
                f"For a file of your own, use {type(self).__name__}.from_path or from_bytes."
            )

    @property
    def inline(self) -> tuple[str, str] | None:
        """The media type and base64 text of a `data:` URL."""
        if not self.url.startswith("data:"):
            return None
        header, _, data = self.url.partition(",")
        return header[5:].partition(";")[0], data

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url[:60] + '...' * (len(self.url) > 60)!r})"


@frozen_dataclass(slots=True, repr=False)
class ImagePart(_Media):
    """An image, as a web address or a `data:` URL."""

    url: str
    detail: str | None = None
    type: ClassVar[str] = "image"
    _keys = ("type", "url", "detail")

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str = "image/png") -> "ImagePart":
        """An image that carries its own data."""
        return cls(data_url(data, media_type))

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> "ImagePart":
        """An image with the contents of this file, which is read now."""
        return cls(file_url(path))


@frozen_dataclass(slots=True, repr=False)
class FilePart(_Media):
    """A document such as a PDF, as a web address or a `data:` URL."""

    url: str
    filename: str | None = None
    type: ClassVar[str] = "file"
    _keys = ("type", "url", "filename")

    @classmethod
    def from_bytes(
        cls, data: bytes, media_type: str = "application/pdf", filename: str | None = None
    ) -> "FilePart":
        """A file that carries its own data."""
        return cls(data_url(data, media_type), filename)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> "FilePart":
        """A file with the name and contents of this one, which is read now."""
        return cls(file_url(path), os.path.basename(path))


Part: TypeAlias = TextPart | ImagePart | FilePart
Content: TypeAlias = str | tuple[Part, ...]
ContentLike: TypeAlias = str | Part | Iterable[str | Part | Mapping[str, Any]] | None


def to_content(content: object) -> Content:
    if content is None:
        return ""
    if isinstance(content, str):
        return str.__str__(content)
    if isinstance(content, list | tuple):
        return tuple(map(_to_part, content))
    if isinstance(content, Part):
        return (content,)
    raise InvalidUpdateError(
        f"A message's content is text or a list of parts, not {type(content).__name__}. "
        "Use str() or json.dumps() on it."
    )


def _to_part(part: Any) -> Part:
    """Read a part as Treadle, OpenAI, Anthropic or LangChain spells it."""
    match part:
        case TextPart() | ImagePart() | FilePart():
            return part
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return TextPart(text)
        case {"type": "refusal", "refusal": str(text)}:
            return TextPart(text)
        case {"type": "image_url", "image_url": {**image}}:
            return _to_part({**image, "type": "image"})
        case {"type": "file", "file": {**file}}:
            return _to_part({**file, "type": "file"})
        case {"type": "image" | "image_url" | "input_image", **image} if url := _url_in(image, "image/png"):
            return ImagePart(url, _text_at(image, "detail"))
        case {"type": "file" | "document" | "input_file", **file} if url := _url_in(file, "application/pdf"):
            labels = given if isinstance(given := file.get("metadata"), Mapping) else {}
            return FilePart(url, _text_at(file, "filename") or _text_at(labels, "filename"))
    raise InvalidUpdateError(
        f"{part!r:.120} is not a part of a message. Use text, TextPart, ImagePart, FilePart, "
        "or a dict such as {'type': 'image', 'url': ...}."
    )


def _text_at(data: Mapping[Any, Any], key: str) -> str | None:
    return None if data.get(key) is None else str(data[key])


def _url_in(part: Mapping[Any, Any], default_type: str) -> str | None:
    match part:
        case {"source": {**source}}:
            return _url_in(source, default_type)
        case {"url": str(url)} | {"image_url": str(url)} | {"file_url": str(url)}:
            return url
        case {"base64": str(data)} | {"data": str(data)} | {"file_data": str(data)}:
            media_type = (
                part.get("mime_type") or part.get("mimeType") or part.get("media_type") or default_type
            )
            if part.get("type") == "text":
                return data_url(data.encode(), media_type)
            if data.startswith("data:"):
                return data
            return f"data:{media_type_of_base64(data, media_type)};base64,{data}"
    return None


@sealed
@pickled_as_fields
@frozen_dataclass(init=False)
class ToolCall(ReadsAsDict):
    """A model's request to run a tool. `arguments` is the JSON text that it wrote."""

    name: str
    arguments: str
    id: str
    type: ClassVar[str] = "tool_call"
    _keys = ("name", _ARGS_OF_A_COPY, "id", "type")

    def __init__(
        self,
        name: str,
        args: Mapping[str, Any] | str | None = None,
        id: str | None = None,
        *,
        arguments: str = "{}",
    ) -> None:
        if args is not None:
            arguments = args if isinstance(args, str) else to_json(args, "The arguments for {!r}", name)
        own = self.__dict__
        own["name"], own["arguments"] = name, arguments or "{}"
        own["id"] = str(id) if id else f"call_{new_id()}"

    @property
    def args(self) -> dict[str, Any]:
        """Read-only. Text that is no JSON object gives `{"INVALID_JSON": text}`, which fits no tool."""
        args: dict[str, Any] = read_only(self.parsed())
        return args

    def __getitem__(self, key: str) -> Any:
        return self.parsed() if key is _ARGS_OF_A_COPY else ReadsAsDict.__getitem__(self, key)

    def parsed(self) -> dict[str, Any]:
        """The arguments as a fresh dict, which may be changed."""
        try:
            return self._parse()
        except ValueError:
            return {INVALID_JSON: self.arguments}

    @property
    def error(self) -> str | None:
        """Why the arguments cannot be read, if they cannot."""
        try:
            self._parse()
        except ValueError as error:
            return f"The arguments are cut off or are not a JSON object: {error}"
        return None

    def _parse(self) -> dict[str, Any]:
        try:
            args = from_json(self.arguments)
        except RecursionError:
            raise ValueError("they are nested too deeply") from None
        if not isinstance(args, dict):
            raise ValueError(f"found {type(args).__name__}")
        return args

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ToolCall | dict):
            return (self.id, self.name) == (
                other.get("id"),
                other.get("name"),
            ) and self.parsed() == other.get("args")
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)


def to_tool_call(call: Any) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    if isinstance(call, (dict, Mapping)):  # The first is far quicker to check.
        if "function" in call and isinstance(function := call["function"], Mapping):
            return to_tool_call({**function, "id": call.get("id")})
        if isinstance(name := call.get("name"), str):
            return ToolCall(name, call.get("arguments", call.get("args")), call.get("id"))
    raise InvalidUpdateError(f"{call!r:.120} is not a tool call. Use {{'name': ..., 'args': {{...}}}}.")


_USAGE_KEYS = (
    "input_tokens",
    "output_tokens",
    "total_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_RARE_USAGE_KEYS = ("cache_write_1h_tokens", "web_searches", "tier")


@pickled_as_fields
@frozen_dataclass(slots=True)
class Usage(ReadsAsDict):
    """Token counts. Input includes both cache counts, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_1h_tokens: int = 0
    """Those of `cache_write_tokens` that are kept for an hour, which costs more."""
    web_searches: int = 0
    """The searches that the provider ran, each of which has a price."""
    tier: str | None = None
    """A tier with prices of its own, such as `priority`, `fast` or `flex`. A sum over several is `mixed`."""

    @property
    def _keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*_USAGE_KEYS, *(key for key in _RARE_USAGE_KEYS if getattr(self, key)))

    @property
    def total_tokens(self) -> int:
        """The input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage | None") -> "Usage":
        if not other:  # A reply with no counts gives None, and `sum` starts with 0.
            return self
        tiers = {each.tier for each in (self, other) if each.tier or each.total_tokens}
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cache_write_1h_tokens + other.cache_write_1h_tokens,
            self.web_searches + other.web_searches,
            "mixed" if len(tiers) > 1 else next(iter(tiers), None),
        )

    __radd__ = __add__


def to_usage(counts: Mapping[str, Any]) -> Usage:
    """Read counts as `dict(usage)`, `usage_metadata` or Chat Completions gives them."""
    try:
        inputs, outputs = counts.get("input_token_details") or {}, counts.get("output_token_details") or {}
        return Usage(
            int(counts.get("input_tokens", counts.get("prompt_tokens", 0))),
            int(counts.get("output_tokens", counts.get("completion_tokens", 0))),
            int(counts.get("cache_read_tokens") or inputs.get("cache_read") or 0),
            int(counts.get("cache_write_tokens") or inputs.get("cache_creation") or 0),
            int(counts.get("reasoning_tokens") or outputs.get("reasoning") or 0),
            int(counts.get("cache_write_1h_tokens") or inputs.get("ephemeral_1h_input_tokens") or 0),
            int(counts.get("web_searches") or 0),
            _text_at(counts, "tier"),
        )
    except (AttributeError, TypeError, ValueError):
        raise InvalidUpdateError(f"Usage must be a dict of whole numbers, not {counts!r:.100}.") from None


register_type(TextPart, name="text")
register_type(ImagePart, name="image", sparse=True)
register_type(FilePart, name="file", sparse=True)
register_type(ToolCall, name="call", sparse=True)
register_type(Usage, name="usage", sparse=True)
