"""One piece of code in a Monty process of its own, run from one tool call to the next.

The interpreter is deterministic. All that can differ between two runs of the same code is what it is told:
tools' results, the time, and random bytes. The last two are its *readings*, which a later run is given again.
"""

import builtins
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from threading import Lock
from typing import Any, NamedTuple

from treadle.errors import import_extra
from treadle.long_tasks.code_mode.awaiting import HELPERS, with_lenient_awaits

_MOST_READINGS = 10_000
_MOST_RANDOM_BYTES = 1_000_000
_LOOP_VARIABLES = re.compile(r"\bfor\b(?=([\w\s,()\[\]*\\]{1,300}?)\bin\b)")


class Limits(NamedTuple):
    timeout: float
    max_memory_mb: int
    max_calls: int
    max_output: int


class Asked(NamedTuple):
    """The code has called a function, and waits for its result."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Finished(NamedTuple):
    value: Any


class CodeError(Exception):
    """The code failed, or was stopped. Its text is for the model."""


class Sandbox:
    """`start` and `answer` block until the code asks or ends. They may be called from any thread."""

    def __init__(self, functions: Collection[str], limits: Limits) -> None:
        self.printed = ""
        """At most a little more than `max_output` is kept."""
        self.readings: list[Any] = []
        """Those taken since the code last asked."""
        self._monty = import_extra("pydantic_monty", "code")
        self._functions = functions
        self._limits = limits
        self._earlier: Iterator[Any] = iter(())
        self._random_bytes = 0
        self._slept = 0.0
        self._snapshot: Any = None
        self._resources = ExitStack()
        self._running = Lock()
        self._is_closed = False

    def start(self, code: str, earlier: list[Any]) -> Asked | Finished:
        """`earlier` are the readings that an earlier run took up to its next call."""

        def begin() -> Any:
            session, lenient = self._session(code), with_lenient_awaits(code)
            if lenient != code:
                session.feed_run(HELPERS)
            return session.feed_start(lenient, print_callback=self._print)

        return self._advance(begin, earlier)

    def answer(self, result: Any, earlier: list[Any]) -> Asked | Finished:
        """Go on with a call's result. An exception is raised in the code."""
        ending = {"exception" if isinstance(result, Exception) else "return_value": result}
        return self._advance(lambda: self._snapshot.resume(ending), earlier)

    def close(self) -> None:
        """If the code is running on another thread, that thread ends the process instead."""
        self._is_closed = True
        if self._running.acquire(blocking=False):
            try:
                self._resources.close()
            finally:
                self._running.release()

    def _session(self, code: str) -> Any:
        limits = self._limits
        # Only a pool can stop code that is stuck inside one operation: it kills the process.
        pool = self._resources.enter_context(self._monty.Monty(max_processes=1))
        session = pool.checkout(
            limits={
                "max_feed_duration_secs": limits.timeout,
                "max_memory": limits.max_memory_mb * 2**20,
                "max_suspensions": 3 * limits.max_calls + _MOST_READINGS,
            },
            os_policy={"datetime": "call_host", "random_start": "call_host", "sleep": "call_host"},
        )
        session = self._resources.enter_context(session)
        # Outside a function, Monty reads the `id` of `[id for id in ids]` as the builtin, unless a global
        # has that name too.
        variables = set(re.findall(r"\w+", " ".join(_LOOP_VARIABLES.findall(code))))
        for name in sorted(variables & vars(builtins).keys()):
            with suppress(self._monty.MontyRuntimeError, self._monty.MontySyntaxError):  # It lacks this one.
                session.feed_run(f"{name} = {name}")
        return session

    def _advance(self, resume: Callable[[], Any], earlier: list[Any]) -> Asked | Finished:
        self.readings, self._earlier = [], iter(earlier)
        monty = self._monty
        try:
            with self._running:
                snapshot = resume()
                while not isinstance(snapshot, monty.MontyComplete) and not self._is_a_call(snapshot):
                    snapshot = self._serve(snapshot)
                self._snapshot = snapshot
                if isinstance(snapshot, monty.MontyComplete):
                    return Finished(snapshot.output)
                return Asked(snapshot.function_name, snapshot.args, snapshot.kwargs)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise CodeError(error.display()) from None
        except monty.MontyError as error:
            raise CodeError(f"The sandbox stopped: {error}") from None
        finally:
            if self._is_closed:
                self.close()

    def _is_a_call(self, snapshot: Any) -> bool:
        is_function = isinstance(snapshot, self._monty.FunctionSnapshot) and not snapshot.is_os_function
        return is_function and snapshot.function_name in self._functions

    def _serve(self, snapshot: Any) -> Any:
        """Answer what is not a tool's call. By default Monty refuses files, imports and unknown names."""
        if isinstance(snapshot, self._monty.FutureSnapshot):  # The code awaits sleeps, which are over.
            return snapshot.resume({each: {"return_value": None} for each in snapshot.pending_call_ids})
        if isinstance(snapshot, self._monty.NameLookupSnapshot):
            name = snapshot.variable_name
            return snapshot.resume(value=_named(name)) if name in self._functions else snapshot.resume()
        return self._serve_call(snapshot)

    def _serve_call(self, snapshot: Any) -> Any:
        value: Any
        match snapshot.is_os_function and snapshot.function_name, snapshot.args:
            case "time.time", _:
                value = self._read(time.time)
            case "datetime.now", [zone]:
                now = datetime.fromtimestamp(self._read(time.time), zone or UTC)
                value = now if zone else now.replace(tzinfo=None)
            case "date.today", _:
                value = datetime.fromtimestamp(self._read(time.time), UTC).date()
            case "os.urandom", [int(size)] if self._random_bytes + size <= _MOST_RANDOM_BYTES:
                self._random_bytes += size
                value = self._read(lambda: os.urandom(size))
            case "time.sleep", [seconds]:
                value = self._sleep(seconds)
            case "asyncio.sleep", [seconds, *_]:
                self._sleep(seconds)
                return snapshot.resume({"future": ...})
            case _:
                return snapshot.resume_auto()
        return snapshot.resume({"return_value": value})

    def _sleep(self, seconds: float) -> Any:
        """It counts as a reading, so that a later run does not sleep again."""
        self._slept += max(seconds, 0)
        if not self._slept <= self._limits.timeout:
            raise CodeError(
                f"The code was stopped, as it may sleep for only {self._limits.timeout:g} s in all."
            )
        if next(self._earlier, None) is None:
            time.sleep(max(seconds, 0))
        self.readings.append(seconds)

    def _read(self, take: Callable[[], Any]) -> Any:
        earlier = next(self._earlier, None)
        self.readings.append(take() if earlier is None else earlier)
        return self.readings[-1]

    def _print(self, stream: str, text: str) -> None:
        self.printed += text[: self._limits.max_output + 1 - len(self.printed)]


def _named(name: str) -> Callable[[], None]:
    """Stands for a tool that the code holds as a value. Monty reports its calls under its name."""

    def function() -> None: ...

    function.__name__ = name
    return function
