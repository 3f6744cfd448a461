"""A run from outside: from its input, through the loop, to where it stops."""

from treadle.engine.interface.control import END, Command, Interrupt, Pause
from treadle.engine.interface.observer import Span
from treadle.engine.program.state import Values
from treadle.engine.run.forks import settle_on
from treadle.engine.run.frame import Frame
from treadle.engine.run.holding import load, on_thread
from treadle.engine.run.inputs import amend, end_turn, salvage, start_turn, store_answers, store_migrated
from treadle.engine.run.interrupts import already_answered, is_answer, match_answers
from treadle.engine.run.loop import advance, check_nodes_exist, is_gated
from treadle.engine.run.repeats import Glimpse, KeyedCall
from treadle.engine.run.steering import as_update, has_letters, mark_taken, new_letters
from treadle.engine.thread.checkpoint import Checkpoint
from treadle.engine.thread.places import is_latest
from treadle.errors import AnswerError, ConfigError, InvalidUpdateError, ThreadBusyError
from treadle.flows import Flow
from treadle.storage.codec.trees import encode
from treadle.storage.log.marks import is_of_turn
from treadle.storage.saver import Saver


def run_root(frame: Frame) -> Flow[tuple[Values, tuple[Interrupt, ...]]]:
    """Run on `frame.input`. Gives the state that the run stopped at, and the questions that it waits on."""
    audience, run = frame.audience, frame.run
    work = _on_its_thread(frame)
    if audience.watchers:
        work = audience.watching(Span("graph", frame.program.name or "graph", frame, frame.input), work)
    questions: tuple[Interrupt, ...]
    try:
        yield from work
        values, questions = frame.checkpoint.values, ()
    except Pause as pause:
        if run.refusals:
            raise run.refusals[0] from run.refusals[0].__cause__
        audience.hear_last(run.last_news)
        if not pause.interrupts:
            frame.announce("gated")
        values, questions = frame.checkpoint.present_values(frame.program), pause.interrupts
    except Exception:
        audience.hear_last(run.last_news)
        audience.deliver()
        raise
    if audience.listeners:
        frame.announce("ended", values, questions)
        audience.deliver()
    return values, questions


def _on_its_thread(frame: Frame) -> Flow[None]:
    saver = frame.program.checkpointer
    if saver is True:
        raise ConfigError("checkpointer=True is for subgraphs. Give the outermost graph a saver.")
    return _run_unstored(frame) if saver is None or saver is False else _run_with_follow_ups(frame, saver)


def _run_with_follow_ups(frame: Frame, saver: Saver) -> Flow[None]:
    """Only the commit that frees the thread can tell for sure whether a message came before the end."""
    glimpse = Glimpse(frame, saver)
    yield from on_thread(
        frame, saver, _run_stored(frame, glimpse), glimpse.take if glimpse.is_needed else None
    )
    while has_letters(frame):
        log = frame.log
        try:
            if not (yield from on_thread(frame, saver, _follow_up(frame))):
                return
        except ThreadBusyError:
            if frame.log is not log:
                raise
            return  # Another run has the thread, and takes the letters.


def _follow_up(frame: Frame) -> Flow[bool]:
    """Take a turn whose input is the waiting letters. Says whether there was one to take."""
    run, call = frame.run, None
    run.memos, frame.input = {}, None
    letters = yield from new_letters(frame)
    latest = (yield from load(frame, latest=True)) if letters else None
    if latest is None or latest.jobs:  # Another run came in between, and has paused or failed.
        return False
    if frame.config["configurable"].get("idempotency_key") is not None:
        call = yield from frame.on_saver(KeyedCall, frame)
        call.reopen()
    run.begins_turn = run.follows_up = True
    run.undo_input, frame.input = None, as_update(letters)
    start_turn(frame, latest, [], steered=True)
    mark_taken(frame, letters)
    yield from _advance_call(frame, call, resumed=False)
    return True


def _run_unstored(frame: Frame) -> Flow[None]:
    if is_answer(frame.input):
        raise AnswerError(
            "Nothing waits for this answer: the graph has no checkpointer, so it keeps no threads."
        )
    _start(frame, None, [])
    return advance(frame, resumed=False)


def _run_stored(frame: Frame, glimpse: Glimpse) -> Flow[None]:
    call = None
    if frame.config["configurable"].get("idempotency_key") is not None:
        call = yield from frame.on_saver(KeyedCall, frame)
    is_repeat = call is not None and call.began_at > 0
    named = yield from load(frame, latest=is_repeat)
    resumed = yield from _meet(frame, named, glimpse, is_repeat=is_repeat)
    if (call and call.has_ended) or _would_open_unseen_gate(frame, (call and call.began_at) or glimpse.seq):
        if frame.checkpoint.jobs:
            raise Pause(frame.checkpoint.open_questions)
        return
    _check_context(frame, frame.checkpoint)
    if call is not None:
        call.begin()
    if is_answer(frame.input):
        yield from frame.commit(sync=True)
    yield from _advance_call(frame, call, resumed=resumed)


def _advance_call(frame: Frame, call: KeyedCall | None, *, resumed: bool) -> Flow[None]:
    work = advance(frame, resumed=resumed)
    return work if call is None and frame.run.undo_input is None else _ending_call(frame, call, work)


def _ending_call(frame: Frame, call: KeyedCall | None, work: Flow[None]) -> Flow[None]:
    try:
        yield from work
    except Pause:
        _end_at_pause(frame, call)
        raise
    if call is not None:
        call.end()


def _end_at_pause(frame: Frame, call: KeyedCall | None) -> None:
    if frame.run.refusals and frame.run.undo_input:  # It will come again, with a better answer.
        frame.run.undo_input()
    if call is not None:
        call.end()


def _would_open_unseen_gate(frame: Frame, seen: int) -> bool:
    """Going on opens a gate, which must be one that the caller could have seen."""
    checkpoint = frame.checkpoint
    assert frame.log is not None
    is_unseen = 0 < seen < checkpoint.seq <= frame.log.lease.head and not isinstance(frame.input, Command)
    return is_unseen and is_gated(frame) and not any(job.has_begun for job in checkpoint.jobs)


def _meet(frame: Frame, named: Checkpoint | None, glimpse: Glimpse, *, is_repeat: bool) -> Flow[bool]:
    """Bring the input and the thread together. Says whether an earlier run is being continued."""
    log, given = frame.log, frame.input
    assert log is not None
    if named is None and is_answer(given):
        raise AnswerError(
            f"There is no thread {log.thread_id!r}, so nothing waits for this answer. Check the thread_id."
        )
    if named is not None and _only_ends(given) and not named.namespace:
        yield from frame.on_saver(end_turn, frame, named)
        return True
    if named is not None and (given is None or isinstance(given, Command)):
        if not is_repeat:
            _check_context(frame, named)
        yield from frame.on_saver(lambda: settle_on(frame, named, as_named=not is_repeat))
        _resume(frame, glimpse)
        return True
    salvaged: list[list[Values]] = []
    if named is not None and named.namespace:
        raise ConfigError(
            "New input goes to the thread, not to a subgraph. Give only thread_id in the config."
        )
    if named is not None and named.jobs:
        frame.checkpoint = named
        salvaged = yield from frame.on_saver(lambda: salvage(frame) if is_latest(log, "", named.seq) else [])
    # Messages that an earlier run did not get to were sent before this input, so they go before it.
    letters = (yield from new_letters(frame)) if has_letters(frame) else []
    _start(frame, named, [*salvaged, [as_update(letters)]] if letters else salvaged)
    mark_taken(frame, letters)
    return False


def _only_ends(given: object) -> bool:
    return isinstance(given, Command) and not is_answer(given) and given.goto in (END, [END], (END,))


def _resume(frame: Frame, glimpse: Glimpse) -> None:
    given, log = frame.input, frame.log
    assert log is not None
    check_nodes_exist(frame)
    is_awaited = is_answer(given) and not _passes_gate(frame)
    answers = match_answers(given.resume, frame.checkpoint, log.thread_id) if is_awaited else {}
    if glimpse.open is not None and not glimpse.open.issuperset(answers):
        raise already_answered(log.thread_id)
    if answers:
        _check_context(frame, frame.checkpoint)
        encode(answers, "the answer")  # Refuse it before anything changes.
    store_migrated(frame)
    if given is not None and (given.update is not None or given.goto):
        frame.run.undo_input = amend(frame, given)
    store_answers(frame, answers)
    for job in frame.checkpoint.jobs:
        frame.run.answers.update(job.answers)
    frame.announce("resumed", frame.checkpoint)


def _passes_gate(frame: Frame) -> bool:
    jobs = frame.checkpoint.jobs
    is_gated = bool(jobs) and not any(job.questions for job in jobs)
    return is_gated and any(wrapper.answers_pass_gates for wrapper in frame.setup.middleware)


def _check_context(frame: Frame, checkpoint: Checkpoint) -> None:
    schema = frame.program.context_schema
    if checkpoint.had_context and checkpoint.jobs and schema is not None and not frame.run.has_context:
        name = getattr(schema, "__name__", "its context")
        raise ConfigError(
            f"This turn began with a context, which is never stored, and this call has none. Pass "
            f"context={name}(...) again to go on. The thread is unchanged."
        )


def _start(frame: Frame, before: Checkpoint | None, salvaged: list[list[Values]]) -> None:
    if frame.input is None:
        where = (
            f"Thread {frame.log.thread_id!r} does not exist" if frame.log else "The graph has no checkpointer"
        )
        raise InvalidUpdateError(f"{where}, so input None has nothing to continue. Give an input.")
    frame.run.begins_turn = True
    for scope in [*filter(is_of_turn, frame.run.memos)]:  # Salvaging may have read the last turn's.
        del frame.run.memos[scope]
    start_turn(frame, before, salvaged)
