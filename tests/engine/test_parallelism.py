"""Tests that every parallel layout of every family, weight format and draft gives transformers' output."""

import pytest
from msgspec.structs import replace
from safetensors import safe_open

from core.checkpoint.updates.store import WeightStore
from core.engine.worker.startup import build as building
from core.testing import drafts
from core.testing.models import (
    FAMILIES,
    QUANTIZED,
    assert_matches,
    greedy,
    random_prompt,
    ranks,
    write_checkpoint,
    write_quantized,
)
from tests.support.quantized import write_bfloat16

PROMPTS = [random_prompt(length) for length in (40, 3, 21)]
LAYOUTS = {
    "tp2": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "ep": {"tp_size": 4, "ep_size": 2},
    "dp-attention": {"tp_size": 4, "attn_dp_size": 2},
    "dp-attention-and-ep": {"tp_size": 4, "attn_dp_size": 4, "ep_size": 4},
}
# Wide enough for two ranks to hold whole blocks of 128.
WIDE = {"intermediate_size": 256, "moe_intermediate_size": 256, "hidden_size": 256}
WIDE_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
WIDE_LATENT_HEADS = {"qk_nope_head_dim": 48, "v_head_dim": 80, "num_attention_heads": 16, "num_key_value_heads": 16}


def check(folder, oracle, prompts=PROMPTS, tokens=6, **flags):
    plan = ranks.plan_for(folder, chunked_prefill_size=32, **flags)
    outputs = ranks.generate(plan, prompts, greedy(tokens, prompt_logprobs_from=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, prompt, output)
    return outputs


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_on_four_ranks(family, tiny):
    """Four ranks are more than most of these models have KV heads, so the heads are replicated."""
    check(*tiny(family), tp_size=4)


@pytest.mark.parametrize("layout", ["tp2", "ep", "dp-attention", "dp-attention-and-ep"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe-mixed", "granite-moe", "deepseek-v2-lite"])
def test_every_layout(family, layout, tiny):
    check(*tiny(family), **LAYOUTS[layout])


@pytest.mark.parametrize("vocabulary", [259, 257])
@pytest.mark.parametrize("tied", [False, True])
def test_a_vocabulary_that_does_not_divide(vocabulary, tied, tmp_path):
    oracle = write_checkpoint(tmp_path, "qwen3", vocab_size=vocabulary, tie_word_embeddings=tied)
    check(tmp_path, oracle, [list(range(vocabulary - 80, vocabulary)), list(range(60, 140))], tp_size=4)


@pytest.mark.parametrize("case", QUANTIZED)
def test_every_weight_format(case, tmp_path):
    sizes = WIDE | (WIDE_LATENT_HEADS if case.startswith(("deepseek", "kimi")) else WIDE_HEADS)
    sizes |= {"hidden_size": 192} if "partial" in case else {}
    check(tmp_path, write_quantized(tmp_path, case, **sizes), PROMPTS[1:], tokens=3, tp_size=2)


def test_fp8_made_at_load_from_whole_experts(tmp_path):
    check(tmp_path, write_bfloat16(tmp_path, "granite-moe"), quantization="fp8", tp_size=2, attn_dp_size=2, ep_size=2)


@pytest.mark.parametrize("requests", [1, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_deepseek_with_mtp_and_perhaps_idle_ranks(layout, requests, pair):
    made, prompts = pair("sparse_mtp"), [drafts.prompt(37 - 8 * n) for n in range(requests)]
    check(made.folder, made.target, prompts, tokens=10, **made.flags, **LAYOUTS[layout])


@pytest.mark.parametrize("requests", [1, 3])
def test_shared_picks_with_mtp_under_dp_attention(requests, pair):
    made, prompts = pair("shared_sparse_mtp"), [drafts.prompt(37 - 8 * n) for n in range(requests)]
    check(made.folder, made.target, prompts, tokens=8, **made.flags, **LAYOUTS["dp-attention"])


@pytest.mark.parametrize("name", ["mtp", "eagle", "eagle3", "eagle3_on_mla"])
def test_a_sharded_draft_proposes_as_an_unsharded_one_does(name, pair):
    made, prompts = pair(name), [drafts.prompt(9), drafts.prompt(30)]
    whole, sharded = (
        check(made.folder, made.target, prompts, tokens=16, **made.flags, **drafts.TREE, **layout)
        for layout in ({}, LAYOUTS["dp-attention"])
    )
    assert [each.decode_steps for each in sharded] == [each.decode_steps for each in whole]
    assert any(each.accepted_draft_tokens for each in whole)


def test_dp_attention_groups_stay_in_step_under_overlap_and_preemption(tiny):
    folder, oracle = tiny("qwen3-moe")
    plan = ranks.plan_for(folder, tp_size=2, attn_dp_size=2, max_total_tokens=64, page_size=4, chunked_prefill_size=16)
    prompts = [random_prompt(length) for length in (20, 2, 21, 3, 9)]
    outputs = ranks.generate(replace(plan, overlap=True), prompts, greedy(24))
    assert any(output.preemptions for output in outputs)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, prompt, output)


def test_ranks_sample_alike_without_a_seed(tiny):
    first, second = ranks.generate(ranks.plan_for(tiny("qwen3")[0], tp_size=2), [[1], [1]], greedy(temperature=2))
    assert first.token_ids != second.token_ids


def test_a_rank_copies_only_its_shard_out_of_the_mapped_files(tiny, monkeypatch):
    copied = []

    def counting(model, weights, context, fill, relocate):
        def counted(names, destination, index=()):
            copied.append(destination.nbytes)
            return fill(names, destination, index)

        return WeightStore(model, weights, context, counted)

    monkeypatch.setattr(building, "WeightStore", counting)
    folder = tiny("qwen3-moe")[0]
    plan = ranks.plan_for(folder, tp_size=2)
    ranks.generate(plan, [], greedy())
    assert sum(copied) == 2 * plan.memory.weights < 1.05 * ranks.plan_for(folder).memory.weights
    # Loading slices what `get_tensor` returns, which reads nothing only as long as that is a view.
    with safe_open(folder / plan.weights.files[0], "pt") as file:
        first, second = (file.get_tensor(min(file.keys())) for _ in range(2))
        assert first.data_ptr() == second.data_ptr()
