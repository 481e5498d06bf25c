"""Tests attention on queries, keys and values that the model has transformed itself."""

from functools import partialmethod

import pytest
import torch

from core import Engine
from core.api import KVLayout
from core.api.models import Heads
from core.backends.storage.paged import PagedCache
from core.errors import ProbeError
from core.layers.builder import Builder
from core.testing.models import assert_matches, greedy, plan_for, random_prompt

FLAGS = {"dtype": "float32", "max_total_tokens": 256, "chunked_prefill_size": 32, "max_running_requests": 2}
FLAGS |= {"swa_full_tokens_ratio": 1, "skip_tokenizer_init": True}


def rotating_in_the_model(builder, name, transform):
    """Stands in for `Builder.attention`, and passes tensors whose memory is ordered by head, as in transformers."""
    attend, site = builder.plain_attention(name), builder._attentions[name]

    def attention(qkv, batch):
        heads = qkv.unflatten(1, (-1, site.head_dim))
        parts = transform.apply(heads, batch.positions, 0 if site.kv_source else site.kv_heads)
        q, k, v = (each.transpose(0, 1).contiguous().transpose(0, 1) for each in parts)
        return attend(q, None, None, batch) if site.kv_source else attend(q, k, v.flatten(1), batch)

    return attention


@pytest.fixture
def described_without_rope(monkeypatch):
    monkeypatch.setattr(Heads, "site", partialmethod(Heads.site, rotary_dim=0))


def test_plain_attention_matches_transformers_with_windows_and_shared_kv(tiny, monkeypatch, described_without_rope):
    monkeypatch.setattr(Builder, "attention", rotating_in_the_model)
    folder, model = tiny("gemma3n")
    engine, prompts = Engine(folder, **FLAGS), [random_prompt(41), random_prompt(1)]
    assert any(site.kv_source for site in engine.plan.model.attentions)
    for prompt, output in zip(prompts, engine.generate(prompts, greedy(4, prompt_logprobs_from=0)), strict=True):
        assert_matches(model, prompt, output)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_sharded_heads_are_those_that_the_planner_gives_each_rank(tiny, ranks):
    plan = plan_for(tiny("llama")[0], tp_size=ranks)
    site = plan.model.attentions[0]
    assert Heads(4, 2, site.head_dim).sharded(ranks) == Heads(site.heads, site.kv_heads, site.head_dim)


def test_a_site_must_be_built_as_it_was_described(tiny, described_without_rope):
    with pytest.raises(ValueError, match="described with rope 'none', so it must be built with plain_attention"):
        Engine(tiny("llama")[0], **FLAGS)


def test_a_rope_table_must_have_the_described_width(tiny, monkeypatch):
    monkeypatch.setattr(Heads, "site", partialmethod(Heads.site, rotary_dim=8))
    with pytest.raises(ValueError, match="described with RoPE on 8 values, but its table has 16"):
        Engine(tiny("llama")[0], **FLAGS)


def test_the_probe_finds_a_store_that_is_wrong(tiny, monkeypatch, described_without_rope):
    store = PagedCache.store
    monkeypatch.setattr(PagedCache, "store", lambda cache, keys, values, slots: store(cache, values, keys, slots))
    with pytest.raises(ProbeError, match=r"failed its probe for target model\.layers\.0\.self_attn prefill"):
        Engine(tiny("llama")[0], **FLAGS)


def test_the_probe_finds_a_partial_rotation_that_is_wrong(tiny, monkeypatch):
    write = PagedCache.write
    monkeypatch.setattr(Heads, "site", partialmethod(Heads.site, rotary_dim=8))
    monkeypatch.setattr(
        PagedCache, "write", lambda cache, qkv, at, *rest: write(cache, qkv, torch.zeros_like(at), *rest)
    )
    with pytest.raises(ProbeError, match="in the write of the KV layout paged with partial RoPE"):
        Engine(tiny("llama")[0], **FLAGS)


def test_core_rotates_for_a_layout_that_can_only_store(tiny, monkeypatch):
    monkeypatch.setattr(KVLayout, "objections", lambda layout, need: ["lacks it"] * (need.rope == "partial"))
    monkeypatch.setattr(PagedCache, "write", None)
    (folder, model), prompt = tiny("glm-4.5"), random_prompt(41)
    assert_matches(model, prompt, *Engine(folder, **FLAGS).generate([prompt], greedy(3, prompt_logprobs_from=0)))
