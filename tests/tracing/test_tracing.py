import asyncio
import threading
from collections import Counter

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode, get_current_span

from treadle import AIMessage, Command, InMemorySaver, ModelError, Usage, create_agent, enable_tracing, tool
from treadle.testing import ScriptedModel

THREAD = {"configurable": {"thread_id": "t"}}


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("test")

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return next(span for span in self.spans if span.name == name)

    def paths(self):
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return Counter(map(path, self.spans))

    def text(self):
        return "".join(span.to_json() for span in self.spans)


@pytest.fixture
def traces():
    traces = Traces()
    with enable_tracing(traces.provider):
        yield traces


def agent_calling(*tools, **options):
    wanted = [{"name": each.name, "args": dict.fromkeys(each.args, "PRIVATE task")} for each in tools]
    replies = [AIMessage(tool_calls=wanted, usage=Usage(7, 3)), "PRIVATE reply"]
    return create_agent(ScriptedModel(replies, name="acme:big"), tools, **{"name": "boss", **options})


@pytest.mark.parametrize("method", ["invoke", "events"])
def test_spans_nest_in_parallel_and_through_subagents(traces, drive, method):
    together = threading.Barrier(2, timeout=30)

    @tool
    def blocking() -> str:
        with traces.tracer.start_as_current_span("disk"):
            return str(together.wait())

    @tool
    async def awaited() -> str:
        with traces.tracer.start_as_current_span("network"):
            return str(await asyncio.to_thread(together.wait))

    agent = agent_calling(blocking, agent_calling(awaited, name="aide").as_tool())
    with traces.tracer.start_as_current_span("request"):
        getattr(drive(agent), method)({"messages": "PRIVATE question"})

    boss = "request > invoke_agent boss"
    aide = f"{boss} > node tools > execute_tool aide > invoke_agent aide"
    paths = traces.paths()
    assert paths[f"{boss} > node model > chat big"] == paths[f"{aide} > node model > chat big"] == 2
    assert paths[f"{boss} > node tools > execute_tool blocking > disk"] == 1
    assert paths[f"{aide} > node tools > execute_tool awaited > network"] == 1
    assert paths.total() == 18
    assert "PRIVATE" not in traces.text()


def test_attributes_and_content_on_request(traces):
    with enable_tracing(traces.provider, capture_content=True):
        agent_calling(tool("echo")(lambda text: text), checkpointer=InMemorySaver()).invoke(
            {"messages": "Hi"}, THREAD
        )
    chat = traces.named("chat big").attributes
    assert {key.removeprefix("gen_ai."): value for key, value in chat.items()}.items() >= {
        "operation.name": "chat",
        "provider.name": "acme",
        "request.model": "big",
        "conversation.id": "t",
        "usage.input_tokens": 7,
        "usage.output_tokens": 3,
        "input.messages": '[{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]',
    }.items()
    assert traces.named("execute_tool echo").attributes["gen_ai.tool.call.result"] == "PRIVATE task"
    assert traces.paths()["invoke_agent boss"] == 1


def test_a_pause_is_no_error(traces, drive):
    agent = drive(
        agent_calling(tool("pay", needs_approval=True)(lambda: "paid"), checkpointer=InMemorySaver())
    )
    agent.invoke({"messages": "Pay"}, THREAD)
    assert traces.named("invoke_agent boss").attributes["treadle.paused"]
    agent.invoke(Command(resume=True), THREAD)
    assert {span.status.status_code for span in traces.spans} == {StatusCode.UNSET}
    assert sum(span.name == "execute_tool pay" for span in traces.spans) == 1


def test_failures_are_marked_without_their_text(traces):
    agent_calling(tool("fail")(lambda text: int(text))).invoke({"messages": "Go"})
    with pytest.raises(ModelError):
        create_agent(ScriptedModel([ModelError("PRIVATE")]), []).invoke({"messages": "Go"})
    failed = [span.attributes["error.type"] for span in traces.spans if not span.status.is_ok]
    assert failed == ["tool_error", "ModelError", "ModelError", "ModelError"]
    assert "PRIVATE" not in traces.text()


def test_a_streams_spans_stay_out_of_its_reader_and_end_with_it(traces, caplog):
    stream = agent_calling(tool("noop")(lambda: "")).stream({"messages": "Go"})
    next(stream)
    assert not get_current_span().is_recording()
    stream.close()
    assert traces.named("invoke_agent boss").status.is_ok and not caplog.records


def test_nothing_is_traced_once_it_is_off():
    traces = Traces()
    enable_tracing(traces.provider).disable()
    agent_calling(tool("noop")(lambda: "")).invoke({"messages": "Go"})
    assert traces.spans == ()


def test_names_and_attributes_are_those_of_the_installed_conventions(traces):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions

    usage = Usage(9, 5, cache_read_tokens=1, cache_write_tokens=1, reasoning_tokens=2)
    model = ScriptedModel(
        [AIMessage(tool_calls=[{"name": "look"}], usage=usage), "ok"], name="openai-chat:big"
    )
    look = tool("look", description="Look.")(lambda: "")
    with enable_tracing(traces.provider, capture_content=True):
        model = model.bind(max_output_tokens=7, stop="END", temperature=0.5)
        create_agent(model, [look], name="boss", description="Leads.").invoke({"messages": "Hi"}, THREAD)
    known = {value for name, value in vars(conventions).items() if name.startswith("GEN_AI_")}
    operations = {each.value for each in conventions.GenAiOperationNameValues}
    for span in traces.spans:
        assert {key for key in span.attributes if not key.startswith("treadle.")} <= known
        if operation := span.attributes.get("gen_ai.operation.name"):
            assert operation in operations and span.name.startswith(f"{operation} ")
    chat = traces.named("chat big").attributes
    assert chat[conventions.GEN_AI_PROVIDER_NAME] == conventions.GenAiProviderNameValues.OPENAI.value
    assert chat[conventions.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS] == 2
    assert (chat[conventions.GEN_AI_REQUEST_MAX_TOKENS], chat[conventions.GEN_AI_REQUEST_STOP_SEQUENCES]) == (
        7,
        ("END",),
    )
    assert '"name": "look"' in chat[conventions.GEN_AI_TOOL_DEFINITIONS]
