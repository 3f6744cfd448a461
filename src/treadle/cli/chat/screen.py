"""What the chat prints for good: replies, tool calls, questions and remarks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.panel import Panel
from rich.segment import Segment, SegmentLines
from rich.text import Text

from treadle.cli.chat.conversation import is_approval
from treadle.cli.chat.markdown import render
from treadle.cli.chat.progress import diff_text, plan_text
from treadle.cli.chat.wording import as_json, as_text, call_line
from treadle.cli.text import error_line, one_line, safe
from treadle.graph import Interrupt
from treadle.messages import AIMessage, AnyMessage, ToolCall, ToolMessage

RECENT_TURNS = 3
RESULT_LINES = 3


class Screen:
    def __init__(self, console: Console, errors: Console, lead: str) -> None:
        self.console = console
        self._errors = errors
        self._lead = lead
        self._speaker = lead

    def new_turn(self) -> None:
        self._speaker = self._lead

    def remark(self, text: str, style: str = "dim") -> None:
        self.console.print(Text(safe(text), style), soft_wrap=True)

    def error(self, error: BaseException) -> None:
        self._errors.print(Text(f"error: {error_line(error)}", "red"), soft_wrap=True)

    def user(self, text: str) -> None:
        self.console.print(Text.assemble("\n", ("> ", "bold cyan"), (safe(text), "bold")))

    def reply(self, agent: str | None, text: str) -> None:
        if text.strip():
            self._begin(agent)
            self.console.print(SegmentLines(self.lines(text), new_lines=True), crop=False)

    def lines(self, text: str) -> list[list[Segment]]:
        """Markdown without the blank lines around it or the spaces after each line, which spoil copying."""
        lines = self.console.render_lines(render(text), pad=False)
        for line in lines:
            while line and not line[-1].text.strip():
                line.pop()
            if line:
                line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
        filled = [index for index, line in enumerate(lines) if line]
        return lines[filled[0] : filled[-1] + 1] if filled else []

    def tool(
        self, agent: str | None, call: ToolCall, result: ToolMessage | None, *, brief: bool = False
    ) -> None:
        failed = result is not None and result.status == "error"
        self._begin(agent)
        if result is not None and not failed and not brief and (plan := plan_text(result.artifact)):
            self.console.print(plan)
            return
        self.console.print(
            Text.assemble(("● ", "red" if failed else "green"), call_line(call.name, call.args))
        )
        lines = result.text.strip().splitlines() if result and not brief else []
        shown = [one_line(line, 300 if failed else self.console.width - 2) for line in lines[:RESULT_LINES]]
        if len(lines) > RESULT_LINES:
            shown.append(f"… {len(lines) - RESULT_LINES} more")
        if shown:
            self.console.print(
                Padding(Text("\n".join(shown), "red" if failed else "dim"), (0, 0, 0, 2), expand=False)
            )

    def plan(self, values: Any) -> bool:
        """Show the plan in a thread's state, and say whether there is one."""
        if plan := plan_text(values):
            self.console.print()
            self.console.print(plan)
        return bool(plan)

    def question(self, question: Interrupt) -> None:
        """Nothing is cut short here: the user approves exactly what is shown."""
        value, title = question.value, "Question"
        body: list[RenderableType] = []
        if is_approval(question):
            title = f"{value.get('agent') or self._lead} wants to run {value['tool']}"
            body += _approval(value)
        else:
            body.append(Text(safe(as_text(value, indent=2))))
            if question.response_schema:
                body.append(Text(safe(f"The answer must fit: {as_json(question.response_schema)}"), "dim"))
        self.console.print()
        panel = Panel(Group(*body or ["no arguments"]), title=Text(one_line(title)), title_align="left")
        panel.border_style = "yellow"
        self.console.print(panel)

    def recent(self, messages: Sequence[AnyMessage]) -> None:
        """The last few turns of a thread."""
        turns = [index for index, message in enumerate(messages) if message.type == "human"]
        earlier = len(turns) - RECENT_TURNS
        if earlier > 0:
            self.remark(f"\n… {earlier} earlier {'turn' if earlier == 1 else 'turns'}")
            messages = messages[turns[earlier] :]
        results = {each.tool_call_id: each for each in messages if isinstance(each, ToolMessage)}
        for message in messages:
            if message.type == "human":
                self.new_turn()
                self.user(message.text)
            elif isinstance(message, AIMessage):
                self.reply(message.name, message.text)
                for call in message.tool_calls:
                    if call.id in results:
                        self.tool(message.name, call, results[call.id], brief=True)

    def _begin(self, agent: str | None) -> None:
        """A blank line, and in a team the name of whoever takes over."""
        self.console.print()
        if agent and agent != self._speaker:
            self._speaker = agent
            self.console.print(Text(one_line(agent), "bold magenta"))


def _approval(value: Mapping[str, Any]) -> Iterator[Text]:
    if reason := value.get("reason"):
        yield Text(safe(reason), "yellow")
    if isinstance(value.get("diff"), str):
        yield diff_text(value["diff"])
        return
    for name, given in value["args"].items():
        is_long = isinstance(given, str) and "\n" in given
        label = (f"{one_line(name)}:", "bold")
        yield Text.assemble(label, safe(f"\n{given}" if is_long else f" {as_json(given)}"))
