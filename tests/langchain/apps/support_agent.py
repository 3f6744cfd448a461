"""A shop's support agent on `langchain.agents.create_agent`, with middleware of its own and LangChain's."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Literal, NotRequired

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    AutoModeMiddleware,
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    ExtendedModelResponse,
    HumanInTheLoopMiddleware,
    LLMToolEmulator,
    LLMToolSelectorMiddleware,
    ModelCallLimitMiddleware,
    ModelChoice,
    ModelFallbackMiddleware,
    ModelRequest,
    ModelRetryMiddleware,
    ModelRouterMiddleware,
    PIIMiddleware,
    ProviderToolSearchMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
    ToolErrorMiddleware,
    ToolRetryMiddleware,
    after_agent,
    after_model,
    before_agent,
    dynamic_prompt,
    hook_config,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.agents.middleware.types import PrivateStateAttr
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.messages import AIMessage, HumanMessage
from langchain.tools import ToolRuntime, tool
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.decisions import ChoiceAnswer, NoulAnswer
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel, Field

from tests.support.fake_provider import Reply, error

GPT = ChatOpenAI(model="gpt-4o", max_retries=0)
CLAUDE = ChatAnthropic(model="claude-sonnet-4-5", max_retries=0)
THREAD = {"configurable": {"thread_id": "ticket"}, "max_concurrency": 1}


@dataclass
class Customer:
    name: str


class Ticket(AgentState):
    tier: str


class Rating(BaseModel):
    """How the customer feels."""

    stars: int = Field(ge=1, le=5)


@dataclass
class Complaint:
    """What went wrong."""

    about: Literal["delivery", "price"]


@tool
def order(number: int, runtime: ToolRuntime[Customer]) -> str:
    """Look up an order."""
    return (
        f"Order {number} is on its way to {runtime.context.name if runtime.context else 'ada@shop.example'}."
    )


@tool
def refund(euros: int) -> str:
    """Pay money back."""
    return f"Paid {euros}."


def calls(*named):
    return Reply(
        calls=[(name, args, f"call_{name}_{'_'.join(map(str, args.values()))}") for name, args in named]
    )


def orders(*numbers):
    return calls(*(("order", {"number": number}) for number in numbers))


def asks(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def steps(agent, given, **options):
    return list(agent.stream(given, THREAD, stream_mode="updates", **options))


class Audited(AgentState):
    replies: NotRequired[int]
    secret: NotRequired[Annotated[str, PrivateStateAttr]]


class Audit(AgentMiddleware[Audited]):
    state_schema = Audited
    tools = (refund,)

    @hook_config(can_jump_to=["end"])
    def before_model(self, state, runtime):
        if "lawyer" in state["messages"][-1].text:
            return {"jump_to": "end", "messages": [AIMessage("A person will write to you.")]}
        return {"secret": "kept"}

    def after_model(self, state, runtime):
        return {"replies": state.get("replies", 0) + 1}

    def wrap_model_call(self, request, handler):
        allowed = [each for each in request.tools if each.name != "refund" or request.state["tier"] == "gold"]
        response = handler(request.override(tools=allowed, model_settings={"temperature": 0.5}))
        return ExtendedModelResponse(response, Command(update={"secret": "changed"}))

    def wrap_tool_call(self, request, handler):
        result = handler(request)
        result.content += f" ({request.state['secret']})"
        return result


def story_hooks_run_in_order_and_jump(provider):
    @before_agent(state_schema=Ticket)
    def greet(state, runtime):
        return {"tier": state.get("tier", "plain")}

    @dynamic_prompt
    def by_name(request: ModelRequest):
        return f"{request.system_prompt} This is {request.runtime.context.name}."

    @after_model(can_jump_to=["model"])
    def no_apologies(state, runtime):
        if "Sorry" in state["messages"][-1].text:
            return {"jump_to": "model", "messages": [HumanMessage("Do not apologize.")]}
        return None

    @after_agent
    def sign(state, run):
        run.stream_writer("closed")

    agent = create_agent(
        GPT,
        [order],
        system_prompt="Be kind.",
        middleware=[greet, by_name, no_apologies, Audit(), sign],
        context_schema=Customer,
        checkpointer=InMemorySaver(),
        name="support",
    )
    provider.script(orders(1, 2), "Sorry.", "Soon.", "Yes.")
    context = Customer("Ada")
    return [
        steps(agent, asks("Where are they?"), context=context),
        list(agent.stream(asks("My lawyer!"), THREAD, context=context, stream_mode=["updates", "custom"])),
        agent.invoke(asks("Money back?", tier="gold", secret="forged"), THREAD, context=context),
        sorted((edge.source, edge.target) for edge in agent.get_graph().edges),
    ]


async def story_async_hooks_switch_the_model_and_add_a_tool(provider):
    @wrap_model_call
    async def escalate(request, handler):
        return await handler(request.override(model=CLAUDE, tools=[refund]))

    @wrap_tool_call
    async def run_added(request, handler):
        return await handler(request.override(tool=refund))

    agent = create_agent("openai:gpt-4o", middleware=[escalate, run_added])
    provider.script(calls(("refund", {"euros": 5})), "It is paid.")
    stream = agent.astream(asks("Pay me."), stream_mode="messages")
    return [(str(chunk.text), about["langgraph_node"]) async for chunk, about in stream if chunk.text]


def story_answers_fit_a_schema(provider):
    by_tool = ToolStrategy(Rating | Complaint, tool_message_content="Noted.", handle_errors="Try again.")
    agent = create_agent(CLAUDE, [order], response_format=by_tool, checkpointer=InMemorySaver())
    provider.script(orders(1), calls(("Rating", {"stars": 9})))
    provider.script(calls(("Rating", {"stars": 1}), ("Complaint", {"about": "price"})))
    provider.script(calls(("Complaint", {"about": "delivery"})), calls(("Rating", {"stars": 4})))
    results = [steps(agent, asks("Late!")), agent.invoke(asks("It came."), THREAD)]
    provider.script(orders(2), '{"stars": 5}', '{"about": "price"}', calls(("Rating", {"stars": 2})))
    for model, shape in (
        (GPT, Rating),
        (CLAUDE, ProviderStrategy(Complaint)),
        (ChatOpenAI(model="llama"), Rating),
    ):
        results.append(create_agent(model, [order], response_format=shape).invoke(asks("Fine.")))
    return results


def story_a_person_decides_on_refunds(provider):
    rules = {
        "refund": {"allowed_decisions": ["approve", "edit", "reject", "respond"], "when": is_large},
        "order": False,
    }
    review = HumanInTheLoopMiddleware(rules, description_prefix="Check", edit_notice=None)
    agent = create_agent(CLAUDE, [order, refund], middleware=[review], checkpointer=InMemorySaver())
    provider.script(calls(*(("refund", {"euros": euros}) for euros in (1, 10, 20, 30, 40))), "Done.")
    decisions = [
        {"type": "approve"},
        {"type": "edit", "edited_action": {"name": "order", "args": {"number": 7}}},
        {"type": "reject", "message": "Too much."},
        {"type": "respond", "message": "Paid by hand."},
    ]
    paused = agent.invoke(asks("Refund all."), THREAD)
    return paused, agent.get_state(THREAD).next, steps(agent, Command(resume={"decisions": decisions}))


def is_large(request):
    return request.tool_call["args"]["euros"] >= 10


async def story_a_person_decides_call_by_call(provider):
    rule = {"allowed_decisions": ["approve", "edit"], "description": lambda call, state, runtime: "Pay?"}
    review = HumanInTheLoopMiddleware({"refund": rule}, interrupt_mode="per_call", edit_notice=None)
    agent = create_agent(GPT, [refund], middleware=[review], checkpointer=InMemorySaver())
    provider.script(calls(("refund", {"euros": 10})), "Done.")
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"euros": 3}}}
    return [await agent.ainvoke(given, THREAD) for given in (asks("Refund."), Command(resume=edit))]


def story_calls_are_limited(provider):
    limits = [
        ModelCallLimitMiddleware(run_limit=2, thread_limit=3),
        ToolCallLimitMiddleware(tool_name="order", run_limit=2, thread_limit=3),
    ]
    agent = create_agent(GPT, [order], middleware=limits, checkpointer=InMemorySaver())
    provider.script(
        orders(1), orders(2, 3), orders(4, 5), calls(("order", {"number": 6}), ("refund", {"euros": 1}))
    )
    strict = ToolCallLimitMiddleware(tool_name="order", run_limit=0, exit_behavior="end")
    return [
        steps(agent, asks("All of them.")),
        steps(agent, asks("The rest.")),
        create_agent(GPT, [order, refund], middleware=[strict]).invoke(asks("Both.")),
    ]


async def story_failures_are_tried_again(provider):
    failures = [TimeoutError("slow"), None, KeyError("lost"), TimeoutError("slow"), TimeoutError("slower")]

    @tool
    def stock(item: str) -> str:
        """How many there are."""
        if failure := failures.pop(0):
            raise failure
        return "3"

    middleware = [
        ModelFallbackMiddleware(CLAUDE),
        ModelRetryMiddleware(max_retries=1, initial_delay=0, on_failure="error"),
        ToolErrorMiddleware(lambda error, request: f"No {request.tool_call['args']['item']}."),
        ToolRetryMiddleware(max_retries=1, initial_delay=0, retry_on=(TimeoutError,), on_failure=repr),
    ]
    provider.script(
        error(500), *(calls(("stock", {"item": item})) for item in "abc"), error(500), error(500), "Few."
    )
    return await create_agent(GPT, [stock], middleware=middleware).ainvoke(asks("Stock?"))


def story_long_threads_are_summarized_and_cleared(provider):
    middleware = [
        SummarizationMiddleware(
            CLAUDE,
            trigger=[("messages", 7), ("tokens", 9000)],
            keep=("messages", 2),
            summary_prompt="Sum: {messages}",
        ),
        ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=20, keep=1, clear_tool_inputs=True)]),
    ]
    agent = create_agent(GPT, [order], middleware=middleware, checkpointer=InMemorySaver())
    provider.script(orders(1), orders(2), orders(3, 4), "Two came.", "All four.")
    stream = agent.stream(asks("Check four."), THREAD, stream_mode="messages")
    said = [str(chunk.text) for chunk, _ in stream if isinstance(chunk, AIMessage) and chunk.text]
    return said, agent.get_state(THREAD).values


def story_the_providers_own_count_triggers_a_summary(provider):
    def asked_twice(writer):
        summary = SummarizationMiddleware(
            writer, trigger=("tokens", 500), keep=("tokens", 8), summary_prompt="{messages}"
        )
        agent = create_agent(GPT, middleware=[summary], checkpointer=InMemorySaver())
        provider.script(Reply("A long answer.", usage=(400, 200, 0)), *["Short."] * (1 + (writer is GPT)))
        return [agent.invoke(asks(text), THREAD) for text in ("One?", "Two?")]

    return asked_twice(GPT), asked_twice(CLAUDE)


def story_personal_data_is_hidden(provider):
    middleware = [
        PIIMiddleware("email", apply_to_tool_results=True),
        PIIMiddleware("credit_card", strategy="mask"),
        PIIMiddleware("ip", strategy="hash", apply_to_output=True),
        PIIMiddleware("mac_address", strategy="mask"),
        PIIMiddleware("url"),
        PIIMiddleware("key", detector=r"sk-\w+", strategy="mask"),
    ]
    agent = create_agent(GPT, [order], middleware=middleware, checkpointer=InMemorySaver())
    provider.script(orders(1), "It left from 192.0.2.7 today.")
    text = (
        "I am ada.l@mail.example.org, card 4111-1111-1111-1111 not 4111-1111-1111-1112, at 2001:db8::1 or "
        "999.1.1.1 on 00:1a:2b:3c:4d:5e, see https://shop.example/a?b=1, www.shop.example or a.txt, sk-abcdef"
    )
    stream = agent.stream(asks(text), THREAD, stream_mode="messages")
    said = [str(chunk.text) for chunk, _ in stream if isinstance(chunk, AIMessage) and chunk.text]
    return said, agent.get_state(THREAD).values["messages"]


def story_a_plan_is_kept_with_few_and_emulated_tools(provider):
    middleware = [
        TodoListMiddleware(system_prompt="Plan.", tool_description="Set the plan."),
        LLMToolSelectorMiddleware(system_prompt="Pick.", always_include=["write_todos"]),
        LLMToolEmulator(tools=[refund], model=CLAUDE),
    ]
    agent = create_agent(GPT, [order, refund], system_prompt="Be kind.", middleware=middleware)
    plan = ("write_todos", {"todos": [{"content": "Pay", "status": "in_progress"}]}, "call_plan")
    provider.script(
        '{"tools": []}', Reply(calls=[plan]), '{"tools": ["refund"]}', calls(("refund", {"euros": 2}))
    )
    provider.script("Pretended.", '{"tools": ["refund", "order"]}', "Done.")
    return agent.invoke(asks("Refund."))


def story_a_classifier_picks_a_caching_model_and_stops_a_risky_call(provider):
    shown = []

    @RunnableLambda
    def classifier(request):
        shown.append(request)
        route = ChoiceAnswer(type="choice", choice="hard", probabilities={"hard": 1.0}, confidence=1.0)
        risk = NoulAnswer(type="noul", noul=0.9 if len(shown) == 2 else 0.1)
        return SimpleNamespace(choices={"model_route": route}, nouls={"is_risky": risk})

    choices = {"easy": ModelChoice(GPT, "Greetings."), "hard": ModelChoice(CLAUDE, "Money.")}
    middleware = [
        ModelRouterMiddleware(choices=choices, instructions="Which?", classifier=classifier),
        AutoModeMiddleware(tools=[refund], instructions="Risky?", classifier=classifier),
        AnthropicPromptCachingMiddleware(ttl="1h", min_messages_to_cache=3),
        ProviderToolSearchMiddleware(searchable_tools=[order]),
    ]
    agent = create_agent(GPT, [order, refund], system_prompt="Be kind.", middleware=middleware)
    provider.script(calls(("refund", {"euros": 900})), calls(("refund", {"euros": 9})), "Paid a little.")
    return agent.invoke(asks("Refund.")), [each["questions"] for each in shown]
