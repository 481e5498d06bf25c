"""Tests with one token's embedding set to NaN: a request that reads it fails, and no other request is affected."""

import pytest
import torch
from msgspec.structs import replace

from core import Engine, SamplingParams, embedded
from core.api import PagedKVCache
from core.backends.storage.latent import LatentCache
from core.backends.triton.attention import core_attention_backends
from core.engine.worker.startup.build import build
from core.layers.vocabulary import Embedding
from core.testing import AttentionCase
from core.testing.drafts import CHAIN, TREE, prompt
from core.testing.kernels import HALF, make_kernel, mla_need
from core.testing.models import ranks, write_checkpoint

POISON = 3
"""The token whose embedding is NaN. The tiny EAGLE3 draft never proposes it."""
STEM = [token for token in prompt(40) if token != POISON][:14]
# The second shares pages with the first, in the very step in which NaN spreads to them.
PROMPTS = [[*STEM[:9], POISON], STEM[:10], STEM, [POISON], STEM[3:], STEM[5:], STEM[7:], STEM[:12]]
SMALL = {"page_size": 4, "chunked_prefill_size": 16, "max_total_tokens": 128, "context_length": 64}


def spoil(monkeypatch):
    make = Embedding.__init__

    def spoilt(self, weight, starts, group):
        if not group.rank:
            weight = weight.index_fill(0, torch.tensor(POISON, device=weight.device), torch.nan)
        make(self, weight, starts, group)

    monkeypatch.setattr(Embedding, "__init__", spoilt)


def pages_of(cache):
    if isinstance(cache, LatentCache):
        return cache.latents
    return cache.values if isinstance(cache, PagedKVCache) else cache.pools.rows.view(torch.float32)


def mixed(count=12, **changes):
    """Make sampling parameters whose biases keep some requests from the poison token, and lead others to it."""
    biases = [-100, -100, -100, 0, 2, 2, 2, -100]
    settings = {"max_tokens": count, "ignore_eos": True, "logprobs": 1} | changes
    return [SamplingParams(seed=n, logit_bias={POISON: bias}, **settings) for n, bias in enumerate(biases)]


def assert_only_the_poisoned_fail(outputs, healthy):
    for given, output, expected in zip(PROMPTS, outputs, healthy, strict=True):
        read = (given + expected.token_ids)[:-1]
        if POISON in read:
            assert (output.finish_reason, "not finite" in output.failure) == ("abort", True)
            assert output.token_ids == expected.token_ids[: max(read.index(POISON) + 1 - len(given), 0)]
        else:
            assert (output.token_ids, output.failure) == (expected.token_ids, None)
            assert [e.token for e in output.prompt_logprobs] == [e.token for e in expected.prompt_logprobs]
        assert all(each.value is None or each.value <= 0 for each in output.prompt_logprobs + output.logprobs)
    assert {(bool(each.failure), bool(each.token_ids)) for each in outputs} >= {(True, False), (False, True)}


@pytest.mark.parametrize(
    ("name", "flags", "settings", "overlap"),
    [
        ("ngram", {"speculative_algorithm": None}, {"frequency_penalty": 0.3, "prompt_logprobs_from": 9}, False),
        ("ngram", {"speculative_algorithm": None}, {"prompt_logprobs_from": 9, "top_p": 0.9}, True),
        ("ngram", CHAIN, {"regex": '["-+]{10}'}, True),
        ("eagle3", TREE, {}, True),
    ],
    ids=["plain", "overlap", "grammar", "tree"],
)
@pytest.mark.usefixtures("quick_probes")
def test_a_request_that_reads_nan_ends_alone_after_its_last_sound_token(
    name, flags, settings, overlap, pair, monkeypatch
):
    if "regex" in settings:
        pytest.importorskip("llguidance")
    monkeypatch.setattr(embedded, "build", lambda plan: build(replace(plan, overlap=overlap)))
    flags = SMALL | flags | {"skip_tokenizer_init": "regex" not in settings}
    healthy = pair(name).engine(**flags).generate(PROMPTS, mixed(**settings))
    spoil(monkeypatch)
    engine = pair(name).engine(**flags)
    for _ in range(2):
        assert_only_the_poisoned_fail(outputs := engine.generate(PROMPTS, mixed(**settings)), healthy)
        assert any(each.failure and each.token_ids for each in outputs)
    assert engine.flush_cache() and engine._loop.free_tokens == SMALL["max_total_tokens"]
    assert not engine._loop._constraints or not engine._loop._constraints._masks


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "deepseek-v3", "deepseek-v3.2"])
def test_reused_pages_hold_no_nan(family, tmp_path, monkeypatch):
    """Inspect the pages directly, since the built-in kernels never read past a sequence's end."""
    write_checkpoint(tmp_path, family)
    spoil(monkeypatch)
    engine = Engine(tmp_path, device="cpu", dtype="float32", skip_tokenizer_init=True, **SMALL)
    runner, params = engine._loop._runner, mixed(3)[0]

    def groups_with_nan(request_index=slice(None)):
        tables = runner.sequences.page_tables[:, request_index, :3].flatten(1)
        return [
            any(pages_of(cache)[pages].isnan().any() for cache in caches)
            for pages, caches in zip(tables, runner._caches, strict=True)
        ]

    assert engine.generate([[POISON, *STEM[:11]]], params)[0].failure
    assert all(groups_with_nan())
    assert engine.flush_cache()
    (output,) = engine.generate([STEM[:7]], params)
    assert (len(output.token_ids), output.failure) == (3, None)
    assert not any(groups_with_nan(request_index=1))


def test_ranks_agree_on_who_has_failed(pair, monkeypatch):
    plan, params = replace(ranks.plan_for(pair("ngram").folder, tp_size=2, **SMALL), overlap=True), mixed(8)[0]
    healthy = ranks.generate(plan, PROMPTS, params)
    spoil(monkeypatch)
    assert_only_the_poisoned_fail(ranks.generate(plan, PROMPTS, params), healthy)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes", "flags"),
    [
        ("qwen3", {"head_dim": 128}, {}),
        ("qwen3", {"head_dim": 128}, {"speculative_algorithm": "NGRAM"}),
        ("deepseek-v3", {}, {"attention_backend": "triton"}),
    ],
    ids=["gqa", "speculation", "mla"],
)
def test_nan_inside_a_cuda_graph_ends_only_its_own_request(family, changes, flags, tmp_path, monkeypatch):
    """The last request samples the poison token first, and so reads it in a CUDA graph, beside the others."""
    write_checkpoint(tmp_path, family, **changes)
    spoil(monkeypatch)
    engine = Engine(tmp_path, max_total_tokens=4096, max_running_requests=16, skip_tokenizer_init=True, **flags)
    assert engine.plan.graph_batch_sizes
    biases = [-100] * len(PROMPTS) + [100]
    params = [SamplingParams(max_tokens=20, ignore_eos=True, logit_bias={POISON: bias}) for bias in biases]
    for _ in range(2):
        outputs = engine.generate([*PROMPTS, STEM], params)
        assert [len(each.token_ids) for each in outputs] == [0, 20, 20, 0, 20, 20, 20, 20, 1]
        assert all(bool(each.failure) == (len(each.token_ids) < 20) for each in outputs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_tritons_mla_keeps_one_sequences_nan_from_the_others():
    need = mla_need("decode", HALF, heads=4, head_dim=48, latent_dim=128, rope_dim=16, value_dim=32)
    kernel = make_kernel(*core_attention_backends(), need)
    case = AttentionCase(need, kernel.context, LatentCache, [(1, 5), (1, 70), (1, 9)])
    case.cache.latents[case.host.page_table[case.host.rows[1], 0], 0] = torch.nan
    kernel.plan(case.host)
    case.run(kernel, out := torch.zeros_like(case.expected, dtype=case.queries.dtype))
    assert out.isnan().flatten(1).float().mean(dim=1).tolist() == [0, 1, 0]
