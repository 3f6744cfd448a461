"""The ASGI application: the service, a runner for it, and the protocols in front of it."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from os import PathLike

from fastapi import APIRouter, Depends, FastAPI
from fastapi.routing import APIRoute
from starlette.middleware.cors import CORSMiddleware
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.errors import ConfigError
from treadle.server import inspector
from treadle.server.protocols import ag_ui, langgraph, mcp, openai
from treadle.server.runners.local import LocalRunner
from treadle.server.service import Limits
from treadle.server.service.catalog import Catalog, Graphs, Models
from treadle.server.service.service import Service
from treadle.server.web import Json, Protocol
from treadle.server.web.auth import AuthHook, Doorkeeper, open_session
from treadle.server.web.bodies import BodyLimit
from treadle.server.web.guard import Gate
from treadle.server.web.refusals import HANDLED, Refusals

_BUILT_IN = (
    langgraph.PROTOCOL,
    openai.PROTOCOL,
    ag_ui.PROTOCOL,
    mcp.PROTOCOL,
    inspector.PROTOCOL,
)


def create_app(
    graphs: Graphs,
    *,
    db: str | PathLike[str],
    queue: bool = False,
    relay: str | None = None,
    token: str | None = None,
    auth: AuthHook | None = None,
    models: Models = (),
    default_model: str | None = None,
    allowed_hosts: Iterable[str] = (),
    cors_origins: Iterable[str] = (),
    limits: Limits | None = None,
    protocols: Iterable[Protocol | APIRouter] = (),
) -> FastAPI:
    """An app that serves these graphs, by itself or mounted in another.

    `db` is a SQLite path or a postgresql:// URL. `auth` maps a request to its owner's id, to a `Caller`, or
    to None to refuse it. With neither it nor a `token`, only this machine is served. `models` are those that
    clients may choose: names, or a dict from names to models. With `queue`, runs are left to
    `treadle worker`. `relay` is where workers call this server with their events: a `HOST` or `HOST:PORT`,
    "auto" for the address from which it reaches the database, or "off". By default it is "auto" if that
    address is loopback, and otherwise "off". `protocols` are served beside the built-in ones.
    """
    doorkeeper, is_open = Doorkeeper(token, auth), token is None and auth is None
    origins = [origin.rstrip("/") for origin in _several(cors_origins)]
    if is_open and "*" in origins:
        raise ConfigError("CORS for every origin would let any web page run the graphs. Set a token too.")
    if relay is not None and not queue:
        raise ConfigError("relay says where workers call this server, so it needs queue too.")
    spoken = [*_BUILT_IN, *map(_as_protocol, protocols)]
    catalog = Catalog(graphs, db, models, default_model, shared=queue)
    service = _service_for(catalog, db, limits or Limits(), relay)

    app = FastAPI(title="Treadle", openapi_url=None, lifespan=_lifespan_of(service))
    app.state.service, app.state.doorkeeper = service, doorkeeper
    refusals = Refusals(spoken)
    for kind in HANDLED:
        app.add_exception_handler(kind, refusals.handle)
    app.add_api_route("/ok", _ok)
    for protocol in spoken:
        app.include_router(protocol.router, dependencies=[Depends(open_session)])
    app.mount("/", StaticFiles(directory=inspector.STATIC, html=True, check_dir=False))
    app.add_middleware(BodyLimit, limit=service.limits.body_bytes)
    if origins:
        exposed = [header for protocol in spoken for header in protocol.exposed_headers]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=exposed,
        )
    app.add_middleware(_Started, service=service)
    app.add_middleware(
        Gate, refusals=refusals, hosts=_several(allowed_hosts), origins=origins, local_only=is_open
    )
    return app


def _as_protocol(given: Protocol | APIRouter) -> Protocol:
    protocol = Protocol(given) if isinstance(given, APIRouter) else given
    if not isinstance(protocol, Protocol):
        raise ConfigError(f"A protocol is a Protocol or FastAPI's APIRouter, not a {type(given).__name__}.")
    _check_guarded(protocol.router)
    return protocol


def _check_guarded(router: APIRouter) -> None:
    """Only FastAPI's own HTTP routes get the dependency that asks who is calling."""
    for route in router.routes:
        if included := getattr(route, "original_router", None):
            _check_guarded(included)
        elif not isinstance(route, APIRoute):
            raise ConfigError(
                f"The route {getattr(route, 'path', '')!r} could not be guarded. "
                "Add it with `router.get`, `router.post` or `router.add_api_route`."
            )


def _service_for(catalog: Catalog, db: str | PathLike[str], limits: Limits, relay: str | None) -> Service:
    if not catalog.shared:
        return Service(catalog, db, limits, partial(LocalRunner, db))
    from treadle.server.runners.fleet.runner import FleetRunner

    return Service(catalog, db, limits, partial(FleetRunner, str(db), relay=relay))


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
