"""Reading what the user types while a turn runs, without a prompt of its own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prompt_toolkit.input import create_input
from prompt_toolkit.keys import Keys


class TypingAhead:
    def __init__(self, send: Callable[[str], bool]) -> None:
        """`send` gets each finished line, and says whether it took it."""
        self.draft = ""
        """What was typed and not sent."""
        self._send = send
        self._input = create_input()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Keys come one by one and are not echoed. Unlike raw mode, this lets Ctrl-C interrupt."""
        if sys.platform == "win32":
            yield
            return
        import termios
        import tty

        before = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin, termios.TCSANOW)
            yield
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

    def poll(self) -> None:
        """Take the keys that have come. It does not wait for any."""
        for press in self._input.read_keys():
            if press.key in (Keys.ControlM, Keys.ControlJ):
                if not self.draft.strip() or self._send(self.draft.strip()):
                    self.draft = ""
            elif press.key == Keys.ControlH:
                self.draft = self.draft[:-1]
            elif press.key == Keys.ControlU:
                self.draft = ""
            elif press.data.isprintable():
                self.draft += press.data
