"""Real servers on loopback: one on a thread of this process, or `treadle serve` as a process of its own.

with serving({"chat": graph}, db=path) as server:
    server.client.runs.wait(None, "chat", input=...)
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from langgraph_sdk.client import SyncLangGraphClient

from treadle.server import create_app
from treadle.server.listening import Server, listen

ROOT = Path(__file__).parents[2]


class Endpoint:
    """`client` is langgraph-sdk's, and `http` the plain client under it."""

    def __init__(self, url, headers=None):
        self.url = url
        self.http = httpx.Client(base_url=url, headers=headers, timeout=60, verify=False, trust_env=False)
        self.client = SyncLangGraphClient(self.http)

    def new_thread(self, **options):
        return self.client.threads.create(**options)["thread_id"]


def eventually(check, seconds=30):
    """What `check` returns, once that is true."""
    began = time.monotonic()
    while not (result := check()):
        waited = time.monotonic() - began
        assert waited < seconds, "it never happened"
        time.sleep(min(0.01 + waited / 10, 0.1))  # A check may cost a request or a connection.
    return result


@contextmanager
def running(app, prefix="", port=0):
    """Any ASGI app, on a thread."""
    is_ours = hasattr(app.state, "service")
    server = Server(app) if is_ours else uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with listen("127.0.0.1", port) as listener:
        endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}")
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive())
            assert server.started
            yield endpoint
        finally:
            endpoint.http.close()
            server.should_exit = True
            thread.join(60)


def serving(graphs, *, db, **options):
    """The options are those of `create_app`."""
    return running(create_app(graphs, db=db, **options))


@contextmanager
def serve_process(*arguments, port=0, env=None):
    """`treadle serve`, started in the repository's root. The endpoint has its `process` and `port`."""
    command = [sys.executable, "-c", "from treadle.cli import main; main()", "serve", "--port", str(port)]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            banner = process.stdout.readline()
            assert banner.startswith("Serving"), "the server did not start"
            endpoint = Endpoint(banner.split()[-1])
            endpoint.process, endpoint.port = process, int(endpoint.url.rpartition(":")[2])
            with endpoint.http:
                endpoint.http.get("/ok").raise_for_status()
                yield endpoint
        finally:
            process.kill()
