import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from tests.support.logs import THREAD, chain, side_by_side
from treadle import AnswerError, Command, GraphDefinitionError, InMemorySaver, InvalidUpdateError, interrupt


def asks(*questions, **options):
    return lambda state: {"log": [interrupt(question, **options) for question in questions]}


def asked(result):
    return [question.value for question in result["__interrupt__"]]


@pytest.mark.parametrize("answer", [None, False, {}, {"a": (1,)}])
def test_any_value_answers_and_questions_come_in_turn(drive, saver, answer):
    graph = drive(chain(a=asks("one", "two")).compile(saver))
    assert asked(graph.invoke({}, THREAD)) == ["one"]
    assert saver.get_thread("t").status == "interrupted"
    assert asked(graph.invoke(Command(resume=answer), THREAD)) == ["two"]
    assert asked(graph.invoke(None, THREAD)) == ["two"]
    assert graph.invoke(Command(resume="b", update={"note": "n"}), THREAD) == {
        "log": [answer, "b"],
        "note": "n",
    }


def test_except_exception_cannot_swallow_a_pause(drive):
    def careless(state):
        try:
            interrupt("q")
        except Exception:
            return {"log": ["swallowed"]}

    assert asked(drive(chain(a=careless).compile(InMemorySaver())).invoke({}, THREAD)) == ["q"]


def test_parallel_questions_are_answered_by_id_once_each(drive, saver):
    graph = drive(side_by_side(a=asks("a"), b=chain(inner=asks("b")).compile()).compile(saver))
    first, second = graph.invoke({}, THREAD)["__interrupt__"]
    with pytest.raises(AnswerError, match=f"2 questions.*{first.id}"):
        graph.invoke(Command(resume="which?"), THREAD)
    assert graph.invoke(Command(resume={second.id: "B"}), THREAD) == {"log": ["B"], "__interrupt__": [first]}
    with pytest.raises(AnswerError, match="already answered"):
        graph.invoke(Command(resume={second.id: "again"}), THREAD)
    assert graph.invoke(Command(resume="A"), THREAD) == {"log": ["A", "B"]}


class Verdict(pydantic.BaseModel):
    ok: bool


@pytest.mark.parametrize(
    ("schema", "good", "received"),
    [(Verdict, {"ok": "yes"}, Verdict(ok=True)), (int, "7", 7), ({"enum": ["a", "b"]}, "a", "a")],
)
def test_an_answer_that_does_not_fit_is_refused_and_the_question_stays_open(
    drive, saver, schema, good, received
):
    graph = drive(chain(outer=chain(a=asks("q", response_schema=schema)).compile()).compile(saver))
    questions = tuple(graph.invoke({}, THREAD)["__interrupt__"])
    assert questions[0].response_schema
    with pytest.raises(AnswerError, match=r"node 'a'.*still open"):
        graph.invoke(Command(resume="junk"), THREAD)
    assert (graph.get_state(THREAD).interrupts, saver.get_thread("t").status) == (questions, "interrupted")
    assert graph.invoke(Command(resume=good), THREAD) == {"log": [received]}


def test_an_answered_question_refuses_another_even_by_checkpoint_but_a_replay_asks_again(drive, saver):
    graph = drive(chain(a=asks("q")).compile(saver))
    graph.invoke({}, THREAD)
    paused = graph.get_state(THREAD).config
    graph.invoke(Command(resume="first"), THREAD)
    for config in (THREAD, paused, graph.update_state(paused, {"note": "fork"})):
        with pytest.raises(AnswerError, match="already answered"):
            graph.invoke(Command(resume="second"), config)
    assert asked(graph.invoke(None, THREAD)) == asked(graph.invoke(None, paused)) == ["q"]
    assert graph.invoke(Command(resume="second"), THREAD) == {"log": ["second"]}


def test_an_answer_survives_its_node_failing(drive, saver):
    faults = [OSError()]

    def flaky(state):
        answer = interrupt("q")
        if faults:
            raise faults.pop()
        return {"log": [answer]}

    graph = drive(chain(a=flaky).compile(saver))
    graph.invoke({}, THREAD)
    with pytest.raises(OSError):
        graph.invoke(Command(resume="kept"), THREAD)
    with pytest.raises(AnswerError, match="input None"):
        graph.invoke(Command(resume="second"), THREAD)
    assert graph.invoke(None, THREAD) == {"log": ["kept"]}


def test_an_answer_that_waited_for_the_thread_does_not_answer_the_next_question(saver, monkeypatch):
    acting, waiting = threading.Event(), threading.Event()

    def act(state):
        interrupt("pay 5?")
        acting.set()
        waiting.wait(20)

    graph = chain(a=act, b=asks("pay 5000?")).compile(saver)
    graph.invoke({}, THREAD)
    read = saver.read
    with ThreadPoolExecutor() as pool:
        first = pool.submit(graph.invoke, Command(resume=True), THREAD)
        acting.wait(20)
        monkeypatch.setattr(
            saver, "read", lambda *a, **k: (read(*a, **k), "#" in (k.get("scope") or "") and waiting.set())[0]
        )
        with pytest.raises(AnswerError, match="already answered"):
            graph.invoke(Command(resume=True), THREAD)
    assert (
        asked(first.result())
        == [question.value for question in graph.get_state(THREAD).interrupts]
        == ["pay 5000?"]
    )


def test_gates(drive, saver):
    graph = drive(chain(a=None, b=None, c=None).compile(saver, interrupt_before=["b"]))
    assert graph.stream({}, THREAD) == [{"a": {"log": ["a"]}}, {"__interrupt__": ()}]
    with pytest.raises(AnswerError, match="Node 'b' is next; continue with input None"):
        graph.invoke(Command(resume=True), THREAD)
    assert graph.invoke(None, THREAD, interrupt_after="*") == {"log": ["a", "b"]}
    assert graph.invoke(None, THREAD) == {"log": ["a", "b", "c"]}


def test_mistakes(drive):
    with pytest.raises(GraphDefinitionError, match=r"'inner' called interrupt.*checkpointer"):
        drive(chain(a=chain(inner=asks("q")).compile()).compile()).invoke({})
    saver = InMemorySaver()
    graph = drive(chain(a=None).compile(saver))
    with pytest.raises(AnswerError, match="no thread 't'"):
        graph.invoke(Command(resume=1), THREAD)
    with pytest.raises(InvalidUpdateError, match="'t' does not exist"):
        graph.invoke(None, THREAD)
    assert saver.list_threads() == []


@pytest.mark.parametrize("node", [asks("q"), chain(inner=asks("q")).compile()])
def test_a_thread_paused_at_a_renamed_node(drive, saver, node):
    chain(old=node).compile(saver).invoke({}, THREAD)
    with pytest.raises(GraphDefinitionError, match=r"'old'.*renamed="):
        drive(chain(new=node).compile(saver)).invoke(Command(resume="lost?"), THREAD)
    renamed = drive(chain(new=node).compile(saver, renamed={"old": "new"}))
    assert renamed.get_state(THREAD).next == ("new",)
    assert renamed.invoke(Command(resume="yes"), THREAD) == {"log": ["yes"]}


def test_an_update_that_comes_with_a_refused_answer_is_taken_back(drive, saver):
    graph = drive(
        chain(ask=lambda state: {"log": [interrupt("How many?", response_schema=int)]}).compile(saver)
    )
    graph.invoke({"log": ["in"]}, THREAD)
    steps = [state.metadata["step"] for state in graph.get_state_history(THREAD)]
    with pytest.raises(AnswerError):
        graph.invoke(Command(resume="some", update={"log": ["edit"], "note": "new"}), THREAD)
    state = graph.get_state(THREAD)
    assert (state.values, len(state.interrupts)) == ({"log": ["in"]}, 1)
    assert [state.metadata["step"] for state in graph.get_state_history(THREAD)] == steps
    saver.prune(keep_last=1)
    assert graph.invoke(Command(resume=2, update={"log": ["edit"]}), THREAD) == {"log": ["in", "edit", 2]}


def test_an_update_that_another_node_has_run_on_stays():
    def ask(state):
        return {"log": [(interrupt("How many?", response_schema=int), state["note"])]}

    graph = side_by_side(a=ask, b=ask).compile(InMemorySaver())
    one, two = (question.id for question in graph.invoke({}, THREAD)["__interrupt__"])
    with pytest.raises(AnswerError):
        graph.invoke(Command(resume={one: 1, two: "some"}, update={"note": "new"}), THREAD)
    assert graph.invoke(Command(resume=2), THREAD)["log"] == [(1, "new"), (2, "new")]
