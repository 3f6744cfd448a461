"""Porting each file of a folder."""

import ast
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher, unified_diff
from pathlib import Path
from tempfile import NamedTemporaryFile

import libcst as cst

from treadle.errors import ConfigError
from treadle.port import leftovers, names
from treadle.port.leftovers import Leftover
from treadle.port.notebooks import Notebook
from treadle.port.rewrite import rewrite
from treadle.port.survey import Survey

_NOT_THE_PROGRAM = {"__pycache__", "node_modules", "site-packages"}
_REQUIREMENTS = re.compile(
    r"pyproject\.toml|requirements.*\.(?:txt|in)|Pipfile|environment\.ya?ml|setup\.cfg"
)
_OF_INTEREST = re.compile(
    "|".join(
        ("langgraph", "langchain", "checkpoint", "treadle", leftovers.SQL.pattern, *names.BUILT_ON_LANGGRAPH)
    ),
    re.IGNORECASE,
)


@dataclass
class PortedFile:
    path: Path
    before: bytes = b""
    after: bytes = b""
    leftovers: list[Leftover] = field(default_factory=list)
    """What is left for a person to do, by its line in the file as it is on disk."""

    @property
    def changed(self) -> bool:
        return self.after != self.before

    def diff(self) -> Iterator[str]:
        before, after = ([*map(_text, code.splitlines())] for code in (self.before, self.after))
        return unified_diff(before, after, str(self.path), str(self.path), lineterm="")


def port_folder(folder: Path, *, write: bool = False) -> Iterator[PortedFile]:
    """Each file under a folder, or that one file, if it changes or has something left to do."""
    if not folder.exists():
        raise ConfigError(f"There is no folder {folder}.")
    paths = [*_files_under(folder)] if folder.is_dir() else [folder]
    own_packages = {path.parent.resolve().name for path in paths if path.name == "__init__.py"}
    own_packages &= {*names.BUILT_ON_LANGGRAPH}
    for path in paths:
        file = _port_file(path, own_packages, write)
        if file.changed or file.leftovers:
            yield file


def _files_under(folder: Path) -> Iterator[Path]:
    """Hidden folders, virtual environments and links are passed over: they hold other people's code."""
    for place, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if _is_the_programs(Path(place, name)))
        for path in (Path(place, name) for name in sorted(files)):
            is_wanted = path.suffix in (".py", ".pyi", ".ipynb", ".sql") or _REQUIREMENTS.fullmatch(path.name)
            if is_wanted and path.is_file() and not path.is_symlink():
                yield path


def _is_the_programs(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (folder.name.startswith(".") or folder.name in _NOT_THE_PROGRAM or is_environment)


def _port_file(path: Path, own_packages: Collection[str], write: bool) -> PortedFile:
    try:
        source = path.read_bytes()
        if path.suffix == ".sql":
            return PortedFile(path, leftovers=leftovers.in_sql(_text(source)))
        if _REQUIREMENTS.fullmatch(path.name):
            return PortedFile(path, leftovers=leftovers.in_requirements(_text(source)))
        port = _port_notebook if path.suffix == ".ipynb" else _port_module
        file = PortedFile(path, source, *port(source, own_packages, write))
        if write and file.changed:
            _replace(path.resolve(), file.after)
        return file
    except cst.ParserSyntaxError as error:
        line, problem = error.editor_line, "does not parse"
    except (SyntaxError, ValueError, RecursionError, cst.CSTValidationError) as error:
        line, problem = 1, f"does not parse ({error})"
    except OSError as error:
        line, problem = 1, f"cannot be read or written ({error.strerror})"
    advice = f"This file {problem}, and was left as it is. Mend it and port again."
    return PortedFile(path, leftovers=[Leftover(line, advice)])


def _port_module(source: bytes, own_packages: Collection[str], write: bool) -> tuple[bytes, list[Leftover]]:
    if not _OF_INTEREST.search(_text(source)):
        # Python's own parser is far quicker. It refuses a newer Python's syntax, which libcst then reads.
        with suppress(SyntaxError, MemoryError), warnings.catch_warnings(action="ignore"):
            ast.parse(source)
            return source, []
    module = cst.parse_module(source)
    ported, left = _ported(module, own_packages, write)
    return source if ported.code == module.code else ported.bytes, left


def _port_notebook(source: bytes, own_packages: Collection[str], write: bool) -> tuple[bytes, list[Leftover]]:
    notebook = Notebook(source)
    ported, left = _ported(cst.parse_module(notebook.code), own_packages, write)
    located = [notebook.located(each, ported.code if write else notebook.code) for each in left]
    after = source if ported.code == notebook.code else notebook.with_code(ported.code)
    return after, notebook.unread + located


def _ported(
    module: cst.Module, own_packages: Collection[str], write: bool
) -> tuple[cst.Module, list[Leftover]]:
    ported = rewrite(module, Survey(module, own_packages))
    left = leftovers.in_python(ported, Survey(ported, own_packages))
    if left and not write:
        lines = _lines_before(module.code, ported.code)
        left = [each._replace(line=lines[each.line - 1]) for each in left]
    return ported, left


def _lines_before(before: str, after: str) -> list[int]:
    """For each line of the ported code, the number of the line that it came from."""
    matcher = SequenceMatcher(None, re.split(r"\r\n?|\n", before), re.split(r"\r\n?|\n", after))
    return [
        max(1, min(start + offset + 1, end))
        for _, start, end, new_start, new_end in matcher.get_opcodes()
        for offset in range(new_end - new_start)
    ]


def _replace(path: Path, content: bytes) -> None:
    """A full disk or a crash leaves the old file whole."""
    with NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as new:
        try:
            new.write(content)
            new.close()
            shutil.copymode(path, new.name)
            os.replace(new.name, path)
        finally:
            Path(new.name).unlink(missing_ok=True)


def _text(source: bytes) -> str:
    return source.decode(errors="replace")
