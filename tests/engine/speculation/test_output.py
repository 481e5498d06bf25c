"""Tests that the output is the target model's own, whatever the draft tokens are."""

import random

import pytest
from msgspec.structs import replace

from core import SamplingParams, embedded
from core.messages import Request
from core.testing.drafts import CHAIN, PAIRS, TREE, ngram, prompt
from core.testing.models import assert_matches, greedy

SHAPES = {"chain": CHAIN, "tree": TREE}
CRAMPED = {"chunked_prefill_size": 16, "page_size": 4, "max_total_tokens": 112, "context_length": 96}
every_shape = pytest.mark.parametrize("shape", SHAPES)


@every_shape
@pytest.mark.parametrize("name", PAIRS)
def test_greedy_output_is_transformers_when_chunked_cached_and_preempted(name, shape, pair):
    engine = pair(name).engine(**SHAPES[shape], **CRAMPED)
    prompts = [prompt(37), prompt(1), prompt(37)[:22] + prompt(3), prompt(9)]
    outputs = engine.generate(prompts, [greedy(30), greedy(41), greedy(30), greedy(30, prompt_logprobs_from=0)])
    for each, output in zip(prompts, outputs, strict=True):
        assert_matches(pair(name).target, each, output)
    assert [len(output.token_ids) for output in outputs] == [30, 41, 30, 30]
    for happened in ("preemptions", "cached_tokens", "accepted_draft_tokens"):
        assert any(getattr(output, happened) for output in outputs), happened


@every_shape
@pytest.mark.parametrize("name", ["ngram", "mtp", "eagle"])
def test_a_seed_gives_the_same_text_with_and_without_speculation_under_penalties_filters_and_stops(name, shape, pair):
    settings = [
        {},
        {"top_k": 3, "frequency_penalty": 0.3},
        {"top_p": 0.7, "presence_penalty": 1.0, "repetition_penalty": 1.5},
        {"temperature": 0, "frequency_penalty": 0.2, "logit_bias": {3: 2.0}},
        *({"stop_token_ids": [token], "temperature": 0.7} for token in range(1, 9)),
        *({"max_tokens": count, "temperature": 0} for count in range(1, 7)),
        {"max_tokens": None},
    ]
    params = [
        SamplingParams(**{"max_tokens": 40, "ignore_eos": True, "seed": seed} | each)
        for seed, each in enumerate(settings)
    ]
    prompts = [prompt(5 + seed) for seed in range(len(params))]
    speculated = pair(name).engine(**SHAPES[shape], context_length=64).generate(prompts, params)
    plain = pair(name).engine(speculative_algorithm=None, context_length=64).generate(prompts, params)
    assert [(o.token_ids, o.finish_reason) for o in speculated] == [(o.token_ids, o.finish_reason) for o in plain]
    assert all(
        output.completion_tokens == 1 + output.decode_steps + output.accepted_draft_tokens for output in speculated
    )
    assert sum(output.accepted_draft_tokens for output in speculated) > 10


def test_a_chain_is_verified_through_a_sliding_window(tmp_path):
    windowed = ngram(tmp_path, "mistral")
    (output,) = windowed.engine(**CHAIN).generate([prompt(20)], greedy(30))
    assert_matches(windowed.target, prompt(20), output)
    assert output.accepted_draft_tokens


@every_shape
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.usefixtures("quick_probes")
def test_after_arrivals_aborts_and_preemptions_every_page_is_free_or_cached(shape, overlap, pair, monkeypatch):
    build = embedded.build
    monkeypatch.setattr(embedded, "build", lambda plan: build(replace(plan, overlap=overlap)))
    loop, rng = pair("eagle").engine(**SHAPES[shape], **CRAMPED, max_running_requests=5)._loop, random.Random(0)
    requests, received, unfinished, preemptions, aborts = [], {}, set(), 0, 0
    while len(requests) < 40 or not loop.scheduler.idle:
        if len(requests) < 40 and rng.random() < 0.3:
            tokens = prompt(40, rng.randrange(3))[: rng.randint(1, 40)]
            requests.append(Request(len(requests), tokens, greedy(logprobs=None), rng.randint(1, 50), []))
            unfinished.add(requests[-1].id)
            loop.scheduler.add(requests[-1])
        if unfinished and rng.random() < 0.04:
            unfinished.remove(victim := rng.choice(sorted(unfinished)[:5]))
            loop.scheduler.abort(victim)
            aborts += 1
        if output := loop.step():
            for number, tokens in output.tokens.items():
                received.setdefault(number, []).extend(tokens)
            preemptions += sum(details.preemptions for details in output.details.values())
            unfinished -= {number for number, details in output.details.items() if details.finish_reason}
    assert preemptions and aborts and not unfinished
    # Both models' caches use these page numbers.
    pool, pages = loop.scheduler.pool, loop.kv_tokens // CRAMPED["page_size"]
    assert sorted(pool.allocate(pool.available)) == list(range(1, pages + 1))
    alone = pair("eagle").engine(speculative_algorithm=None).generate([each.prompt for each in requests], greedy(50))
    assert all(tokens == alone[number].token_ids[: len(tokens)] for number, tokens in received.items())
