"""The `${...}` variables that editors allow in an MCP config. Each gets its value, or is refused by name."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.errors import ConfigError

_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_]+)[:.](?=[\w$]))?([^{}]*?)(?::-([^}]*))?\}")
_WORKFLOW_VARIABLE = re.compile(r"\$\{\{ *[\w.-]+ *\}\}")
_EDITOR_FOLDERS = (".vscode", ".cursor", ".roo", ".gemini", ".zed")


class Variables:
    """What one server's variables stand for. `file` and `config` are where that server is described."""

    def __init__(self, who: str, file: Path | None, config: Mapping[str, Any]) -> None:
        self._who = who
        folder = file.absolute().parent if file else Path.cwd()
        self.workspace = folder.parent if folder.name in _EDITOR_FOLDERS else folder
        inputs = config["inputs"] if isinstance(config.get("inputs"), list) else []
        self._defaults = {
            str(each.get("id")): each.get("default") for each in inputs if isinstance(each, Mapping)
        }
        self.secrets: list[str] = []
        """The values that were put in and may be keys."""

    def fill(self, text: str) -> str:
        if found := _WORKFLOW_VARIABLE.search(text):
            raise self._unknown(found[0])
        return _VARIABLE.sub(self._value, text)

    def _value(self, found: re.Match[str]) -> str:
        source, name, default = found.groups()
        if source == "input" and isinstance(value := self._defaults.get(name), str) and value:
            self.secrets.append(value)
            return value
        if source == "env":
            return self._from_environment(name, default)
        if source is None and (path := self._path(name)) is not None and name not in os.environ:
            return path
        if source is None and re.fullmatch(r"\w+", name):
            return self._from_environment(name, default)
        if source is None or name[0].isdigit():
            return found[0]  # This is a shell's own syntax, such as ${name%.txt} or ${name:0:3}.
        raise self._unknown(found[0].partition(":-")[0])

    def _unknown(self, variable: str) -> ConfigError:
        return ConfigError(
            f"{self._who} uses {variable}, which only an editor can fill in. "
            "Put the value in an environment variable, and write ${env:NAME} in its place."
        )

    def _from_environment(self, name: str, default: str | None) -> str:
        if value := os.environ.get(name):
            self.secrets.append(value)
            return value
        if default is None and value is None:
            raise ConfigError(f"{self._who} needs the environment variable {name}, which is not set.")
        return default or ""

    def _path(self, name: str) -> str | None:
        return {
            "workspaceFolder": str(self.workspace),
            "workspaceRoot": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "userHome": os.path.expanduser("~"),
            "cwd": os.getcwd(),
            "pathSeparator": os.sep,
            "/": os.sep,
        }.get(name)
