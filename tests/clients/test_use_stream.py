"""The real `useStream` hooks, under jsdom. The scenarios are in use_stream.js."""

import re

import pytest

from tests.support.node import SCRIPTS

SCENARIOS = re.findall(r"export const (\w+)", (SCRIPTS / "use_stream.js").read_text())


@pytest.mark.parametrize("kind", ["open", "owners", "fleet"])
@pytest.mark.parametrize("hook", ["sdk-1.8", "sdk-current", "@langchain/react"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_chat_ui(node, deployment, kind, hook, scenario, tmp_path):
    options = {"hook": hook, "url": deployment(kind).url, "apiKey": "ada", "isEndUser": kind != "open"}
    node.call("use_stream.js", scenario, gate=str(tmp_path / "gate"), **options)
