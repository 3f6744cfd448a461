"""Runs apps against the fake provider, and prints what each gave and what the model saw.

    python -m tests.langchain.run_apps FOLDER original|ported STORY...

A story is a function, named as `module.function` under the folder, that scripts the provider's replies and
drives an app. For "ported", neither LangGraph nor the `langchain` package can be imported.
"""

import asyncio
import dataclasses
import inspect
import json
import os
import sys
import traceback
import warnings
from importlib import import_module
from pathlib import Path

from tests.support import collector  # noqa: F401
from tests.support.fake_provider import FakeProvider


def as_data(value):
    if hasattr(value, "model_dump"):
        fields = {name: item for name, item in value if name != "id"}
        return {
            "class": f"{type(value).__module__}.{type(value).__name__}".replace("_on_copies", ""),
            **fields,
        }
    if type(value).__name__ == "Interrupt":
        return {"interrupt": value.value}
    if dataclasses.is_dataclass(value):
        return {"class": type(value).__name__, **vars(value)}
    raise TypeError(f"The story gave a {type(value).__name__}.")


def tell(story, provider, loop):
    module, _, function = story.rpartition(".")
    try:
        result = getattr(import_module(module), function)(provider)
        result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
        result = json.loads(json.dumps(result, default=as_data))
    except Exception:
        return {"error": traceback.format_exc()}
    if provider._replies or provider.refusals:
        return {"error": f"{len(provider._replies)} replies were not asked for. Refused: {provider.refusals}"}
    return {"result": result, "requests": [each.body for each in provider.requests]}


def main(folder, side, *stories):
    warnings.simplefilter("ignore")
    if side == "ported":
        sys.modules.update(langgraph=None, langchain=None)
    sys.path[:0] = [str(Path(folder).parent), folder]
    told, loop = {}, asyncio.new_event_loop()  # The SDKs keep their async clients from story to story.
    with FakeProvider().serve() as provider:
        os.environ.update(provider.env, ANTHROPIC_API_URL=provider.url)
        default = provider.default
        for story in stories:
            told[story] = tell(f"{Path(folder).name}.{story}", provider, loop)
            provider.default = default
            for each in (provider.requests, provider.refusals, provider._replies):
                each.clear()
    print(json.dumps(told), flush=True)
    os._exit(0)  # To take the SDKs' objects apart would take seconds.


if __name__ == "__main__":
    main(*sys.argv[1:])
