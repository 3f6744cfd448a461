"""Who may reach the server, and as whom."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from hmac import compare_digest
from inspect import isawaitable
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TypeAlias
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.errors import ConfigError
from treadle.flows import is_async
from treadle.server.service.tables.threads import NOBODY
from treadle.server.web.refusals import refusal

AuthHook: TypeAlias = Callable[[Request], str | Awaitable[str | None] | None]

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; font-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),
]


class Gate:
    """Turns away what a web page or another machine could send unasked, and marks responses as inert."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str], origins: Iterable[str], local_only: bool) -> None:
        self._app = app
        self._hosts = {"localhost", *(host.lower() for host in hosts)}
        self._origins = set(origins)
        self._local_only = local_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        problem = self._problem(scope)
        await (refusal(scope, *problem) if problem else self._app)(scope, receive, marked)

    def _problem(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = ""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
        # A page can make a name of its own resolve to this machine, but cannot be served from an address.
        if not (_address(name) or {name, "*"} & self._hosts):
            return 403, f"The host {name[:80]!r} is not allowed. Add it with --allow-host or allowed_hosts=."
        if (
            origin is not None
            and origin.lower().partition("://")[2] != host
            and not {origin, "*"} & self._origins
        ):
            return 403, f"The origin {origin[:80]!r} is not allowed. Add it with --cors or cors_origins=."
        peer = (scope.get("client") or [""])[0]
        if self._local_only and _address(peer) and not is_loopback(peer):
            return 403, "This server has no token and no auth hook, so it serves only its own machine."
        if "\0" in scope["path"] or b"%00" in scope["query_string"]:
            return 422, "A URL cannot hold a NUL character."
        return None


class Doorkeeper:
    """Checks the bearer token, then asks the auth hook for the owner."""

    def __init__(self, token: str | None, auth: AuthHook | None) -> None:
        if token is not None and not (
            token and token.isascii() and token.isprintable() and token == token.strip()
        ):
            raise ConfigError("A token is printable ASCII, is not empty, and has no spaces around it.")
        self._token = token and token.encode()
        self._auth = auth

    async def owner_of(self, request: Request) -> str:
        if self._token and not any(compare_digest(offer.encode(), self._token) for offer in _offers(request)):
            raise _unauthorized("This server needs its token. Send the header 'Authorization: Bearer TOKEN'.")
        if self._auth is None:
            return NOBODY
        owner = self._auth(request) if is_async(self._auth) else await run_in_threadpool(self._auth, request)
        if isawaitable(owner):
            owner = await owner
        if not owner:
            raise _unauthorized("This server does not know who you are. Check your credentials.")
        if not isinstance(owner, str):
            raise TypeError(
                f"An auth hook returns the owner's id as text, or None, not {type(owner).__name__}."
            )
        return owner


def _offers(request: Request) -> list[str]:
    """langgraph-sdk sends its `api_key` in a header of its own."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]


def _unauthorized(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"
