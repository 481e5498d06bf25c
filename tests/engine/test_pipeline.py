"""Tests pipeline stages against transformers, with a thread for each rank."""

import random
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from core.engine.runner.runner import Runner
from core.engine.structured import constraints
from core.engine.worker.startup import build as building
from core.layers.stage import Activations
from core.testing.models import FAMILIES, assert_matches, greedy, random_prompt, ranks, write_checkpoint
from core.text.frontend import Frontend, Prompt, TextSettings
from tests.engine import test_faults as faults
from tests.engine.structured import test_constraints as grammars
from tests.support.hybrid import write_hybrid
from tests.support.stacks import as_on_a_gpu

pytestmark = pytest.mark.usefixtures("quick_probes")
slow = pytest.mark.slow
PROMPTS = [random_prompt(length) for length in (40, 3, 21)]


def check(plan, oracle, prompts=PROMPTS, tokens=4):
    outputs = ranks.generate(plan, prompts, greedy(tokens, prompt_logprobs_from=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, prompt, output)
    return outputs


def in_rounds(plan, rounds, params):
    """Complete each round's prompts before the next round's arrive. Returns the outputs, on which all ranks agree."""

    def work(loop, own):
        frontend, generations = Frontend(plan, TextSettings(skip_tokenizer_init=True)), []
        for prompts in rounds:
            for prompt in prompts:
                generations.append(frontend.start(Prompt(prompt), params))
                loop.add(generations[-1].request)
            while not loop.idle:
                if output := loop.step():
                    for number in output.tokens.keys() | output.details.keys():
                        generations[number].add(output.tokens.get(number, []), output.details.get(number))
        assert loop.flush_cache() and loop.free_tokens == loop.kv_tokens
        return [each.take() for each in generations]

    first, *others = ranks.on_every_rank(plan, work)
    assert all(each == first for each in others)
    return first


@pytest.mark.parametrize(
    ("family", "layout", "overlap"),
    [
        ("qwen3", {"pp_size": 2, "tp_size": 2}, True),
        ("deepseek-v3", {"pp_size": 2}, False),
        ("qwen3.5", {"pp_size": 3}, True),
        pytest.param("nemotron-3-super", {"pp_size": 3, "tp_size": 2}, False, marks=slow),
        pytest.param("gpt-oss", {"pp_size": 2}, True, marks=slow),
    ],
)
def test_stages_match_transformers_with_prefix_hits_and_preemption(family, layout, overlap, tiny, tmp_path):
    is_hybrid = family in ("qwen3.5", "nemotron-3-super")
    folder, oracle = (tmp_path, write_hybrid(tmp_path, family)) if is_hybrid else tiny(family)
    limits = {"max_total_tokens": 128, "context_length": 112, "page_size": 4, "chunked_prefill_size": 64}
    plan, stem = ranks.plan_for(folder, **limits, **layout), random_prompt(75)
    rounds = [[stem], [[*stem[:70], 5], random_prompt(9), random_prompt(14), random_prompt(3)]]
    outputs = in_rounds(replace(plan, overlap=overlap), rounds, greedy(20))
    assert outputs[1].cached_tokens >= 64 and any(each.preemptions for each in outputs)
    for prompt, output in zip([*rounds[0], *rounds[1]], outputs, strict=True):
        assert_matches(oracle, prompt, output)


QUICK = {"gemma4-small", "gemma3n"}  # These carry more than one residual stream.


@pytest.mark.parametrize("family", [pytest.param(each, marks=[slow] * (each not in QUICK)) for each in FAMILIES])
def test_every_family_with_every_cut_that_it_allows(family, tiny):
    folder, oracle = tiny(family)
    for stages in range(ranks.plan_for(folder).model.num_layers, 1, -1):
        try:
            plan = ranks.plan_for(folder, pp_size=stages, chunked_prefill_size=32)
        except AssertionError as refusal:
            assert "must be in one stage" in " ".join(str(refusal).split())
        else:
            check(plan, oracle)
            return
    pytest.skip("all the layers of this tiny model share a cache or an indexer")


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=slow), True])
def test_stages_of_dp_attention_groups_with_expert_parallelism(overlap, tiny):
    folder, oracle = tiny("qwen3-moe")
    plan = ranks.plan_for(folder, pp_size=2, tp_size=2, attn_dp_size=2, ep_size=2, chunked_prefill_size=32)
    check(replace(plan, overlap=overlap), oracle)


def test_seeded_sampling_with_penalties_gives_the_tokens_of_one_stage(tiny):
    params = greedy(12, temperature=1, seed=3, top_p=0.9, frequency_penalty=0.5, logprobs_follow_temperature=True)
    alone, staged = (ranks.generate(ranks.plan_for(tiny("qwen3")[0], pp_size=n), PROMPTS, params) for n in (1, 2))
    assert [each.token_ids for each in staged] == [each.token_ids for each in alone]


@pytest.mark.parametrize("tp_size", [pytest.param(1, marks=slow), 2])
def test_grammars_hold_though_ranks_disagree_on_which_masks_are_slow(tp_size, pair, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(constraints, "time", SimpleNamespace(perf_counter=lambda: 0.03 * rng.random()))
    given, made = grammars.requests(6), pair("ngram")
    plan = ranks.plan_for(made.folder, pp_size=2, tp_size=tp_size, **grammars.CRAMPED)
    first, *others = ranks.on_every_rank(replace(plan, overlap=tp_size > 1), lambda loop, _: grammars.run(loop, given))
    assert all(tokens == first[0] for tokens, _ in others)
    assert any(each.preemptions for own in first[1].values() for each in own)
    grammars.assert_greedy(made.target, given, *first)


def test_all_stages_agree_on_whose_logits_were_not_finite(pair, monkeypatch):
    plan, params = ranks.plan_for(pair("ngram").folder, pp_size=2, **faults.SMALL), faults.mixed(8)[0]
    healthy = ranks.generate(plan, faults.PROMPTS, params)
    faults.spoil(monkeypatch)
    faults.assert_only_the_poisoned_fail(ranks.generate(plan, faults.PROMPTS, params), healthy)


def test_the_first_stage_launches_a_step_for_every_stage_before_it_needs_a_result(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "qwen3", num_hidden_layers=3)
    plan, start = ranks.plan_for(tmp_path, pp_size=3, chunked_prefill_size=8), Runner.start
    launches = {}

    def noting(runner, step):
        launches.setdefault(runner, []).append((len(step.decode_rows), len(step.chunks)))
        return start(runner, step)

    def work(loop, own):
        frontend = Frontend(plan, TextSettings(skip_tokenizer_init=True))
        for prompt in [random_prompt(24), *([n] for n in range(5))]:
            loop.add(frontend.start(Prompt(prompt), greedy(12)).request)
        return [loop.step() is not None for _ in range(25)]

    monkeypatch.setattr(Runner, "start", noting)
    for committed in ranks.on_every_rank(plan, work):
        assert committed[:3] == [False, False, True] and all(committed[-12:])
    for steps in launches.values():
        assert steps[:4] == [(0, 1), (0, 1), (0, 1), (0, 5)], "one prompt's chunks follow each other"
        assert steps[-12:] == [(2, 0)] * 12, "six requests decode two at a time"


@pytest.mark.parametrize("family", ["qwen3-moe", *(pytest.param(n, marks=slow) for n in ("gemma3n", "qwen3.5"))])
def test_a_stage_loads_and_caches_just_what_the_plan_counts(family, tiny, monkeypatch):
    opened, loaded = building.open_weights, []

    @contextmanager
    def counting(weights):
        with opened(weights) as fill:
            sizes = []
            yield lambda names, into, index=(): (sizes.append(into.nbytes), fill(names, into, index))[1]
        loaded.append(sum(sizes))

    def cached(loop, own):
        groups = loop._runner.buffers.groups
        return {name: sum(each.rows.shape[1] for each in buffers) for name, buffers in groups.items()}

    monkeypatch.setattr(building, "open_weights", counting)
    plan = ranks.plan_for(tiny(family)[0], pp_size=2)
    for stage, rows in zip(plan.stages, ranks.on_every_rank(plan, cached), strict=True):
        assert rows["full"] == stage.kv.bytes_per_token * plan.kv.page_size
        # A slot also has a few bytes that no snapshot holds.
        assert rows.get("state", 0) == pytest.approx(stage.kv.state.bytes_per_slot if stage.kv.state else 0, rel=0.01)
    assert sorted(loaded) == sorted(stage.weights for stage in plan.stages)
    assert max(loaded) < ranks.plan_for(tiny(family)[0]).memory.weights


def test_a_layer_that_changes_what_it_carries_is_an_error_and_not_a_broadcast():
    with pytest.raises(ValueError, match="keep the shapes and dtypes"):
        Activations([torch.zeros(1, 8)], 4).write([torch.zeros(2, 1)])


def test_in_deterministic_mode_stages_give_the_bits_of_one_stage(tiny):
    plans = [ranks.plan_for(tiny("qwen3-moe")[0], pp_size=n, enable_deterministic_inference=True) for n in (1, 2)]
    alone, staged = (ranks.generate(plan, PROMPTS, greedy(4)) for plan in plans)
    assert [repr(each.logprobs) for each in staged] == [repr(each.logprobs) for each in alone]


@slow
def test_with_the_kernels_of_a_gpu(tiny):
    folder, oracle = tiny("qwen3")
    plan = ranks.plan_for(folder, pp_size=2, dtype="float32", chunked_prefill_size=24, page_size=8)
    check(as_on_a_gpu(plan), oracle, PROMPTS[1:], tokens=3)
