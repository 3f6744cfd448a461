import operator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict, assert_type

from pydantic import BaseModel

from treadle import (
    END,
    START,
    BaseStore,
    Command,
    CompiledGraph,
    Config,
    InMemorySaver,
    InMemoryStore,
    MessagesState,
    NodeError,
    RemainingSteps,
    Runtime,
    Send,
    StateGraph,
    entrypoint,
    interrupt,
    task,
)


class Question(TypedDict):
    question: str


class Answer(TypedDict):
    answer: str


class State(Question, Answer):
    notes: Annotated[list[str], operator.add]
    left: RemainingSteps


class Topic(TypedDict):
    topic: str


class Ticket(BaseModel):
    votes: int = 0


@dataclass
class User:
    name: str


def plan(state: State, runtime: Runtime[User], config: Config) -> Command[Literal["study"]]:
    assert_type(runtime.context, User)
    assert_type(runtime.store, BaseStore | None)
    assert_type(state["left"], int)
    assert_type(interrupt("How many?", response_schema=Ticket), Ticket)
    return Command(update={"notes": []}, goto=[Send("study", {"topic": "tea"})])


async def reply(state: Question) -> Answer:
    return {"answer": state["question"]}


def study(state: Topic) -> dict[str, list[str]]:
    return {"notes": [state["topic"]]}


def loose(state: dict[str, Any]) -> None: ...
def spell(word: str) -> None: ...
def vote(state: Ticket) -> Ticket:
    return state


def mend(state: State, error: NodeError) -> None: ...
def nothing() -> None: ...


builder = StateGraph(State, User, input_schema=Question, output_schema=Answer)
assert_type(builder, StateGraph[State, User, Question, Answer])
builder.add_node(plan, error_handler=mend).add_node("reply", reply).add_node(loose, defer=True)
builder.add_node(study, input_schema=Topic).add_node(spell, input_schema=str)
builder.add_node("note", lambda state: {"notes": [state["question"].upper()]})
builder.add_node("sent", lambda sent: {"notes": [sent["topic"]]})
builder.add_node("word", lambda word, config: {"notes": [word.upper()]})
builder.add_node("inner", StateGraph(MessagesState).add_sequence([loose]).add_entry("loose").compile())
builder.add_edge(START, "plan").add_conditional_edges("reply", lambda state: END)
graph = builder.compile(InMemorySaver(), store=InMemoryStore())

assert_type(
    graph.invoke({"question": "why"}, {"configurable": {"thread_id": "1"}}, context=User("u")), Answer
)
assert_type(graph.invoke(Command(resume=1)), Answer)
assert_type(graph.invoke(None, version="v2").value, Answer)
graph.invoke({}).get("__interrupt__")
graph.invoke({}, stream_mode="updates")[0]
graph.invoke({}, output_keys="notes")[0]

plain: StateGraph[State] = StateGraph(State)
assert_type(plain.compile().invoke({"question": "why"}), State)
assert_type(StateGraph(State).compile().invoke({"question": "why"}), State)
tickets = StateGraph(Ticket).add_node(vote).compile()
assert_type(tickets.invoke(Ticket()), dict[str, Any])
assert_type(tickets.invoke({"votes": 1}, version="v2").value, Ticket)
assert_type(StateGraph(User).compile().invoke({}), dict[str, Any])
StateGraph(Annotated[list[int], operator.add]).add_node("one", lambda state: [1]).compile().invoke([0]).pop()


@task
def double(n: int) -> int:
    return 2 * n


@entrypoint(InMemorySaver())
def flow(n: int, previous: int | None) -> entrypoint.final[int, int]:
    return entrypoint.final(value=assert_type(double(n).result(), int), save=n)


def run_any(graph: CompiledGraph) -> None:
    graph.invoke("anything").anything()


async def main() -> None:
    assert_type(await graph.ainvoke({"question": "why"}), Answer)
    run_any(graph)
    double(await flow.ainvoke(1))


builder.add_node("other_state", study)  # wrong
builder.add_node(vote)  # wrong
builder.add_node("other_schema", study, input_schema=Ticket)  # wrong
builder.add_node("no_parameter", nothing)  # wrong
builder.add_node("no_parameter", lambda: None)  # wrong
builder.add_node("misspelt", plan, retries=3)  # wrong
builder.add_conditional_edges("plan", nothing)  # wrong
builder.compile(store="memories.db")  # wrong
builder.compile(store=InMemorySaver())  # wrong
builder.compile(InMemoryStore())  # wrong
graph.invoke({})["notes"]  # wrong
graph.invoke(3)  # wrong
tickets.invoke({}).votes  # wrong  # noqa: B018
double("1")  # wrong
