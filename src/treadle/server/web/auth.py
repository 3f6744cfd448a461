"""Who a request comes from."""

from collections.abc import Awaitable, Callable
from hmac import compare_digest
from inspect import isawaitable
from typing import Annotated, TypeAlias

from fastapi import Depends, HTTPException, Request
from starlette.concurrency import run_in_threadpool

from treadle.errors import ConfigError
from treadle.flows import is_async
from treadle.server.service import OPERATOR, Caller, Session

AuthHook: TypeAlias = Callable[[Request], str | Caller | Awaitable[str | Caller | None] | None]


class Doorkeeper:
    """Checks the bearer token, then asks the auth hook for the owner."""

    def __init__(self, token: str | None, auth: AuthHook | None) -> None:
        if token is not None and not (
            token and token.isascii() and token.isprintable() and token == token.strip()
        ):
            raise ConfigError("A token is printable ASCII, is not empty, and has no spaces around it.")
        self._token = token and token.encode()
        self._auth = auth

    async def caller_of(self, request: Request) -> Caller:
        if self._token and not any(compare_digest(offer.encode(), self._token) for offer in _offers(request)):
            raise _unauthorized("This server needs its token. Send the header 'Authorization: Bearer TOKEN'.")
        if self._auth is None:
            return OPERATOR
        found = self._auth(request) if is_async(self._auth) else await run_in_threadpool(self._auth, request)
        if isawaitable(found):
            found = await found
        caller = Caller(found) if isinstance(found, str) else found
        if caller and not isinstance(caller, Caller):
            raise TypeError(
                f"An auth hook returns the owner's id as text, a Caller or None, not {type(caller).__name__}."
            )
        # An id that is empty by mistake must not make its caller the operator.
        if not caller or not (caller.owner or caller is OPERATOR):
            raise _unauthorized("This server does not know who you are. Check your credentials.")
        return caller


async def open_session(request: Request) -> Session:
    state = request.app.state
    return Session(state.service, await state.doorkeeper.caller_of(request))


CurrentSession: TypeAlias = Annotated[Session, Depends(open_session)]
"""A route's parameter of this type is the service, as the request's caller may use it."""


def _offers(request: Request) -> list[str]:
    """langgraph-sdk sends its `api_key` in a header of its own."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]


def _unauthorized(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
