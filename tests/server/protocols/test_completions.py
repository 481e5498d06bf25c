from types import SimpleNamespace

import openai
import pytest

from core.server.protocols.openai.completions import _by_text
from core.testing.models.families import EOS
from tests.support.server import CONTEXT, error_of

ROUTE = "/v1/completions"
GREEDY = {"temperature": 0, "ignore_eos": True}

# The client marks this route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def letters(tokenizer):
    """Makes the model write a seeded run of letters, one to a token."""
    bias = dict.fromkeys(tokenizer.encode("abcdefgh", add_special_tokens=False), 100)
    return {"prompt": "Hi", "logit_bias": bias, "seed": 1, "temperature": 3, "max_tokens": 24}


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def streamed_text(events, index=0):
    return "".join(choice["text"] for event in events for choice in event["choices"] if choice["index"] == index)


def test_the_openai_client_gets_transformers_text(client, tokenizer, continuation):
    request = {"model": "org/tiny", "prompt": "Hello", "temperature": 0, "extra_body": {"ignore_eos": True}}
    reply = client.completions.create(**request)
    expected = tokenizer.decode(continuation(tokenizer.encode("Hello"), 16), skip_special_tokens=True)
    assert (reply.object, reply.model) == ("text_completion", "org/tiny")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, 16, 22)
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == expected


def test_the_openai_client_understands_errors(client):
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        client.completions.create(model="other", prompt="Hi")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="org/tiny", prompt="Hi", top_p=2, stream=True)
    assert refusal.value.param == "top_p"


def test_a_batch_of_texts_or_token_ids_gives_n_choices_for_each_in_order(server, tokenizer, continuation):
    prompts = ["one", "three", "é"]
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    expected = [tokenizer.decode(continuation(each, 5), skip_special_tokens=True) for each in ids for _ in range(2)]
    for prompt in (prompts, ids):
        reply = server.post(ROUTE, prompt=prompt, n=2, max_tokens=5, **GREEDY)
        assert texts(reply) == expected
        assert [choice["index"] for choice in reply["choices"]] == list(range(6))
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (13, 30)
    assert texts(server.post(ROUTE, prompt=ids[0], max_tokens=5, **GREEDY)) == expected[:1]
    events = server.stream(ROUTE, prompt=prompts, n=2, max_tokens=5, **GREEDY)
    assert [streamed_text(events, index) for index in range(6)] == expected


def test_a_seed_repeats_its_choices_and_they_differ_from_each_other(server, letters):
    first = texts(server.post(ROUTE, **letters, n=3))
    assert len(set(first)) == 3
    assert set("".join(first)) <= set("abcdefgh")
    assert texts(server.post(ROUTE, **letters, n=3)) == first
    assert texts(server.post(ROUTE, **letters | {"seed": 99}))[0] not in first
    assert len(set(texts(server.post(ROUTE, **letters | {"seed": None}, n=3)))) == 3


@pytest.mark.parametrize("keep", [{}, {"no_stop_trim": True}, {"include_stop_str_in_output": True}])
def test_a_stop_string_ends_the_text(server, letters, keep):
    (whole,) = texts(server.post(ROUTE, **letters))
    stop = whole[10:13]
    start = whole.index(stop)
    request, expected = letters | keep | {"stop": ["zz", stop]}, whole[: start + 3 if keep else start]
    reply = server.post(ROUTE, **request)
    assert (texts(reply), reply["choices"][0]["finish_reason"]) == ([expected], "stop")
    assert reply["usage"]["completion_tokens"] == start + 3
    assert streamed_text(server.stream(ROUTE, **request)) == expected


def test_a_stop_token_ends_the_text_even_under_ignore_eos(server, letters, tokenizer):
    (whole,) = texts(server.post(ROUTE, **letters))
    stop = tokenizer.encode(whole[6], add_special_tokens=False)
    (choice,) = server.post(ROUTE, **letters, stop_token_ids=stop, ignore_eos=True)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (whole.partition(whole[6])[0], "stop")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("", "stop", 1)),
        ({"ignore_eos": True}, ("", "length", 3)),
        ({"ignore_eos": True, "skip_special_tokens": False}, ("<|endoftext|>" * 3, "length", 3)),
    ],
)
def test_eos_ends_the_text_unless_ignored(server, fields, expected):
    reply = server.post(ROUTE, prompt="Hi", max_tokens=3, logit_bias={EOS: 100}, **fields)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == expected


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_echo_scores_the_prompt_as_transformers_does(server, letters, tokenizer, logprobs_of, max_tokens):
    prompt = "A prompt that is longer than one chunk of prefill."
    request = letters | {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = server.post(ROUTE, **request)
    (choice,) = reply["choices"]
    text, logprobs = choice["text"], choice["logprobs"]
    assert text.startswith(prompt) and len(text) == len(prompt) + max_tokens
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", max_tokens)
    assert logprobs["tokens"] == ["<|endoftext|>", *text]
    assert logprobs["text_offset"] == [0, *range(len(text))]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None

    tokens = tokenizer.encode(text)
    expected = logprobs_of(tokens)[:-1]
    chosen = [row[token].item() for row, token in zip(expected, tokens[1:], strict=True)]
    assert logprobs["token_logprobs"][1:] == pytest.approx(chosen, abs=1e-3)
    best = [value for top in logprobs["top_logprobs"][1:] for value in top.values()]
    assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)

    events = server.stream(ROUTE, **request)
    assert streamed_text(events) == text
    offsets = [offset for event in events for offset in event["choices"][0]["logprobs"]["text_offset"]]
    assert offsets == logprobs["text_offset"]


def test_echo_decodes_a_prompt_of_token_ids(server, tokenizer):
    assert texts(server.post(ROUTE, prompt=tokenizer.encode("né"), echo=True, max_tokens=0)) == ["né"]


@pytest.mark.parametrize(
    ("as_ids", "skip", "expected"),
    [(True, True, [0, 1, 1, 2, 2]), (False, True, [0, 1, 14, 15, 15]), (True, False, [0, 1, 14, 15, 28])],
)
def test_a_token_that_is_left_out_of_the_text_moves_no_offset(server, tokenizer, as_ids, skip, expected):
    text = "a<|endoftext|>b"
    prompt = tokenizer.encode(text, add_special_tokens=False) if as_ids else text
    options = {"add_special_tokens": False, "skip_special_tokens": skip, "logit_bias": {EOS: 100}, **GREEDY}
    (choice,) = server.post(ROUTE, prompt=prompt, echo=True, logprobs=0, max_tokens=2, **options)["choices"]
    assert choice["logprobs"]["text_offset"] == expected


def test_a_stream_ends_with_usage_only_when_asked(server):
    request = {"prompt": "Hi", "max_tokens": 6, **GREEDY}
    events = server.stream(ROUTE, **request)
    assert [event["choices"][0]["finish_reason"] for event in events] == [None] * (len(events) - 1) + ["length"]
    assert len({event["id"] for event in events}) == 1
    last = server.stream(ROUTE, **request, stream_options={"include_usage": True})[-1]
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 9)


def test_the_default_length_shrinks_to_fit_the_context_and_a_given_one_does_not(server):
    request = {"prompt": [5] * (CONTEXT - 2), **GREEDY}
    assert str(CONTEXT) in error_of(server.http.post(ROUTE, json=request | {"max_tokens": 3}))["message"]
    assert server.post(ROUTE, **request)["usage"]["total_tokens"] == CONTEXT


def test_top_logprobs_keep_tokens_that_are_spelt_alike_apart():
    tokenizer = SimpleNamespace(token_text=lambda token: "B")
    assert _by_text([(7, -1.0), (66, -4.0)], tokenizer) == {"B": -1.0, "token_id:66": -4.0}
