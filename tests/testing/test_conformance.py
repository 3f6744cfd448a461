"""Models and tools of every form pass the conformance suites, and faulty ones do not."""

import pytest

from tests.support.fake_provider import FakeProvider
from treadle import AIMessage, BaseTool, ChatModel, ConfigError, Usage, init_chat_model, tool
from treadle.testing import ScriptedModel
from treadle.testing.conformance import ModelConformance, ToolConformance


class Plain(ChatModel):
    name = "own:plain"

    def reply(self, request, tokens):
        if tokens:
            tokens.put("plain")
        return "plain"


class Awaited(ChatModel):
    name = "own:awaited"

    async def reply(self, request, tokens):
        return AIMessage("awaited", usage=Usage(1, 1))


class Both(Plain):
    async def areply(self, request, tokens):
        return "awaited"


class TestModels(ModelConformance):
    @pytest.fixture(
        params=[Plain, Awaited, Both, lambda: ScriptedModel(lambda _: "a b").with_fallbacks([Plain()])]
    )
    def model(self, request):
        return request.param()


class TestAProvider(ModelConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls):
        with FakeProvider().serve() as provider:
            yield init_chat_model(
                "anthropic:claude-sonnet-5-6", base_url=provider.env["ANTHROPIC_BASE_URL"], api_key="x"
            )


class Stock(BaseTool):
    def __init__(self, **options):
        schema = {"properties": {"item": {"type": "string"}}, "required": ["item"]}
        super().__init__("stock", "How many are left.", schema, **options)

    def run(self, args, runtime):
        return {args["item"]: 3, "driver": "sync"}

    async def arun(self, args, runtime):
        return {args["item"]: 3, "driver": "async"}


class TestTools(ToolConformance):
    @pytest.fixture(
        params=[Stock(), Stock(needs_approval=True), tool("f", description="Echo.")(lambda item: item)]
    )
    def tool(self, request):
        return request.param

    @pytest.fixture
    def args(self):
        return {"item": "tea"}


def test_each_driver_takes_its_own_form(drive):
    is_async = "Async" in type(drive).__name__
    assert drive(Both()).invoke("Hi").text == ("awaited" if is_async else "plain")
    assert drive(Stock()).invoke({"item": "tea"})["driver"] == ("async" if is_async else "sync")


def replying(reply):
    return type("Faulty", (Plain,), {"reply": lambda self, request, tokens: reply(tokens)})()


@pytest.mark.parametrize(
    ("model", "check"),
    [
        (replying(lambda _: AIMessage("a", id="same")), "each_reply_has_an_id_of_its_own"),
        (replying(lambda tokens: tokens.put("a") or "b"), "what_it_streams_adds_up_to_its_reply"),
        (
            replying(lambda _: AIMessage("a", usage=Usage(1, 1, cache_read_tokens=9))),
            "its_usage_is_consistent",
        ),
        (replying(lambda _: ""), "it_replies_under_both_drivers"),
    ],
)
def test_a_faulty_model_fails(model, check):
    with pytest.raises(AssertionError):
        getattr(ModelConformance(), f"test_{check}")(model)


def test_a_faulty_tool_fails():
    with pytest.raises(AssertionError, match="repr"):
        ToolConformance().test_it_works_in_an_agent(tool("f")(lambda: object()), {}, "sync")


@pytest.mark.parametrize(
    ("model", "words"), [(ChatModel(), "Give it a method"), (replying(lambda _: 5), "not 5")]
)
def test_a_model_that_breaks_the_contract_is_told_how(model, words):
    with pytest.raises(ConfigError, match=words):
        model.invoke("Hi")
