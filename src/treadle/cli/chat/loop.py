"""The interactive chat: read a line, take a turn, and ask whatever the thread then waits for."""

import json
from contextlib import closing, nullcontext
from importlib import import_module
from threading import Thread
from typing import Any

from treadle.cli.chat.conversation import Conversation, is_approval, new_thread_id
from treadle.cli.chat.keyboard import Keyboard
from treadle.cli.chat.screen import Screen
from treadle.cli.chat.turn import Turn
from treadle.cli.chat.typing_ahead import TypingAhead
from treadle.cli.chat.wording import as_json, read_answer
from treadle.cli.text import make_console, wants_tracebacks
from treadle.errors import AnswerError, ConfigError, TreadleError, did_you_mean
from treadle.graph import Command, Interrupt
from treadle.messages import HumanMessage
from treadle.models import init_chat_model

COMMANDS = {
    "/model": "Show the model, or change it: /model provider:name",
    "/new": "Start a new thread",
    "/continue": "Go on with a turn that stopped, failed or waits for an answer",
    "/plan": "Show the agent's plan",
    "/help": "Show this",
    "/exit": "Leave, as Ctrl-D does",
}
KEYS = (
    "A line that you type during a turn steers it. Ctrl-C stops a turn.\n"
    "Alt-Enter starts a new line. Up and Ctrl-R find earlier messages."
)

_SDKS = {"anthropic": "anthropic", "openai": "openai", "openai-chat": "openai", "ollama": "openai"}


class ChatLoop:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._screen = Screen(make_console(), make_console(stderr=True), conversation.graph.name)
        self._keyboard = Keyboard(COMMANDS, (m.text for m in conversation.messages() if m.type == "human"))
        self._typing = TypingAhead(self._steer) if self._keyboard.is_terminal else None
        self._loaded: str | None = None
        self._failed = False

    def run(self) -> int:
        """Chat until the input ends. From a pipe, a turn that failed makes the exit status 1."""
        self._greet()
        self._preload()
        line = "/continue" if self._conversation.state().interrupts else ""
        while line not in ("/exit", "/quit"):
            try:
                self._attempt(line)
                line = self._read()
            except EOFError:
                break
        if self._conversation.state().created_at:
            self._screen.remark(f"To go on later: {self._conversation.reopening()}")
        return int(self._failed and not self._keyboard.is_terminal)

    def _greet(self) -> None:
        conversation, screen = self._conversation, self._screen
        screen.remark(f"{conversation.graph.name} · thread {conversation.thread_id}", "bold")
        if about := getattr(conversation.graph, "description", None):
            screen.remark(about)
        screen.remark(f"{self._model_line()} /help lists the commands.")
        screen.recent(conversation.messages())
        state = conversation.state()
        screen.plan(state.values)
        if (state.next or conversation.is_steered()) and not state.interrupts:
            screen.remark("\nThe last turn did not finish. /continue goes on with it.", "yellow")

    def _preload(self) -> None:
        """A provider's SDK takes seconds to import, which may as well pass while the user types."""
        provider = (self._conversation.model or "").partition(":")[0]
        if self._keyboard.is_terminal and provider in _SDKS:
            Thread(target=import_module, args=[_SDKS[provider]], daemon=True).start()

    def _model_line(self) -> str:
        model, why = self._conversation.model or "the graph's own model", self._conversation.why_model
        return f"Using {model}, as {why}." if why else f"Using {model}."

    def _read(self) -> str:
        self._screen.console.print()
        draft = ""
        if self._typing is not None:
            draft, self._typing.draft = self._typing.draft, ""
        try:
            return self._keyboard.message(draft).strip()
        except KeyboardInterrupt:
            if not self._keyboard.is_terminal:
                raise
            self._screen.remark("Ctrl-D or /exit leaves.")
            return ""

    def _attempt(self, line: str) -> None:
        """Neither an error nor Ctrl-C ends the chat."""
        try:
            self._obey(line)
        except KeyboardInterrupt:
            self._screen.remark("\nStopped. /continue goes on; a new message drops what was left.", "yellow")
        except EOFError:
            raise
        except Exception as error:
            if wants_tracebacks():
                self._screen.console.print_exception()
            self._failed = True
            self._screen.error(error)

    def _obey(self, line: str) -> None:
        conversation, screen = self._conversation, self._screen
        match line.split():
            case []:
                pass
            case ["/help"]:
                screen.remark(
                    "\n".join([*(f"{name:<11}{does}" for name, does in COMMANDS.items()), KEYS]), ""
                )
            case ["/new"]:
                conversation.thread_id = new_thread_id()
                screen.remark(f"Started thread {conversation.thread_id}.")
            case ["/model", *name]:
                if name:
                    conversation.model, conversation.why_model = init_chat_model(" ".join(name)).name, None
                screen.remark(self._model_line())
            case ["/plan"]:
                self._show_plan()
            case ["/continue"]:
                self._continue()
            case [word, *_] if word in COMMANDS:
                raise ConfigError(f"{word} takes nothing after it.")
            case [word] if word.startswith("/") and word[1:].isalpha():
                raise ConfigError(f"There is no command {word}. {did_you_mean(word, COMMANDS)}")
            case _:
                screen.new_turn()
                self._take_turn({"messages": [HumanMessage(line)]})
                self._settle()

    def _show_plan(self) -> None:
        if not self._screen.plan(self._conversation.state().values):
            self._screen.remark("There is no plan.")

    def _continue(self) -> None:
        state = self._conversation.state()
        if not state.next and not state.interrupts and not self._conversation.is_steered():
            self._screen.remark("Nothing is unfinished.")
            return
        if not state.interrupts:
            self._take_turn(None)
        self._settle()

    def _settle(self) -> None:
        """Ask and go on until the thread waits for no answer. A refused answer is asked for again."""
        while (state := self._conversation.state()).interrupts:
            try:
                answers = {question.id: self._ask(question) for question in state.interrupts}
            except KeyboardInterrupt:
                self._screen.remark("\nLeft open. /continue asks again; a new message declines.", "yellow")
                return
            try:
                self._take_turn(Command(resume=answers))
            except AnswerError as error:
                self._screen.error(error)
        if state.next:
            self._screen.remark(f"\nPaused before {', '.join(state.next)}. /continue goes on.", "yellow")
        elif self._conversation.is_steered():  # It was sent just after the run had ended.
            self._continue()

    def _steer(self, line: str) -> bool:
        """A command, and a line that cannot be sent, stay typed for the next prompt."""
        if line.split()[0] in COMMANDS:
            return False
        try:
            self._conversation.graph.steer(self._conversation.config, line)
        except TreadleError as error:
            self._screen.error(error)
            return False
        self._screen.remark(f"\nSteering: {line}", "cyan")
        return True

    def _take_turn(self, given: Any) -> None:
        self._load_local_model()
        turn = Turn(self._screen, self._conversation.messages(), self._typing)
        listening = self._typing.listening() if self._typing else nullcontext()
        with listening, closing(self._conversation.events(given)) as events:
            turn.follow(events)

    def _load_local_model(self) -> None:
        """Its download draws progress bars, which need the screen to themselves."""
        model = self._conversation.model
        if model and model.startswith("local:") and model != self._loaded:
            self._screen.remark("\nLoading the model. Its first use downloads it.")
            init_chat_model(model, max_tokens=1).invoke("Hello")
            self._loaded = model

    def _ask(self, question: Interrupt) -> Any:
        self._screen.question(question)
        if not is_approval(question):
            return read_answer(self._keyboard.answer("Answer: "), question)
        while True:
            match self._keyboard.answer("Approve? [y]es, [n]o, [e]dit: ").lower():
                case "y" | "yes" | "approve":
                    return {"type": "approve"}
                case "n" | "no" | "reject":
                    return {"type": "reject", "reason": self._reason()}
                case "e" | "edit":
                    return {"type": "edit", "args": self._edit(question.value["args"])}

    def _reason(self) -> str:
        try:
            return self._keyboard.answer("Reason (optional): ")
        except EOFError:
            return ""

    def _edit(self, args: dict[str, Any]) -> Any:
        draft = as_json(args)
        while True:
            draft = self._keyboard.answer("Run with: ", draft)
            try:
                return json.loads(draft)
            except ValueError as error:
                self._screen.error(ConfigError(f"That is not JSON: {error}."))
