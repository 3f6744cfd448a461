import os

import pytest

from treadle import ConfigError
from treadle.mcp.servers import read_servers

EDITED = """// Servers for the café
{
  "inputs": [{"id": "region", "type": "promptString", "default": "north"}],
  "servers": {
    /* This one is local. */
    "near": {
      "command": "run",
      "args": ["${workspaceFolder}${/}a.py", "${input:region}", "http://a/*,]*/", "${f%.txt}",],
      "envFile": "keys.env", // The keys are there.
      "env": {"B": "mine", "C": null},
    },
    "off": {"command": "${input:key}", "enabled": false},
  },
}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_an_editor_keeps_it(tmp_path, encoding):
    path = tmp_path / ".vscode" / "mcp.json"
    path.parent.mkdir()
    path.write_text(EDITED, encoding, newline="\r\n")
    (tmp_path / "keys.env").write_text("A=José\nB=theirs\n", encoding, newline="\r\n")
    (server,) = read_servers(path)
    assert server.command == ("run", f"{tmp_path}{os.sep}a.py", "north", "http://a/*,]*/", "${f%.txt}")
    assert server.env == {"A": "José", "B": "mine"}


def test_other_editors_words():
    (server,) = read_servers(
        {"mcp": {"servers": {"a": {"serverUrl": "http://localhost/mcp"}}}, "theme": "dark"}
    )
    assert server.url == "http://localhost/mcp"
    assert read_servers({"context_servers": {"a": {"command": "npx -y a"}}})[0].command == ("npx", "-y", "a")
    assert read_servers({"command": "/opt/my tools/run"})[0].command == ("/opt/my tools/run",)
    zed = {"context_servers": {"a": {"command": {"path": "run", "args": ["x"]}}}}
    assert read_servers(zed)[0].command == ("run", "x")
    for names, offered in [(["read"], False), (["*"], True), ([{"name": "read"}], True)]:
        assert read_servers({"type": "local", "command": "run", "tools": names})[0].offers("write") is offered


def test_a_pasted_header_is_cleaned_or_refused():
    url = "http://localhost/mcp"
    assert read_servers({"url": url, "headers": {"A": "Bearer\u00a0key\n"}})[0].headers == {"A": "Bearer key"}
    with pytest.raises(ConfigError, match="its header 'A'"):
        read_servers({"url": url, "headers": {"A": "Bearer ke\u2026"}})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('"${input:api-key}"', "uses ${input:api-key}"),
        ('"${command:pick.folder}"', "uses ${command:pick.folder}"),
        ('"${{ secrets.KEY }}"', "uses ${{ secrets.KEY }}"),
        ('"${user_config.key}"', "uses ${user_config.key}"),
        ('"${env:NOT-SET(x86)}"', "NOT-SET(x86), which is not set"),
        (r'"C:\Users\sk-secret"', 'after the key "KEY". Write each backslash twice'),
        ('\u00a0"sk-secret"', "no-break spaces"),
        ("\u201csk-secret\u201d", "plain double quotation marks"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, value, message):
    (tmp_path / "mcp.json").write_text(f'{{"command": "run", "env": {{"KEY": {value}}}}}', "utf-8")
    with pytest.raises(ConfigError) as caught:
        read_servers(tmp_path / "mcp.json")
    assert message in str(caught.value) and "sk-secret" not in str(caught.value)
