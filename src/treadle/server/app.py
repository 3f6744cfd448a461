"""The ASGI application."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from os import PathLike
from pathlib import Path

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.errors import ConfigError
from treadle.server.inspector import routes as inspector
from treadle.server.protocols import openai as chat
from treadle.server.protocols.langgraph import assistants, crons, runs, store, threads
from treadle.server.service.catalog import Catalog, Graphs, Models
from treadle.server.service.limits import Limits
from treadle.server.service.service import Service
from treadle.server.service.wire import Json
from treadle.server.web import refusals
from treadle.server.web.guard import AuthHook, Doorkeeper, Gate


def create_app(
    graphs: Graphs,
    *,
    db: str | PathLike[str],
    queue: bool = False,
    token: str | None = None,
    auth: AuthHook | None = None,
    models: Models = (),
    default_model: str | None = None,
    allowed_hosts: Iterable[str] = (),
    cors_origins: Iterable[str] = (),
    limits: Limits | None = None,
) -> FastAPI:
    """An app that serves these graphs, by itself or mounted in another.

    `db` is a SQLite path or a postgresql:// URL. `auth` maps a request to its owner's id, or to None to
    refuse it. With neither it nor a `token`, only this machine is served. `models` are those that clients
    may choose: names, or a dict from names to models. With `queue`, runs are left to `treadle worker`.
    """
    doorkeeper, is_open = Doorkeeper(token, auth), token is None and auth is None
    origins = [origin.rstrip("/") for origin in _several(cors_origins)]
    if is_open and "*" in origins:
        raise ConfigError("CORS for every origin would let any web page run the graphs. Set a token too.")
    catalog = Catalog(graphs, db, models, default_model, shared=queue)
    if queue:
        from treadle.server.runners.fleet.runner import FleetRunner

        service = Service(catalog, db, limits or Limits(), partial(FleetRunner, str(db)))
    else:
        service = Service(catalog, db, limits or Limits())

    app = FastAPI(title="Treadle", openapi_url=None, lifespan=_lifespan_of(service))
    app.state.service, app.state.doorkeeper = service, doorkeeper
    for kind in refusals.HANDLED:
        app.add_exception_handler(kind, refusals.handle)
    app.add_api_route("/ok", _ok)
    for module in (runs, crons, threads, assistants, store, chat, inspector):
        app.include_router(module.router)
    app.mount(
        "/", StaticFiles(directory=Path(__file__).parent / "inspector/static", html=True, check_dir=False)
    )
    if origins:
        exposed = ["Location", "Content-Location", "X-Pagination-Next"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=exposed,
        )
    app.add_middleware(_Started, service=service)
    app.add_middleware(Gate, hosts=_several(allowed_hosts), origins=origins, local_only=is_open)
    return app


class _Started:
    """A mounted app gets no lifespan, so its first request starts the runner."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.start()
        await self._app(scope, receive, send)


def _lifespan_of(service: Service) -> Callable[[object], AbstractAsyncContextManager[None]]:
    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        await service.start()
        try:
            yield
        finally:
            await service.close()

    return lifespan


async def _ok() -> Json:
    return Json({"ok": True})


def _several(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
