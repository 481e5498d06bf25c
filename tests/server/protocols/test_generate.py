from itertools import pairwise

import pytest

from core.testing.models import random_prompt
from core.testing.models.families import EOS

ROUTE = "/generate"


def greedy(count):
    return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}


def test_one_prompt_gets_one_object(server, tokenizer, continuation):
    reply = server.post(ROUTE, text="Hello", sampling_params=greedy(7), rid="mine")
    assert reply["output_ids"] == continuation(tokenizer.encode("Hello"), 7)
    assert reply["text"] == tokenizer.decode(reply["output_ids"], skip_special_tokens=True)
    meta = reply["meta_info"]
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", 6, 7)
    assert meta["finish_reason"] == {"type": "length", "length": 7}
    assert "e2e_latency" in meta


def test_put_works_too_and_the_default_length_is_128(server):
    reply = server.http.put(ROUTE, json={"text": "Hi", "sampling_params": {"ignore_eos": True}}).json()
    assert len(reply["output_ids"]) == 128


def test_a_batch_takes_parameters_and_a_name_for_each_prompt(server, continuation):
    first, second = random_prompt(3), random_prompt(40)
    sampling = [greedy(2) | {"n": 2}, greedy(5)]
    replies = server.post(ROUTE, input_ids=[first, second], sampling_params=sampling, rid=["a", "b"])
    assert [each["output_ids"] for each in replies] == [continuation(first, 2)] * 2 + [continuation(second, 5)]
    assert [each["meta_info"]["id"] for each in replies] == ["a", "a", "b"]


def test_a_batch_of_one_is_a_list_and_so_are_n_samples(server):
    assert len(server.post(ROUTE, text=["Hi"], sampling_params=greedy(1))[0]["output_ids"]) == 1
    sampling = {"n": 3, "sampling_seed": 5, "max_new_tokens": 12, "ignore_eos": True}
    first, again = ([r["output_ids"] for r in server.post(ROUTE, text="Hi", sampling_params=sampling)] for _ in "12")
    assert first == again
    assert len(set(map(tuple, first))) == 3


def test_a_stream_is_cumulative(server):
    request = {"text": ["Hi", "Ho"], "sampling_params": greedy(200), "return_logprob": True}
    events = server.stream(ROUTE, **request)
    for index, whole in enumerate(server.post(ROUTE, **request)):
        own = [event for event in events if event["index"] == index]
        assert len(own) > 1
        assert (own[-1]["text"], own[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
        for earlier, later in pairwise(own):
            count, meta = len(earlier["output_ids"]), earlier["meta_info"]
            assert later["text"].startswith(earlier["text"])
            assert later["output_ids"][:count] == earlier["output_ids"]
            assert meta["completion_tokens"] == len(meta["output_token_logprobs"]) == count
            assert meta["finish_reason"] is None


@pytest.mark.parametrize("start", [-1, 0, 35, 40, 1000])
def test_logprobs_are_transformers(server, logprobs_of, start):
    prompt = random_prompt(40)
    options = {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 2}
    reply = server.post(ROUTE, input_ids=prompt, sampling_params=greedy(4), **options)
    meta, tokens = reply["meta_info"], prompt + reply["output_ids"]
    first = start if 0 <= start < 40 else 40
    assert len(meta["input_token_logprobs"]) == 40 - first
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    tops = meta["input_top_logprobs"] + meta["output_top_logprobs"]
    expected = logprobs_of(tokens)
    for position, entry, top in zip(range(first, 44), entries, tops, strict=True):
        if position == 0:
            assert (entry, top) == ([None, tokens[0], None], None)
            continue
        row = expected[position - 1]
        wanted = [tokens[position], *row.topk(2).indices.tolist()]
        assert [entry, *top] == [[pytest.approx(row[token].item(), abs=1e-3), token, None] for token in wanted]


def test_logprobs_name_their_tokens_when_asked(server):
    options = {"return_logprob": True, "logprob_start_len": 1, "return_text_in_logprobs": True}
    meta = server.post(ROUTE, text="aé", sampling_params=greedy(0), **options)["meta_info"]
    assert [text for _, _, text in meta["input_token_logprobs"]] == ["a", "bytes:\\xc3", "bytes:\\xa9"]
    assert meta["output_token_logprobs"] == []


def test_a_stop_says_what_it_matched(server, tokenizer):
    def reason(token, **sampling):
        reply = server.post(ROUTE, text="Hi", sampling_params={"logit_bias": {token: 100}, **sampling})
        return reply["meta_info"]["finish_reason"]

    letter = tokenizer.convert_tokens_to_ids("a")
    assert reason(EOS) == {"type": "stop", "matched": EOS}
    assert reason(letter, stop_token_ids=[letter]) == {"type": "stop", "matched": letter}
    assert reason(letter, stop="aaa") == {"type": "stop", "matched": "aaa"}


def test_logprobs_follow_the_temperature_on_this_route_alone(server, logprobs_of):
    prompt, sampling = random_prompt(5), {"temperature": 0.5, "max_new_tokens": 1}
    reply, raw = (
        server.post(ROUTE, input_ids=prompt, sampling_params=sampling, return_logprob=True),
        logprobs_of(prompt)[-1],
    )
    ((value, token, _),) = reply["meta_info"]["output_token_logprobs"]
    assert value == pytest.approx((raw / 0.5).log_softmax(-1)[token].item(), abs=1e-3)
    fields = {"temperature": 0.5, "max_tokens": 1, "logprobs": 0, "return_token_ids": True}
    (choice,) = server.post("/v1/completions", prompt=prompt, **fields)["choices"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(raw[choice["token_ids"]].tolist(), abs=1e-3)


def test_min_new_tokens_holds_off_every_kind_of_stop_and_raises_the_default_length(server, tokenizer):
    def length(**sampling):
        sampling |= {"temperature": 0, "spaces_between_special_tokens": False}
        return len(server.post(ROUTE, text="Hi", sampling_params=sampling)["output_ids"])

    letter = tokenizer.encode("a")[-1]
    assert length(min_new_tokens=5, logit_bias={EOS: 100}) == 6
    assert length(min_new_tokens=5, logit_bias={letter: 100}, stop="a") == 6
    assert length(min_new_tokens=130) == 130
    assert length(min_new_tokens=5, regex="a") == 2
    too_few = {"text": "Hi", "sampling_params": {"min_new_tokens": 3, "max_new_tokens": 2}}
    assert server.http.post(ROUTE, json=too_few).json()["error"]["param"] == "min_new_tokens"
