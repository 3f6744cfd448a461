"""An agent as the task of an evaluation."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack
from uuid import uuid4

from pydantic_evals import Case, Dataset, increment_eval_metric, set_eval_attribute
from pydantic_evals.evaluators import Evaluator
from pydantic_evals.reporting import EvaluationReport

from treadle import flows
from treadle.errors import ConfigError, did_you_mean
from treadle.evals.cases import TOOL_CALLS, calls_in
from treadle.flows import Await, Call, Flow
from treadle.graph import ABSENT, INTERRUPT, AnyConfig, Command, CompiledGraph, Interrupt, merge_configs
from treadle.messages import AIMessage, Usage, to_messages
from treadle.middleware import Middleware, ModelCallRequest, ToolCallRequest
from treadle.models import price_of
from treadle.models.base import resolve_model
from treadle.storage.savers import InMemorySaver
from treadle.tools.results import as_data

TOOLS_RUN = "tools_run"
UNPRICED = "unpriced_models"
USD = "usd"
_MOST_PAUSES = 1000


class TaskOptions(TypedDict, total=False):
    config: AnyConfig | None
    context: Any
    answer: Any
    """The answer to every approval and question, or a function that is given the `Interrupt`."""
    prices: Mapping[str, tuple[float, float]]
    """By model name, dollars for a million input and a million output tokens."""


class _Meter(Middleware):
    """Counts the calls of one case, at any depth."""

    def __init__(self, prices: Mapping[str, tuple[float, float]]) -> None:
        self._prices = prices
        self._replies: list[tuple[str, Usage | None, float | None]] = []
        self._tools: dict[tuple[str, str, str], dict[str, Any]] = {}

    def wrap_every_model_call(self, request: ModelCallRequest, handler: Any) -> Flow[AIMessage]:
        reply: AIMessage = yield from handler(request)
        model = reply.model or resolve_model(request.model).name
        self._replies.append((model, reply.usage, (yield Call(self._price, model, reply.usage))))
        return reply

    def wrap_every_tool_call(self, request: ToolCallRequest, handler: Any) -> Flow[Any]:
        call = request.tool_call  # One that pauses comes here again.
        self._tools[request.task.id, request.task.key, call.id] = {"name": call.name, "args": call.parsed()}
        return (yield from handler(request))

    def report(self) -> None:
        usage = sum((usage for _, usage, _ in self._replies if usage), Usage())
        unpriced = sorted({model for model, _, price in self._replies if price is None})
        increment_eval_metric("model_calls", len(self._replies))
        increment_eval_metric("tool_calls", len(self._tools))
        increment_eval_metric("tokens_in", usage.input_tokens)
        increment_eval_metric("tokens_out", usage.output_tokens)
        if not unpriced:
            increment_eval_metric(USD, sum(price or 0 for _, _, price in self._replies))
        set_eval_attribute(UNPRICED, unpriced)
        set_eval_attribute(TOOLS_RUN, list(self._tools.values()))

    def _price(self, model: str, usage: Usage | None) -> float | None:
        if model not in self._prices or usage is None:
            return price_of(model, usage)
        per_input, per_output = self._prices[model]
        return (usage.input_tokens * per_input + usage.output_tokens * per_output) / 1e6


def agent_task(graph: CompiledGraph, **options: Unpack[TaskOptions]) -> Callable[[Any], Awaitable[Any]]:
    """A task for `Dataset.evaluate`. Each case gets a new thread in memory, and never one of the graph's.

    A case's input is the graph's, or else text or a list of messages. Its output is the agent's answer.
    """
    if not isinstance(graph, CompiledGraph):
        raise ConfigError(f"An evaluation takes an agent or a compiled graph, not {graph!r:.80}.")
    for unknown in options.keys() - TaskOptions.__optional_keys__:
        raise TypeError(
            f"There is no option {unknown!r}. {did_you_mean(unknown, TaskOptions.__annotations__)}"
        )

    async def task(inputs: Any) -> Any:
        agent, meter = graph.with_storage(InMemorySaver()), _Meter(options.get("prices", {}))
        config = merge_configs(options.get("config"), {"thread_id": str(uuid4())})
        given: Any = {"messages": inputs} if isinstance(inputs, str | list) else inputs
        for _ in range(_MOST_PAUSES):
            output = await agent.ainvoke(given, config, context=options.get("context"), middleware=[meter])
            questions = output.get(INTERRUPT, ()) if isinstance(output, dict) else ()
            if not questions and not (await agent.aget_state(config)).next:
                meter.report()
                return _answer_in(output)
            answers = {each.id: _reply_to(each, options.get("answer", ABSENT)) for each in questions}
            given = Command(resume=answers) if answers else None
        raise ConfigError(
            f"The agent paused {_MOST_PAUSES:,} times in one case. Check what `answer` gives it."
        )

    task.__name__ = task.__qualname__ = graph.name
    return task


def evaluate(
    graph: CompiledGraph,
    cases: Dataset[Any, Any, Any] | Iterable[Case[Any, Any, Any]],
    evaluators: Sequence[Evaluator[Any, Any, Any]] = (),
    *,
    max_concurrency: int = 4,
    show: bool = True,
    **options: Unpack[TaskOptions],
) -> EvaluationReport[Any, Any, Any]:
    """Run the cases and score them. Unless `show` is false, it shows its progress and prints a table."""
    task = agent_task(graph, **options)
    given = cases if isinstance(cases, Dataset) else Dataset(name=graph.name, cases=list(cases))
    dataset = given.model_copy(update={"evaluators": [*given.evaluators, *evaluators]})
    # Treadle's own loop is used, so that this also works where one is running, as in a notebook.
    work = partial(dataset.evaluate, task, max_concurrency=max_concurrency, progress=show)
    report: EvaluationReport[Any, Any, Any] = flows.run(_awaited(work))
    if show:
        report.print(include_reasons=True)
    return report


def _awaited(work: Callable[[], Awaitable[Any]]) -> Flow[Any]:
    return (yield Await(work))


def _reply_to(question: Interrupt, answer: Any) -> Any:
    if answer is ABSENT:
        raise ConfigError(
            f"The agent paused to ask {question.value!r:.200}. Give the evaluation answer=True, "
            "answer=False, or a function that answers each question."
        )
    return answer(question) if callable(answer) else answer


def _answer_in(output: Any) -> Any:
    """A typed answer is given as plain data, so that it compares with what a data set's file holds."""
    if not isinstance(output, dict) or not output.get("messages"):
        return output
    messages = to_messages(output["messages"])
    asked = max((place for place, each in enumerate(messages) if each.type == "human"), default=0)
    set_eval_attribute(TOOL_CALLS, calls_in(messages[asked:]))
    typed = output.get("structured_response")
    return messages[-1].text if typed is None else as_data(typed)
