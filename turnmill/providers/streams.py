"""Assembles each format's stream of events into the JSON of a plain reply.

A stream that ends early raises nothing in HTTP, so each one must show its closing event. An
error event is returned as it is, for the caller to treat like any other error body.
"""

from collections import defaultdict
from collections.abc import AsyncIterator

from turnmill.codec import Json
from turnmill.providers.failures import cut_stream
from turnmill.providers.history import tool_call

# Stands for the "[DONE]" that closes a stream of completions, which is not JSON.
DONE: Json = {}

_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


async def assemble_message(events: AsyncIterator[Json]) -> Json:
    message: Json = {}
    blocks: dict[int, Json] = {}
    pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    stopped = False
    async for event in events:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                if field := _DELTA_FIELDS.get(delta["type"]):
                    pieces[event["index"], field].append(delta[field])
                elif delta["type"] == "citations_delta":
                    block = blocks[event["index"]]
                    block["citations"] = block.get("citations") or []
                    block["citations"].append(delta["citation"])
                else:
                    # Such as a compaction's, which holds the block's fields whole.
                    blocks[event["index"]] |= {k: v for k, v in delta.items() if k != "type"}
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "message_start":
                message = event["message"]
            case "message_delta":
                counted = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                message |= {k: v for k, v in event["delta"].items() if v or k not in message}
                message["usage"] = (message.get("usage") or {}) | counted
            case "message_stop":
                stopped = True
            case "error":
                return event
    if not stopped:
        raise cut_stream()
    for (index, field), parts in pieces.items():
        if field == "partial_json":
            blocks[index]["input"] = tool_call(None, None, "".join(parts)).arguments
        else:
            blocks[index][field] = (blocks[index].get(field) or "") + "".join(parts)
    return message | {"content": list(blocks.values())}


async def assemble_response(events: AsyncIterator[Json]) -> Json:
    response: Json | None = None
    items = []
    async for event in events:
        match event.get("type"):
            case "response.output_item.done":
                items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                response = event["response"]
            case "error":
                return {"error": event.get("error") or event}
    if response is None:
        raise cut_stream()
    return response | {"output": response.get("output") or items}


async def assemble_completion(events: AsyncIterator[Json]) -> Json:
    completion: Json = {}
    message: Json = {"role": "assistant", "content": None}
    texts: defaultdict[str, list[str]] = defaultdict(list)
    parts: defaultdict[str, list[Json]] = defaultdict(list)
    calls: list[tuple[Json, list[str]]] = []
    by_index: dict[int | None, tuple[Json, list[str]]] = {}
    finish_reason, done = None, False
    async for chunk in events:
        if chunk.get("error"):
            return chunk
        done = done or chunk is DONE
        completion |= {key: value for key, value in chunk.items() if value}
        for choice in chunk.get("choices") or ():
            reason = choice.get("finish_reason")
            finish_reason = reason or finish_reason or reason
            delta = choice.get("delta") or {}
            for piece in delta.pop("tool_calls", None) or ():
                index, function = piece.pop("index", None), piece.get("function") or {}
                # Some servers give every call the same index, or none: a name starts a new one.
                current = by_index.get(index)
                if current is None or (function.get("name") and _is_new(piece, current[0])):
                    current = by_index[index] = (piece | {"function": dict(function)}, [])
                    calls.append(current)
                if isinstance(function.get("arguments"), str):
                    current[1].append(function["arguments"])
            for field, value in delta.items():
                if isinstance(value, list):
                    # Mistral's content is a list of parts while it thinks, and then plain text.
                    if before := "".join(texts.pop(field, ())):
                        parts[field].append({"type": "text", "text": before})
                    parts[field] += value
                elif isinstance(value, str) and field != "role":
                    texts[field].append(value)
                elif value:
                    message[field] = value
    # A server that names no ending must show in two ways that it got there.
    if not (finish_reason or (done and (finish_reason == "" or "usage" in completion))):
        raise cut_stream()
    message |= {field: "".join(pieces) for field, pieces in texts.items()}
    for field, listed in parts.items():
        if listed:
            rest = message.get(field)
            message[field] = listed + ([{"type": "text", "text": rest}] if rest else [])
    for call, arguments in calls:
        if arguments:
            call["function"]["arguments"] = "".join(arguments)
        message.setdefault("tool_calls", []).append(call)
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return completion | {"object": "chat.completion", "choices": [choice]}


def _is_new(piece: Json, call: Json) -> bool:
    """Other servers repeat a call's id and name in each of its pieces."""
    return not piece.get("id") or piece["id"] != call.get("id")
