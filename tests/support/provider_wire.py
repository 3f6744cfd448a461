"""The fake provider's replies, in each API's whole and streamed form."""

import json
import re
import struct
import uuid
import zlib
from base64 import b64encode


def signature(reasoning, bound_to=""):
    return f"signed-{zlib.crc32((reasoning + bound_to).encode())}"


def aws_frame(payload, exception=None):
    """One message of the binary event stream in which Bedrock answers."""
    headers = {":message-type": "event", ":event-type": "chunk", ":content-type": "application/json"}
    if exception:
        headers = {":message-type": "exception", ":exception-type": exception}
    else:
        payload = {"bytes": b64encode(json.dumps(payload).encode()).decode()}
    head = b"".join(
        struct.pack("!B", len(name)) + name.encode() + struct.pack("!BH", 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    body = json.dumps(payload).encode()
    frame = struct.pack("!II", 16 + len(head) + len(body), len(head))
    frame += struct.pack("!I", zlib.crc32(frame)) + head + body
    return frame + struct.pack("!I", zlib.crc32(frame))


def sse(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def render(api, model, reply, frame=sse):
    """The whole body, and a function that gives the stream's chunks."""
    calls = [
        (
            name,
            arguments if isinstance(arguments, str) else json.dumps(arguments),
            id[0] if id else _id("call"),
        )
        for name, arguments, *id in reply.calls
    ]
    whole, stream = {"openai": _responses, "openai-chat": _chat, "anthropic": _anthropic}[api](
        model, reply, calls
    )

    def chunks():
        events = list(stream)
        if reply.ends_early:
            events = events[: max(index for index, event in enumerate(events) if _is_delta(event)) + 1]
        return list(map(frame, events))

    return whole, chunks


def _is_delta(event):
    if isinstance(event, str) or event.get("type") == "message_delta":
        return False
    return "delta" in event or any(choice["delta"] for choice in event.get("choices", ()))


def _id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:16]}"


def _words(text):
    return re.findall(r"\s*\S+\s*|\s+", text)


def _slices(text):
    return [text[start : start + 7] for start in range(0, len(text), 7)]


def _chat(model, reply, calls):
    inputs, outputs, cached = reply.usage
    usage = {
        "prompt_tokens": inputs,
        "completion_tokens": outputs,
        "total_tokens": inputs + outputs + reply.unlisted_tokens,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    finish = "length" if reply.out_of_tokens else "tool_calls" if calls else "stop"
    head = {"id": _id("chatcmpl"), "created": 1, "model": model}
    message = {"role": "assistant", "content": reply.text or None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments, id in calls
        ]

    def chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    def stream():
        yield chunk({"role": "assistant", "content": ""})
        yield from (chunk({"reasoning_content": word}) for word in _words(reply.reasoning))
        yield from (chunk({"content": word}) for word in _words(reply.text))
        for index, (name, arguments, id) in enumerate(calls):
            start = {
                "index": index,
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": ""},
            }
            yield chunk({"tool_calls": [start]})
            for piece in _slices(arguments):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, finish)
        yield {**chunk({}), "choices": [], "usage": usage}
        yield "[DONE]"

    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return {**head, "object": "chat.completion", "choices": choices, "usage": usage}, stream()


def _responses(model, reply, calls):
    inputs, outputs, cached = reply.usage
    items = []
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        item = {"type": "reasoning", "id": _id("rs"), "summary": summary}
        item["encrypted_content"] = signature(reply.reasoning)
        items.append((item, "reasoning_summary_text", _words(reply.reasoning)))
    if reply.source:
        search = {"type": "web_search_call", "id": _id("ws"), "action": {"type": "search", "query": "q"}}
        items.append(({**search, "status": "completed"}, "", []))
    if reply.text:
        cited = {"type": "url_citation", "url": reply.source, "start_index": 0, "end_index": len(reply.text)}
        content = [
            {"type": "output_text", "text": reply.text, "annotations": [cited] if reply.source else []}
        ]
        item = {"type": "message", "id": _id("msg"), "role": "assistant", "status": "completed"}
        items.append(({**item, "content": content}, "output_text", _words(reply.text)))
    for name, arguments, id in calls:
        item = {"type": "function_call", "id": _id("fc"), "call_id": id, "name": name, "arguments": arguments}
        items.append(({**item, "status": "completed"}, "function_call_arguments", _slices(arguments)))
    whole = {
        "id": _id("resp"),
        "object": "response",
        "created_at": 1,
        "model": model,
        "error": None,
        "status": "incomplete" if reply.out_of_tokens else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.out_of_tokens else None,
        "output": [item for item, _, _ in items],
        "usage": {
            "input_tokens": inputs,
            "output_tokens": outputs,
            "total_tokens": inputs + outputs,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }

    def stream():
        yield {"type": "response.created", "response": {**whole, "status": "in_progress", "output": []}}
        for index, (item, kind, pieces) in enumerate(items):
            blank = {key: type(item[key])() for key in item.keys() & {"content", "summary", "arguments"}}
            yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **blank}}
            place = {"output_index": index, "item_id": item["id"], "content_index": 0}
            yield from ({"type": f"response.{kind}.delta", **place, "delta": piece} for piece in pieces)
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        yield {"type": f"response.{whole['status']}", "response": whole}

    return whole, stream()


def _anthropic(model, reply, calls):
    inputs, outputs, cached = reply.usage
    blocks = []
    if reply.reasoning:
        signed = signature(reply.reasoning, reply.bound_to)
        deltas = [{"type": "thinking_delta", "thinking": word} for word in _words(reply.reasoning)]
        deltas.append({"type": "signature_delta", "signature": signed})
        blocks.append(({"type": "thinking", "thinking": reply.reasoning, "signature": signed}, deltas))
    if reply.source:
        search = {
            "type": "server_tool_use",
            "id": _id("srvtoolu"),
            "name": "web_search",
            "input": {"query": "q"},
        }
        page = {
            "type": "web_search_result",
            "url": reply.source,
            "title": "Page",
            "encrypted_content": "sealed",
        }
        blocks.append((search, [{"type": "input_json_delta", "partial_json": '{"query": "q"}'}]))
        blocks.append(
            ({"type": "web_search_tool_result", "tool_use_id": search["id"], "content": [page]}, [])
        )
    if reply.text:
        block = {"type": "text", "text": reply.text}
        deltas = [{"type": "text_delta", "text": word} for word in _words(reply.text)]
        if reply.source:
            cited = {"type": "web_search_result_location", "url": reply.source, "encrypted_index": "sealed"}
            block["citations"] = [cited]
            deltas.append({"type": "citations_delta", "citation": cited})
        blocks.append((block, deltas))
    for name, arguments, id in calls:
        try:
            parsed = json.loads(arguments)
        except ValueError:  # A whole reply has no way to hold broken JSON.
            parsed = {}
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _slices(arguments)]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": parsed}, deltas))
    usage = {
        "input_tokens": inputs - cached,
        "output_tokens": outputs,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
    }
    stop = {"stop_reason": "max_tokens" if reply.out_of_tokens else "tool_use" if calls else "end_turn"}
    head = {"id": _id("msg"), "type": "message", "role": "assistant", "model": model}

    def stream():
        start = {**head, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
        yield {"type": "message_start", "message": start}
        for index, (block, deltas) in enumerate(blocks):
            blank = {
                key: type(block[key])()
                for key in block.keys() & {"text", "thinking", "signature", "input", "citations"}
            }
            yield {"type": "content_block_start", "index": index, "content_block": {**block, **blank}}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": outputs}}
        yield {"type": "message_stop"}

    return {**head, **stop, "content": [block for block, _ in blocks], "usage": usage}, stream()
