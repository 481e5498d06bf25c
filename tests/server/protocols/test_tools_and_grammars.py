"""Tool calls, reasoning and structured output over HTTP.

A grammar that allows only one text makes the random model say what a test needs.
"""

import json
import re

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.chat import WEATHER, qwen
from tests.support.server import error_of

ASK = {"model": "org/tiny", "messages": [{"role": "user", "content": "Rain?"}]}
CALLS = [("get_weather", {"city": "Köln"}), ("get_weather", {"city": "Rome", "unit": "C"})]
PAIR = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}


@pytest.fixture
def saying(tokenizer):
    """A bias for the first letter keeps the model from reasoning, or making calls of its own."""
    return lambda text: {
        "logit_bias": {tokenizer.convert_tokens_to_ids(text[0]): 100},
        "extra_body": {"ebnf": f"root ::= {json.dumps(text, ensure_ascii=False)}"},
    }


def whole_and_streamed(client, **options):
    """Return the non-streaming reply and the streamed one, as assembled by the OpenAI client's own code."""
    (whole,) = client.chat.completions.create(**ASK, **options).choices
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ASK, **options, stream=True):
        state.handle_chunk(chunk)
    return whole, state.current_completion_snapshot.choices[0]


def test_content_and_parallel_calls_reach_the_client(client, saying):
    for choice in whole_and_streamed(client, tools=[WEATHER], **saying("So.\n" + qwen(CALLS))):
        message = choice.message
        assert (choice.finish_reason, message.content) == ("tool_calls", "So.")
        assert [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls] == CALLS
        assert len({each.id for each in message.tool_calls}) == 2


def test_reasoning_is_apart_from_the_content_unless_a_request_says_otherwise(client):
    thinking = {"extra_body": {"chat_template_kwargs": {"lead": "<think>"}, "ignore_eos": True}, "max_tokens": 8}
    whole, streamed = whole_and_streamed(client, **thinking)
    assert whole.message.reasoning_content == streamed.message.reasoning_content != ""
    assert not whole.message.content and not streamed.message.content
    thinking["extra_body"]["separate_reasoning"] = False
    (together,) = client.chat.completions.create(**ASK, **thinking).choices
    assert together.message.content == whole.message.reasoning_content


def test_a_call_is_content_if_it_is_cut_off_or_if_no_call_was_allowed(client, saying):
    text = "So.\n" + qwen(CALLS[:1])
    for options, kept, reason in (({"max_tokens": 30}, text[:30], "length"), ({"tool_choice": "none"}, text, "stop")):
        for choice in whole_and_streamed(client, tools=[WEATHER], **options, **saying(text)):
            assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (kept, None, reason)


def test_a_call_that_is_cut_off_in_its_arguments_is_content_and_its_stream_is_not_json(client, saying):
    text = "So.\n" + qwen([("get_weather", {"city": "Rome"})])
    length = text.index('me"}')
    whole, streamed = whole_and_streamed(client, tools=[WEATHER], max_tokens=length, **saying(text))
    assert {(each.message.content, each.finish_reason) for each in (whole, streamed)} == {(text[:length], "length")}
    assert whole.message.tool_calls is None
    assert [each.function.arguments for each in streamed.message.tool_calls] == ['{"city": "Ro']


def test_a_required_call_is_enforced_on_a_model_that_knows_nothing(client):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "seed": 0, "n": 2}
    closed = {"chat_template_kwargs": {"lead": "</think>"}, "top_k": -1}
    for choice in client.chat.completions.create(**ASK, tools=[WEATHER], **options, extra_body=closed).choices:
        (call,) = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"json_schema": PAIR}, r"\[\s*(true|false)\s*,\s*(true|false)\s*\]"),
        ({"json_schema": json.dumps(PAIR)}, r"\[\s*(true|false)\s*,\s*(true|false)\s*\]"),
        ({"regex": "[a-f]{3}é"}, "[a-f]{3}é"),
        ({"ebnf": 'root ::= "yes" | "no"'}, "yes|no"),
    ],
)
def test_every_route_takes_a_constraint(server, constraint, pattern):
    options = constraint | {"ignore_eos": True}
    closed = {"chat_template_kwargs": {"lead": "</think>"}}
    texts = [
        server.post("/generate", text="Hi", sampling_params=options | {"max_new_tokens": 200})["text"],
        server.post("/v1/completions", prompt="Hi", max_tokens=200, **options)["choices"][0]["text"],
        server.post("/v1/chat/completions", **ASK, **closed, **options)["choices"][0]["message"]["content"],
    ]
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_json_object_gives_an_object(server, tokenizer):
    hurry = dict.fromkeys(tokenizer.encode('"}', add_special_tokens=False), 4)
    options = {"response_format": {"type": "json_object"}, "logit_bias": hurry, "seed": 0, "max_tokens": 500}
    assert isinstance(json.loads(server.post("/v1/completions", prompt="Hi", **options)["choices"][0]["text"]), dict)


def test_two_constraints_are_refused(server):
    body = ASK | {"response_format": {"type": "json_object"}}
    for other in ({"regex": "a"}, {"json_schema": PAIR}):
        assert "cannot be combined" in error_of(server.http.post("/v1/chat/completions", json=body | other))["message"]


def test_a_grammar_that_fails_on_the_way_fails_its_request(server):
    rules = [f'r{n}: "c" /d{{{n}}}/' for n in range(1, 3001)]
    lark = "\n".join([f"start: /[ab]{{3}}/ ({'|'.join(each.partition(':')[0] for each in rules)})", *rules])
    body = {"text": "Hi", "sampling_params": {"ebnf": lark}}
    assert "too complex" in error_of(server.http.post("/generate", json=body))["message"]
    assert "too complex" in server.stream("/generate", **body)[-1]["error"]["message"]
