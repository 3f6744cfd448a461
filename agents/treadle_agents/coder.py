"""An agent for long tasks on the files of a folder, with a plan, skills, helpers and any number of tools."""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from treadle import Agent, Budget, ChatModel, CodeMode, Plan, Skills, ToolSearch, Workspace, create_agent
from treadle_agents.defaults import default_model, window_for

SKILL_FOLDERS = (".agents/skills", ".claude/skills", "skills")
MOST_LISTED_TOOLS = 20

PROMPT = """\
You work on the files of a folder until the task is done. Look before you change anything, and make the
smallest change that does the job. The user approves each change. Do not repeat one that is rejected.
Give large parts of the task that do not depend on each other to helper, all in one reply.
You cannot run the folder's programs or tests, so end by saying what you changed and what to check."""

HELPER = """\
Do the one task that you are given on the files of the folder, and no more. Others may be working beside you.
End with a short report of what you found and what you changed."""


def create_coder(
    model: ChatModel | str | None = None, tools: Iterable[Any] = (), *, folder: str | os.PathLike[str] = "."
) -> Agent:
    """An agent that reads and edits the files under `folder`. Many `tools` are searched, and not listed.

    With the `code` extra, it can also call its tools from code in a sandbox.
    """
    model, tools = model or default_model(), list(tools)
    places = [place for name in SKILL_FOLDERS if (place := Path(folder, name).expanduser()).is_dir()]
    shared = [Workspace(folder), *([Skills(*places)] if places else [])]
    helper = create_agent(
        model,
        name="helper",
        description="Does one part of a task on the same files. Tell it all that it needs to know.",
        system_prompt=HELPER,
        middleware=shared,
        max_context_tokens=window_for(model),
        summarize=True,
    )
    are_many, has_code = len(tools) > MOST_LISTED_TOOLS, find_spec("pydantic_monty") is not None
    more = [*([ToolSearch(tools)] if are_many else []), *([CodeMode(keep_listed=True)] if has_code else [])]
    return create_agent(
        model,
        [helper] if are_many else [helper, *tools],
        name="coder",
        description="Works on the files in the working folder, by a plan. You approve each change as a diff.",
        system_prompt=PROMPT,
        middleware=[*shared, Plan(), *more],
        max_context_tokens=window_for(model),
        summarize=True,
        budget=Budget(model_calls=300),
    )
