"""The fork server imports this, so that no server or worker has to do these imports by itself."""

import gc
import os
from contextlib import suppress
from importlib import import_module

for name in (
    *("treadle.cli.app", "treadle.cli.targets", "treadle.agents", "treadle.testing", "treadle.flows.looped"),
    *("treadle.models.json_schema", "treadle.models.schema", "treadle.tools.arguments", "docstring_parser"),
    *("uvicorn.lifespan.on", "uvicorn.loops.auto", "uvicorn.protocols.http.auto", "anyio._backends._asyncio"),
    *("psycopg_pool", "dbos._sys_db_postgres", "sqlalchemy.dialects.sqlite"),
):
    with suppress(ImportError):  # Some are not public, and may move.
        import_module(name)

# A child's collector would otherwise walk, and so copy, all that it inherits.
_SERVER = os.getpid()
os.register_at_fork(before=lambda: os.getpid() == _SERVER and gc.freeze())
