"""One HTTP exchange through a provider's SDK: its client, its key, and its errors as faults."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from treadle.errors import ConfigError
from treadle.flows import Await, Call, Either, Flow, check_cancelled, is_async
from treadle.models.providers import clients
from treadle.models.providers.draft import Json
from treadle.models.providers.faults import Fault, not_a_reply, reported

NO_KEY = "no-key-needed"

_loaded: dict[str, ModuleType] = {}
# Azure's client keeps its signed tokens from us, so they are known by their shape.
_key_like = re.compile(r"\b(sk-|eyJ)[\w*.-]{6,}")
_url_secrets = re.compile(r"(?<=://)[^/\s]*@|\?.*")
_KEY_ATTRIBUTES = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")


class Sdk(NamedTuple):
    """What differs between the providers' SDKs, which are otherwise alike."""

    package: str
    client_class: str
    default_url: str
    key_variable: str
    url_variable: str
    other_variables: tuple[str, ...]
    """The other environment variables that a client reads when it is made."""
    client_options: Json


class Accumulator(Protocol):
    """Adds up the events of one streamed reply."""

    def feed(self, event: Json) -> None: ...

    def body(self) -> Json:
        """The reply as it would have come whole, or a Fault if the stream has not closed."""


class Connection:
    """`address` gives the key and the base URL, which may change with the environment from call to call."""

    def __init__(
        self,
        sdk: Sdk,
        address: Callable[[], tuple[str | None, str | None]],
        client: Any = None,
        key_function: Callable[[], Any] | None = None,
    ) -> None:
        packages = {cls.__module__.partition(".")[0] for cls in type(client).__mro__}
        if client is not None and sdk.package not in packages:
            raise ConfigError(f"client= takes a client of the {sdk.package} package, sync or async.")
        self._sdk, self._address, self._key_function = sdk, address, key_function
        self._own_server = (
            client and f"{client.base_url} {' '.join(cls.__name__ for cls in type(client).__mro__)}"
        )
        self._latest_key: str | None = None
        self._client = client and client.with_options(max_retries=0, **sdk.client_options)

    @property
    def server(self) -> str:
        """The text in which a profile's `server` pattern is searched for."""
        return self._own_server or self._address()[1] or self._sdk.default_url

    def load(self) -> Flow[None]:
        if self._sdk.package not in _loaded:
            yield Call(_load, self._sdk.package)

    def redacted(self, text: str) -> str:
        """The text without the keys that are known here. An SDK's error is also rid of those that it sent."""
        variables = (os.environ.get(name) for name in self._sdk.other_variables if name.endswith("TOKEN"))
        return _without_keys(text, self._client, [self._address()[0], self._latest_key, *variables])

    def exchange(self, path: str, post: Json, stream: Accumulator | None) -> Flow[Json]:
        key = self._latest_key = yield from self._fresh_key()
        arguments = path, post, stream, key
        blocking, awaited = partial(self._send, *arguments), partial(self._asend, *arguments)
        if self._client is None:
            body = yield Either(blocking, awaited)
        else:
            body = yield Await(awaited) if is_async(self._client.post) else Call(blocking)
        if not isinstance(body, dict):
            raise not_a_reply(body)
        return body

    def _fresh_key(self) -> Flow[str | None]:
        if self._key_function is None:
            return None
        key = yield Await(self._key_function) if is_async(self._key_function) else Call(self._key_function)
        if not isinstance(key := revealed(key), str) or not key.strip():
            raise Fault("the api_key function gave no key", "Make it return the key as text.")
        return _checked(key.strip())

    def _send(self, path: str, post: Json, stream: Accumulator | None, key: str | None) -> object:
        client = self._client or clients.blocking_client(*self._recipe(""))
        client = client.with_options(api_key=key) if key else client
        with self._as_faults(client) as sdk:
            post = _with_betas_of(client, post)
            if stream is None:
                return _unless_an_error(client.post(path, **post))
            with client.post(path, **post, stream=True, stream_cls=sdk.Stream[object]) as events:
                if not _is_event_stream(events.response):
                    return _parsed(events.response.read())
                for event in events:
                    check_cancelled()
                    _feed(stream, event)
            return stream.body()

    async def _asend(self, path: str, post: Json, stream: Accumulator | None, key: str | None) -> object:
        client = self._client or await clients.async_client(*self._recipe("Async"))
        client = client.with_options(api_key=key) if key else client
        with self._as_faults(client) as sdk:
            post = _with_betas_of(client, post)
            if stream is None:
                return _unless_an_error(await client.post(path, **post))
            events = await client.post(path, **post, stream=True, stream_cls=sdk.AsyncStream[object])
            async with events:
                if not _is_event_stream(events.response):
                    return _parsed(await events.response.aread())
                async for event in events:
                    _feed(stream, event)
            return stream.body()

    def _recipe(self, prefix: str) -> tuple[tuple[Any, ...], Callable[[], Any]]:
        """What tells apart the client that today's environment calls for, and how to make that client."""
        key, url = self._address()
        key = NO_KEY if self._key_function else key  # Keys that change share one client's connections.
        identity = (self._sdk.package, key, url, *map(os.environ.get, self._sdk.other_variables))
        return identity, partial(self._make_client, prefix, key, url)

    def _make_client(self, prefix: str, key: str | None, url: str | None) -> Any:
        sdk, name = _loaded[self._sdk.package], self._sdk.client_class
        if url and not url.lower().startswith(("http://", "https://")):
            raise Fault("the base URL is not a web address", "Start it with http:// or https://.")
        missing = Fault("there is no API key", "Set {key_variable}, or pass api_key=.")
        options = {"api_key": key and _checked(key), "base_url": url, **self._sdk.client_options}
        http_client = getattr(sdk, f"Default{prefix}HttpxClient")()
        try:
            client = getattr(sdk, prefix + name)(**options, max_retries=0, http_client=http_client)
        except import_module("httpx2").InvalidURL:
            raise Fault("the base URL is not a web address", "Check its host and port.") from None
        except getattr(sdk, f"{name}Error"):
            raise missing from None
        if not any(getattr(client, name, None) for name in ("api_key", "auth_token", "credentials")):
            raise missing
        return client

    @contextmanager
    def _as_faults(self, client: Any) -> Iterator[ModuleType]:
        import httpx2

        sdk = _loaded[self._sdk.package]
        try:
            yield sdk
        except (Fault, sdk.APIError, httpx2.RequestError, json.JSONDecodeError, UnicodeDecodeError) as error:
            fault = error if isinstance(error, Fault) else _fault_for(error, sdk, str(client.base_url))
            sent = error.response.request.headers if hasattr(error, "response") else {}
            keys = [
                value.rpartition(" ")[2] for name, value in sent.items() if re.search("auth|key|token", name)
            ]
            fault.args = (_without_keys(str(fault), client, keys),)
            raise fault from None


def revealed(key: Any) -> Any:
    return key.get_secret_value() if hasattr(key, "get_secret_value") else key


def _checked(key: str) -> str:
    if not (key.isascii() and key.isprintable()):
        raise Fault("the API key has characters that no key has", "Copy it again into {key_variable}.")
    return key


def _fault_for(error: Any, sdk: ModuleType, url: str) -> Fault:
    import httpx2

    if isinstance(error, sdk.APIStatusError):
        return reported(error.body or "", error.status_code, error.response.headers)
    if isinstance(error, sdk.APITimeoutError | httpx2.TimeoutException):
        return Fault("the request timed out", "Try again, or raise timeout=.", passing=True)
    if isinstance(error, sdk.APIConnectionError | httpx2.RequestError):
        cause = error.__cause__ or error
        what = f"the connection to {_url_secrets.sub('', url)} failed ({str(cause) or type(cause).__name__})"
        return Fault(what, "Check that the server is running, and that the base URL is right.", passing=True)
    if isinstance(error, sdk.APIError):
        return reported(error.body or error.message)
    return Fault("the reply is broken JSON", "Try again, and check the base URL.", passing=True)


def _without_keys(text: str, client: Any, keys: Iterable[str | None]) -> str:
    """A server may quote the key that it refuses."""
    for secret in (*keys, *(getattr(client, name, None) for name in _KEY_ATTRIBUTES)):
        if isinstance(secret, str) and len(secret) > 5:  # Shorter ones are stand-ins, such as "x".
            text = text.replace(secret, "[key]")
    return _key_like.sub("[key]", text)


def merged_headers(*layers: Any) -> dict[str, Any]:
    """A later header replaces an earlier one, except that lists of beta features add up."""
    merged: dict[str, Any] = {}
    for name, value in ((name.lower(), value) for layer in layers for name, value in (layer or {}).items()):
        if name.endswith("-beta") and isinstance(merged.get(name), str) and isinstance(value, str):
            value = ",".join(dict.fromkeys(map(str.strip, f"{merged[name]},{value}".split(","))))
        merged[name] = value
    return merged


def _with_betas_of(client: Any, post: Json) -> Json:
    """A request's header would otherwise replace the betas that a client was made with."""
    headers = post["options"].get("headers", {})
    if not any(name.endswith("-beta") for name in headers):
        return post
    own = {name: value for name, value in client.default_headers.items() if name.lower().endswith("-beta")}
    return {**post, "options": {**post["options"], "headers": merged_headers(own, headers)}}


def _load(package: str) -> None:
    """These imports take seconds, so they happen off the event loop."""
    import_module("tenacity")
    _loaded[package] = import_module(package)


def _is_event_stream(response: Any) -> bool:
    """A proxy may answer with a page, and some servers ignore `stream` and answer whole."""
    return not response.headers.get("content-type", "").startswith(("text/html", "application/json"))


def _parsed(body: bytes) -> object:
    try:
        return _unless_an_error(json.loads(body))
    except ValueError:
        return body.decode(errors="replace")


def _unless_an_error(body: object) -> object:
    if isinstance(body, dict) and body.get("error"):
        raise reported(body)
    return body


def _feed(stream: Accumulator, event: Any) -> None:
    try:
        stream.feed(event)
    except (LookupError, TypeError, AttributeError):
        raise not_a_reply(event) from None
