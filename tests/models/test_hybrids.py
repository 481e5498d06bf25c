"""What Qwen3.5, Qwen3-Next and Nemotron have beyond the checks of every family: MTP, layouts and refusals."""

import math
import shutil
from functools import cache

import pytest
import torch

from core.checkpoint.generation_config import eos_tokens
from core.engine.speculation.extension import Draft
from core.testing.drafts import CHAIN, prompt
from core.testing.models import (
    assert_matches,
    edit_config,
    greedy,
    random_prompt,
    ranks,
    read_tensors,
)
from tests.planning.conftest import core, model, plan  # noqa: F401
from tests.planning.support import FP8, NVFP4
from tests.support.hybrid_mtp import make_draft_right, write_pair

slow = pytest.mark.slow
WITH_MTP = [
    "qwen3.5-moe-with-tower",
    "nemotron-3-super",
    *(pytest.param(name, marks=slow) for name in ("qwen3.5", "qwen3-next", "nemotron-3-nano")),
]

# The dimensions of Qwen3.5-397B-A17B and Nemotron 3 Super, which pick 10 and 22 of 512 experts.
COMMON = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 2, "max_position_embeddings": 262144}
QWEN = COMMON | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "vocab_size": 248320,
    "num_hidden_layers": 60,
    "mtp_num_hidden_layers": 1,
    "linear_num_value_heads": 64,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
NEMOTRON = COMMON | {
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 131072,
    "hybrid_override_pattern": "MEMEMEM*EME" * 8,
    "num_nextn_predict_layers": 1,
    "time_step_limit": [0.0, math.inf],
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_latent_size": 1024,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
}


@pytest.fixture(scope="module")
def mtp_pair(tmp_path_factory):
    """As in NVIDIA's exports of Qwen3.5, the MoE target stores its experts one by one, and its MTP layer stacked."""
    return cache(lambda family: write_pair(tmp_path_factory.mktemp("mtp"), family, "moe" in family))


def check(folder, oracle, **flags):
    prompts = [random_prompt(19), random_prompt(5)]
    for each, output in zip(prompts, ranks.generate(ranks.plan_for(folder, **flags), prompts, greedy(3)), strict=True):
        assert_matches(oracle, each, output)


def refusal(folder, **flags):
    with pytest.raises(AssertionError) as refused:
        ranks.plan_for(folder, **flags)
    return " ".join(str(refused.value).split())


@pytest.mark.parametrize("family", WITH_MTP)
def test_mtp_has_the_reference_logits_and_leaves_greedy_output_as_it_is(family, mtp_pair, monkeypatch):
    pair, seen, compute = mtp_pair(family), [], Draft.logits
    monkeypatch.setattr(Draft, "logits", lambda self, states: seen.append(compute(self, states)) or seen[-1])
    engine, tokens = pair.engine(**CHAIN, chunked_prefill_size=16, max_total_tokens=256), prompt(21)
    seen.clear()
    (output,) = engine.generate([tokens], greedy(16))
    assert_matches(pair.target, tokens, output)

    text, length = tokens + output.token_ids, len(tokens) + 1
    for step in range(3):
        path = []
        for actual in seen[3 * step : 3 * step + 3]:
            torch.testing.assert_close(
                actual.flatten(), pair.draft.next_logits(text[:length], path), atol=1e-4, rtol=1e-4
            )
            path.append(int(actual.argmax()))
        assert len(path) == 3
        length += 1 + next((n for n, token in enumerate(path) if token != text[length + n]), 3)


@slow
@pytest.mark.parametrize("family", WITH_MTP)
def test_mtp_with_prefix_hits_and_preemption(family, mtp_pair):
    pair, prompts = mtp_pair(family), [prompt(65) + prompt(1 + seed, seed) for seed in range(3)]
    engine = pair.engine(**CHAIN, max_total_tokens=112, page_size=4, max_running_requests=2, chunked_prefill_size=64)
    for tokens, output in zip(prompts, outputs := engine.generate(prompts, greedy(28)), strict=True):
        assert_matches(pair.target, tokens, output)
    assert any(each.preemptions for each in outputs) and any(each.cached_tokens for each in outputs)


@pytest.mark.parametrize("family", WITH_MTP)
def test_a_draft_built_to_be_right_is_always_accepted_on_two_ranks(family, mtp_pair, tmp_path):
    shutil.copytree(mtp_pair(family).folder, tmp_path, dirs_exist_ok=True)
    make_draft_right(tmp_path, family)
    (plain,) = ranks.generate(ranks.plan_for(tmp_path), [prompt(9)], greedy(13))
    with_draft = ranks.plan_for(tmp_path, tp_size=2, speculative_algorithm="NEXTN", **CHAIN)
    (output,) = ranks.generate(with_draft, [prompt(9)], greedy(13))
    assert (output.token_ids, output.accepted_draft_tokens) == (plain.token_ids, 9)


@pytest.mark.parametrize("family", [pytest.param("qwen3.5-moe", marks=slow), "nemotron-3-super"])
def test_stacked_experts_under_expert_parallelism_and_dp_attention(family, tiny, tmp_path):
    oracle = tiny(family)[1]
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith(".experts.down_proj") for name in read_tensors(tmp_path))
    check(tmp_path, oracle, tp_size=4, ep_size=2, dp_size=2, enable_dp_attention=True)


def test_delta_nets_projections_are_one_gemm_unless_some_are_quantized(tiny):
    def sites(**flags):
        linears = ranks.plan_for(tiny("qwen3.5")[0], **flags).model.linears
        return [site.name.rpartition(".")[2] for site in linears if ".0.linear_attn." in site.name]

    assert sites() == ["input", "output"]
    assert sites(quantization="fp8") == ["input", "gates", "output"]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("qwen3.5", {"full_attention_interval": 9}, "has no full_attention layer"),
        ("qwen3.5", {"linear_num_value_heads": 6}, "6 heads, which do not divide into 4 groups"),
        ("nemotron-h", {"hybrid_override_pattern": "M*XM"}, "has the layer 'X'"),
        ("nemotron-h", {"time_step_limit": [0.001, math.inf]}, "time_step_limit is [0.001, inf]"),
        ("nemotron-h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act is 'silu'"),
        ("nemotron-3-super", {"mlp_bias": True}, "mlp_bias is True"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(family, changes, cause, tiny, tmp_path):
    shutil.copytree(tiny(family)[0], tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, **changes)
    assert cause in refusal(tmp_path, model_impl="sglang")


@pytest.mark.parametrize(
    ("config", "exported", "flags"),
    [(QWEN | FP8, None, "h200 --tp 8"), (QWEN, NVFP4, "b200 --tp 4"), (NEMOTRON, None, "h200 --tp 4")],
)
def test_published_sizes_get_fast_kernels(config, exported, flags, model, plan):  # noqa: F811
    report = plan(model(config, exported), f"--speculative-algorithm NEXTN --gpu {flags}")
    assert "torch" not in report.backends("attention") | report.backends("recurrent") | report.backends("moe")


def test_a_backend_that_does_not_offer_nemotrons_experts_is_passed_over(model, plan):  # noqa: F811
    folder = model(NEMOTRON, NVFP4)
    assert plan(folder, "--gpu b200 --tp 8").backends("moe") == {"triton"}
    refused = plan(folder, "--gpu b200 --moe-runner-backend flashinfer_cutlass").refusal
    assert "relu2" in refused and "gated" in refused


def test_a_folder_of_configs_may_be_named_as_its_own_tokenizer(model, plan):  # noqa: F811
    assert plan(folder := model(NEMOTRON), f"--gpu h200 --tp 4 --tokenizer-path {folder}").json["ok"]


def test_the_end_of_text_may_be_named_in_the_text_config_alone(tiny):
    source = ranks.plan_for(tiny("qwen3.5")[0]).weights.source
    assert 7 in eos_tokens(source, {"text_config": {"eos_token_id": 7}})
