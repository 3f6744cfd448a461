"""Runs each app under a folder against the fake provider, and prints what it gave and what the model saw.

    python -m tests.langchain.run_apps FOLDER [--ported] [NAME...]

An app is a package with a module `scenario`, whose `run(provider)` scripts the replies and drives the app.
With `--ported`, neither LangGraph nor the `langchain` package can be imported.
"""

import asyncio
import dataclasses
import inspect
import json
import os
import re
import sys
import traceback
import warnings
from importlib import import_module
from pathlib import Path

from tests.support.fake_provider import FakeProvider

_IDS = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")


def as_data(value):
    """Only what differs from run to run is left out: ids."""
    if hasattr(value, "model_dump"):
        fields = {name: item for name, item in value if name != "id"}
        return {"class": f"{type(value).__module__}.{type(value).__name__}", **fields}
    if type(value).__name__ == "Interrupt":
        return {"interrupt": value.value}
    if dataclasses.is_dataclass(value):
        return dataclasses.asdict(value)
    raise TypeError(f"The scenario gave a {type(value).__name__}.")


def plain(value):
    return json.loads(_IDS.sub("ID", json.dumps(value, default=as_data)))


def run(app, provider, loop):
    try:
        result = import_module(f"{app.parent.name}.{app.name}.scenario").run(provider)
        result = plain(loop.run_until_complete(result) if inspect.isawaitable(result) else result)
    except Exception:
        return {"error": traceback.format_exc()}
    return {"result": result, "requests": plain([each.body for each in provider.requests])}


def main(folder, *options):
    warnings.simplefilter("ignore")
    if "--ported" in options:
        sys.modules.update(langgraph=None, langchain=None)
    names = [each for each in options if not each.startswith("--")]
    apps = [path.parent for path in sorted(Path(folder).glob("*/scenario.py"))]
    sys.path.insert(0, str(Path(folder).parent))
    outcomes, loop = {}, asyncio.new_event_loop()  # The SDKs keep their async clients from app to app.
    for app in apps:
        if not names or app.name in names:
            with FakeProvider().serve() as provider:
                os.environ.update(provider.env, ANTHROPIC_API_URL=provider.url)
                outcomes[app.name] = {**run(app, provider, loop), "refusals": provider.refusals}
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
