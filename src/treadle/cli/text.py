"""Making other people's text safe to show in a terminal."""

import os
import re
from typing import TYPE_CHECKING

from treadle.errors import TreadleError

if TYPE_CHECKING:
    from rich.console import Console

# Control characters but tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: object) -> str:
    """The text with whatever a terminal would obey spelt out, such as `\\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object, limit: int | None = None) -> str:
    """Safe text on one line, cut to `limit` characters."""
    line = " ".join(safe(text).split())
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def error_line(error: BaseException) -> str:
    """An error and its notes on one line. Treadle's own errors need no class name to be understood."""
    kind = "" if isinstance(error, TreadleError) else f"{type(error).__name__}: "
    notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
    stop = "." if notes and not str(error).endswith((".", "?", "!")) else ""
    return one_line(f"{kind}{error}{stop}{notes}")


def wants_tracebacks() -> bool:
    return bool(os.environ.get("TREADLE_DEBUG"))


def make_console(*, stderr: bool = False) -> "Console":
    """A rich console that takes strings as they are: no markup, emoji codes or highlighting."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
