"""Errors as responses: a status and a sentence, and never a traceback."""

from collections.abc import Mapping

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Scope

from treadle.errors import AnswerError, ConfigError, InvalidUpdateError, StorageError, ThreadBusyError
from treadle.server.service.execution import DATABASE_FAILED, logger
from treadle.server.service.requests import describe
from treadle.server.service.wire import Json

_STATUSES = {AnswerError: 409, ThreadBusyError: 409, InvalidUpdateError: 422, ConfigError: 422}
HANDLED = (HTTPException, RequestValidationError, ClientDisconnect, StorageError, *_STATUSES, Exception)


def refusal(scope: Scope, status: int, message: str, headers: Mapping[str, str] | None = None) -> Json:
    if scope["path"].removeprefix(scope.get("root_path", "")).startswith("/v1/"):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return Json(
            {"error": {"message": message, "type": kind, "param": None, "code": None}}, status, headers
        )
    return Json({"detail": message}, status, headers)


async def handle(request: Request, error: Exception) -> Json:
    scope = request.scope
    match error:
        case HTTPException(status_code=404 | 405, detail="Not Found" | "Method Not Allowed"):
            route = f"{request.method} {scope['path'][:200]}"
            return refusal(
                scope, 404, f"Treadle has no route {route}. docs/server.md lists those that it has."
            )
        case HTTPException():
            return refusal(scope, error.status_code, error.detail, error.headers)
        case RequestValidationError():
            return refusal(scope, 422, describe(list(error.errors())))
        case ClientDisconnect():
            return refusal(scope, 400, "The body was cut short.")
        case StorageError():
            logger.error("%s", error)
            return refusal(scope, 503, DATABASE_FAILED)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return refusal(scope, status, str(error))
    # This response is made outside the middleware that marks the others as inert.
    inert = {"content-security-policy": "default-src 'none'", "x-content-type-options": "nosniff"}
    return refusal(scope, 500, "The server failed. Its log says why.", inert)
