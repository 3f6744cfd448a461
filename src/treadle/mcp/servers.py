"""The ways to say where MCP servers are, read into one shape."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import jsonc
from dotenv import dotenv_values

from treadle.errors import ConfigError, did_you_mean
from treadle.files import decode_text
from treadle.files.env import env_stream
from treadle.mcp.variables import Variables

_LIST_KEYS = ("mcpServers", "servers", "context_servers")
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_TRANSPORTS = ("stdio", "local", "http", "streamable-http", "streamable_http", "streamablehttp", "sse")
_SHORTEST_SECRET = 8
_ADVICE = {
    **dict.fromkeys("'\u201c\u201d", 'Use plain double quotation marks, like "this"'),
    "`": "Remove the ``` lines around it",
    "\u00a0": "It has no-break spaces, as text copied from a web page does. Replace them with plain ones",
}
_SHAPE = '{"mcpServers": {"NAME": {"command": "...", "args": [...]}, "OTHER": {"url": "https://..."}}}'


@dataclass(frozen=True, repr=False)
class Server:
    """One server. Only its name is fit to show, since keys turn up in the other fields."""

    name: str
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    sse: bool = False
    substituted: tuple[str, ...] = ()
    """What `${NAME}` stood for."""
    only_tools: tuple[str, ...] | None = None
    hidden_tools: tuple[str, ...] = ()

    def offers(self, tool: str) -> bool:
        return tool not in self.hidden_tools and (self.only_tools is None or tool in self.only_tools)

    def redact(self, text: str) -> str:
        url = urlsplit(self.url)
        secrets = {*self.env.values(), *self.substituted, self.url, url.password or ""}
        secrets.update(value for _, value in parse_qsl(url.query))
        secrets.update(word for value in self.headers.values() for word in value.split())
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


def read_servers(given: Any) -> list[Server]:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_config_file(given)):
        return _from_file(Path(given).expanduser())
    if isinstance(given, str):
        given = {"url": given} if "://" in given.partition(" ")[0] else _split(given)
    elif isinstance(given, list | tuple) and given:
        given = {"command": given[0], "args": given[1:]}
    if isinstance(given, Mapping):
        return list(_from_mapping(given))
    raise ConfigError(f"Give mcp_tools a URL, a command line, or a dict or JSON file such as {_SHAPE}.")


def _is_config_file(text: str) -> bool:
    """A command line may end in .json too, as in `server --config c.json`."""
    is_one_word = " " not in text and "://" not in text
    return text.lower().endswith((".json", ".jsonc")) and (
        is_one_word or os.path.isfile(os.path.expanduser(text))
    )


def _from_file(path: Path) -> list[Server]:
    try:
        config = jsonc.loads(decode_text(path.read_bytes(), "it"))
    except OSError as error:
        raise ConfigError(f"Cannot read the MCP servers in {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON ({_fault(error)}). It should look like {_SHAPE}.") from None
    try:
        return list(_from_mapping(config, path))
    except ConfigError as error:
        error.add_note(f"in {path}")
        raise


def _fault(error: Exception) -> str:
    """What is wrong and after which key. The parser's line numbers do not count comments, so mislead."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error).rstrip(".")
    keys = re.findall(r'("[\w.-]{1,60}")\s*:', error.doc[: error.pos])
    fault = f"{error.msg.removesuffix(' at')}, {f'after the key {keys[-1]}' if keys else 'at its start'}"
    if "escape" in error.msg:
        return f"{fault}. Write each backslash twice"
    advice = _ADVICE.get(error.doc[error.pos : error.pos + 1]) if error.doc.strip() else "The file is empty"
    return f"{fault}. {advice}" if advice else fault


def _from_mapping(config: Any, file: Path | None = None) -> Iterator[Server]:
    entries = None
    if isinstance(config, Mapping):
        if any(isinstance(config.get(key), str | os.PathLike) for key in ("command", *_URL_KEYS)):
            yield _Entry("", config, file, config).server()
            return
        # VS Code's settings.json keeps the same description under "mcp".
        if isinstance(inner := config.get("mcp"), Mapping) and "servers" in inner:
            config = inner
        entries = next((config[key] for key in _LIST_KEYS if key in config), config or None)
    if not isinstance(entries, Mapping) or not all(isinstance(each, Mapping) for each in entries.values()):
        raise ConfigError(f"This does not describe MCP servers. It should look like {_SHAPE}.")
    for name, entry in entries.items():
        if not entry.get("disabled") and entry.get("enabled") is not False:
            yield _Entry(str(name), entry, file, config).server()


def _split(command_line: str) -> dict[str, Any]:
    try:
        command, *args = shlex.split(command_line, posix=os.name != "nt")
    except ValueError:
        raise ConfigError("The MCP server's command line is empty, or has an unclosed quote.") from None
    return {"command": command, "args": args}


class _Entry:
    """One server's description, in the words of any of the editors that keep such a file."""

    def __init__(
        self, name: str, fields: Mapping[str, Any], file: Path | None, config: Mapping[str, Any]
    ) -> None:
        if isinstance(command := fields.get("command"), Mapping):  # Zed keeps the arguments inside it.
            fields = {**fields, **command, "command": command.get("path")}
        self._name, self._fields = name, fields
        self._who = f"MCP server {name!r}" if name else "The MCP server"
        self._variables = Variables(self._who, file, config)

    def server(self) -> Server:
        transport = self._text(self._fields.get("type") or self._fields.get("transport") or "").lower()
        if transport and transport not in _TRANSPORTS:
            hint = did_you_mean(transport, _TRANSPORTS)
            raise ConfigError(f"{self._who} has the unknown type {transport!r}. {hint}")
        url = next(filter(None, map(self._fields.get, _URL_KEYS)), None)
        if bool(self._fields.get("command")) == bool(url):
            raise ConfigError(f"{self._who} needs either a 'command' or a 'url'.")
        server = self._remote(self._text(url).strip(), transport == "sse") if url else self._local()
        return replace(
            server,
            only_tools=self._only_tools(),
            hidden_tools=self._list("disabledTools") + self._list("excludeTools"),
            substituted=tuple(self._variables.secrets),
        )

    def _only_tools(self) -> tuple[str, ...] | None:
        if "includeTools" in self._fields:
            return self._list("includeTools")
        # Other programs keep whole declarations under this key, and those limit nothing.
        names = self._fields.get("tools")
        is_limit = isinstance(names, list) and all(isinstance(name, str) for name in names)
        return self._list("tools") if is_limit and "*" not in self._list("tools") else None

    def _remote(self, url: str, sse: bool) -> Server:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError(
                f"{self._who} needs a URL that starts with http:// or https:// and names a host."
            )
        return Server(self._name or parts.hostname, url=url, headers=self._headers(), sse=sse)

    def _headers(self) -> dict[str, str]:
        """A pasted key often brings odd spaces with it, which HTTP cannot send."""
        headers = {name.strip(): " ".join(value.split()) for name, value in self._table("headers").items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ConfigError(
                    f"{self._who} has a character that HTTP cannot send in its header {name!r}."
                )
        return headers

    def _local(self) -> Server:
        program, *args = self._text(self._fields["command"]), *self._list("args")
        # Some editors take a whole command line here. A path with a space in it is not one.
        if not args and " " in program and not re.search(r"[/\\]", program.partition(" ")[0]):
            words = _split(program)
            program, args = words["command"], words["args"]
        cwd = os.path.expanduser(self._text(self._fields["cwd"])) if self._fields.get("cwd") else None
        env = self._env_file() | self._table("env")
        return Server(self._name or Path(program).name, (os.path.expanduser(program), *args), env, cwd)

    def _env_file(self) -> dict[str, str]:
        if not self._fields.get("envFile"):
            return {}
        path = self._variables.workspace / os.path.expanduser(self._text(self._fields["envFile"]))
        try:
            return {name: value for name, value in dotenv_values(stream=env_stream(path)).items() if value}
        except (OSError, ValueError) as error:
            raise ConfigError(f"{self._who} cannot read its 'envFile': {error}") from None

    def _text(self, value: object) -> str:
        if not isinstance(value, str | int | float | os.PathLike):
            raise ConfigError(f"{self._who} has a {type(value).__name__} where text belongs. Write {_SHAPE}.")
        return self._variables.fill(json.dumps(value) if isinstance(value, bool) else str(value))

    def _list(self, key: str) -> tuple[str, ...]:
        if not isinstance(items := self._fields.get(key) or (), list | tuple):
            raise ConfigError(f'{self._who} needs its {key!r} as a list, such as ["one", "two"].')
        return tuple(map(self._text, items))

    def _table(self, key: str) -> dict[str, str]:
        if not isinstance(pairs := self._fields.get(key) or {}, Mapping):
            raise ConfigError(f'{self._who} needs its {key!r} as {{"NAME": "value"}}.')
        return {name: self._text(value) for name, value in pairs.items() if value is not None}
