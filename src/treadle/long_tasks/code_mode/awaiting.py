"""Making code that takes tools for coroutines work as its author meant.

A tool is a plain function in the sandbox, yet models often write `await asyncio.gather(f(), g())`. By then
the calls have been made, and Monty refuses to await their results. So the code is edited before it runs:
anything can be awaited, `gather` awaits its items one after another, and a task runs to its end where it is
made. Every line keeps its number.
"""

import ast
import re
from collections.abc import Iterator
from itertools import accumulate

HELPERS = """
async def _awaited(item):
    return await item if type(item).__name__ == "coroutine" else item

async def _gather(*items, return_exceptions=False):
    results = []
    for item in items:
        try:
            results.append(await _awaited(item))
        except Exception as error:
            if not return_exceptions:
                raise
            results.append(error)
    return results
"""
"""The sandbox must run this before any code that was edited."""

_STAND_INS = {"gather": "_gather", "create_task": "await _awaited", "ensure_future": "await _awaited"}
_LONGEST_CODE = 200_000


def with_lenient_awaits(code: str) -> str:
    """Code that cannot be parsed comes back as it is, for Monty to say what is wrong."""
    if len(code) > _LONGEST_CODE or not re.search(r"\b(await|asyncio)\b", code):
        return code
    try:
        # Python would print a warning for each unknown escape, so all are masked by text as long.
        tree, source = ast.parse(re.sub(r"\\[ -~]", "__", code)), code.encode()
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return code
    pieces, done = [], 0
    for start, end, text in sorted(_edits(tree, source)):
        pieces += [source[done:start], text.encode()]
        done = end
    return b"".join([*pieces, source[done:]]).decode()


def _edits(tree: ast.AST, source: bytes) -> Iterator[tuple[int, int, str]]:
    """The bounds of each piece to replace, in bytes, and the text for it."""
    lines = [0, *accumulate(map(len, source.splitlines(keepends=True)))]
    stand_ins = _spellings(tree)
    for node in ast.walk(tree):
        if not isinstance(node, ast.Await | ast.Attribute | ast.Name):
            continue
        start = lines[node.lineno - 1] + node.col_offset
        end = lines[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
        if isinstance(node, ast.Await):
            if source.startswith(b"await", start):  # Python 3.11 may misplace what is inside an f-string.
                yield start, start + len("await"), "await _awaited("
                yield end, end, ")"
        elif isinstance(node.ctx, ast.Load) and end - start < 100 and source[start:end] in stand_ins:
            yield start, end, stand_ins[source[start:end]]


def _spellings(tree: ast.AST) -> dict[bytes, str]:
    """The names that the code's imports give to asyncio's functions, each with its stand-in."""
    found: dict[bytes, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for module in (each.asname or each.name for each in node.names if each.name == "asyncio"):
                found |= {f"{module}.{name}".encode(): other for name, other in _STAND_INS.items()}
        elif isinstance(node, ast.ImportFrom) and node.module == "asyncio":
            gathers = (each.asname or each.name for each in node.names if each.name == "gather")
            found |= {name.encode(): _STAND_INS["gather"] for name in gathers}
    return found
