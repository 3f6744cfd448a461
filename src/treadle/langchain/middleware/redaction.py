"""Finding personal data in text, and hiding it. Every pattern takes time in proportion to the text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import ip_address
from typing import Any, Literal, TypeAlias

from langchain_core.exceptions import ModelError
from typing_extensions import TypedDict

from treadle.errors import ConfigError, did_you_mean

Strategy: TypeAlias = Literal["block", "redact", "mask", "hash"]


class PIIMatch(TypedDict):
    """One piece of personal data, and its place in the text."""

    type: str
    value: str
    start: int
    end: int


Detector: TypeAlias = Callable[[str], list[PIIMatch]]


class PIIDetectionError(ModelError):
    """The strategy is "block", and something was found. Its text does not hold what that was."""

    is_retryable = False

    def __init__(self, pii_type: str, matches: Sequence[PIIMatch]) -> None:
        super().__init__(f"The text was blocked: it has {len(matches)} of the kind {pii_type!r}.")
        self.pii_type, self.matches = pii_type, [*matches]


def _detector(kind: str, pattern: str, is_real: Callable[[str], object] = bool) -> Detector:
    compiled = re.compile(pattern)

    def detect(content: str) -> list[PIIMatch]:
        found = (match for match in compiled.finditer(content) if is_real(match[0]))
        return [PIIMatch(type=kind, value=match[0], start=match.start(), end=match.end()) for match in found]

    return detect


def _has_check_digit(number: str) -> bool:
    """Luhn's test."""
    digits = [int(each) for each in reversed(number) if each.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _is_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return True


_IPV4 = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}"
_IPV6 = rf"(?:[0-9a-fA-F]{{0,4}}:){{2,8}}(?:{_IPV4}|[0-9a-fA-F]{{0,4}})"
_HOST = r"[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++"

detect_email = _detector(
    "email", r"(?<![A-Za-z0-9._%+-])[A-Za-z0-9._%+-]++@(?:[A-Za-z0-9-]++\.)+[A-Za-z]{2,}"
)
"""Finds the email addresses in a text, as a list of `PIIMatch`."""
detect_credit_card = _detector(
    "credit_card", r"(?<!\d)(?:\d{4}(?:[\s-]?\d{4}){3}|3\d{3}[\s-]?\d{6}[\s-]?\d{5})(?!\d)", _has_check_digit
)
"""Finds the card numbers with a valid check digit in a text, as a list of `PIIMatch`."""
detect_ip = _detector("ip", rf"(?<![\w:]){_IPV6}(?![\w:])|(?<![0-9]){_IPV4}(?![0-9])", _is_address)
"""Finds the IPv4 and IPv6 addresses in a text, as a list of `PIIMatch`."""
detect_mac_address = _detector("mac_address", r"\b[0-9a-fA-F]{2}(?:[:-][0-9a-fA-F]{2}){5}\b")
"""Finds the MAC addresses in a text, as a list of `PIIMatch`."""
detect_url = _detector(
    "url",
    rf"""https?://[^\s<>"`{{}}|\\^\[\]]+|\bwww\.{_HOST}(?:/\S*)?|(?<![A-Za-z0-9-])(?<![A-Za-z0-9-]\.){_HOST}/\S*""",
)
"""Finds the web addresses in a text, as a list of `PIIMatch`."""

_DETECTORS = {
    "email": detect_email,
    "credit_card": detect_credit_card,
    "ip": detect_ip,
    "mac_address": detect_mac_address,
    "url": detect_url,
}


def _masked(kind: str, value: str) -> str:
    if kind == "email" and "@" in value:
        return f"{value.partition('@')[0]}@****.{value.rpartition('.')[2]}"
    if kind in ("credit_card", "mac_address"):
        shown = 4 if kind == "credit_card" else 2
        return re.sub(r"\w", "*", value[:-shown]) + value[-shown:]
    if kind == "ip":
        return "****" if ":" in value else f"*.*.*.{value.rpartition('.')[2]}"
    return "[MASKED_URL]" if kind == "url" else "****" + value[-4:] * (len(value) > 4)


_REPLACEMENTS: dict[str, Callable[[str, str], str]] = {
    "redact": lambda kind, value: f"[REDACTED_{kind.upper()}]",
    "mask": _masked,
    "hash": lambda kind, value: f"<{kind}_hash:{sha256(value.encode(errors='replace')).hexdigest()[:8]}>",
}


@dataclass(frozen=True)
class RedactionRule:
    """One kind of data, and what to do with it. A `detector` is a pattern, or a function of the text."""

    pii_type: str
    strategy: Strategy = "redact"
    detector: Callable[[str], Sequence[Any]] | str | None = None

    def resolve(self) -> "RedactionRule":
        """The rule, checked, with a function as its detector."""
        kind, detector = self.pii_type, self.detector or _DETECTORS.get(self.pii_type)
        if self.strategy not in ("block", *_REPLACEMENTS):
            raise ConfigError(f"strategy must be 'block', 'redact', 'mask' or 'hash', not {self.strategy!r}.")
        if detector is None:
            raise ConfigError(
                f"Give a detector= for {kind!r}, which has none. {did_you_mean(kind, _DETECTORS)}"
            )
        return RedactionRule(
            kind, self.strategy, _detector(kind, detector) if isinstance(detector, str) else detector
        )

    def apply(self, content: str) -> tuple[str, list[PIIMatch]]:
        """The text with the matches hidden, and the matches."""
        if not callable(self.detector):
            return self.resolve().apply(content)
        matches = [
            PIIMatch(
                type=m.get("type", self.pii_type),
                value=content[m["start"] : m["end"]],
                start=m["start"],
                end=m["end"],
            )
            for m in self.detector(content)
        ]
        if matches and self.strategy == "block":
            raise PIIDetectionError(self.pii_type, matches)
        pieces, end = [], 0
        for match in sorted(matches, key=lambda each: each["start"]):
            pieces += [
                content[end : match["start"]],
                _REPLACEMENTS[self.strategy](match["type"], match["value"]),
            ]
            end = max(end, match["end"])
        return "".join([*pieces, content[end:]]), matches
