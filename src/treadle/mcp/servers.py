"""The ways to say where MCP servers are, read into one shape."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, urlsplit

from treadle.errors import ConfigError, did_you_mean

Servers: TypeAlias = str | os.PathLike[str] | list[str] | tuple[str, ...] | Mapping[str, Any]

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_TRANSPORTS = ("stdio", "http", "streamable-http", "streamable_http", "streamableHttp", "sse")
_SHORTEST_SECRET = 8
_SHAPE = '{"mcpServers": {"NAME": {"command": "...", "args": [...]}, "OTHER": {"url": "https://..."}}}'


@dataclass(frozen=True, repr=False)
class Server:
    """Only its name is fit to show: keys turn up in each of the other fields."""

    name: str
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    sse: bool = False
    substituted: tuple[str, ...] = ()
    """What `${NAME}` stood for."""

    def redact(self, text: str) -> str:
        url = urlsplit(self.url)
        secrets = {*self.env.values(), *self.substituted, self.url, url.password or ""}
        secrets.update(value for _, value in parse_qsl(url.query))
        secrets.update(word for value in self.headers.values() for word in value.split())
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


def read_servers(given: Servers) -> list[Server]:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_config_file(given)):
        return _from_file(Path(given).expanduser())
    if isinstance(given, str):
        return [_server("", {"url": given} if "://" in given.partition(" ")[0] else _split(given))]
    if isinstance(given, list | tuple) and given:
        return [_server("", {"command": given[0], "args": given[1:]})]
    if isinstance(given, Mapping):
        return list(_from_mapping(given))
    raise ConfigError(f"Give mcp_tools a URL, a command line, or a dict or JSON file such as {_SHAPE}.")


def _is_config_file(text: str) -> bool:
    """A command line may end in .json too, as in `server --config c.json`."""
    is_one_word = " " not in text and "://" not in text
    return text.lower().endswith(".json") and (is_one_word or os.path.isfile(os.path.expanduser(text)))


def _from_file(path: Path) -> list[Server]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read the MCP servers in {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON ({error}). It should look like {_SHAPE}.") from None
    try:
        return list(_from_mapping(config))
    except ConfigError as error:
        error.add_note(f"in {path}")
        raise


def _from_mapping(config: Any) -> Iterator[Server]:
    if isinstance(config, Mapping):
        if any(isinstance(config.get(key), str | os.PathLike) for key in ("command", "url")):
            yield _server("", config)
            return
        config = config.get("mcpServers", config.get("servers", config or None))
    if not isinstance(config, Mapping) or not all(isinstance(each, Mapping) for each in config.values()):
        raise ConfigError(f"This does not describe MCP servers. It should look like {_SHAPE}.")
    for name, entry in config.items():
        if not entry.get("disabled"):
            yield _server(str(name), entry)


def _split(command_line: str) -> dict[str, Any]:
    try:
        command, *args = shlex.split(command_line, posix=os.name != "nt")
    except ValueError:
        raise ConfigError("The MCP server's command line is empty, or has an unclosed quote.") from None
    return {"command": command, "args": args}


def _server(name: str, entry: Mapping[str, Any]) -> Server:
    who = f"MCP server {name!r}" if name else "The MCP server"
    substituted: list[str] = []

    def substitute(found: re.Match[str]) -> str:
        if found[1] in os.environ:
            substituted.append(os.environ[found[1]])
            return substituted[-1]
        if found[2] is None:
            raise ConfigError(f"{who} needs the environment variable {found[1]}, which is not set.")
        return found[2]

    def text(value: object) -> str:
        if not isinstance(value, str | int | float | os.PathLike):
            raise ConfigError(f"{who} has a {type(value).__name__} where text belongs. Write {_SHAPE}.")
        return _VARIABLE.sub(substitute, json.dumps(value) if isinstance(value, bool) else str(value))

    def table(key: str) -> dict[str, str]:
        if not isinstance(pairs := entry.get(key) or {}, Mapping):
            raise ConfigError(f'{who} needs its {key!r} as {{"NAME": "value"}}.')
        return {each: text(value) for each, value in pairs.items()}

    transport = entry.get("type") or entry.get("transport")
    if transport is not None and transport not in _TRANSPORTS:
        raise ConfigError(f"{who} has the unknown type {transport!r}. {did_you_mean(transport, _TRANSPORTS)}")
    if bool(entry.get("command")) == bool(entry.get("url")):
        raise ConfigError(f"{who} needs either a 'command' or a 'url'.")
    if entry.get("url"):
        url, headers = text(entry["url"]), table("headers")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError(f"{who} needs a URL that starts with http:// or https:// and names a host.")
        sse = transport == "sse"
        return Server(name or parts.hostname, url=url, headers=headers, sse=sse, substituted=(*substituted,))
    if not isinstance(args := entry.get("args") or (), list | tuple):
        raise ConfigError(f"{who} needs its 'args' as a list, one item for each argument.")
    program = os.path.expanduser(text(entry["command"]))
    command, env = (program, *map(text, args)), table("env")
    cwd = os.path.expanduser(text(entry["cwd"])) if entry.get("cwd") else None
    return Server(name or Path(program).name, command, env, cwd, substituted=(*substituted,))
