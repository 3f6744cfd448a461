"""Reasoning that a server leaves in a reply's text, between `<think>` and `</think>`."""

from treadle.models.providers.draft import Emit

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Sorts text into reasoning and answer as it arrives. Only a tag that opens the reply counts."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._held = ""
        self._read = self._opening

    def feed(self, text: str) -> None:
        self._held += text
        self._read()

    def close(self) -> None:
        self._pass(len(self._held), self._read == self._thought)

    def _opening(self) -> None:
        text = self._held.lstrip()
        if not _OPEN.startswith(text) or text == _OPEN:
            if text.startswith(_OPEN):
                self._held, self._read = text.removeprefix(_OPEN), self._thought
            else:
                self._read = self._answer
            self._read()

    def _thought(self) -> None:
        if (end := self._held.find(_CLOSE)) < 0:  # The last characters may be the start of the closing tag.
            self._pass(max(len(self._held) - len(_CLOSE) + 1, 0), True)
            return
        self._pass(end, True)
        self._held, self._read = self._held.removeprefix(_CLOSE), self._gap
        self._read()

    def _gap(self) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._read = self._answer
            self._read()

    def _answer(self) -> None:
        self._pass(len(self._held), False)

    def _pass(self, length: int, reasoning: bool) -> None:
        text, self._held = self._held[:length], self._held[length:]
        if text:
            self._emit(text, reasoning)


def split_thought(text: str) -> tuple[str, str]:
    """The reasoning and the answer in a whole text."""
    pieces: dict[bool, str] = {True: "", False: ""}
    tags = ThinkTags(lambda piece, reasoning: pieces.update({reasoning: pieces[reasoning] + piece}))
    tags.feed(text)
    tags.close()
    return pieces[True], pieces[False]
