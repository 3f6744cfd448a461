"""Runs JavaScript from pytest. The scripts, and the package.json of what they import, are in tests/clients.

    reply = node.call("chat.js", "send", url=server.url)

That awaits `export async function send({url})` and gives its result, as JSON. What it throws fails the test.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "clients"


def _what_is_missing():
    if not shutil.which("node"):
        return "Node.js is not installed"
    for package in json.loads((SCRIPTS / "package.json").read_text())["dependencies"]:
        # Node looks for a package in each folder from the script's up to the root.
        if not any((folder / "node_modules" / package).is_dir() for folder in (SCRIPTS, *SCRIPTS.parents)):
            return f"{package} is not installed: run `npm install --no-package-lock` in tests/clients"
    return None


class Node:
    def __init__(self):
        if reason := _what_is_missing():
            give_up = pytest.fail if os.environ.get("TREADLE_REQUIRE_SERVICES") == "1" else pytest.skip
            give_up(reason)
        self._process = None

    def call(self, script, function, /, **options):
        if self._process is None:
            command = ["node", SCRIPTS / "runner.js"]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8")
        request = {"script": str(SCRIPTS / script), "name": function, "options": options}
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            answer = json.loads(self._process.stdout.readline() or "null")
            assert answer, "Node exited: see the captured stderr"
        except BaseException:
            # After a timeout, the late answer would be taken for the next call's.
            self.close()
            raise
        if "error" in answer:
            pytest.fail(answer["error"], pytrace=False)
        return answer["result"]

    def close(self):
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()
