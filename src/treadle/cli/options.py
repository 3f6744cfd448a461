"""The arguments that several commands share, and the database behind `--db`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from treadle.graph import CompiledGraph

TARGET_HELP = "A ready-made agent's name, a name in langgraph.json, module:attribute or file.py:attribute."

Target = Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)]
Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help=f"{TARGET_HELP} By default, all in langgraph.json."),
]
Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        envvar="TREADLE_DB",
        metavar="DB",
        help="A SQLite path or a postgresql:// URL. By default, a file in your data folder.",
    ),
]


def resolve_db(db: str | None) -> str:
    """The database that `--db` named, or else the default file."""
    from platformdirs import user_data_path

    return db or str(user_data_path("treadle", appauthor=False, ensure_exists=True) / "threads.db")


@contextmanager
def stored(graph: "CompiledGraph", db: str | None) -> Iterator["CompiledGraph"]:
    """The graph with a saver and a store. Whichever it lacks is opened on `db`, and closed afterwards."""
    from treadle.cli.targets import store_options
    from treadle.storage.savers import Saver, open_saver
    from treadle.storage.stores import open_store

    with ExitStack() as opened:
        if not isinstance(graph.checkpointer, Saver):
            graph = graph.with_storage(checkpointer=opened.enter_context(open_saver(resolve_db(db))))
        if graph.store is None:
            graph = graph.with_storage(
                store=opened.enter_context(open_store(resolve_db(db), **store_options()))
            )
        yield graph
