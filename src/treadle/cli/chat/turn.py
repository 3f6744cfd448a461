"""One run as it happens. What is finished goes to the screen, and the rest is redrawn below it."""

import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from treadle.cli.chat.conversation import messages_of
from treadle.cli.chat.markdown import split_finished
from treadle.cli.chat.screen import Screen
from treadle.cli.chat.typing_ahead import TypingAhead
from treadle.cli.chat.wording import call_line
from treadle.cli.text import one_line
from treadle.graph import DoneEvent, Event, NodeEndEvent
from treadle.messages import AIMessage, AnyMessage, ToolCall, Usage
from treadle.models import StreamRestartEvent, TokenEvent, UsageEvent, price_of
from treadle.tools import ToolEndEvent, ToolStartEvent

MOST_ACTIVITIES = 8
FRAME_SECONDS = 0.06


@dataclass
class _Reply:
    agent: str | None
    task_id: str | None
    unprinted: str = ""
    whole: str = ""
    ended: bool = False


class Turn:
    """Agents may write at the same time. The first to start is shown, and the others wait until it ends."""

    def __init__(
        self, screen: Screen, before: Iterable[AnyMessage], typing: TypingAhead | None = None
    ) -> None:
        self._typing = typing
        self._screen = screen
        self._before = list(before)
        self._shown: set[str] = set()
        self._replies: dict[str, _Reply] = {}
        self._running: dict[tuple[str | None, str], ToolCall] = {}
        self._thought = ""
        self._usage = Usage()
        self._cost: float | None = 0.0
        self._started = time.monotonic()
        self._spinner = Spinner("dots", style="cyan")

    def follow(self, events: Iterable[Event]) -> None:
        console = self._screen.console
        live = Live(self, console=console, transient=True, auto_refresh=False)
        # rich's own refresh can cross with a print, and then erases what was printed.
        drawing, over = threading.Lock(), threading.Event()

        def redraw() -> None:
            while not over.wait(FRAME_SECONDS):
                with drawing:
                    if not over.is_set():
                        self._read_keys()
                        live.refresh()

        try:
            if console.is_terminal:
                live.start()
                threading.Thread(target=redraw, name="treadle-chat", daemon=True).start()
            for event in events:
                with drawing:
                    self._take(event)
                    self._print_finished()
        finally:
            over.set()
            with drawing:
                self._running.clear()
                for reply in self._replies.values():
                    reply.ended = True
                try:
                    self._print_finished()
                finally:
                    live.stop()

    def _read_keys(self) -> None:
        if self._typing is not None:
            self._typing.poll()

    def _take(self, event: Event) -> None:
        match event:
            case TokenEvent():
                self._take_token(event)
            case StreamRestartEvent():
                void = self._replies.pop(event.message_id, None)
                if void and void.unprinted != void.whole:
                    self._screen.remark("\nThat reply broke off, and starts again.", "yellow")
            case ToolStartEvent():
                self._end(event.task_id)
                self._running[event.task_id, event.call.id] = event.call
            case ToolEndEvent():
                self._running.pop((event.task_id, event.call.id), None)
                was_streamed = event.result.text.strip() in self._shown
                self._screen.tool(event.agent, event.call, event.result, brief=was_streamed)
            case UsageEvent():
                price = price_of(event.model, event.usage)
                self._usage += event.usage
                self._cost = None if price is None or self._cost is None else self._cost + price
            case NodeEndEvent():
                self._end(event.task_id)
                self._thought = ""
            case DoneEvent():
                self._finish(event)

    def _take_token(self, event: TokenEvent) -> None:
        if event.reasoning:
            self._thought = (self._thought + event.text)[-200:]
            return
        if event.message_id not in self._replies:
            self._end(event.task_id)
            self._replies[event.message_id] = _Reply(event.agent, event.task_id)
        reply, self._thought = self._replies[event.message_id], ""
        reply.unprinted += event.text
        reply.whole += event.text

    def _finish(self, event: DoneEvent) -> None:
        self._print_unstreamed(event.values)
        if self._usage.total_tokens and not event.interrupts:
            self._screen.remark(f"\n{self._summary()}")

    def _end(self, task_id: str | None) -> None:
        for reply in self._replies.values():
            reply.ended = reply.ended or reply.task_id == task_id

    def _print_finished(self) -> None:
        for message_id, reply in list(self._replies.items()):
            if reply.ended:
                del self._replies[message_id]
                self._shown.add(reply.whole.strip())
                self._screen.reply(reply.agent, reply.unprinted)
                continue
            if "\n" in reply.unprinted[-20:]:
                finished, reply.unprinted = split_finished(reply.unprinted)
                self._screen.reply(reply.agent, finished)
            break

    def _print_unstreamed(self, values: Any) -> None:
        """Replies that a node wrote by itself, with no model."""
        old = {message.id or message for message in self._before}
        for message in messages_of(values):
            if isinstance(message, AIMessage) and (message.id or message) not in old:
                if message.text.strip() not in self._shown:
                    self._screen.reply(message.name, message.text)
                if message.stop_reason == "length":
                    self._screen.remark("\nThe reply was cut off at the model's token limit.", "yellow")

    def _summary(self) -> str:
        counts = f"{self._usage.input_tokens:,} tokens in, {self._usage.output_tokens:,} out"
        cost = f" · ${self._cost:.4f}" if self._cost else ""
        return f"{counts}{cost} · {time.monotonic() - self._started:.1f} s"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        """The part that is redrawn."""
        replies, calls = list(self._replies.values()), list(self._running.values())
        activities = [call_line(call.name, call.args) for call in calls]
        activities += [f"{one_line(reply.agent or 'Another node')} is writing" for reply in replies[1:]]
        activities = activities[:MOST_ACTIVITIES]
        yield Text()
        if replies:
            # Lines that scrolled off the top could not be redrawn.
            room = max(console.height - len(activities) - 3, 1)
            yield SegmentLines(self._screen.lines(replies[0].unprinted)[-room:], new_lines=True)
        elif not activities:
            waited = f"{time.monotonic() - self._started:.0f} s · Ctrl-C stops"
            activities = [one_line(self._thought)[-60:] or waited]
        for activity in activities:
            frame = self._spinner.render(time.monotonic())
            assert isinstance(frame, Text)
            yield Text.assemble(frame, " ", (activity, "dim"), no_wrap=True, overflow="ellipsis")
        if self._typing is not None and self._typing.draft:
            yield Text.assemble(
                ("steer> ", "bold cyan"), self._typing.draft[8 - options.max_width :], no_wrap=True
            )
