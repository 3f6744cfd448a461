"""The JavaScript clients without React. The calls are in sdk.js."""

import pytest


@pytest.mark.parametrize("version", ["1.8", "current"])
def test_every_method(node, shared, version):
    node.call("sdk.js", "everyMethod", version=version, url=shared.url, apiKey=f"sdk-{version}")


def test_the_events_of_the_newer_protocol(node, shared):
    heard = node.call(
        "sdk.js", "threadStream", url=shared.url, apiKey="ada", assistantId="chat", text="delegate"
    )
    events, [call] = heard["events"], heard["calls"]
    assert (heard["text"], call["name"], call["args"]) == ("One moment.", "helper", {"task": "weather"})
    assert [event["seq"] for event in events] == sorted(event["seq"] for event in events)

    def of(method):
        return [event["params"]["data"] for event in events if event["method"] == method]

    assert [(each["event"], each.get("cause", {}).get("tool_call_id")) for each in of("lifecycle")] == [
        *[("running", None), ("started", call["id"]), ("completed", call["id"]), ("completed", None)]
    ]
    tokens = [each["delta"]["text"] for each in of("messages") if each["event"] == "content-block-delta"]
    assert tokens[:2] == ["One ", "moment."]
    assert [each["tool_name"] for each in of("tools")] == ["helper", "weather", "weather", "helper"]
    assert of("updates")[-1]["values"]["messages"][0]["id"] == of("values")[-1]["messages"][-1]["id"]
