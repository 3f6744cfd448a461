"""Models behind an HTTP API. A provider adds a pure encoder, decoder and stream accumulator."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, Protocol

from treadle.errors import ConfigError, ModelError
from treadle.flows import Await, Call, Either, Flow, check_cancelled, is_async
from treadle.messages import AIMessage
from treadle.messages.repair import repair_history, with_legal_calls
from treadle.models.base import ChatModel
from treadle.models.events import TokenSink
from treadle.models.providers import clients
from treadle.models.providers.draft import Emit, Json
from treadle.models.providers.faults import Fault, not_a_reply, reported, retrying
from treadle.models.request import ModelRequest

NO_KEY = "no-key-needed"

_sdks: dict[str, ModuleType] = {}
_key_like = re.compile(r"\bsk-[\w*.-]{6,}")
_url_secrets = re.compile(r"(?<=://)[^/\s]*@|\?.*")


class Accumulator(Protocol):
    def __init__(self, emit: Emit) -> None: ...

    def feed(self, event: Json) -> None: ...

    def body(self) -> Json:
        """The reply as it would have come whole, or a Fault if the stream has not closed."""


class RemoteModel(ChatModel):
    provider: ClassVar[str]
    _sdk_name: ClassVar[str]
    _client_class: ClassVar[str]
    _path: ClassVar[str]
    _key_variable: ClassVar[str]
    _url_variable: ClassVar[str]
    _other_variables: ClassVar[tuple[str, ...]] = ()
    _accumulator: ClassVar[type[Accumulator]]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: Any = None,
        client: Any = None,
        timeout: float | None = None,
        max_retries: int = 3,
        default_headers: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        if client is not None and not hasattr(client, "with_options"):
            raise ConfigError(f"client= takes a client of the {self._sdk_name} package, sync or async.")
        self.name = f"{self.provider}:{name}"
        self._model = name
        self._base_url = base_url and str(base_url)
        self._api_key = api_key.get_secret_value() if hasattr(api_key, "get_secret_value") else api_key
        self._client = client and client.with_options(max_retries=0)
        self._max_retries = max_retries
        self._settings = {"timeout": timeout, "extra_headers": default_headers, **settings}

    def _encode(self, request: ModelRequest, settings: Json, stream: bool) -> Json:
        raise NotImplementedError

    def _decode(self, body: Json) -> AIMessage:
        raise NotImplementedError

    def _wrote(self, message: AIMessage) -> bool:
        """Whether this model can read the message's provider data."""
        return message.model is not None and message.model.startswith(f"{self.provider}:")

    def _client_options(self) -> Json:
        key = (self._api_key or os.environ.get(self._key_variable) or "").strip()
        return {
            "api_key": key or None,
            "base_url": self._base_url or os.environ.get(self._url_variable) or None,
        }

    def _reply(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        if self._sdk_name not in _sdks:
            yield Call(_load_sdk, self._sdk_name)
        # Middleware may have changed the history since the request was made.
        request = request.replace(messages=tuple(with_legal_calls(repair_history(request.messages))))
        if not request.messages:
            raise ModelError(f"{self.name} was called with no messages. Give it at least one.")
        try:
            reply = yield from self._converse(request, tokens)
            return reply.replace(model=self.name)
        except Fault as fault:
            failure = self._explain(fault)
        raise failure  # Raised out here, it carries no SDK error, and so no key.

    def _converse(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        return self._decoded((yield from self._ask(request, tokens)))

    def _ask(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[Json]:
        try:
            return (yield from self._post(request, tokens))
        except Fault as fault:
            # Reasoning is signed for one account and model. A thread must outlive a change of either.
            plain = tuple(
                each.replace(provider_data=None)
                if isinstance(each, AIMessage) and self._wrote(each)
                else each
                for each in request.messages
            )
            if not fault.refuses_reasoning or plain == request.messages:
                raise
        return (yield from self._post(request.replace(messages=plain), tokens))

    def _post(self, request: ModelRequest, tokens: TokenSink | None, resumed: bool = False) -> Flow[Json]:
        settings = {**self._settings, **request.settings}
        for nested in ("model_kwargs", "extra_body"):
            settings.update(settings.pop(nested, None) or {})
        settings.pop("streaming", None)
        options = {"timeout": settings.pop("timeout"), "headers": settings.pop("extra_headers")}
        body = self._encode(request, settings, tokens is not None)
        post = {"body": _without_none(body), "options": _without_none(options), "cast_to": object}

        def attempt() -> Flow[Json]:
            if tokens is not None and not resumed:
                tokens.restart()
            try:
                return (yield from self._exchange(post, tokens))
            except UnicodeEncodeError:  # Half a surrogate pair, as in a badly encoded file name.
                post["body"] = json.loads(
                    json.dumps(post["body"], ensure_ascii=False).encode(errors="replace")
                )
                return (yield from self._exchange(post, tokens))

        def allowed() -> bool:
            return tokens is None or (tokens.can_restart and not resumed)

        return retrying(attempt, self._max_retries, allowed)

    def _exchange(self, post: Json, tokens: TokenSink | None) -> Flow[Json]:
        stream = None if tokens is None else self._accumulator(tokens.put)
        blocking, awaited = partial(self._send, post, stream), partial(self._asend, post, stream)
        if self._client is None:
            body = yield Either(blocking, awaited)
        else:
            body = yield Await(awaited) if is_async(self._client.post) else Call(blocking)
        if not isinstance(body, dict):
            raise not_a_reply(body)
        if body.get("error"):
            raise reported(body)
        return body

    def _send(self, post: Json, stream: Accumulator | None) -> object:
        client = self._client or clients.blocking_client(*self._recipe(""))
        with self._as_faults(client) as sdk:
            if stream is None:
                return client.post(self._path, **post)
            with client.post(self._path, **post, stream=True, stream_cls=sdk.Stream[object]) as events:
                if not _is_event_stream(events.response):
                    return _parsed(events.response.read())
                for event in events:
                    check_cancelled()
                    _feed(stream, event)
            return stream.body()

    async def _asend(self, post: Json, stream: Accumulator | None) -> object:
        client = self._client or await clients.async_client(*self._recipe("Async"))
        with self._as_faults(client) as sdk:
            if stream is None:
                return await client.post(self._path, **post)
            events = await client.post(self._path, **post, stream=True, stream_cls=sdk.AsyncStream[object])
            async with events:
                if not _is_event_stream(events.response):
                    return _parsed(await events.response.aread())
                async for event in events:
                    _feed(stream, event)
            return stream.body()

    def _decoded(self, body: Json) -> AIMessage:
        try:
            return self._decode(body)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise not_a_reply(body) from None

    def _recipe(self, prefix: str) -> tuple[tuple[Any, ...], Callable[[], Any]]:
        """A key for the client that today's environment calls for, and how to make that client."""
        options = self._client_options()
        key = (self._sdk_name, *options.values(), *map(os.environ.get, self._other_variables))
        return key, partial(self._make_client, prefix, options)

    def _make_client(self, prefix: str, options: Json) -> Any:
        sdk, key, url = _sdks[self._sdk_name], options["api_key"], options["base_url"]
        if key and not (key.isascii() and key.isprintable()):
            raise Fault("the API key has characters that no key has", "Copy it again into {key_variable}.")
        if url and not url.lower().startswith(("http://", "https://")):
            raise Fault("the base URL is not a web address", "Start it with http:// or https://.")
        missing = Fault("there is no API key", "Set {key_variable}, or pass api_key=.")
        http_client = getattr(sdk, f"Default{prefix}HttpxClient")()
        try:
            client = getattr(sdk, prefix + self._client_class)(
                **options, max_retries=0, http_client=http_client
            )
        except import_module("httpx2").InvalidURL:
            raise Fault("the base URL is not a web address", "Check its host and port.") from None
        except getattr(sdk, f"{self._client_class}Error"):
            raise missing from None
        if not any(getattr(client, name, None) for name in ("api_key", "auth_token", "credentials")):
            raise missing
        return client

    @contextmanager
    def _as_faults(self, client: Any) -> Iterator[ModuleType]:
        import httpx2

        sdk = _sdks[self._sdk_name]
        try:
            yield sdk
        except sdk.APIStatusError as error:
            raise reported(error.body or "", error.status_code, error.response.headers) from None
        except (sdk.APITimeoutError, httpx2.TimeoutException):
            raise Fault("the request timed out", "Try again, or raise timeout=.", passing=True) from None
        except (sdk.APIConnectionError, httpx2.RequestError) as error:
            cause, address = error.__cause__ or error, _url_secrets.sub("", str(client.base_url))
            what = f"the connection to {address} failed ({str(cause) or type(cause).__name__})"
            advice = "Check that the server is running, and that the base URL is right."
            raise Fault(what, advice, passing=True) from None
        except sdk.APIError as error:
            raise reported(error.body or error.message) from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise Fault(
                "the reply is broken JSON", "Try again, and check the base URL.", passing=True
            ) from None

    def _explain(self, fault: Fault) -> ModelError:
        what = str(fault)
        given = (getattr(self._client, name, None) for name in ("api_key", "auth_token"))
        tokens = (os.environ.get(name) for name in self._other_variables if name.endswith("TOKEN"))
        for secret in (self._client_options()["api_key"], *given, *tokens):
            if isinstance(secret, str) and len(secret) > 5:  # Shorter ones are stand-ins, such as "x".
                what = what.replace(secret, "[key]")
        what = _key_like.sub("[key]", what)[:600].rstrip(".")
        return ModelError(f"{self.name}: {what}. {fault.advice.format(key_variable=self._key_variable)}")


def _load_sdk(name: str) -> None:
    """These imports take seconds, so they happen off the event loop."""
    import_module("tenacity")
    _sdks[name] = import_module(name)


def _without_none(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}


def _is_event_stream(response: Any) -> bool:
    """A proxy may answer with a page, and some servers ignore `stream` and answer whole."""
    return not response.headers.get("content-type", "").startswith(("text/html", "application/json"))


def _parsed(body: bytes) -> object:
    try:
        return json.loads(body)
    except ValueError:
        return body.decode(errors="replace")


def _feed(stream: Accumulator, event: Any) -> None:
    try:
        stream.feed(event)
    except (LookupError, TypeError, AttributeError):
        raise not_a_reply(event) from None
