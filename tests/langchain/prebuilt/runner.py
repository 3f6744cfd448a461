"""Runs every `story_` function of some programs against the fake provider, and prints what happened as JSON.

    python -m tests.langchain.prebuilt.runner original|ported PROGRAM...

For "ported", neither `langgraph` nor `langchain` can be imported.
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

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from tests.support.fake_provider import FakeProvider


def plain(value):
    if isinstance(value, BaseMessage):
        parts = ("type", "name", "content", "tool_calls", "tool_call_id", "status", "artifact")
        return {part: getattr(value, part) for part in parts if getattr(value, part, None)}
    if type(value).__name__ == "Interrupt":
        return value.value
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return {type(value).__name__: vars(value)}
    raise TypeError(f"A story gave {value!r}.")


def tell(story, provider, loop):
    provider.requests.clear()
    try:
        result = (
            loop.run_until_complete(story(provider))
            if inspect.iscoroutinefunction(story)
            else story(provider)
        )
        result = json.loads(json.dumps(result, default=plain))
    except Exception:
        return {"error": traceback.format_exc()}
    finally:
        unused, refusals = len(provider._replies), [*provider.refusals]
        provider._replies.clear()
        provider.refusals.clear()
    if unused or refusals:
        return {"error": f"{unused} replies were not asked for. The provider refused: {refusals}"}
    return {"result": result, "requests": [request.body for request in provider.requests]}


def main(side, *programs):
    warnings.simplefilter("ignore")
    if side == "ported":
        sys.modules.update(langgraph=None, langchain=None)
    told, loop = {}, asyncio.new_event_loop()  # The SDKs keep their async clients from story to story.
    with FakeProvider().serve() as provider:
        os.environ.update(provider.env, LANGSMITH_TRACING="false")
        for path in map(Path, programs):
            sys.path.insert(0, str(path.parent))
            for name, story in [*vars(import_module(path.stem)).items()]:
                if name.startswith("story_"):
                    told[f"{path.stem}.{name}"] = tell(story, provider, loop)
    json.dump(told, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
