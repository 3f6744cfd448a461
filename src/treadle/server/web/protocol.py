"""What `create_app` needs to know of a protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter


def detail(status: int, message: str) -> Any:
    return {"detail": message}


@dataclass(frozen=True, slots=True)
class Protocol:
    """One way for clients to talk to the service. Every route of it asks for the token and the auth hook."""

    router: APIRouter
    error_body: Callable[[int, str], Any] = detail
    """The JSON for a refusal, given its status and message, at any path under the router's prefix."""
    exposed_headers: Sequence[str] = ()
    """The response headers that a page from an allowed origin may read."""
