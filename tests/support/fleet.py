"""Real servers and workers around one PostgreSQL database.

with Fleet(url, "tests.server.graphs:job") as fleet:
    server, worker = fleet.server(), fleet.worker()
    server.client.runs.wait(None, "job", input=...)
"""

import asyncio
import logging
import os
import signal
import sys
import threading
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module

from tests.support.forking import forking_with
from tests.support.server import Endpoint
from treadle.cli import main
from treadle.server import Limits
from treadle.server.runners.fleet.worker import Worker

_PROCESSES = forking_with(__name__, "tests.support.warm")


def _child(output, function, *arguments):
    with open(output.fileno(), "w", closefd=False) as stdout, redirect_stdout(stdout):
        function(*arguments)


def _command(*arguments):
    sys.argv = ["treadle", *map(str, arguments)]
    main()


def _work_on_module(name, url, limits):
    module = import_module(name)
    worker = Worker(module.GRAPHS, url, concurrency=32, limits=limits, models=module.MODELS)
    asyncio.run(worker.run(lambda: print("Working", flush=True)))


class Process:
    """It is running once it has printed its `banner`."""

    def __init__(self, function, *arguments):
        self._output, inlet = _PROCESSES.Pipe(duplex=False)
        self._process = _PROCESSES.Process(target=_child, args=(inlet, function, *arguments), daemon=True)
        with inlet:
            self._process.start()
        self.pid = self._process.pid

    def ready(self):
        assert self._output.poll(90), "the process did not start"
        self.banner = os.read(self._output.fileno(), 4096).decode()
        assert self.banner.startswith(("Serving", "Working")), "the process did not start"
        return self

    @property
    def is_alive(self):
        return self._process.is_alive()

    def signal(self, number):
        if self.is_alive:
            os.kill(self.pid, number)

    def wait(self, seconds=60):
        """Its exit code."""
        self._process.join(seconds)
        return self._process.exitcode

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()


class Fleet(ExitStack):
    """Whatever it starts is killed at the end of its `with` block."""

    def __init__(self, url, *targets):
        super().__init__()
        self.url = url
        self._arguments = (*targets, "--db", url)

    def server(self, *options, queue=True):
        options = ("--queue", *options) if queue else options
        process = self._start(_command, "serve", *self._arguments, "--port", 0, *options).ready()
        endpoint = Endpoint(process.banner.split()[-1])
        endpoint.process = process
        self.enter_context(endpoint.http).get("/ok").raise_for_status()
        return endpoint

    def worker(self, *options):
        return self.workers(1, *options)[0]

    def workers(self, count, *options):
        started = [self._start(_command, "worker", *self._arguments, *options) for _ in range(count)]
        return [process.ready() for process in started]

    def worker_for(self, module, limits=None):
        """A worker with a module's GRAPHS and MODELS."""
        return self._start(_work_on_module, module, self.url, limits or Limits()).ready()

    def _start(self, function, *arguments):
        process = Process(function, *arguments)
        self.callback(process.kill)
        return process


@contextmanager
def working(graphs, url, models=()):
    """A worker on a thread, for graphs that share objects with their test. A process can have one."""
    # DBOS keeps a handler on whatever stderr was for an earlier worker, and pytest may have closed that.
    logging.getLogger("dbos").handlers.clear()
    worker = Worker(graphs, url, concurrency=32, limits=Limits(drain_seconds=0.05), models=models)
    ready, loop = threading.Event(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_until_complete, args=[worker.run(ready.set)], daemon=True)
    thread.start()
    try:
        assert ready.wait(60), "the worker did not start"
        yield
    finally:
        loop.call_soon_threadsafe(worker.stop)
        thread.join(60)
        loop.close()
