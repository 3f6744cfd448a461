"""The commands of `treadle`."""

from typing import Annotated

import typer

from treadle.cli import chat, draw, port, replay, serve, threads, worker

app = typer.Typer(
    help="LLM agents on a small, durable graph engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(chat.chat)
app.command()(draw.draw)
app.command()(serve.serve)
app.command()(worker.worker)
app.command()(replay.replay)
app.command()(port.port)
app.add_typer(threads.app, name="threads")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"treadle {version('treadle')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass
