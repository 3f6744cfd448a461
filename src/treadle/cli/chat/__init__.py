"""`treadle chat`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.options import TARGET_HELP, Db


def chat(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[TARGET]", help=f"{TARGET_HELP} By default, the first in langgraph.json, or assistant."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="PROVIDER:NAME",
            help="By default the graph's own, else one whose provider's key is set, else a local one.",
        ),
    ] = None,
    thread: Annotated[
        str | None, typer.Option("--thread", metavar="ID", help="The thread to go on with, or to start.")
    ] = None,
    db: Db = None,
    message: Annotated[
        str | None,
        typer.Option(
            "--message", "-m", metavar="TEXT", help="Answer once, on plain stdout. '-' reads stdin."
        ),
    ] = None,
    mcp: Annotated[
        Path | None, typer.Option("--mcp", metavar="FILE", help="Add the tools of an mcpServers JSON file.")
    ] = None,
) -> None:
    """Talk to an agent.

    The ready-made agents are assistant, analyst, coder, researcher and support.
    """
    from treadle.cli.chat.opening import open_conversation

    with open_conversation(target, model, thread, db, mcp) as conversation:
        if message is not None:
            from treadle.cli.chat.once import answer_once

            raise typer.Exit(answer_once(conversation, message))
        from treadle.cli.chat.loop import ChatLoop

        raise typer.Exit(ChatLoop(conversation).run())
