"""`treadle serve`: graphs over HTTP, with the inspector."""

from contextlib import suppress
from typing import Annotated

import typer

from treadle.cli.exiting import exit_soon
from treadle.cli.options import Db, Targets, resolve_db
from treadle.errors import ConfigError


def serve(
    targets: Targets = None,
    host: Annotated[
        str, typer.Option(help="Any address but this machine's own needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8123,
    db: Db = None,
    queue: Annotated[
        bool, typer.Option("--queue", help="Leave runs to `treadle worker`. It needs PostgreSQL.")
    ] = False,
    relay: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="With --queue, where workers call it, or `auto` or `off`."),
    ] = None,
    token: Annotated[
        str | None, typer.Option(envvar="TREADLE_TOKEN", help="The bearer token that every client must send.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model for runs that choose none.")] = None,
    allow_model: Annotated[
        list[str] | None, typer.Option(metavar="MODEL", help="A model that clients may choose. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name that clients use. Repeatable.")
    ] = None,
    cors: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="A web origin that may call it. Repeatable.")
    ] = None,
) -> None:
    """Serve graphs over HTTP, with an inspector."""
    import logging
    import signal

    from treadle.cli.targets import load_targets
    from treadle.server import create_app
    from treadle.server.listening import Server, listen
    from treadle.server.web.guard import is_loopback

    if token is None and not is_loopback(host):
        raise ConfigError(
            f"Other machines could reach {host or 'every address'}, so the server needs a bearer token. "
            "Set TREADLE_TOKEN, or pass --token."
        )
    if queue and relay is None and not is_loopback(host):
        relay = "auto"  # Other machines may call this server already.
    graphs = load_targets(targets, resolve_db(db))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with listen(host, port) as listener:
        app = create_app(
            graphs,
            db=resolve_db(db),
            queue=queue,
            relay=relay,
            token=token,
            models=allow_model or (),
            default_model=model,
            allowed_hosts=[host, *(allow_host or ())],
            cors_origins=cors or (),
        )
        address = f"[{host}]" if ":" in host else host
        server = Server(app)

        def stop(*_: object) -> None:
            server.should_exit = True
            exit_soon()

        # Once uvicorn has stopped it raises the signal again. By default, that would leave savers unclosed.
        signal.signal(signal.SIGTERM, stop)
        print(f"Serving {', '.join(graphs)} at http://{address}:{listener.getsockname()[1]}", flush=True)
        with suppress(KeyboardInterrupt):
            server.run([listener])
