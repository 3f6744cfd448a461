"""What to send instead when a server refuses a request.

No table knows every server, and a thread resends its whole history, so one thing that a server will not
take would fail every later turn. A refusal is therefore answered with a concession: a fact about the server
that its words reveal, or leaving out a piece of history that it may object to. Concessions that end in a
reply are remembered with the model, so each costs one refused request in a process.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from treadle.messages import AIMessage, AnyMessage, TextPart
from treadle.models.profiles import UNSIGNED_CALL, Profile, with_facts
from treadle.models.providers.draft import Json, without_reasoning
from treadle.models.providers.faults import Fault
from treadle.models.providers.fitting import are_texts, note_for
from treadle.models.request import ModelRequest


class Lesson(NamedTuple):
    """A refusal that matches all the patterns reveals these facts."""

    patterns: tuple[str, ...]
    facts: Mapping[str, Any]
    lasting: bool = True
    """Whether the facts hold for other requests too."""


_NO = (
    r"unsupported|not support|n't support|unknown|unrecogni[sz]ed|unexpected|extra.(input|forbidden|field)"
    r"|not (permitted|allowed|available|enabled|accepted)|unavailable|deprecated|cannot both"
)
_FORMAT = r"response.?(format|schema|mime)|json.?(schema|mode)|(text|output_config)\.format|structured.output"
_DISPENSABLE = (
    *("temperature", "top_p", "top_k", "stop", "presence_penalty", "frequency_penalty"),
    *("stream_options", "parallel_tool_calls"),
)

LESSONS = [
    Lesson(("max_completion_tokens", _NO), {"output_cap": "max_tokens"}),
    Lesson(("max_tokens", "max_completion_tokens"), {"output_cap": "max_completion_tokens"}),
    *(Lesson((rf"\b{name}\b", _NO), {"refused_settings": (name,)}) for name in _DISPENSABLE),
    Lesson((r"\binclude\b|encrypted content is not supported", _NO), {"encrypts_reasoning": False}),
    Lesson((r"\bstream(ing)?\b", f"{_NO}|cannot use|verified"), {"refused_settings": ("stream",)}),
    Lesson(("block_binding|thinking-binding|adaptive", _NO), {"binds_thinking": False}),
    Lesson(("invalid beta",), {"binds_thinking": False}),
    Lesson(("cache_control",), {"prompt_cache": "blocks"}),
    Lesson(("cache_control|prompt caching",), {"prompt_cache": None}),
    Lesson((r"tool.?choice", "thinking"), {"forced_tool_choice": False}, lasting=False),
    Lesson((r"tool.?choice", rf"{_NO}|invalid|only|must be"), {"forced_tool_choice": False}),
    Lesson(("tools", "reasoning.effort", _NO), {"tools_with_reasoning": False}),
    Lesson((_FORMAT, r"tool|function.call"), {"json_schema_with_tools": False}),
    Lesson((r"invalid schema|schema.* too (complex|large)|grammar",), {"json_schema": False}, lasting=False),
    Lesson((_FORMAT, _NO), {"json_schema": False}),
    Lesson((f"{_FORMAT}|schema",), {"json_schema": False}, lasting=False),
    Lesson(("system",), {"many_system_messages": False}),
    Lesson(("developer", f"{_NO}|role"), {"system_role": "system"}),
    Lesson(("system|developer instruction", _NO), {"system_role": "user", "alternating_turns": True}),
    Lesson(
        (r"alternat|after role|last (role|message)|successive|no user query",), {"alternating_turns": True}
    ),
    Lesson((r"\bname\b", _NO), {"message_names": False}),
    Lesson(("empty|blank|at least 1 char|must have a text",), {"blank_text": False}),
    Lesson((r"call.?id", r"\b(9|nine)\b"), {"call_id_length": 9}),
    Lesson((r"thought.?signature",), {"unsigned_call": UNSIGNED_CALL}),
    Lesson((r"thought.?signature|extra_content", _NO), {"unsigned_call": None}),
    Lesson(
        ("reasoning_content", "missing|must be passed|required"), {"reasoning_field": "reasoning_content"}
    ),
]
"""They are tried in order. One that would not change the request is passed over."""

# A chat template that raises an error comes back from some servers as a 500.
_REFUSALS = (400, 404, 413, 415, 422, 500, 501)
_about_replay = re.compile(
    r"signature|encrypted|thinking|reasoning|server_tool|_tool_result|citation|annotation|\bitem\b|container",
    re.I,
)
_about_media = re.compile(r"image|\bpdf\b|multi-?modal|\bvision\b", re.I)
_maybe_about_media = re.compile(r"document|\bfile|media|download|base64|too.large|\bsize\b", re.I)

MEDIA_TRIED_SINGLY = 4
REMEMBERED = 10_000

Key: TypeAlias = tuple[str | None, int]
"""A piece of history: its message's id, and the hash of an image's URL or of a reply's provider data."""
Omissions: TypeAlias = dict[Key, str]
"""What is left out of each piece: its `media`, its `reasoning`, or `all` of its provider data."""


class Experience:
    """What one server's refusals have shown about one model."""

    def __init__(self) -> None:
        self.facts: Json = {}
        self.omissions: Omissions = {}
        self.accepted_media: set[Key] = set()


class Negotiation:
    """The attempts at one request. `body` is what to send next."""

    def __init__(
        self,
        request: ModelRequest,
        profile: Profile,
        experience: Experience,
        encode: Callable[[ModelRequest, Profile], Json],
    ) -> None:
        self._request, self._experience, self._encode = request, experience, encode
        self.profile = with_facts(profile, experience.facts)
        self._untried = LESSONS
        self._lessons: list[Lesson] = []
        self._omissions: dict[str, Omissions] = {}
        self._plans: dict[str, Iterator[Omissions]] = {}
        self.body = self._encoded(self.profile)

    def concede(self, fault: Fault) -> bool:
        """Change `body` in a way that may answer this refusal. False means that nothing is left to try."""
        if fault.status not in _REFUSALS or fault.out_of_credit:
            return False
        words, about_request = fault.words, fault.status not in (404, 500, 501)
        if self._learn(words):
            return True
        if _about_media.search(words) and self._omit("media", self._media_plan(singly=True)):
            return True
        if _about_replay.search(words) and fault.status != 500 and self._omit("replay", self._replay_plan()):
            return True
        singly = bool(_maybe_about_media.search(words))
        return about_request and self._omit("media", self._media_plan(singly))

    def succeeded(self) -> None:
        known = self._experience
        for lesson in self._lessons:
            if lesson.lasting:
                known.facts = {**known.facts, **{name: getattr(self.profile, name) for name in lesson.facts}}
        if len(known.omissions) + len(known.accepted_media) > REMEMBERED:
            known.omissions, known.accepted_media = {}, set()
        for omissions in self._omissions.values():
            known.omissions = {**known.omissions, **omissions}
        known.accepted_media.update(_media_sizes(self._request.messages))

    def _learn(self, words: str) -> bool:
        for lesson in self._untried:
            if all(re.search(pattern, words, re.I) for pattern in lesson.patterns):
                self._untried = [other for other in self._untried if other is not lesson]
                if self._changed(profile := with_facts(self.profile, lesson.facts)):
                    logging.getLogger("treadle").info("A server's refusal shows that %s.", lesson.facts)
                    self.profile = profile
                    self._lessons.append(lesson)
                    return True
        return False

    def _omit(self, kind: str, plan: Iterator[Omissions]) -> bool:
        """Take the next step of this kind's plan, in place of the step before it."""
        for step in self._plans.setdefault(kind, plan):
            self._omissions[kind] = step
            if self._changed(self.profile):
                return True
        return False

    def _changed(self, profile: Profile) -> bool:
        before, self.body = self.body, self._encoded(profile)
        return self.body != before

    def _encoded(self, profile: Profile) -> Json:
        omissions = self._experience.omissions
        for more in self._omissions.values():
            omissions = {**omissions, **more}
        if not omissions:
            return self._encode(self._request, profile)
        messages = tuple(_without(omissions, message) for message in self._request.messages)
        return self._encode(self._request.replace(messages=messages), profile)

    def _replay_plan(self) -> Iterator[Omissions]:
        """Signed reasoning goes stale first. The results of a provider's tools are kept if they can be."""
        replies = [each for each in self._request.messages if isinstance(each, AIMessage)]
        keys = [(reply.id, hash(reply.provider_data)) for reply in replies if reply.provider_data]
        keys = [key for key in keys if self._experience.omissions.get(key) != "all"]
        yield dict.fromkeys(keys, "reasoning")
        yield dict.fromkeys(keys, "all")

    def _media_plan(self, singly: bool) -> Iterator[Omissions]:
        """A refusal seldom says which image it means, so suspects are left out alone before they all are."""
        sizes = _media_sizes(self._request.messages)
        sent = [key for key in sizes if key not in self._experience.omissions]
        new = [key for key in sent if key not in self._experience.accepted_media]
        largest = sorted(new or sent, key=sizes.__getitem__, reverse=True)[:MEDIA_TRIED_SINGLY]
        together = (largest[:count] for count in range(2, len(largest)))
        groups = [*([key] for key in largest), *together] if singly else []
        tried: list[list[Key]] = []
        for group in (*groups, sent[: len(sent) // 2], sent[:-1], new, sent):
            if group and group not in tried:
                tried.append(group)
                yield dict.fromkeys(group, "media")


def _media_sizes(messages: Sequence[AnyMessage]) -> dict[Key, int]:
    if are_texts(messages):
        return {}
    return {
        (message.id, hash(part.url)): len(part.url)
        for message in messages
        if not isinstance(message.content, str)
        for part in message.content
        if not isinstance(part, TextPart) and not part.url.startswith(("data:text/", "data:application/json"))
    }


def _without(omissions: Omissions, message: AnyMessage) -> AnyMessage:
    if isinstance(message, AIMessage):
        omitted = omissions.get((message.id, hash(message.provider_data)))
        if omitted is None:
            return message
        return without_reasoning(message) if omitted == "reasoning" else message.replace(provider_data=None)
    if isinstance(message.content, str):
        return message
    return message.replace(
        content=[
            part
            if isinstance(part, TextPart) or (message.id, hash(part.url)) not in omissions
            else note_for(part, "the model's server refused it")
            for part in message.content
        ]
    )
