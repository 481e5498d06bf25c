"""What chat completions, `/v1/responses` and `/v1/messages` have in common."""

import asyncio
import json

import httpx
import msgspec
import pytest

from core.api.chat import CallDelta, CallEnd, CallStart, Text
from core.chat.conversation import Conversation
from core.server.protocols.anthropic import request as messages_request
from core.server.protocols.anthropic.body import CountTokensBody
from core.server.protocols.blocks import Blocks
from core.server.protocols.responses import request as responses_request
from core.server.protocols.responses.store import ResponseStore
from tests.support.scripted import KEY, typed_events

TURNS = [
    {"role": "user", "content": "Name a river."},
    {"role": "assistant", "content": "The Rhine."},
    {"role": "user", "content": "Another."},
]
SYSTEM = {"role": "system", "content": "Be brief."}


def test_they_give_transformers_greedy_text(server, tokenizer, continuation):
    prompt = tokenizer.apply_chat_template([SYSTEM, *TURNS], add_generation_prompt=True, tokenize=False)
    tokens = continuation(tokenizer.encode(prompt, add_special_tokens=False), 24)
    greedy = {"temperature": 0, "ignore_eos": True}
    responses = greedy | {"instructions": SYSTEM["content"], "input": TURNS, "max_output_tokens": 24}
    messages = greedy | {"system": SYSTEM["content"], "messages": TURNS, "max_tokens": 24}

    def streamed(route, body, kind):
        events = typed_events(server.http.post(route, json=body | {"stream": True}))
        return [each["delta"] for each in events if each["type"] == kind]

    chat = server.post("/v1/chat/completions", messages=[SYSTEM, *TURNS], max_tokens=24, **greedy)
    assert {
        chat["choices"][0]["message"]["content"],
        server.post("/v1/responses", **responses)["output"][0]["content"][0]["text"],
        server.post("/v1/messages", **messages)["content"][0]["text"],
        "".join(streamed("/v1/responses", responses, "response.output_text.delta")),
        "".join(each["text"] for each in streamed("/v1/messages", messages, "content_block_delta")),
    } == {tokenizer.decode(tokens, skip_special_tokens=True)}


@pytest.mark.parametrize(
    "route",
    [
        *("POST /v1/responses", "GET /v1/responses/resp_1", "DELETE /v1/responses/resp_1"),
        *("POST /v1/messages", "POST /v1/messages?beta=true", "POST /v1/messages/count_tokens"),
    ],
)
def test_the_key_guards_the_route_in_either_header(scripted, route):
    wrong = [{}, {"x-api-key": ""}, {"x-api-key": KEY + "x"}, {"x-api-key": b"\xff"}, {"authorization": KEY}]
    right = [{"x-api-key": KEY}, {"authorization": f"Bearer {KEY}"}, {"x-api-key": KEY, "authorization": "Bearer x"}]
    with httpx.Client(base_url=scripted.http.base_url, trust_env=False) as stranger:
        assert {stranger.request(*route.split(), headers=each).status_code for each in wrong} == {401}
        assert {stranger.request(*route.split(), headers=each).status_code for each in right} <= {400, 404}


def test_images_become_attachments_and_those_of_results_follow_the_results():
    def image(data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    calls = [{"type": "tool_use", "id": each, "name": "look", "input": {}} for each in "bc"]
    results = [{"type": "tool_result", "tool_use_id": each, "content": [image(each)]} for each in "bc"]
    turns = zip(("user", "assistant", "user"), ([image("a")], calls, results), strict=True)
    fields = {"messages": [{"role": role, "content": content} for role, content in turns]}
    _, from_messages = messages_request.translate(fields, CountTokensBody)

    parts = {each: [{"type": "input_image", "image_url": each, "detail": "auto"}] for each in "abc"}
    items = [{"role": "user", "content": parts["a"]}]
    items += [{"type": "function_call", "call_id": each, "name": "look", "arguments": "{}"} for each in "bc"]
    items += [{"type": "function_call_output", "call_id": each, "output": parts[each]} for each in "bc"]
    from_responses = asyncio.run(
        responses_request.translate(json.dumps({"input": items}).encode(), ResponseStore(0))
    ).chat

    for chat in (from_messages, from_responses):
        conversation = msgspec.convert({"messages": chat["messages"]}, Conversation)
        assert [(each.role, [source for _, source in each.attachments]) for each in conversation.messages] == [
            *(("user", ["a"]), ("assistant", []), ("tool", []), ("tool", []), ("user", ["b", "c"]))
        ]


@pytest.mark.parametrize(
    ("streams", "closed"),
    [
        (False, [("text", "So. {broken", True)]),
        (True, [("text", "So.", True), ("call", '{"a": 1', False), ("text", " {broken", True)]),
    ],
)
def test_a_broken_call_is_a_block_only_if_it_was_streamed(streams, closed):
    events = [Text("So."), CallStart("f"), CallDelta('{"a": 1'), CallEnd(complete=False), Text(" {broken")]
    blocks = [each.block for each in Blocks(lambda _: streams).feed(events, "stop") if each.step == "close"]
    assert [(each.kind, each.text, each.is_complete) for each in blocks] == closed
    assert [each.index for each in blocks] == list(range(len(blocks)))
