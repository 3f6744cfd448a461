"""`treadle replay`."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.options import Db, Target
from treadle.cli.text import safe
from treadle.cli.threads import Json, open_existing
from treadle.errors import ConfigError

if TYPE_CHECKING:
    from treadle.graph import CompiledGraph
    from treadle.storage.log.reader import Log


def replay(
    target: Target,
    thread: Annotated[str | None, typer.Option(metavar="ID", help="A thread in the database.")] = None,
    file: Annotated[Path | None, typer.Option("--file", metavar="FILE", help="An exported thread.")] = None,
    db: Db = None,
    mcp: Annotated[
        Path | None, typer.Option("--mcp", metavar="FILE", help="The MCP servers that `chat` was given.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A state key, or system_prompt, tools, settings or history."),
    ] = None,
    run: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A tool or @task to really run.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a graph against a thread's recorded replies and tool results. Exits with 1 at a difference."""
    from treadle.cli.targets import load_target
    from treadle.mcp.tools import mcp_tools
    from treadle.storage.log.export import read_export
    from treadle.testing.replaying import replay_log

    if (thread is None) == (file is None):
        raise ConfigError("Say what to replay: either --thread ID or --file FILE.")
    with mcp_tools(mcp) if mcp else nullcontext(()) as tools:
        _, graph = load_target(target, tools)
        recorded = read_export(file) if file else _stored(graph, str(thread), db)
        result = replay_log(graph, recorded, ignore=ignore or (), run=run or ())
    print(json.dumps(asdict(result), indent=2) if as_json else safe(result))
    if result.difference is not None:
        raise typer.Exit(1)


def _stored(graph: "CompiledGraph", thread_id: str, db: str | None) -> "Log":
    """From `--db` if it is given, or else from the graph's own saver, or else from the default file."""
    from treadle.storage.log.export import frozen_log, require_thread
    from treadle.storage.saver import Saver

    own = graph.checkpointer
    with nullcontext(own) if isinstance(own, Saver) and not db else open_existing(db) as saver:
        return frozen_log(saver, require_thread(saver, thread_id))
