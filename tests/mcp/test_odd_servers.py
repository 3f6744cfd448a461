"""Servers that bend the protocol as real ones do, imitated over loopback HTTP."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from jsonschema import Draft202012Validator

from treadle import McpError, mcp_tools
from treadle.models.profiles import Profile
from treadle.models.providers.schemas import tool_schema


def page(*names, **more):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}


def said(*texts, **more):
    return {"content": [{"type": "text", "text": text} for text in texts], **more}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        params, results = request.get("params") or {}, {}
        if request["method"] == "initialize":
            server.session += 1
            info = {"name": "hand-made", "version": "1"}
            results["initialize"] = {
                "protocolVersion": "2025-06-18",
                "capabilities": server.offers,
                "serverInfo": info,
            }
        elif self.headers["Mcp-Session-Id"] != str(server.session):
            return self.send(*server.refusal)
        results |= {"tools/list": server.pages.get(params.get("cursor")), "tools/call": server.result}
        if "id" not in request:
            return self.send(202, "")
        result = results.get(request["method"])
        if request["method"] == "tools/call":
            server.calls.append(params.get("arguments"))
        error = server.error or {"code": -32602 if params.get("name") else -32601, "message": "No."}
        answer = {"result": result} if result else {"error": error}
        return self.send(200 if result else 400, {"jsonrpc": "2.0", "id": request["id"], **answer})

    def send(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(body, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Mcp-Session-Id", str(self.server.session))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        server.session, server.refusal = 0, (400, "Bad Request")
        server.offers, server.pages, server.result = {"tools": {}}, {None: page("a")}, said("ok")
        server.calls, server.error = [], None
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("offers", "pages", "names"),
    [
        ({"prompts": {}}, {}, []),
        ({}, {}, []),
        ({}, {None: page("a")}, ["a"]),
        ({"tools": {}}, {None: page("a", nextCursor=""), "": page("b")}, ["a", "b"]),
        ({"tools": {}}, {None: page("a", nextCursor=""), "": page("a", nextCursor="")}, ["a"]),
        ({"tools": {}}, {None: page("a", nextCursor="2"), "2": page("b", nextCursor="")}, ["a", "b"]),
    ],
)
def test_every_tool_is_listed_once(server, offers, pages, names):
    server.offers, server.pages = offers, pages
    with mcp_tools(server.url) as tools:
        assert [tool.name for tool in tools] == names


def test_tools_that_the_config_turns_off_are_not_offered(server):
    server.pages = {None: page("a", "b", "c")}
    with mcp_tools({"url": server.url, "includeTools": ["a", "b"], "disabledTools": ["b"]}) as tools:
        assert [tool.name for tool in tools] == ["a"]


def test_structured_content_reaches_the_model_once(server):
    with mcp_tools(server.url) as [tool]:
        for texts, structured, expected in [
            (["Found 1."], {"id": "é"}, 'Found 1.\n{"id": "é"}'),
            ([], {"id": 7}, '{"id": 7}'),
            (['{\n "id": 7\n}'], {"id": 7}, '{\n "id": 7\n}'),
            (["1", "2"], {"result": [1, 2]}, "1\n2"),
            (["Done."], {"result": 7}, 'Done.\n{"result": 7}'),
        ]:
            server.result = said(*texts, structuredContent=structured)
            assert tool.invoke({}) == expected
        server.result = said("Failed.", structuredContent={"retry": 5}, isError=True)
        with pytest.raises(McpError, match='"retry": 5'):
            tool.invoke({})


@pytest.mark.parametrize(
    "refusal",
    [
        (400, "Bad Request"),
        (400, {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "Server not initialized"}}),
        (400, {"jsonrpc": "2.0", "id": None, "error": {"code": -32602, "message": "Invalid session ID"}}),
        (404, ""),
    ],
)
def test_a_lost_session_is_opened_again(server, refusal):
    with mcp_tools(server.url) as [tool]:
        server.session, server.refusal = 10, refusal
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(tool.invoke, [{}] * 3)) == ["ok"] * 3
        assert (len(server.calls), server.session) == (3, 11)


def test_a_tool_that_fails_with_400_is_not_run_again(server):
    with mcp_tools(server.url) as [tool]:
        server.result, server.error = None, {"code": -32603, "message": "The database session ended."}
        with pytest.raises(McpError, match="database session"):
            tool.invoke({})
        assert len(server.calls) == 1


@pytest.mark.parametrize(
    ("field", "right", "wrong"),
    [
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "array", "items": [{"type": "string"}]}, ["x"], [1]),
        ({"type": "string", "pattern": r"^(?<word>\p{L}+)$"}, "é", "1"),
        ({"type": "string", "pattern": r"^(?!x)\p{L}+$"}, "é", 1),
        ({"type": "string", "nullable": True, "required": True}, None, 1),
        ({"type": "object", "properties": None, "required": None}, {}, 1),
        ({"type": "int", "minimum": 1}, 1, 0),
        ({"type": "string", "$ref": "#/definitions/missing"}, "x", None),
        ("string", "x", None),
    ],
)
def test_any_schema_gives_a_tool_that_works(server, field, right, wrong):
    server.pages[None]["tools"][0] |= {
        "inputSchema": {"type": "object", "properties": {"x": field}},
        "outputSchema": {"type": "object", "required": ["never sent"]},
    }
    with mcp_tools(server.url) as [tool]:
        assert tool.invoke({"x": right}) == "ok" and server.calls == [{"x": right}]
        Draft202012Validator.check_schema(tool_schema(tool.spec.parameters, Profile()), format_checker=None)
        if wrong is not None:
            with pytest.raises(ValueError, match=r"\$\.x"):
                tool.invoke({"x": wrong})


@pytest.mark.parametrize(
    "schema", [None, {}, {"anyOf": [{"required": ["x"]}]}, {"properties": [], "required": {}}]
)
def test_a_schema_that_is_not_marked_as_an_object_spoils_no_list(server, schema):
    server.pages[None]["tools"][0] |= {"inputSchema": schema, "outputSchema": {"type": "array"}}
    server.result = {"structuredContent": {"id": None}}
    with mcp_tools(server.url) as [tool]:
        assert tool.invoke({"x": 1}) == '{"id": null}'


def test_names_in_another_script_do_not_depend_on_their_order(server):
    names = []
    for listed in (["查询", "删除"], ["删除", "查询"]):
        server.pages = {None: page(*listed)}
        with mcp_tools(server.url) as tools:
            names.append({tool.description: tool.name for tool in tools})
    assert names[0] == names[1] and len(set(names[0].values())) == 2


def test_a_400_for_wrong_arguments_keeps_the_session(server):
    with mcp_tools(server.url) as [tool]:
        server.result = None
        with pytest.raises(McpError, match="could not run 'a': No"):
            tool.invoke({})
        server.result = said("ok")
        assert (tool.invoke({}), server.session) == ("ok", 1)


ONE_CALL_SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "a", "version": "1"}
        },
        "tools/list": {"tools": [{"name": "a", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "ok"}]},
    }.get(request["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
    if request["method"] == "tools/call":
        break
"""


def test_a_command_that_exited_while_idle_is_started_again():
    with mcp_tools([sys.executable, "-S", "-c", ONE_CALL_SERVER]) as [tool]:
        assert tool.invoke({}) == "ok"
        while not tool._connection._sessions[-1].is_over:
            time.sleep(0.01)
        assert tool.invoke({}) == "ok"
