"""Errors as responses: a status and a sentence, and never a traceback."""

from collections.abc import Iterable, Mapping

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Scope

from treadle.errors import (
    AnswerError,
    ConfigError,
    InvalidUpdateError,
    StorageError,
    ThreadBusyError,
    ThreadVersionError,
)
from treadle.server.service import errors
from treadle.server.service.log import logger
from treadle.server.service.requests import describe
from treadle.server.web.protocol import Protocol, detail
from treadle.server.web.responses import Json

_STATUSES: dict[type[Exception], int] = {
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    AnswerError: 409,
    ThreadBusyError: 409,
    errors.TooLargeError: 413,
    errors.InvalidRequestError: 422,
    InvalidUpdateError: 422,
    ConfigError: 422,
    errors.TooManyError: 429,
    errors.StoppingError: 503,
}
HANDLED = (HTTPException, RequestValidationError, ClientDisconnect, StorageError, *_STATUSES)


class Refusals:
    """Words each refusal as the protocol whose path was asked for does.

    A route may set `request.state.failure_headers`, which then go with whatever error ends its request.
    """

    def __init__(self, protocols: Iterable[Protocol]) -> None:
        self._protocols = sorted(protocols, key=lambda protocol: -len(protocol.router.prefix))

    def response(
        self, scope: Scope, status: int, message: str, headers: Mapping[str, str] | None = None
    ) -> Json:
        path = scope["path"].removeprefix(scope.get("root_path", "")) + "/"
        bodies = (each.error_body for each in self._protocols if path.startswith(f"{each.router.prefix}/"))
        headers = {**scope.get("state", {}).get("failure_headers", {}), **(headers or {})}
        return Json(next(bodies, detail)(status, message), status, headers)

    async def handle(self, request: Request, error: Exception) -> Json:
        scope = request.scope
        match error:
            case HTTPException(status_code=404 | 405, detail="Not Found" | "Method Not Allowed"):
                route = f"{request.method} {scope['path'][:200]}"
                message = f"Treadle has no route {route}. docs/server.md lists those that it has."
                return self.response(scope, 404, message)
            case HTTPException():
                return self.response(scope, error.status_code, error.detail, error.headers)
            case RequestValidationError():
                return self.response(scope, 422, describe(list(error.errors())))
            case ClientDisconnect():
                return self.response(scope, 400, "The body was cut short.")
            case ThreadVersionError():
                message = "Newer code than this server's has written the thread. Ask a newer server."
                return self.response(scope, 503, message, {"Retry-After": "1"})
            case StorageError():
                logger.error("%s", error)
                return self.response(scope, 503, errors.DATABASE_FAILED)
        status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
        return self.response(scope, status, str(error), {"Retry-After": "1"} if status == 429 else None)
