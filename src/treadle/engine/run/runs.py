"""A run from outside: from its input, through the loop, to what its caller gets."""

from itertools import takewhile
from typing import Any, NamedTuple

from treadle.engine.interface.control import ABSENT, Command, Interrupt, Pause
from treadle.engine.observe.listeners import equip
from treadle.engine.program.state import Values
from treadle.engine.run.context import Frame, wrapped
from treadle.engine.run.forks import settle_on
from treadle.engine.run.holding import load, on_thread
from treadle.engine.run.inputs import amend, salvage, start_turn, store_answers
from treadle.engine.run.interrupts import already_answered, match_answers, names_its_questions
from treadle.engine.run.loop import advance, check_nodes_exist, is_gated
from treadle.engine.thread.addresses import is_latest, thread_id_of
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.journal import Reader
from treadle.engine.thread.snapshots import present_values
from treadle.errors import AnswerError, ConfigError, InvalidUpdateError
from treadle.flows import Flow
from treadle.storage.codec.trees import encode
from treadle.storage.log.reader import Entry, Log
from treadle.storage.log.saver import Saver


class Ending(NamedTuple):
    values: Values
    interrupts: tuple[Interrupt, ...] = ()


def run_root(frame: Frame, given: Any) -> Flow[Ending]:
    saver, frame.input = frame.program.checkpointer, given
    equip(frame, frame.program.observers, frame.program.middleware)
    if saver is True:
        raise ConfigError("checkpointer=True is for subgraphs. Give the outermost graph a saver.")
    if isinstance(saver, Saver):
        glimpse = _Glimpse(frame, saver)
        is_blind = given is None or (_is_answer(given) and not names_its_questions(given.resume))
        work = on_thread(frame, saver, _run_stored(frame, given, glimpse), glimpse if is_blind else None)
    else:
        work = _run_unstored(frame, given)
    try:
        yield from wrapped(frame, work)
        ending = Ending(frame.checkpoint.values)
    except Pause as pause:
        if frame.run.refusals:
            raise frame.run.refusals[0] from frame.run.refusals[0].__cause__
        frame.announcements += frame.run.pauses
        if not pause.interrupts:
            frame.announce("gated")
        ending = Ending(present_values(frame.program, frame.checkpoint), pause.interrupts)
    except Exception:
        frame.announcements += frame.run.pauses
        frame.deliver()
        raise
    if frame.listeners:
        frame.announce("ended", ending.values, ending.interrupts)
        frame.deliver()
    return ending


def _is_answer(given: Any) -> bool:
    return isinstance(given, Command) and given.resume is not ABSENT


class _Glimpse:
    """Where a busy thread stood when an answer, or input None, began to wait for it.

    Without it, the second of two simultaneous approvals could approve whatever the thread asks next.
    """

    def __init__(self, frame: Frame, saver: Saver) -> None:
        self._frame = frame
        self._saver = saver
        self.seq = 0
        self.open: set[str] | None = None

    def __call__(self) -> None:
        self.open = set()
        if thread := self._saver.get_thread(thread_id_of(self._frame.config)):
            log = Log(self._saver, thread.thread_id, thread.salt)
            if entry := log.latest(""):
                self.seq = entry["seq"]
                jobs = Reader(log, self._frame.program).jobs(entry, log.data(entry))
                self.open = {question.id for job in jobs for question in job.open_questions}


def _run_unstored(frame: Frame, given: Any) -> Flow[None]:
    if _is_answer(given):
        raise AnswerError(
            "Nothing waits for this answer: the graph has no checkpointer, so it keeps no threads."
        )
    _start(frame, given, None, [])
    return advance(frame, resumed=False)


def _run_stored(frame: Frame, given: Any, glimpse: _Glimpse) -> Flow[None]:
    log = frame.log
    assert log is not None
    key = frame.config["configurable"].get("idempotency_key")
    scope, earlier = f"!{key}", None
    if key is not None and (earlier := (yield from log.saver._perform(log.latest, scope))):
        given = None
        frame.config["configurable"].update(checkpoint_id=None, checkpoint_ns=None)
    resumed = yield from _meet(frame, given, (yield from load(frame)), glimpse)
    checkpoint = frame.checkpoint
    is_over = earlier and (yield from log.saver._perform(_is_over, log, earlier))
    # Going on opens a gate, which must be one that the caller could have seen.
    seen = earlier["seq"] if earlier else glimpse.seq
    is_unseen = given is None and 0 < seen < checkpoint.seq <= log.lease.head
    if is_over or (is_unseen and is_gated(frame) and not any(job.has_begun for job in checkpoint.jobs)):
        if checkpoint.jobs:
            raise Pause(checkpoint.open_questions)
        return
    if key is not None and not earlier:
        log.add(scope, {})
    if _is_answer(given):
        yield from frame.commit(now=True, sync=True)
    try:
        yield from advance(frame, resumed=resumed)
    except Pause:
        if frame.run.refusals and frame.run.undo_input:  # It will come again, with a better answer.
            frame.run.undo_input()
        if key is not None:
            log.add(scope, {"ended": True})
        raise
    if key is not None:
        log.add(scope, {"ended": True})


def _is_over(log: Log, began: Entry) -> bool:
    """Whether a call with an idempotency key has ended, or other input has taken its place."""
    later = takewhile(lambda entry: entry["seq"] > began["seq"], log.scan(""))
    return "ended" in began or any(entry["source"] != "loop" for entry in later)


def _meet(frame: Frame, given: Any, named: Checkpoint | None, glimpse: _Glimpse) -> Flow[bool]:
    """Bring the input and the thread together. Says whether an earlier run is being continued."""
    log = frame.log
    assert log is not None
    if named is None and _is_answer(given):
        raise AnswerError(
            f"There is no thread {log.thread_id!r}, so nothing waits for this answer. Check the thread_id."
        )
    if named is None or not (given is None or isinstance(given, Command)):
        salvaged = []
        if named is not None and named.namespace:
            raise ConfigError(
                "New input goes to the thread, not to a subgraph. Give only thread_id in the config."
            )
        if named is not None and named.jobs:
            frame.checkpoint = named
            salvaged = yield from log.saver._perform(lambda: salvage(frame) if is_latest(log, named) else [])
        _start(frame, given, named, salvaged)
        return False
    yield from log.saver._perform(lambda: settle_on(frame, named, answering=_is_answer(given)))
    check_nodes_exist(frame)
    if given is not None:
        answers = match_answers(given.resume, frame.checkpoint, log.thread_id) if _is_answer(given) else {}
        if glimpse.open is not None and not glimpse.open.issuperset(answers):
            raise already_answered(log.thread_id)
        encode(answers, "the answer")  # Refuse it before anything changes.
        if given.update is not None or given.goto:
            frame.run.undo_input = amend(frame, given)
        store_answers(frame, answers)
    for job in frame.checkpoint.jobs:
        frame.run.answers.update(job.answers)
    frame.announce("resumed", frame.checkpoint)
    return True


def _start(frame: Frame, given: Any, before: Checkpoint | None, salvaged: list[list[Any]]) -> None:
    if given is None:
        where = (
            f"Thread {frame.log.thread_id!r} does not exist" if frame.log else "The graph has no checkpointer"
        )
        raise InvalidUpdateError(f"{where}, so input None has nothing to continue. Give an input.")
    if not isinstance(given, Command):
        start_turn(frame, given, before, salvaged)
        return
    start_turn(frame, given.update or {}, before, salvaged)
    if given.goto:
        amend(frame, Command(goto=given.goto))
