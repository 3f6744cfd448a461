"""A provider for tests that speaks Responses, Chat Completions and Anthropic Messages, whole and streamed.

    with FakeProvider().serve() as provider:          # or FakeProvider().mock(httpx2_mock)
        os.environ.update(provider.env)
        provider.script(Reply(calls=[("add", {"a": 1, "b": 2})]), "It is 3.")

Unscripted, it echoes, or fills in the response format. An invalid request gets a 400 and uses up no reply.
It also answers at the paths of Azure, Bedrock, Vertex and Gemini. `provider.quirks` makes it behave as
other servers do: see `provider_quirks`.
`python -m tests.support.fake_provider` prints its URL and serves until it is stopped.
"""

import json
import re
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support import provider_quirks, provider_rules, provider_wire

APIS = ("openai", "openai-chat", "anthropic")
KEY = "sk-fake-0123456789abcdef"

_PATHS = {
    r"(/v1|/openai|/openai/v1)/responses": "openai",
    r"(/v1|/v1beta/openai|/openai/v1|/openai/deployments/[^/]+)/chat/completions": "openai-chat",
    r"/v1/messages": "anthropic",
    r"/model/(?P<model>[^/]+)/invoke(?P<binary>-with-response-stream)?": "anthropic",
    r"/v1/projects/.+/publishers/anthropic/models/(?P<model>[^/]+):(r|streamR)awPredict": "anthropic",
}


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    """Each is (name, arguments) or (name, arguments, id). Arguments are a dict, or raw text."""
    reasoning: str = ""
    out_of_tokens: bool = False
    ends_early: bool = False
    """The stream stops, with no error, before its closing events."""
    usage: tuple = (10, 5, 0)
    """Input (cached included), output and cached tokens."""
    delay: float = 0
    """Seconds before the reply, and over a socket also between its events."""
    source: str = ""
    """The address of a page that the provider's own web search found, and that the text cites."""
    unlisted_tokens: int = 0
    """Tokens that Chat Completions counts only in the total."""
    bound_to: str = ""
    """The conversation after which alone its thinking is valid. The provider fills this in."""


@dataclass
class Raw:
    """An HTTP response as it is given: a dict is JSON, and text is a page or an event stream."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def error(status, message="It went wrong.", code=None, **headers):
    body = {"type": "error", "error": {"type": code or "error", "code": code, "message": message}}
    return Raw(body, status, {name.replace("_", "-"): str(value) for name, value in headers.items()})


def events(*items):
    """A stream of exactly these events."""
    return Raw("".join(map(provider_wire.sse, items)))


@dataclass
class Request:
    api: str
    body: dict
    headers: dict
    path: str = ""

    @property
    def last_text(self):
        """The text of the last message or tool result."""
        return _text((self.body.get("input") or self.body["messages"])[-1])


class FakeProvider:
    def __init__(self, *replies, default=None, keep_requests=True):
        self.url = "http://127.0.0.1:9"
        self.requests = deque(maxlen=0) if not keep_requests else []
        self.refusals = []
        self.quirks = set()
        self.hung_up = threading.Event()
        """Set when a client leaves in the middle of a reply."""
        self.default = default or default_reply
        self._replies = deque(replies)
        self._lock = threading.Lock()

    def script(self, *replies):
        """Queue replies: text, `Reply`, `Raw`, or a function from the `Request` to one of those."""
        self._replies.extend(replies)
        return self

    @property
    def env(self):
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "OLLAMA_HOST": self.url,
        }

    def answer(self, path, headers, content):
        """The status, headers, body chunks and delay for one POST."""
        path = unquote(path.partition("?")[0])
        found = [(api, match) for pattern, api in _PATHS.items() if (match := re.fullmatch(pattern, path))]
        if not found:
            return _raw(error(404, f"There is nothing at {path}."))
        [(api, match)] = found
        in_path = match.groupdict()
        body = json.loads(content) | ({"model": in_path["model"]} if "model" in in_path else {})
        request = Request(api, body, {name.lower(): value for name, value in headers.items()}, path)
        quirks = provider_quirks.of(request) | self.quirks
        problem = provider_rules.problem_with(api, body, provider_quirks.checks(request, quirks))
        with self._lock:
            self.requests.append(request)
            if problem:
                self.refusals.append(problem)
                return _raw(error(400, problem, "invalid_request_error"))
            reply = self._replies.popleft() if self._replies else self.default
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Raw):
            return _raw(reply)
        reply = Reply(reply) if isinstance(reply, str) else reply
        reply = replace(reply, **provider_quirks.changes(request, quirks, reply))
        frame = provider_wire.aws_frame if in_path.get("binary") else provider_wire.sse
        whole, stream = provider_wire.render(api, request.body["model"], reply, frame)
        if in_path.get("binary"):
            return 200, {"content-type": "application/vnd.amazon.eventstream"}, stream(), reply.delay
        if request.body.get("stream"):
            return 200, {"content-type": "text/event-stream"}, stream(), reply.delay
        return 200, {"content-type": "application/json"}, [json.dumps(whole)], reply.delay

    def mock(self, router):
        """Answer through pytest-httpx2's `httpx2_mock`, with no socket."""
        import httpx

        def respond(request):
            status, headers, chunks, _ = self.answer(request.url.path, request.headers, request.content)
            return httpx.Response(status, headers=headers, content=b"".join(map(_as_bytes, chunks)))

        route = router.post(url__startswith=self.url).mock(side_effect=respond)
        route.calls.record(None, None)  # A test may expect no request; `requests` is the record to check.
        return self

    @contextmanager
    def serve(self):
        """Answer on a free loopback port."""
        with _Server(("127.0.0.1", 0), _Handler) as server:
            server.provider = self
            self.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()


def default_reply(request):
    body = request.body
    holders = (body.get("text"), body.get("output_config"))
    formats = [(holder or {}).get("format") for holder in holders]
    for output_format in filter(None, [*formats, body.get("response_format", {}).get("json_schema")]):
        return json.dumps(_example(output_format["schema"], output_format["schema"]))
    prompt = json.dumps([body.get(key) for key in ("system", "instructions")] + body.get("messages", [])[:1])
    if asked := re.search(r'JSON schema, and nothing else:\\n((?:[^"\\]|\\.)*)', prompt):
        schema = json.JSONDecoder().raw_decode(json.loads(f'"{asked[1]}"'))[0]
        return json.dumps(_example(schema, schema))
    return f"You said: {request.last_text[:200]}"


def _example(schema, root):
    if "$ref" in schema:
        return _example(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema:
        return _example(schema["anyOf"][-1], root)
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if schema.get("type") == "object":
        return {name: _example(inner, root) for name, inner in schema.get("properties", {}).items()}
    return {"string": "example", "integer": 1, "number": 1, "boolean": True, "array": []}.get(
        schema.get("type")
    )


def _text(item):
    if isinstance(item, list):
        return _text(item[-1]) if item else ""
    if isinstance(item, dict):
        return _text(item.get("text") or item.get("content") or item.get("output") or "")
    return item


def _as_bytes(chunk):
    return chunk if isinstance(chunk, bytes) else chunk.encode()


def _raw(raw):
    if isinstance(raw.body, bytes):
        return raw.status, raw.headers, [raw.body], 0
    text = raw.body if isinstance(raw.body, str) else json.dumps(raw.body)
    kind = {"<": "text/html", "{": "application/json"}.get(text[:1], "text/event-stream")
    return raw.status, {"content-type": kind, **raw.headers}, [text], 0


class _Server(ThreadingHTTPServer):
    request_queue_size = 2048
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        provider = self.server.provider
        content = self.rfile.read(int(self.headers["content-length"]))
        status, headers, chunks, delay = provider.answer(self.path, self.headers, content)
        try:
            self.send_response(status)
            for name, value in {**headers, "transfer-encoding": "chunked"}.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in filter(None, map(_as_bytes, chunks)):
                if delay:
                    time.sleep(delay)
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
        except ConnectionError:
            provider.hung_up.set()
            raise

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    with FakeProvider(keep_requests=False).serve() as served:
        print(served.url, flush=True)
        threading.Event().wait()
