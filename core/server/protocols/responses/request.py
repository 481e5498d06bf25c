"""Translates a Responses request, with the stored items that it names, to the fields of a chat request."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from core.errors import RequestError
from core.server.client.limits import check_body_size, check_json_shape, check_message_count
from core.server.client.service import off_loop
from core.server.protocols.parsing import decode_object, parse
from core.server.protocols.responses.body import (
    UNIMPLEMENTED,
    CustomCallItem,
    FunctionCallItem,
    FunctionOutputItem,
    InputImage,
    Item,
    ItemReference,
    MessageItem,
    ObjectFormat,
    Parts,
    ReasoningItem,
    Refusal,
    ResponsesBody,
    SchemaFormat,
)
from core.server.protocols.responses.store import ResponseStore
from core.server.protocols.responses.tools import function_name, tool_fields
from core.server.protocols.translation import (
    Json,
    Transcript,
    extensions,
    image_part,
    refuse_hosted_tools,
    schema_format,
    text_part,
    unpack_reasoning,
)

_decode_items = msgspec.json.Decoder(list[Item]).decode
_decode_item = msgspec.json.Decoder(Item).decode


@dataclass(frozen=True, slots=True)
class Translated:
    body: ResponsesBody
    chat: Json
    """The fields of the chat request that means the same."""
    input: bytes
    """The whole conversation so far, as a JSON list of items, for the store."""


async def translate(content: bytes, store: ResponseStore) -> Translated:
    """Parse a request's body, and put the stored items that it names before and among its own."""
    body, extra = await off_loop(len(content), lambda: _parse(content))
    own = [MessageItem("user", body.input)] if isinstance(body.input, str) else body.input
    previous = store.get(body.previous_response_id, "previous_response_id") if body.previous_response_id else None
    named = [store.item(each.id) for each in own if isinstance(each, ItemReference)]
    # What a request names counts as if it had been sent, or a few bytes could ask for any amount of work.
    check_body_size(size := len(content) + sum(map(len, named)) + (len(previous.input) if previous else 0))

    def expand() -> Translated:
        items: list[Item] = [*_decode_items(previous.input), *map(_decode_item, previous.output)] if previous else []
        referred = map(_decode_item, named)
        items += [next(referred) if isinstance(each, ItemReference) else each for each in own]
        if not items:
            raise RequestError("input is empty", "input")
        check_message_count(items, "input")
        check_json_shape(encoded := msgspec.json.encode(items))
        return Translated(body, _chat_fields(body, items, extra), encoded)

    return await off_loop(size, expand)


def _parse(content: bytes) -> tuple[ResponsesBody, Json]:
    fields = decode_object(content)
    check_message_count(items := fields.get("input"), "input")
    refuse_hosted_tools(fields.get("tools"), served=["function", "custom", "namespace"])
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict) and item.get("type") is None:
            item["type"] = "item_reference" if item.keys() - {"type"} == {"id"} else "message"
    body = parse(fields, ResponsesBody, UNIMPLEMENTED)
    if "message.output_text.logprobs" in body.include:
        message = "include: message.output_text.logprobs is not supported; /v1/chat/completions has logprobs"
        raise RequestError(message, "include")
    return body, extensions(fields, body, UNIMPLEMENTED)


def _chat_fields(body: ResponsesBody, items: Iterable[Item], extra: Json) -> Json:
    same = ("model", "parallel_tool_calls", "temperature", "top_p", "stream")
    fields = extra | {name: getattr(body, name) for name in same} | tool_fields(body)
    fields |= {"messages": _messages(body.instructions, items), "max_tokens": body.max_output_tokens}
    if body.reasoning.effort:
        fields["reasoning_effort"] = body.reasoning.effort
    if isinstance(body.text.format, SchemaFormat):
        fields["response_format"] = schema_format(body.text.format.schema, body.text.format.strict)
    elif isinstance(body.text.format, ObjectFormat):
        fields["response_format"] = {"type": "json_object"}
    return fields


def _messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    transcript = Transcript()
    if instructions:
        transcript.say("system", _parts(instructions))
    for item in items:
        match item:
            case MessageItem():
                transcript.say(item.role, _parts(item.content))
            case ReasoningItem():
                content, summary = (
                    "\n".join(part.text for part in each or ()) for each in (item.content, item.summary)
                )
                transcript.reason(content or unpack_reasoning(item.encrypted_content) or summary)
            case FunctionCallItem():
                transcript.call(item.call_id, function_name(item.name, item.namespace), item.arguments)
            case CustomCallItem():
                transcript.call(item.call_id, function_name(item.name, item.namespace), {"input": item.input})
            case FunctionOutputItem():
                transcript.result(item.call_id, _parts(item.output))
    return transcript.messages()


def _parts(content: Parts) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        image_part(part.image_url or "")
        if isinstance(part, InputImage)
        else text_part(part.refusal if isinstance(part, Refusal) else part.text)
        for part in content
    ]
