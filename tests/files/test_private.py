import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from treadle import AIMessage, Folder, SqliteSaver, create_agent
from treadle.storage.log.export import dump_export, export_thread
from treadle.testing import ScriptedModel
from treadle_tools import Reports, Tables

THREAD = {"configurable": {"thread_id": "t"}}


def chat(saver, *replies, tools=()):
    agent = create_agent(ScriptedModel([*replies, "Noted."]), tools, checkpointer=saver)
    return agent.invoke({"messages": "My password is swordfish."}, THREAD)["messages"]


def assert_only_notes_can_be_used(root):
    folder, tables = Folder(root), Tables(root)
    assert folder.list_files() == "notes.txt (4 bytes)"
    assert folder.search_files("swordfish") == "Nothing contains 'swordfish'."
    others = {path.name for path in root.iterdir()} - {"notes.txt"}
    assert others
    for name in others:
        for use in (folder.read_file, folder.list_files, tables.describe_data):
            with pytest.raises(PermissionError):
                use(name)
        with pytest.raises(PermissionError):
            tables.query_data(name, "SELECT * FROM treadle_records")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "notes.txt").write_text("Tea.")
    return tmp_path


def test_a_database_in_use_is_private_under_every_name(root):
    def look() -> str:
        """Runs in the middle of a turn, when the log and the lock file exist too."""
        for number, path in enumerate(sorted(root.glob("threads.db*"))):
            os.link(path, root / f"hard{number}.csv")
            (root / f"soft{number}.txt").symlink_to(path)
        assert_only_notes_can_be_used(root)
        return "private"

    with SqliteSaver(root / "threads.db") as saver:
        messages = chat(saver, AIMessage(tool_calls=[{"name": "look", "args": {}}]), tools=[look])
    assert messages[2].text == "private"


def test_copies_exports_dumps_and_env_files_are_private(root):
    with SqliteSaver(root / "threads.db") as saver:
        chat(saver)
        export = dump_export(export_thread(saver, "t"))
    shutil.copy(root / "threads.db", root / "sales.csv")
    with closing(sqlite3.connect(root / "threads.db")) as database:
        (root / "backup.sql").write_text("\n".join(database.iterdump()))
    (root / "chat.txt").write_bytes(export)
    (root / "redirected.json").write_text(export.decode(), "utf-16")
    for name in (".env", "prod.env"):
        (root / name).write_text("KEY=swordfish")
    os.link(root / ".env", root / "settings.txt")
    assert_only_notes_can_be_used(root)
    with pytest.raises(PermissionError):
        Folder(root).resolve("threads.db-wal")
    os.link(root / "threads.db", root / "report.md")
    with pytest.raises(PermissionError):
        Reports(root).write_report("report.md", "Text")


def test_files_that_only_look_alike_are_not_private(root):
    texts = {
        "travel-journal": "Day 1",
        "block.txt": "x" * 32768,
        "about.md": 'It has "format": "treadle-thread"',
    }
    for name, text in texts.items():
        (root / name).write_text(text)
    with (root / "block.txt").open():
        assert [Folder(root).text(name) for name in texts] == list(texts.values())


@pytest.mark.skipif(not Path("/proc/locks").exists(), reason="Only Linux lists its locks.")
@pytest.mark.parametrize("table", ["treadle_format", "sales"])
def test_looking_at_a_folder_drops_no_lock_of_this_process(root, table):
    def locks():
        lines = Path("/proc/locks").read_text().splitlines()
        return {tuple(line.split()[-3:]) for line in lines if f" {os.getpid()} " in line}

    with closing(sqlite3.connect(root / "live.db")) as database:
        database.executescript(f"PRAGMA journal_mode = WAL; CREATE TABLE {table} (n)")
        for suffix in ("", "-wal", "-shm"):
            os.link(root / f"live.db{suffix}", root / f"link{len(suffix)}{suffix[1:]}.txt")
        before = locks()
        assert len(before) >= 2
        assert Folder(root).search_files("tea") == "notes.txt:1: Tea."
        if table == "sales":
            assert Tables(root).query_data("live.db", "SELECT count(*) AS n FROM sales") == "n\n0"
        assert locks() >= before


def test_importing_the_file_tools_loads_no_driver():
    program = "import sys, treadle.files; print({'sqlite3', 'charset_normalizer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_mcp_configs_are_private(root):
    command = '{"a": {"command": "run", "args": ["swordfish"]}}'
    (root / "mcp.json").write_text(command)
    (root / "desktop.json.bak").write_text(f'{{"theme": "{"x" * 9000}", "mcpServers": {command}}}', "utf-16")
    (root / "settings.jsonc").write_text(f'// Mine\n{{"mcp": {{"servers": {command}}}}}')
    (root / "one.txt").write_text('{"url": "http://localhost", "headers": {"X-Api-Key": "swordfish"}}')
    assert_only_notes_can_be_used(root)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("README.md", '# Set-up\n{"mcpServers": {"a": {"command": "run"}}}'),
        ("config.js", '// An example\nconst a = {"mcpServers": {"a": {"command": "run"}}}'),
        ("openapi.json", '{"servers": [{"url": "/"}], "type": "http"}'),
        ("package.json", '{"env": {"NODE_ENV": "test", "API_KEY": "${KEY}"}}'),
    ],
)
def test_what_only_resembles_an_mcp_config_can_be_read(root, name, text):
    (root / name).write_text(text)
    assert Folder(root).read_file(name) == text
