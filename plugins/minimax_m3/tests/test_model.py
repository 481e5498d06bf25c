"""A tiny MiniMax-M3 on a whole engine, against transformers. It picks 3 blocks of 4 tokens, and its pages hold 8."""

import json
import shutil
from itertools import product

import pytest
import torch
from msgspec.structs import replace
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as modeling

from core import Engine, embedded
from core.engine.worker.startup.build import build
from core.testing import assert_verified, drafts
from core.testing.drafts import CHAIN, VOCAB, eagle3
from core.testing.models import (
    assert_matches,
    edit_config,
    generate,
    greedy,
    plan_for,
    random_prompt,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from core.testing.models.microscaled import mx_encoder
from core.testing.models.quantized import is_projection
from core_minimax_m3.attention import TRITON
from core_minimax_m3.description import FAMILY

TINY = FAMILY.tiny_configs["minimax-m3"]
FLAGS = {"dtype": "float32", "page_size": 8, "max_total_tokens": 256, "max_running_requests": 4, "device": "cpu"}
FLAGS |= {"skip_tokenizer_init": True}
EAGLE3_LAYERS = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}
pytestmark = pytest.mark.usefixtures("quick_probes")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minimax-m3")
    return folder, write_checkpoint(folder, TINY)


def assert_all_match(model, prompts, outputs):
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(model, prompt, output)


def test_core_verify_passes_the_family():
    assert_verified("family:minimax_m3")


def test_core_verify_passes_the_reference_kernel_and_the_layout():
    assert_verified("msa_torch", case="phase=verify")


def test_prompts_and_chunks_may_end_on_either_side_of_a_block(tiny):
    folder, model = tiny
    prompts = [random_prompt(length) for length in (3, 4, 5, 11, 12, 13, 15, 16, 17)]
    engine = Engine(folder, chunked_prefill_size=5, **FLAGS)
    assert_all_match(model, prompts, engine.generate(prompts, greedy(2, prompt_logprobs_from=0)))


def test_a_prefix_hit_inside_a_block_and_a_preemption_change_nothing(tiny):
    (folder, model), first = tiny, random_prompt(30)
    engine = Engine(folder, **FLAGS | {"page_size": 1, "max_total_tokens": 72})
    (cold,), (warm,) = (engine.generate([first], greedy(4)) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 29) and warm.token_ids == cold.token_ids
    for shared in (19, 20, 21):
        (output,) = engine.generate([prompt := first[:shared] + random_prompt(6, shared)], greedy(2))
        assert output.cached_tokens == shared
        assert_matches(model, prompt, output)
    prompts = [first, random_prompt(25)]
    outputs = engine.generate(prompts, greedy(16))
    assert any(output.preemptions for output in outputs)
    assert_all_match(model, prompts, outputs)


def test_pipeline_stages_match(tiny):
    (folder, model), prompts = tiny, [random_prompt(23)]
    assert_all_match(model, prompts, generate(plan_for(folder, pp_size=2, **FLAGS), prompts, greedy(2)))


def test_ranks_that_repeat_a_kv_head_repeat_its_index_head(tiny):
    (folder, model), prompts = tiny, [random_prompt(23)]
    assert_all_match(model, prompts, generate(plan_for(folder, tp_size=4, ep_size=2, **FLAGS), prompts, greedy(2)))


def test_an_eagle3_draft_changes_no_token(tmp_path):
    text = TINY["text_config"] | {"vocab_size": VOCAB, "eos_token_id": 0}
    pair = eagle3(tmp_path, TINY | {"text_config": text}, aux_hidden_state_layers=(1, 2), layers=3, **EAGLE3_LAYERS)
    prompts = [drafts.prompt(9), drafts.prompt(22)]
    outputs = pair.engine(**CHAIN, **FLAGS).generate(prompts, greedy(20))
    assert any(output.accepted_draft_tokens for output in outputs)
    assert_all_match(pair.target, prompts, outputs)


def test_mxfp8_matches_transformers_on_the_dequantized_weights(tiny, tmp_path):
    shutil.copytree(tiny[0], tmp_path, dirs_exist_ok=True)
    stored, dequantized = {}, read_tensors(tmp_path)
    for name, tensor in list(dequantized.items()):
        encoded = {"weight": tensor}
        if name.startswith("language_model.") and is_projection(name):
            encoded, dequantized[name] = mx_encoder(8, scale="weight_scale_inv")(*tensor.shape)
        stored |= {name.removesuffix("weight") + key if len(encoded) > 1 else name: t for key, t in encoded.items()}
    write_tensors(tmp_path, dequantized)
    model, prompts = type(tiny[1]).from_pretrained(tmp_path, attn_implementation="eager"), [random_prompt(26)]
    write_tensors(tmp_path, stored)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp8", "weight_block_size": [1, 32]})
    assert_all_match(model, prompts, generate(plan_for(tmp_path, **FLAGS), prompts, greedy(2)))


def test_an_fp8_cache_applies_the_checkpoints_kv_scales(tiny, tmp_path, monkeypatch):
    (folder, model), prompts = tiny, [random_prompt(20)]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    scales = {"k": 0.003, "v": 0.002}  # So small that many values saturate.
    tensors = read_tensors(tmp_path)
    for layer, (part, scale) in product(range(3), scales.items()):
        tensors[f"language_model.model.layers.{layer}.self_attn.{part}_proj.{part}_scale"] = torch.tensor(scale)
    write_tensors(tmp_path, tensors)

    def attend_rounded(module, queries, keys, values, *rest, attend=modeling.eager_attention_forward, **keywords):
        pairs = zip((keys, values), scales.values(), strict=True)
        rounded = ((each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for each, scale in pairs)
        return attend(module, queries, *rounded, *rest, **keywords)

    monkeypatch.setattr(modeling, "eager_attention_forward", attend_rounded)
    outputs = generate(plan_for(tmp_path, kv_cache_dtype="fp8_e4m3", **FLAGS), prompts, greedy(2))
    assert_all_match(model, prompts, outputs)


def test_the_config_that_transformers_saves_describes_the_same_model(tiny, tmp_path):
    folder, model = tiny
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model.config.save_pretrained(tmp_path)
    assert "sparse_attention_config" not in (tmp_path / "config.json").read_text()
    prompts = [random_prompt(21)]
    assert_all_match(model, prompts, Engine(tmp_path, **FLAGS).generate(prompts, greedy(2)))


def test_the_oracle_tells_sparse_attention_from_dense(tiny, tmp_path):
    (folder, model), prompt = tiny, random_prompt(30)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["sparse_attention_config"]["sparse_topk_blocks"] = 16
    (tmp_path / "config.json").write_text(json.dumps(config))
    (output,) = Engine(tmp_path, **FLAGS).generate([prompt], greedy(2))
    with pytest.raises(AssertionError):
        assert_matches(model, prompt, output)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it runs the Triton kernels in their interpreter")
def test_triton_kernels_with_overlap_match_transformers(tmp_path, monkeypatch):
    def build_as_on_a_gpu(plan):
        bindings = (replace(b, factory=TRITON.factory) if b.backend == "msa_torch" else b for b in plan.bindings)
        return build(replace(plan, bindings=tuple(bindings), fused_ops=True, overlap=True))

    monkeypatch.setattr(embedded, "build", build_as_on_a_gpu)
    monkeypatch.setattr("core.engine.worker.startup.probe.Prober._run", lambda *arguments: None)  # Too slow here.
    monkeypatch.setattr("core.engine.worker.startup.probe._check_write", lambda *arguments: None)
    monkeypatch.setattr("core_minimax_m3.attention.launcher.multiprocessors", lambda device: 1)
    text = TINY["text_config"] | {"num_hidden_layers": 1, "moe_layer_freq": [0]}
    text["sparse_attention_config"] = text["sparse_attention_config"] | {"sparse_attention_freq": [1]}
    model, prompts = write_checkpoint(tmp_path, TINY, text_config=text), [random_prompt(15)]
    engine = Engine(tmp_path, chunked_prefill_size=9, context_length=24, **FLAGS)
    assert_all_match(model, prompts, engine.generate(prompts, greedy(3, prompt_logprobs_from=0)))


def test_a_dense_mlp_loads_under_the_name_of_an_moe_block_as_transformers_5_17_saves_it(tiny, tmp_path):
    (folder, model), prompts = tiny, [random_prompt(21)]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = {name.replace(".0.mlp.", ".0.block_sparse_moe."): each for name, each in read_tensors(tmp_path).items()}
    assert "language_model.model.layers.0.block_sparse_moe.down_proj.weight" in tensors
    write_tensors(tmp_path, tensors)
    assert_all_match(model, prompts, Engine(tmp_path, **FLAGS).generate(prompts, greedy(2)))
