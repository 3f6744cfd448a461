"""`treadle` as a real process: on pipes, or on a pseudo-terminal."""

import os
import re
import select
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "treadle"]
SETTINGS = ("OPENAI_", "ANTHROPIC_", "OLLAMA_", "TREADLE_")

_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\r")
# A shell starts a background job with Ctrl-C ignored, and its children would inherit that.
_ADOPT_TERMINAL = """
import os, signal, sys
os.login_tty(0)
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


def environment(folder, **more):
    """This process's environment without the user's keys, and with threads kept in `folder`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
    return {**kept, "TREADLE_DB": str(folder / ".threads.db"), **more}


def run(folder, *args, timeout=60, **env):
    return subprocess.run(
        [*COMMAND, *args],
        cwd=folder,
        env=environment(folder, **env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


class Terminal:
    def __init__(self, folder, *args, **env):
        self._master, slave = os.openpty()
        env = environment(folder, TERM="xterm", COLUMNS="100", LINES="30", PROMPT_TOOLKIT_NO_CPR="1", **env)
        command = [sys.executable, "-c", _ADOPT_TERMINAL, *COMMAND, *args]
        self.process = subprocess.Popen(command, cwd=folder, env=env, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        self.raw = b""
        self._seen = 0

    @property
    def text(self):
        return _CODES.sub("", self.raw.decode(errors="ignore"))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, wanted, timeout=60):
        """Wait for some text after what was last expected."""
        deadline = time.monotonic() + timeout
        while (at := self.text.find(wanted, self._seen)) < 0:
            ready = select.select([self._master], [], [], max(deadline - time.monotonic(), 0))[0]
            assert ready and time.monotonic() < deadline, f"No {wanted!r} in:\n{self.text[-3000:]}"
            try:
                self.raw += os.read(self._master, 65536)
            except OSError:
                raise AssertionError(f"It ended without {wanted!r}:\n{self.text[-3000:]}") from None
        self._seen = at + len(wanted)

    def say(self, line):
        self.expect("\n>")
        self.type(f"{line}\r")

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
