"""`treadle worker`: execute the runs that `treadle serve --queue` accepts."""

from typing import Annotated

import typer

from treadle.cli.exiting import exit_soon
from treadle.cli.options import Targets


def worker(
    db: Annotated[
        str, typer.Option(envvar="TREADLE_DB", metavar="URL", help="The servers' postgresql:// URL.")
    ],
    targets: Targets = None,
    concurrency: Annotated[int, typer.Option(min=1, max=10_000, help="The most runs at once.")] = 32,
    drain_seconds: Annotated[
        float, typer.Option(min=0.01, max=86_400, help="How long steps may take to finish after SIGTERM.")
    ] = 60,
    attempts: Annotated[
        int, typer.Option(min=1, help="How many workers may die under a run before it ends as an error.")
    ] = 5,
    handover_seconds: Annotated[
        float, typer.Option(min=0.01, help="How long a run that needs newer code waits for another worker.")
    ] = 600,
) -> None:
    """Execute the runs that servers queue."""
    import asyncio
    import logging
    import signal

    from treadle.cli.targets import load_targets
    from treadle.server import Limits
    from treadle.server.runners.fleet.worker import Worker

    graphs = load_targets(targets, db)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)  # In an outage, it warns at every retry.
    limits = Limits(attempts=attempts, drain_seconds=drain_seconds, handover_seconds=handover_seconds)
    this = Worker(graphs, db, concurrency=concurrency, limits=limits)

    async def work() -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(this.stop))
        await this.run(lambda: print(f"Working on {', '.join(graphs)} as {this.id}", flush=True))
        exit_soon()

    asyncio.run(work())
