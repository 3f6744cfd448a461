"""As much of a `BaseTool` as the code that runs one needs."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from treadle.flows.methods import Method
from treadle.messages import ToolCall
from treadle.models import ToolSpec
from treadle.tools.results import Result


class Executable(Protocol):
    spec: ToolSpec
    needs_approval: bool | Callable[..., Any]
    timeout: float | None
    response_format: Literal["content", "content_and_artifact"]
    sequential: bool
    only_steers: bool
    reads_runtime: bool

    @property
    def name(self) -> str: ...

    def parse(self, call: ToolCall) -> dict[str, Any]: ...

    def method(self) -> Method | None: ...

    def previewer(self) -> Method | None: ...

    def to_result(self, call: ToolCall, value: Any, messages_key: str = "messages") -> Result: ...
