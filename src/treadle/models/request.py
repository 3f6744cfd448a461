"""What a model is asked, in no provider's terms."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from unicodedata import normalize
from zlib import crc32

from treadle.errors import ConfigError
from treadle.messages import AnyMessage, SystemMessage
from treadle.messages.frozen import FrozenList, frozen
from treadle.messages.parts import ReadsAsDict
from treadle.messages.repair import legal_name


@dataclass(frozen=True, slots=True)
class ToolSpec(ReadsAsDict):
    """All that a model knows of a tool. `parameters` is a JSON schema."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    native: Mapping[str, Any] | None = None
    """The declaration of a provider's own tool, such as its web search, which is sent as it is."""
    _keys = ("name", "description", "parameters")

    def __post_init__(self) -> None:
        if self.name != legal_name(self.name):
            raise ConfigError(
                f"Models refuse the tool name {self.name!r}. Use 1 to 64 ASCII letters, digits, '_' or '-', "
                f"such as {distinct_name(self.name)!r}."
            )


def distinct_name(name: str) -> str:
    """A name that every provider takes. Names that differ in another script, or far along, stay apart."""
    if name.isascii() and len(name) <= 64:
        return legal_name(name)
    readable = normalize("NFKD", name).encode("ascii", "ignore").decode()
    return f"{legal_name(readable or 'agent')[:55].rstrip('_')}_{crc32(name.encode(errors='replace')):08x}"


def provider_tool(tool: object) -> ToolSpec | None:
    """The spec of a tool that its provider runs, or None if this is any other kind of tool."""
    if isinstance(tool, ToolSpec):
        return tool if tool.native is not None else None
    if not isinstance(tool, Mapping) or not isinstance(kind := tool.get("type"), str):
        return None
    # Anthropic calls an ordinary tool "custom", and a bare JSON schema has the type "object".
    if kind in ("function", "object") or "input_schema" in tool or "function" in tool:
        return None
    label = tool.get("server_label") or tool.get("mcp_server_name")
    name = tool.get("name") or (f"{kind}_{label}" if label else kind)
    return ToolSpec(legal_name(str(name)), native=dict(tool))


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """The shape that a reply must have. `parse` turns its JSON text into a value, or raises ValueError."""

    name: str
    schema: Mapping[str, Any]
    parse: Callable[[str], Any] = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """One call to a model. It can also be read as the sequence of its messages."""

    messages: tuple[AnyMessage, ...] = ()
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: str | None = None
    """`auto`, `none`, `required` or a tool's name."""
    response_format: OutputFormat | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Provider parameters for this call, over the model's own."""
    silent: bool = False
    """Keeps the reply's tokens out of the run's streams."""

    def __post_init__(self) -> None:
        if type(self.messages) is not FrozenList or type(self.tools) is not FrozenList:
            object.__setattr__(self, "messages", frozen(self.messages))
            object.__setattr__(self, "tools", frozen(self.tools))

    @property
    def system_prompt(self) -> str | None:
        """The text of the first message if it is a system message, or else None."""
        first = next(iter(self.messages), None)
        return first.text if isinstance(first, SystemMessage) else None

    def replace(self, **changes: Any) -> "ModelRequest":
        """A copy with these fields changed."""
        return replace(self, **changes)

    def __len__(self) -> int:
        return len(self.messages)

    def __iter__(self) -> Iterator[AnyMessage]:
        return iter(self.messages)

    def __getitem__(self, key: int | slice | str) -> Any:
        """A message by its place, or a field by its name."""
        if not isinstance(key, str):
            return self.messages[key]
        if key not in self.__dataclass_fields__ and key != "system_prompt":
            raise KeyError(key)
        return getattr(self, key)
