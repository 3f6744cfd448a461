"""What every request passes first: a check of where it comes from."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.service.log import report
from treadle.server.web.refusals import Refusals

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

    def __init__(
        self, app: ASGIApp, refusals: Refusals, hosts: Iterable[str], origins: Iterable[str], local_only: bool
    ) -> None:
        self._app = app
        self._refusals = refusals
        self._hosts = {"localhost", *(host.lower() for host in hosts)}
        self._origins = set(origins)
        self._local_only = local_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        has_begun = False

        async def marked(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        problem = self._problem(scope)
        try:
            await (self._refusals.response(scope, *problem) if problem else self._app)(scope, receive, marked)
        except Exception as error:  # The web server would log it with its terminal escapes, and with no id.
            headers = {"X-Error-Id": report("A request failed", error)}
            if not has_begun:
                failed = self._refusals.response(scope, 500, "The server failed. Its log says why.", headers)
                await failed(scope, receive, marked)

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


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"
