from tests.server.graphs import GRAPHS
from tests.support.server import serving


def test_the_javascript_client_gets_a_reply(node, tmp_path):
    with serving(GRAPHS, db=tmp_path / "treadle.db") as server:
        assert node.call("sdk.js", "ask", url=server.url, text="hello") == "You said hello"
