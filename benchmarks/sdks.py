"""The CPU that a graph adds to the providers' own SDKs. Run as a module, it is the loopback provider."""

import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from itertools import count

from benchmarks import programs, timing
from benchmarks.figures import Row, duration, number
from benchmarks.libraries import TREADLE
from tests.support.fake_provider import KEY, FakeProvider
from treadle import InMemorySaver, create_agent, init_chat_model

HISTORY = 200
TOKENS = 1000
MAX_RATIO = 1.3
MODEL = "benchmark"


class Responses:
    api, title, path = "openai", "OpenAI Responses", "/v1"

    def __init__(self, url):
        import openai

        self.client = openai.OpenAI(base_url=url + self.path, api_key=KEY)

    def reply(self, messages):
        return self.client.responses.create(model=MODEL, input=messages, store=False).output_text

    def stream(self, messages):
        with self.client.responses.create(model=MODEL, input=messages, store=False, stream=True) as events:
            return [event.delta for event in events if event.type == "response.output_text.delta"]


class ChatCompletions(Responses):
    api, title = "openai-chat", "OpenAI Chat Completions"

    def reply(self, messages):
        return self.client.chat.completions.create(model=MODEL, messages=messages).choices[0].message.content

    def stream(self, messages):
        with self.client.chat.completions.create(model=MODEL, messages=messages, stream=True) as chunks:
            return [choice.delta.content or "" for chunk in chunks for choice in chunk.choices]


class Messages:
    api, title, path = "anthropic", "Anthropic Messages", ""

    def __init__(self, url):
        import anthropic

        self.client = anthropic.Anthropic(base_url=url, api_key=KEY)
        self.create = partial(self.client.messages.create, model=MODEL, max_tokens=4096)

    def reply(self, messages):
        return self.create(messages=messages).content[0].text

    def stream(self, messages):
        with self.create(messages=messages, stream=True) as events:
            return [event.delta.text for event in events if event.type == "content_block_delta"]


SDKS = (Responses, ChatCompletions, Messages)


def answer(request):
    """As many words as are asked for, or else a text that depends on how many messages came."""
    if request.last_text.startswith("Words: "):
        return "word " * int(request.last_text.split()[1])
    return programs.text(len(request.body.get("input") or request.body["messages"]))


@contextmanager
def provider():
    """The URL of a provider in another process, so that its CPU is not counted."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, cwd=timing.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().decode().strip()


def agent(sdk, url):
    model = init_chat_model(f"{sdk.api}:{MODEL}", base_url=url + sdk.path, api_key=KEY)
    return create_agent(model, [], checkpointer=InMemorySaver())


def bare_turns(sdk, url, history):
    bare, roles = sdk(url), ("user", "assistant")
    with bare.client:
        while True:
            for length in programs.lengths(history):
                messages = [{"role": roles[i % 2], "content": programs.text(i)} for i in range(length + 1)]
                yield partial(bare.reply, messages)


def graph_turns(sdk, url, history):
    for turn in programs.turns(TREADLE, agent(sdk, url), history):
        yield lambda turn=turn: turn()["messages"][-1].text


def bare_streams(sdk, url, tokens):
    bare = sdk(url)
    with bare.client:
        while True:
            yield lambda: "".join(bare.stream([{"role": "user", "content": f"Words: {tokens}"}]))


def graph_streams(sdk, url, tokens):
    def stream(config):
        chunks = graph.stream({"messages": f"Words: {tokens}"}, config, stream_mode="messages")
        return "".join(chunk.text for chunk, _ in chunks)

    graph = agent(sdk, url)
    for conversation in count():
        yield partial(stream, programs.thread(conversation))


def compare(plan, title, ways, size, units):
    with provider() as url:
        for sdk in SDKS:
            sides = {name: program(sdk, url, size) for name, program in ways.items()}
            seconds = timing.race(sides, plan, outcome=str, clock=time.process_time)
            ratio = seconds["Treadle"] / seconds["Bare SDK"]
            cells = {
                "CPU time of": f"{title}, {sdk.title}",
                **{name: duration(total / units) for name, total in seconds.items()},
                "Ratio": number(ratio),
                "At most": str(MAX_RATIO),
            }
            yield Row("sdks", cells, ratio <= MAX_RATIO, behind=ratio > 1)


def measure_turns(plan, history=HISTORY):
    sides = {"Treadle": graph_turns, "Bare SDK": bare_turns}
    return compare(plan, f"A turn at {history} messages", sides, history, units=1)


def measure_tokens(plan, tokens=TOKENS):
    sides = {"Treadle": graph_streams, "Bare SDK": bare_streams}
    return compare(plan, "A streamed token", sides, tokens, units=tokens)


def profile_turns(plan):
    with provider() as url:
        return timing.profile(graph_turns(Messages, url, HISTORY))


def profile_tokens(plan):
    with provider() as url:
        return timing.profile(graph_streams(Messages, url, TOKENS))


if __name__ == "__main__":
    with FakeProvider(default=answer, keep_requests=False).serve() as served:
        print(served.url, flush=True)
        sys.stdin.read()  # Until the parent closes the pipe, or dies.
