"""Models behind an HTTP API.

A call goes through four steps, each in its own module. `fitting` reshapes the request to the model's
profile. A subclass spells it in its API. `connection` sends it, again while its faults are passing ones.
If the server refuses it, `refusals` finds something else to send.
"""

import json
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from treadle.errors import ModelError
from treadle.flows import Flow
from treadle.messages import AIMessage, HumanMessage
from treadle.messages.repair import repair_history, with_legal_calls
from treadle.models.base import ChatModel
from treadle.models.events import TokenSink
from treadle.models.profiles import Profile, checked_facts, profile_for, with_facts
from treadle.models.providers.connection import Accumulator, Connection, Sdk, merged_headers, revealed
from treadle.models.providers.draft import Emit, Json
from treadle.models.providers.encoding import OUTPUT_CAPS, rename, tier_of
from treadle.models.providers.faults import Fault, not_a_reply, retrying
from treadle.models.providers.fitting import fitted, least_tokens, present_turn
from treadle.models.providers.refusals import Experience, Negotiation
from treadle.models.providers.schemas import tool_schema
from treadle.models.request import ModelRequest, ToolSpec

HEADERS = "extra_headers"
"""The key in settings, and in an encoder's body, of what is sent as headers."""
_NOT_SENT = ("model_kwargs", "extra_body", "streaming")


class RemoteModel(ChatModel):
    provider: ClassVar[str]
    _sdk: ClassVar[Sdk]
    _path: ClassVar[str]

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
        profile: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self.name = f"{self.provider}:{name}"
        self._model = name
        self._base_url = base_url and str(base_url)
        self._api_key = None if callable(api_key) else revealed(api_key)
        self._connection = Connection(
            self._sdk, self._address, client, api_key if callable(api_key) else None
        )
        self._max_retries = max_retries
        self._settings = _merged({"timeout": timeout, HEADERS: default_headers}, settings)
        self._facts = checked_facts({} if profile is None else profile)
        self._experience: defaultdict[str, Experience] = defaultdict(Experience)

    @property
    def profile(self) -> Profile:
        """The facts about this model on its server, with what the server's refusals have shown so far."""
        stated, experience = self._knowledge()
        return with_facts(stated, experience.facts)

    def _knowledge(self) -> tuple[Profile, Experience]:
        server = self._connection.server
        stated = with_facts(profile_for(self.name, server), self._facts)
        return stated, self._experience[server]

    def _encode(self, request: ModelRequest, settings: Json, profile: Profile) -> Json:
        """The body of a request. `settings` may be changed, and its `stream` says whether to stream."""
        raise NotImplementedError

    def _accumulator(self, emit: Emit, profile: Profile) -> Accumulator:
        raise NotImplementedError

    def _decode(self, body: Json, profile: Profile) -> AIMessage:
        raise NotImplementedError

    def _wrote(self, message: AIMessage) -> bool:
        """Whether this model can read the message's provider data."""
        return message.model is not None and message.model.startswith(f"{self.provider}:")

    def _address(self) -> tuple[str | None, str | None]:
        key = (self._api_key or os.environ.get(self._sdk.key_variable) or "").strip()
        return key or None, self._base_url or os.environ.get(self._sdk.url_variable) or None

    def reply(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        yield from self._connection.load()
        # Middleware may have changed the history since the request was made.
        messages = tuple(with_legal_calls(repair_history(request.messages)))
        if not messages:
            raise ModelError(f"{self.name} was called with no messages. Give it at least one.")
        request = request.replace(messages=messages, settings=_merged(self._settings, request.settings))
        try:
            reply = yield from self._converse(request, tokens)
            return self._finished(request, reply)
        except Fault as fault:
            advice = fault.advice.replace("{key_variable}", self._sdk.key_variable)
            failure = ModelError(
                f"{self.name}: {self._connection.redacted(str(fault))[:600].rstrip('.')}. {advice}"
            )
        raise failure  # Raised out here, it carries no SDK error, and so no key.

    def _converse(self, request: ModelRequest, tokens: TokenSink | None) -> Flow[AIMessage]:
        return self._decoded((yield from self._ask(request, tokens)))

    def _decoded(self, body: Json) -> AIMessage:
        try:
            return self._decode(body, self.profile)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise not_a_reply(body) from None

    def _finished(self, request: ModelRequest, reply: AIMessage) -> AIMessage:
        profile = self.profile
        if profile.cuts_prompts_above is not None and reply.usage and reply.usage.input_tokens:
            _check_prompt_was_read(request, reply.usage.input_tokens, profile.cuts_prompts_above)
        if ends := [end for stop in _own_stops(request, profile) if (end := reply.text.find(stop)) >= 0]:
            text = reply.text[: min(ends)]
            reply = reply.replace(content=text, tool_calls=(), provider_data=None, stop_reason="stop")
        return reply.replace(model=self.name)

    def _ask(self, request: ModelRequest, tokens: TokenSink | None, resumed: bool = False) -> Flow[Json]:
        """Get one body. If `resumed`, it continues a reply of which `tokens` has had the start."""
        corrections = self._max_retries
        while True:
            try:
                return (yield from self._negotiate(request, tokens, resumed))
            except Fault as fault:
                if not (fault.bad_call and corrections and _can_restart(tokens, resumed)):
                    raise
                corrections -= 1
                told = HumanMessage(f"Your last reply was rejected: {fault.words}\nTry again.")
            request = request.replace(messages=(*request.messages, told))

    def _negotiate(self, request: ModelRequest, tokens: TokenSink | None, resumed: bool) -> Flow[Json]:
        talks = Negotiation(request, *self._knowledge(), partial(self._body, listening=tokens is not None))
        while True:
            _warn_of_unsent(request.settings, talks.profile, self.name)
            listener = None if _own_stops(request, talks.profile) else tokens
            attempt = partial(self._attempt_post, talks.body, talks.profile, listener, resumed)
            try:
                body = yield from retrying(attempt, self._max_retries, partial(_can_restart, tokens, resumed))
            except Fault as fault:
                # A refusal comes before any token, so it does not matter what a resumed reply has sent.
                if fault.bad_call or not (resumed or _can_restart(tokens, False)) or not talks.concede(fault):
                    raise
            else:
                talks.succeeded()
                return _with_tier(body, talks.body)

    def _body(self, request: ModelRequest, profile: Profile, listening: bool) -> Json:
        refused = profile.refused_settings
        settings = {name: value for name, value in request.settings.items() if name not in refused}
        rename(settings, profile.output_cap, *OUTPUT_CAPS)
        if profile.default_max_tokens is not None and not settings.get(profile.output_cap):
            thinking = (settings.get("thinking") or {}).get("budget_tokens") or 0
            settings[profile.output_cap] = profile.default_max_tokens + thinking
        is_long = 0 < (profile.stream_above or 0) < (settings.get(profile.output_cap) or 0)
        settings["stream"] = True if (listening or is_long) and "stream" not in refused else None
        body = self._encode(fitted(request, profile), settings, profile)
        return {name: value for name, value in body.items() if value is not None and name not in refused}

    def _attempt_post(
        self, body: Json, profile: Profile, tokens: TokenSink | None, resumed: bool
    ) -> Flow[Json]:
        body = dict(body)
        names = {"timeout": "timeout", HEADERS: "headers", "extra_query": "params"}
        options = {option: body.pop(name) for name, option in names.items() if name in body}
        if tokens is not None and not resumed:
            tokens.restart()

        def send(body: Json) -> Flow[Json]:
            stream = (
                self._accumulator(tokens.put if tokens else _ignore, profile) if "stream" in body else None
            )
            post = {"body": body, "options": options, "cast_to": object}
            return self._connection.exchange(self._path, post, stream)

        try:
            return (yield from send(body))
        except UnicodeEncodeError:  # Half a surrogate pair cannot be sent. A badly encoded file name has one.
            return (
                yield from send(json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace")))
            )


def declared_tools(
    request: ModelRequest, settings: Json, profile: Profile, spell: Callable[[ToolSpec, Json], Json]
) -> list[Json]:
    """Our tools as `spell` writes them from their schemas, and the provider's own tools as they are."""
    tools = [
        spell(tool, tool_schema(tool.parameters, profile)) if tool.native is None else dict(tool.native)
        for tool in request.tools
    ]
    return [*tools, *(settings.pop("tools", None) or ())]


def _merged(*layers: Mapping[str, Any]) -> Json:
    """One flat dict of settings, in which later layers win and headers add up."""
    settings: Json = {}
    for layer in layers:
        flat = {**layer, **(layer.get("model_kwargs") or {}), **(layer.get("extra_body") or {})}
        settings = {
            **settings,
            **flat,
            HEADERS: merged_headers(settings.get(HEADERS), flat.get(HEADERS)) or None,
        }
    return {name: value for name, value in settings.items() if name not in _NOT_SENT}


def _ignore(text: str, reasoning: bool) -> None:
    """Stands in for a listener when a reply is streamed only to keep its connection alive."""


def _can_restart(tokens: TokenSink | None, resumed: bool) -> bool:
    return tokens is None or (tokens.can_restart and not resumed)


def _own_stops(request: ModelRequest, profile: Profile) -> list[str]:
    """The stop sequences that the server does not take, so that the reply must be cut here."""
    stop = request.settings.get("stop") if "stop" in profile.refused_settings else None
    return [stop] if isinstance(stop, str) and stop else list(stop or ())


def _warn_of_unsent(settings: Mapping[str, Any], profile: Profile, model: str) -> None:
    for name in profile.refused_settings:
        if name != "stop" and settings.get(name) is not None:
            warnings.warn(f"{model} takes no {name}, so it is not sent.", stacklevel=1)


def _with_tier(reply: Json, asked: Json) -> Json:
    """A proxy may not say which tier served a reply. It is then taken to be the one that was asked for."""
    missing = {key: asked[key] for key in ("service_tier", "speed") if tier_of(asked.get(key))}
    return {**reply, **{key: tier for key, tier in missing.items() if not reply.get(key)}}


def _check_prompt_was_read(request: ModelRequest, counted: int, smallest_context: int) -> None:
    """A server that counted fewer tokens than the prompt must have has cut it."""
    if sum(len(message.text) for message in request.messages) < 3 * smallest_context:
        return
    advice = (
        "Give the server a longer context (for Ollama, OLLAMA_CONTEXT_LENGTH), or set max_context_tokens."
    )
    if counted < least_tokens(present_turn(request.messages)):
        raise Fault(f"the server read only {counted} tokens, which is not even the present turn", advice)
    if counted < least_tokens(request.messages):
        logging.getLogger("treadle").warning("The server dropped the start of the conversation. %s", advice)
