"""A graph asks before it pays. The question waits in a file, so any later process can answer it."""

from typing import TypedDict

from treadle import START, Command, SqliteSaver, StateGraph, interrupt


class State(TypedDict, total=False):
    amount: int
    outcome: str


def pay(state):
    if interrupt(f"Pay {state['amount']}?", response_schema=bool):
        return {"outcome": "paid"}
    return {"outcome": "declined"}


builder = StateGraph(State).add_node(pay).add_edge(START, "pay")

if __name__ == "__main__":
    thread = {"configurable": {"thread_id": "invoice-7"}}
    with SqliteSaver("approvals.db") as saver:
        print(builder.compile(saver).invoke({"amount": 120}, thread, version="v2").interrupts[0].value)
    with SqliteSaver("approvals.db") as saver:
        print(builder.compile(saver).invoke(Command(resume=True), thread))
