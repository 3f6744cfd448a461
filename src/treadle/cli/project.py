"""A folder's `langgraph.json`: its graphs by name, where its code is, its environment and its store."""

import os
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from treadle.cli.environment import load_env_file
from treadle.errors import ConfigError
from treadle.files import decode_text

FILE_NAME = "langgraph.json"

_NOT_APPLIED = {
    "auth": "Give --token, or write an auth hook as docs/end-users.md shows.",
    "http": "For routes of your own, mount create_app in your app. For CORS, give --cors.",
    "checkpointer": "Threads are kept until you delete them, as with `treadle threads prune`.",
}


class _Graph(BaseModel):
    path: str


class _Store(BaseModel):
    index: dict[str, Any] | None = None
    ttl: dict[str, Any] | None = None


class Project(BaseModel, extra="allow"):
    graphs: dict[str, str | _Graph] = {}
    dependencies: list[str] = []
    env: str | dict[str, str | int | float | bool] | None = None
    store: _Store | None = None

    @property
    def targets(self) -> dict[str, str]:
        """Each graph's TARGET, by its name."""
        return {name: each if isinstance(each, str) else each.path for name, each in self.graphs.items()}

    @property
    def roots(self) -> list[Path]:
        """The folders that its code is imported from, as installing its dependencies would arrange."""
        folders = [Path(each).resolve() for each in (*self.dependencies, ".") if each.startswith(".")]
        roots = [root for folder in folders for root in _roots_of(folder) if root.is_dir()]
        return list(dict.fromkeys(roots))

    @property
    def warnings(self) -> list[str]:
        """Settings that guard or change a server, and that Treadle does not take from here."""
        given = [key for key in _NOT_APPLIED if (self.model_extra or {}).get(key)]
        return [f"{FILE_NAME}'s {key!r} is not applied. {_NOT_APPLIED[key]}" for key in given]

    def enter(self) -> None:
        """Make its code importable, and set its variables, except those that are set already."""
        sys.path[:0] = [str(root) for root in self.roots if str(root) not in sys.path]
        if isinstance(self.env, str):
            load_env_file(self.env)
        else:
            for name, value in (self.env or {}).items():
                os.environ.setdefault(name, str(value))


def _roots_of(folder: Path) -> list[Path]:
    """A dependency is a package itself, or holds its packages, perhaps under `src`."""
    is_package = (folder / "__init__.py").is_file()
    return [folder / "src", folder, *([folder.parent] if is_package else [])]


def find_project() -> Project | None:
    """The project in the present folder, if there is one."""
    path = Path(FILE_NAME)
    if not path.is_file():
        return None
    try:
        return Project.model_validate_json(decode_text(path.read_bytes(), FILE_NAME))
    except ValidationError as error:
        problem = error.errors()[0]
        place = f" at {problem['loc'][0]!r}" if problem["loc"] else ""
        raise ConfigError(f"{FILE_NAME} is not valid{place}: {problem['msg']}.") from None
