"""The real `useStream` hooks, under jsdom. The scenarios are in use_stream.js."""

import re

import pytest

from tests.clients.deployments import deployed
from tests.support.node import SCRIPTS

SCENARIOS = re.findall(r"export const (\w+)", (SCRIPTS / "use_stream.js").read_text())


@pytest.fixture(scope="module", params=["open", "owners", "fleet"])
def server(request, node):
    with deployed(request, request.param) as running:
        yield running


@pytest.mark.parametrize("hook", ["sdk-1.8", "sdk-current", "@langchain/react"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_chat_ui(node, server, hook, scenario, tmp_path):
    options = {"hook": hook, "url": server.url, "apiKey": "ada", "isEndUser": server.kind != "open"}
    node.call("use_stream.js", scenario, gate=str(tmp_path / "gate"), **options)
