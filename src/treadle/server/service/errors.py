"""The ways in which the service refuses a request. Each message is fit to show to the caller.

Beside these it lets through five of Treadle's own errors: `ConfigError` and `InvalidUpdateError` for what
does not fit a graph, `AnswerError` and `ThreadBusyError` for what does not fit a thread just now, and
`StorageError`, whose message may name a path or a host and is only for the log.
"""

from treadle.errors import TreadleError

LACKS_CONTEXT = "This turn began with a context"
"""How the engine begins its refusal to go on without one."""

DATABASE_FAILED = "The server could not use its database. Its log says why."


class ServiceError(TreadleError):
    """The base of the service's refusals."""


class NotFoundError(ServiceError):
    """There is no such thing, or it is another owner's."""


class ForbiddenError(ServiceError):
    """The caller lacks a grant for this."""


class ConflictError(ServiceError):
    """The request does not fit what a thread or a run is just now."""


class InvalidRequestError(ServiceError):
    """The request is wrong, whatever the server holds."""


class TooLargeError(ServiceError):
    """The request is past a limit of size."""


class TooManyError(ServiceError):
    """The caller already has as many runs or crons as the limits allow."""


class StoppingError(ServiceError):
    """The server is stopping before the run has ended. Its reader should connect again."""
