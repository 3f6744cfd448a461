"""Stream modes, rejoining, and readers that fall behind."""

from itertools import takewhile

import pytest
from langgraph_sdk.errors import UnprocessableEntityError

from tests.support.server import eventually
from treadle.server import Limits


def stream(api, graph, given, modes, **options):
    parts = list(api.client.runs.stream(api.new_thread(), graph, input=given, stream_mode=modes, **options))
    assert (parts[0].event, parts[-1].event) == ("metadata", "end")
    return parts[1:-1]


def data(parts, event):
    return [part.data for part in parts if part.event == event]


def test_modes_have_their_shapes_and_ids_count_up(api):
    parts = stream(
        api, "job", {"name": "a"}, ["values", "updates", "custom", "tasks", "checkpoints", "debug"]
    )
    assert data(parts, "values")[-1] == {"name": "a", "log": ["a begun", "a done"]}
    assert data(parts, "updates") == [
        {"begin": {"log": ["a begun"]}},
        {"hold": None},
        {"finish": {"log": ["a done"]}},
    ]
    assert data(parts, "custom") == ["begun", "released"]
    assert [task["name"] for task in data(parts, "tasks") if "result" in task] == ["begin", "hold", "finish"]
    assert [point["next"] for point in data(parts, "checkpoints")][-2:] == [["finish"], []]
    assert {entry["type"] for entry in data(parts, "debug")} == {"checkpoint", "task", "task_result"}
    assert [int(part.id) - int(parts[0].id) for part in parts] == list(range(len(parts)))


def test_messages_come_as_chunks_or_as_growing_wholes(api):
    parts = stream(api, "chat", {"messages": "hi"}, ["messages", "messages-tuple"])
    chunks = data(parts, "messages")
    assert [chunk["content"] for chunk, _ in chunks][:3] == ["You ", "said ", "hi"]
    assert {(chunk["type"], about["langgraph_node"]) for chunk, about in chunks} == {
        ("AIMessageChunk", "model")
    }
    assert [whole["content"] for [whole] in data(parts, "messages/partial")][:3] == [
        "You ",
        "You said ",
        "You said hi",
    ]
    assert [list(about) for about in data(parts, "messages/metadata")] == [[chunks[0][0]["id"]]]
    [[whole]] = data(stream(api, "plain", {"messages": "hi"}, "messages"), "messages/complete")
    assert whole["content"] == "No model wrote this."


def test_subgraphs_are_named_in_the_event(api):
    events = [
        part.event for part in stream(api, "nested", {"messages": "hi"}, "updates", stream_subgraphs=True)
    ]
    assert [event.partition(":")[0] for event in events] == ["updates|inner", "updates"]


def test_typed_events(api):
    events = data(stream(api, "nested", {"messages": "weather"}, ["treadle", "values"]), "treadle")
    last = {event["type"]: event for event in events}
    assert set(last) == {"node_start", "token", "usage", "tool_start", "tool_end", "node_end", "done"}
    assert (last["token"]["path"], last["token"]["text"]) == (["inner", "model"], "Oslo")
    assert last["tool_start"]["call"]["args"] == {"city": "Oslo"}
    assert last["tool_end"]["result"]["content"] == "rain in Oslo"
    assert last["usage"]["usage"]["input_tokens"] == 100
    assert events[-1]["values"]["messages"][-1]["content"] == "The tool said rain in Oslo"


def test_a_stream_is_rejoined_from_its_last_id(api, jobs):
    runs, thread = api.client.runs, api.new_thread()
    first = runs.stream(thread, "job", input=jobs.input("a"), stream_mode=["updates", "custom"])
    before = [next(first) for _ in range(3)]
    first.close()
    run_id = before[0].data["run_id"]
    second = runs.join_stream(thread, run_id, last_event_id=before[-1].id)
    jobs.release("a")
    assert before + list(second) == list(runs.join_stream(thread, run_id))
    assert data(runs.join_stream(thread, run_id, stream_mode="custom"), "custom") == ["begun", "released"]
    assert data(runs.join_stream(thread, run_id, stream_mode="custom"), "updates") == []
    assert data(runs.join_stream(thread, run_id, last_event_id="what"), "gap") == [{"reason": "unknown_id"}]
    with pytest.raises(UnprocessableEntityError):
        list(runs.join_stream(thread, run_id, stream_mode="debug"))


def test_a_slow_reader_holds_up_nothing_and_is_told_what_it_missed(serve):
    with serve(limits=Limits(stream_bytes=200_000, replay_bytes=1, replay_seconds=2)) as server:
        runs, thread = server.client.runs, server.new_thread()
        slow = runs.stream(
            thread, "counter", input={"count": 600, "size": 50_000}, stream_mode=["custom", "values"]
        )
        run_id = next(slow).data["run_id"]
        eventually(lambda: runs.get(thread, run_id)["status"] == "success")
        parts = list(slow)
        numbers = [item["number"] for item in data(parts, "custom")]
        assert {"reason": "expired"} in data(parts, "gap")
        assert numbers == sorted(numbers) and numbers[-1] == 599 and len(numbers) < 400
        unbroken = data(takewhile(lambda part: part.event != "gap", parts), "custom")
        assert [item["number"] for item in unbroken] == list(range(len(unbroken)))

        eventually(lambda: not data(runs.join_stream(thread, run_id), "custom"))
        late = list(runs.join_stream(thread, run_id))
        assert [part.event for part in late] == ["metadata", "gap", "values", "end"]
        assert late[2].data["count"] == 600
