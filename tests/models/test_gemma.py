"""Tests what is particular to Gemma. `test_models.py` and `test_parallelism.py` cover it like any other family."""

import shutil

import pytest
import torch

from core import Engine, embedded
from core.engine.worker.startup.build import build
from core.errors import RefusedError
from core.testing import drafts
from core.testing.models import (
    assert_matches,
    edit_config,
    greedy,
    logprob_gaps,
    random_prompt,
    ranks,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from core.testing.models.families import VOCAB
from tests.support.stacks import as_on_a_gpu

CRAMPED = {"dtype": "float32", "page_size": 2, "chunked_prefill_size": 8, "max_total_tokens": 256}
both = pytest.mark.parametrize("family", ["gemma3", "gemma3n-with-towers"])


def check(engine, model, prompts, tokens=8):
    outputs = engine.generate(prompts, greedy(tokens))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(model, prompt, output)
    return outputs


@both
def test_with_an_swa_pool_far_smaller_than_the_text(family, tiny):
    folder, model = tiny(family)
    engine, text = Engine(folder, **CRAMPED, swa_full_tokens_ratio=0.01), random_prompt(101)
    assert engine.plan.kv.sliding_tokens(256) == 18
    hits = [check(engine, model, [prompt], 2)[0].cached_tokens for prompt in (text, text, text[:41], text[:41])]
    assert hits == [0, 100, 0, 40]
    outputs = check(engine, model, [random_prompt(1, seed) for seed in range(4)], 14)
    assert any(output.preemptions for output in outputs)


@both
def test_on_two_ranks(family, tiny):
    folder, model = tiny(family)
    prompts = [random_prompt(40), list(range(VOCAB - 45, VOCAB))]
    plan = ranks.plan_for(folder, tp_size=2, **CRAMPED)
    for prompt, output in zip(prompts, ranks.generate(plan, prompts, greedy(prompt_logprobs_from=0)), strict=True):
        assert_matches(model, prompt, output)


@pytest.mark.usefixtures("quick_probes")
def test_through_triton_with_overlap(tiny, monkeypatch):
    monkeypatch.setattr(embedded, "build", lambda plan: build(as_on_a_gpu(plan)))
    folder, model = tiny("gemma3n")
    check(Engine(folder, **CRAMPED), model, [random_prompt(11)], tokens=2)


@pytest.mark.parametrize(("speculator", "family"), [(drafts.ngram, "gemma3n"), (drafts.eagle, "qwen2")])
def test_draft_tokens_are_verified_over_both_kv_groups(speculator, family, tmp_path):
    pair = speculator(tmp_path, family)
    engine = pair.engine(**drafts.CHAIN, **CRAMPED, swa_full_tokens_ratio=0.01)
    outputs = check(engine, pair.target, [drafts.prompt(30), drafts.prompt(3)], 30)
    assert any(output.accepted_draft_tokens for output in outputs)
    with pytest.raises(RefusedError, match="mask tree"):
        pair.engine(**drafts.TREE)


def test_layers_that_share_a_cache_own_none(tiny):
    engine = Engine(tiny("gemma3n")[0], **CRAMPED)
    kv, groups = engine.plan.kv, engine._loop._runner._forward.caches
    assert [list(caches) for caches in groups] == [[f"model.layers.{n}.self_attn" for n in ns] for ns in ([1], [0, 2])]
    # The first page is the null page, and the last is blank.
    assert sum(2 * cache.keys[1:-1].nbytes for caches in groups for cache in caches.values()) == kv.size(kv.tokens)


def test_a_checkpoint_as_published_has_unused_keys_and_values(tiny, tmp_path):
    folder, model = tiny("gemma3n-with-towers")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    unused = {f"model.language_model.layers.4.self_attn.{name}.weight": torch.ones(3) for name in ("v_proj", "k_norm")}
    write_tensors(tmp_path, read_tensors(tmp_path) | unused)
    check(Engine(tmp_path, **CRAMPED), model, [random_prompt(9)])


@both
def test_a_config_as_transformers_5_saves_it(family, tiny, tmp_path):
    folder, model = tiny(family)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model.config.save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    check(Engine(tmp_path, **CRAMPED), model, [random_prompt(30)])


@both
def test_float16_is_refused_and_never_chosen(family, tiny, tmp_path):
    shutil.copytree(tiny(family)[0], tmp_path, dirs_exist_ok=True)
    with pytest.raises(RefusedError, match=r"(?s)overflow.*--dtype bfloat16"):
        Engine(tmp_path, dtype="half")
    edit_config(tmp_path, dtype="float16")
    assert ranks.plan_for(tmp_path, device="auto", gpu="h100", attention_backend="triton").dtype == "bfloat16"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"num_kv_shared_layers": 4}, "no cache to read"),
        ({"intermediate_size": [96]}, "1 entries for 5 layers"),
        ({"activation_sparsity_pattern": 1.0}, "activation_sparsity_pattern"),
        ({"hidden_activation": "relu"}, "only gelu"),
    ],
)
def test_a_config_that_cannot_be_served_is_named(change, complaint, tiny):
    with pytest.raises(RefusedError, match=complaint):
        Engine(tiny("gemma3n")[0], json_model_override_args=change)


@pytest.mark.parametrize("family", ["gemma3", "gemma3n"])
@pytest.mark.parametrize("backend", [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "flashinfer")])
def test_heads_of_256_in_bfloat16_under_graphs_stray_no_further_than_on_a_cpu(backend, family, tmp_path):
    model = write_checkpoint(tmp_path, family, head_dim=256, sliding_window=40, query_pre_attn_scalar=256)
    flags = {"dtype": "bfloat16", "max_total_tokens": 2048, "max_running_requests": 8, "chunked_prefill_size": 64}
    prompts = [random_prompt(5 + 19 * n) for n in range(11)]

    # Sampled: greedy text repeats itself, and so do its errors, which makes their mean unsteady.
    params = [greedy(50 - 3 * n, temperature=1, seed=n) for n in range(11)]

    def mean_gap(engine):
        gaps = logprob_gaps(model, prompts, engine.generate(prompts, params))
        return sum(gaps) / len(gaps)

    engine = Engine(tmp_path, attention_backend=backend, **flags)
    assert engine.plan.kv.sliding and engine.plan.graph_batch_sizes
    assert mean_gap(engine) < 1.5 * mean_gap(Engine(tmp_path, device="cpu", **flags))
