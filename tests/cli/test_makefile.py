import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize(
    ("env", "dotenv", "args", "installs_local"),
    [
        ({}, "", "", True),
        ({"OPENAI_API_KEY": ""}, '# ANTHROPIC_API_KEY=old\nOPENAI_API_KEY=""\n', "", True),
        ({"OPENAI_API_KEY": "sk-1"}, "", "", False),
        ({}, 'export ANTHROPIC_API_KEY="sk-1"\n', "", False),
        ({}, "\ufeffOPENAI_API_KEY=sk-1\r\n", "", False),
        ({}, "\0".join("OPENAI_API_KEY=sk-1\n"), "", False),
        ({}, "", "--model ollama:qwen", False),
        ({"OPENAI_API_KEY": "sk-1"}, "", "--model local:", True),
    ],
)
def test_make_chat_takes_the_local_extra_only_when_it_is_needed(tmp_path, env, dotenv, args, installs_local):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".env").write_text(dotenv)
    command = ["make", "--dry-run", "chat", f"ARGS={args}"]
    plan = subprocess.check_output(
        command,
        cwd=tmp_path,
        env={"PATH": os.pathsep.join([os.defpath, str(Path(shutil.which("make")).parent)]), **env},
        text=True,
    )
    assert (".[local]" in plan) == installs_local
    assert f"treadle chat {args}" in plan
