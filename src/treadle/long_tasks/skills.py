"""Skills in the open Agent Skills format: a folder for each, with a SKILL.md that opens with YAML."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

from treadle.errors import ConfigError, did_you_mean
from treadle.files import Folder, read_page
from treadle.flows import Flow
from treadle.graph import Command, Task
from treadle.long_tasks.reminders import kept, most_recent_last, results_sent, with_reminder
from treadle.middleware import Middleware, ModelCallRequest

LONGEST_NAME = 64
LONGEST_DESCRIPTION = 1024
LONGEST_FRONT_MATTER = 20_000
PAGE = 30_000
"""Enough for the whole of a SKILL.md of the size that the format recommends."""

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]|(?<![^\s:])\xa0")
_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_INSTRUCTIONS = (
    "Skills are instructions for kinds of task. Before you start on a task that one of these fits, "
    "read it with read_skill, and follow it."
)


class SkillsState(TypedDict, total=False):
    loaded_skills: Annotated[list[str], most_recent_last]


@dataclass(frozen=True)
class _Skill:
    name: str
    description: str
    folder: Folder
    file: str


class Skills(Middleware):
    """Lists the skills of a folder in the prompt, and lets the model read one, and its files, on demand."""

    state_schema = SkillsState
    innermost = True

    def __init__(self, folder: str | os.PathLike[str], *more: str | os.PathLike[str]) -> None:
        """Of two skills with one name, that of the earlier folder counts."""
        self._skills: dict[str, _Skill] = {}
        for each in (folder, *more):
            for name, skill in _read_all(Path(each).expanduser().absolute()).items():
                self._skills.setdefault(name, skill)
        if self._skills:
            lines = [f"- {skill.name}: {skill.description}" for skill in self._skills.values()]
            self.instructions = "\n".join([_INSTRUCTIONS, *lines])
            self.tools = (self.read_skill,)

    def read_skill(self, name: str, path: str = "", start_line: int = 1, start_column: int = 1) -> Any:
        """Read a skill's instructions, or one of the files that come with it.

        Args:
            name: The skill.
            path: A file or folder of the skill. Leave it out for the instructions.
            start_line: Where to begin, in a long file.
            start_column: Where to begin, in a long line.
        """
        if (skill := self._skills.get(name)) is None:
            raise ValueError(f"There is no skill {name!r:.80}. {did_you_mean(name, self._skills)}")
        if path and path != skill.file:
            return _read_resource(skill, path, start_line, start_column)
        body = _split(skill.folder.text(skill.file))[1]
        page = f"{_heading(name)}\n{read_page(body, start_line, start_column, size=PAGE)}"
        files = skill.folder.list_files().splitlines()
        if others := [line for line in files if not line.startswith(f"{skill.file} (")]:
            page += "\n\nIts files, which read_skill gives by their path:\n" + "\n".join(others)
        return [page, Command(update={"loaded_skills": [name]})]

    def wrap_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[Any]:
        if loaded := kept(request.task, self):
            sent = results_sent(request)
            if lost := [name for name in loaded if name in self._skills and _heading(name) not in sent]:
                request = with_reminder(request, _reminder(lost))
        return (yield from handler(request))

    def longest_reminder(self, task: Task) -> str:
        return _reminder(loaded) if (loaded := kept(task, self)) else ""


def _reminder(lost: list[str]) -> str:
    return f"Earlier you read these skills: {', '.join(lost)}. Read again any that still applies."


def _heading(name: str) -> str:
    return f"The skill {name} says:"


def _read_resource(skill: _Skill, path: str, start_line: int, start_column: int) -> str:
    path = path.replace("\\", "/")  # A skill that was written on Windows may spell its paths so.
    try:
        if skill.folder.resolve(path).is_dir():
            return skill.folder.list_files(path)
        return skill.folder.read_file(path, start_line, start_column)
    except FileNotFoundError:
        raise ValueError(f"The skill {skill.name} has no {path!r}. The path '.' lists its files.") from None


def _read_all(root: Path) -> dict[str, _Skill]:
    if not root.is_dir():
        raise ConfigError(f"There is no folder {root}. Give Skills a folder that holds NAME/SKILL.md.")
    if own := _skill_file(root):
        folders = {root: own}
    else:
        inside = [each for each in sorted(root.iterdir()) if each.is_dir() and not each.name.startswith(".")]
        folders = {folder: file for folder in inside if (file := _skill_file(folder))}
    skills, problems = {}, []
    for folder, file in folders.items():
        try:
            skill = _read(folder, file)
            skills[skill.name] = skill
        except (OSError, ValueError) as error:
            problems.append(f"{folder / file} is not a valid skill. {error}")
    if problems:
        raise ConfigError("\n".join(problems))
    return skills


def _skill_file(folder: Path) -> str | None:
    """On Windows a name's letter case does not matter, and Notepad may add `.txt` unseen."""
    names = sorted(entry.name for entry in folder.iterdir())
    return next((name for name in names if name.lower() in ("skill.md", "skill.md.txt")), None)


def _read(path: Path, file: str) -> _Skill:
    folder = Folder(path)
    fields = _fields(_split(folder.text(file))[0])
    name, description = (_text_field(fields, key) for key in ("name", "description"))
    name = unicodedata.normalize("NFKC", name)
    if len(name) > LONGEST_NAME or name != name.lower() or not _NAME.fullmatch(name):
        raise ValueError(
            f"Its name {name!r:.80} must be up to {LONGEST_NAME} lower-case letters and digits, "
            "with single hyphens between words."
        )
    if name != unicodedata.normalize("NFKC", path.name):
        raise ValueError(f"Its name {name!r} must be that of its folder, {path.name!r}. Rename one of them.")
    if len(description) > LONGEST_DESCRIPTION:
        raise ValueError(f"Its description is over {LONGEST_DESCRIPTION} characters. Move some to the body.")
    return _Skill(name, description, folder, file)


def _split(text: str) -> tuple[str, str]:
    """The front matter and the body."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (found := _FRONT_MATTER.match(text)) is None:
        raise ValueError("It must open with YAML front matter between two lines of three hyphens.")
    # The blank lines keep the line numbers that YAML's errors give.
    return "\n" * text.count("\n", 0, found.start(1)) + found[1], text[found.end() :].strip("\n")


def _fields(front_matter: str) -> dict[str, Any]:
    import yaml

    if len(front_matter) > LONGEST_FRONT_MATTER:
        raise ValueError(f"Its front matter is over {LONGEST_FRONT_MATTER:,} characters.")
    try:
        # This loader makes only text, lists and dicts, so `name: 2024` and `description: No` stay as typed.
        fields = yaml.load(front_matter, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"Its front matter is not YAML{_cause(error, front_matter)}") from None
    return fields if isinstance(fields, dict) else {}


def _cause(error: Exception, text: str) -> str:
    if unseen := _UNSEEN.search(text):
        line = text.count("\n", 0, unseen.start()) + 1
        return f", on line {line}: it has the invisible character {unseen[0]!a}. Type that line again."
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
    return (
        f"{f', on line {mark.line + 1}' if mark else ''}: {problem}. "
        "Indent with spaces, and put quotation marks around a value that has a colon."
    )


def _text_field(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key, "")
    if not isinstance(value, str):
        raise ValueError(f"Its {key} must be text. Put quotation marks around it.")
    if not value.strip():
        raise ValueError(f"Its front matter has no {key}. Add a line `{key}: ...`.")
    return " ".join(value.split())
