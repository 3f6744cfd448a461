"""Reading what the user types: with line editing at a terminal, and line by line from a pipe."""

import sys
from collections.abc import Iterable, Mapping

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from treadle.cli.text import safe


class Keyboard:
    """Its methods raise EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C."""

    def __init__(self, commands: Mapping[str, str], earlier: Iterable[str]) -> None:
        self.is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
        if self.is_terminal:
            keys = KeyBindings()
            keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
            self._messages: PromptSession[str] = PromptSession(
                [("bold ansicyan", "> ")],
                history=InMemoryHistory(list(earlier)),
                completer=WordCompleter(list(commands), meta_dict=commands, sentence=True),
                complete_while_typing=False,
                reserve_space_for_menu=0,
                key_bindings=keys,
            )

    def message(self, draft: str = "") -> str:
        return self._messages.prompt(default=draft) if self.is_terminal else _piped("> ")

    def answer(self, label: str, draft: str = "") -> str:
        if not self.is_terminal:
            return _piped(label).strip()
        return PromptSession[str]([("bold ansiyellow", label)]).prompt(default=draft).strip()


def _piped(label: str) -> str:
    line = input()
    print(label + safe(line))
    return line
