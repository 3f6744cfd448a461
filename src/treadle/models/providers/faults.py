"""Why a call to a provider failed, whether to try again, and what to tell the user."""

import json
import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from treadle.flows import Flow, Sleep

T = TypeVar("T")

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60

NOT_THE_API = "Check that the base URL is the API's own address; many end in /v1."
NO_CREDIT = "The account is out of credit. Check its billing, or use another model."
TOO_LONG = "The request is too long for the model's context. Set max_context_tokens, or start a new thread."

# An error inside a stream has a name instead of a status.
_STATUS_OF_NAME = {
    "api_error": 500,
    "server_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
    "server_is_overloaded": 503,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "authentication_error": 401,
    "permission_error": 403,
    "throttlingexception": 429,
    "modelnotreadyexception": 429,
    "modeltimeoutexception": 408,
    "internalserverexception": 500,
    "modelstreamerrorexception": 500,
    "serviceunavailableexception": 503,
    "resource_exhausted": 429,
    "unavailable": 503,
}
_overflow = re.compile(
    r"context.(length|window|size|limit)|(prompt|input) is too long|too many tokens|request.too.large", re.I
)
_no_credit = re.compile(r"insufficient_quota|credit balance|billing_error")


class Fault(Exception):
    """One failed attempt. `advice` may name the model's `{key_variable}`."""

    def __init__(self, what: str, advice: str, *, passing: bool = False, status: int | None = None) -> None:
        super().__init__(what)
        self.advice = advice
        self.passing = passing
        self.status = status
        self.retry_after: float | None = None
        self.out_of_credit = False
        self.bad_call = False
        """Whether the server threw a reply away because the model's call did not fit its tool."""

    @property
    def words(self) -> str:
        """As much of the message as is searched for the reason. A server may quote the whole request."""
        return str(self)[:2000]


def cut_short() -> Fault:
    return Fault("the stream ended before the reply did", "Try again.", passing=True)


def not_a_reply(body: object) -> Fault:
    return Fault(f"the server's answer is not a model's reply ({_excerpt(body)})", NOT_THE_API)


def reported(error: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> Fault:
    """The fault for an error that the provider sent, as a reply's body or inside a stream."""
    what, names = _message_and_names(error)
    if status is not None and status >= 300:
        what = f"HTTP {status}: {what}"
    else:
        statuses = (
            name if isinstance(name, int) else _STATUS_OF_NAME.get(str(name).lower()) for name in names
        )
        status, headers = next(filter(None, statuses), 400), None
    advice, passing = _advice(status, f"{names} {what}")
    passing = {"true": True, "false": False}.get((headers or {}).get("x-should-retry", ""), passing)
    fault = Fault(what, advice, passing=passing, status=status)
    fault.out_of_credit = advice is NO_CREDIT
    fault.bad_call = "tool_use_failed" in names
    fault.retry_after = _retry_after(headers or {})
    if passing and (fault.retry_after or 0) > LONGEST_PAUSE:
        fault.passing, fault.advice = False, f"The provider asks you to wait {fault.retry_after:.0f} seconds."
    return fault


def _message_and_names(error: Any) -> tuple[str, list[Any]]:
    if isinstance(error, list) and len(error) == 1:  # Google puts its error in a list.
        error = error[0]
    if isinstance(error, dict) and error.get("error"):
        error = error["error"]
    details = error if isinstance(error, dict) else {}
    what = _excerpt(details.get("message") or error)
    if isinstance(metadata := details.get("metadata"), dict) and metadata.get("raw"):
        what += f": {_excerpt(metadata['raw'])}"
    if isinstance(parameter := details.get("param"), str) and parameter not in what:
        what += f" ({_excerpt(parameter)})"
    return what, [details.get(key) for key in ("status_code", "code", "type", "status")]


def _advice(status: int, text: str) -> tuple[str, bool]:
    if status == 402 or _no_credit.search(text):
        return NO_CREDIT, False
    if status == 429:
        return "The rate limit was reached. Wait and try again, or add with_fallbacks.", True
    if status in (401, 403):
        return "The API key is missing, refused, or not allowed this model. Check {key_variable}.", False
    if status == 413 or _overflow.search(text):
        return TOO_LONG, False
    if status in (408, 409) or status >= 500:
        return "The provider is having trouble. Try again later, or add with_fallbacks.", True
    if status in (404, 405):
        return (
            "Check the model's name and the base URL. Most compatible servers need 'openai-chat:'.",
            False,
        )
    return "Check the model's settings and tools.", False


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        value = headers.get(name, "")
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) / per_second
        if date := parsedate_tz(value):
            return max(0, mktime_tz(date) - time.time())
    return None


def _excerpt(body: object) -> str:
    text = body if isinstance(body, str) else json.dumps(body)
    if text.lstrip().startswith("<"):
        return "an HTML page"
    return "".join(filter(str.isprintable, " ".join(text.split()))) or "an empty body"


def retrying(attempt: Callable[[], Flow[T]], retries: int, allowed: Callable[[], bool]) -> Flow[T]:
    """Repeat a flow while its faults are passing ones. Tenacity decides; the driver does the waiting."""
    import tenacity

    backoff = tenacity.wait_exponential(FIRST_PAUSE, max=8) + tenacity.wait_random(0, FIRST_PAUSE / 2)

    def pause(state: Any) -> float:
        asked: float | None = state.outcome.exception().retry_after
        return backoff(state) if asked is None else asked

    pauses: list[float] = []
    for trial in tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, Fault) and e.passing and allowed()),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=pause,
        sleep=pauses.append,
        reraise=True,
    ):
        if pauses:
            yield Sleep(pauses.pop())
        with trial:
            return (yield from attempt())
    raise AssertionError("Tenacity raises the last fault.")
