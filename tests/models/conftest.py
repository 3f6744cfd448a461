import asyncio
import os

import pytest

from tests.support.fake_provider import APIS, FakeProvider
from treadle import init_chat_model
from treadle.models.providers import faults


@pytest.fixture
def provider(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_", "AZURE_", "AWS_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(faults, "FIRST_PAUSE", 0)
    return FakeProvider()


@pytest.fixture
def fake(provider, httpx2_mock, monkeypatch):
    for name, value in provider.mock(httpx2_mock).env.items():
        monkeypatch.setenv(name, value)
    return provider


@pytest.fixture
def served(provider, monkeypatch):
    with provider.serve():
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider


@pytest.fixture(params=APIS)
def model(request):
    return init_chat_model(f"{request.param}:test-model")


@pytest.fixture(scope="package")
def runner():
    """One loop for all, as making its clients is the slow part."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner


@pytest.fixture(params=["invoke", "stream", "ainvoke", "astream"])
def ask(request, runner):
    """Gets a reply in each of the four ways."""

    async def collect(stream):
        return [chunk async for chunk in stream]

    def ask(model, messages):
        result = getattr(model, request.param)(messages)
        if request.param.endswith("invoke"):
            return result if request.param == "invoke" else runner.run(result)
        first, *rest = result if request.param == "stream" else runner.run(collect(result))
        return sum(rest, first)

    return ask
