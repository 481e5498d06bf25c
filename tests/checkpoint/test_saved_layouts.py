"""Checkpoints in the layouts that transformers writes and reads, against the model that wrote them."""

import shutil

import pytest
import torch
import transformers

from core.testing.models import (
    FAMILIES,
    QUANTIZED,
    assert_matches,
    edit_config,
    greedy,
    random_prompt,
    ranks,
    read_tensors,
    write_checkpoint,
    write_quantized,
    write_tensors,
)

WITH_EXPERTS = ["qwen3-moe-mixed", "mixtral", "granite-moe", "deepseek-v3"]


def check(folder, oracle, **flags):
    plan, prompt = ranks.plan_for(folder, **flags), random_prompt(19)
    (output,) = ranks.generate(plan, [prompt], greedy(2, prompt_logprobs_from=0))
    assert_matches(oracle, prompt, output)
    return plan


def renamed(folder, rename):
    write_tensors(folder, {rename(name): tensor for name, tensor in read_tensors(folder).items()})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_as_transformers_holds_and_configures_it(family, tiny, tmp_path):
    """The other tests of the families have the published names and config. Here both are transformers' own."""
    published, model = tiny(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    check(tmp_path, model)
    # By default, `save_pretrained` pairs that config with the published names.
    shutil.copytree(published, default := tmp_path / "default")
    shutil.copy(tmp_path / "config.json", default)
    assert ranks.plan_for(default).model.linears == ranks.plan_for(published).model.linears


@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_stacked_experts_on_two_ranks(family, ep_size, tiny, tmp_path):
    model = tiny(family)[1]
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith(".experts.gate_up_proj") for name in read_tensors(tmp_path))
    check(tmp_path, model, tp_size=2, ep_size=ep_size)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_experts_on_two_ranks(transposed, tmp_path):
    sizes = {
        "hidden_size": 256,
        "moe_intermediate_size": 256,
        "head_dim": 128,
        "num_hidden_layers": 1,
        "num_experts": 4,
    }
    oracle = write_quantized(tmp_path, QUANTIZED["deepseek-fp8-block"]._replace(family="qwen3-moe", sizes=sizes))
    tensors, experts = read_tensors(tmp_path), "model.layers.0.mlp.experts"
    for stacked, parts in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
        for suffix in ("", "_scale_inv"):
            own = [torch.cat([tensors.pop(f"{experts}.{n}.{part}.weight{suffix}") for part in parts]) for n in range(4)]
            tensors[f"{experts}.{stacked}{suffix}"] = torch.stack([each.T if transposed else each for each in own])
    write_tensors(tmp_path, tensors)
    check(tmp_path, oracle, tp_size=2)


def test_per_tensor_fp8_scales_under_the_names_that_transformers_gives_them(tmp_path):
    oracle = write_quantized(tmp_path, "fp8-tensor-static")
    renamed(
        tmp_path, lambda name: name.replace("t_scale", "t_scale_inv").replace("input_scale_inv", "activation_scale")
    )
    assert "fp8_tensor_static" in check(tmp_path, oracle).weights.formats


@pytest.mark.parametrize("family", ["llama", "granite-moe", "gemma3-with-tower"])
def test_a_tied_matrix_that_is_stored_as_the_head_is_loaded_once(family, tiny, tmp_path):
    published, model = tiny(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    renamed(tmp_path, lambda name: "lm_head.weight" if name.endswith(".embed_tokens.weight") else name)
    assert check(tmp_path, model, tp_size=2).weights.size == ranks.plan_for(published, tp_size=2).weights.size


def test_an_untied_head_does_not_stand_in_for_a_missing_embedding(tmp_path):
    write_checkpoint(tmp_path, "qwen3", tie_word_embeddings=False)
    write_tensors(tmp_path, {name: each for name, each in read_tensors(tmp_path).items() if "embed_tokens" not in name})
    with pytest.raises(AssertionError, match=r"lack model\.embed_tokens\.weight"):
        ranks.plan_for(tmp_path)


@pytest.mark.parametrize("rename", [lambda name: name.removeprefix("model."), "model.{}".format], ids=["less", "more"])
def test_a_base_model_prefix_too_few_or_too_many(rename, tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    renamed(tmp_path, rename)
    check(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_value_head_and_dropped_layers_are_skipped(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    write_tensors(tmp_path, read_tensors(tmp_path) | {"v_head.summary.weight": torch.ones(1, 64)})
    edit_config(tmp_path, num_hidden_layers=1)
    check(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("named", [None, "tuned.safetensors"])
def test_new_weights_win_over_the_shards_of_an_earlier_save(named, tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    (new := tmp_path / "new").mkdir()
    write_tensors(new, {name: tensor * 1.1 for name, tensor in read_tensors(tmp_path).items()})
    (new / "model.safetensors").rename(tmp_path / (named or "model.safetensors"))
    edit_config(tmp_path, transformers_weights=named)
    check(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_a_state_dict_from_a_wrapped_model_with_its_buffers(prefix, tiny, tmp_path):
    model = tiny("qwen3")[1]
    model.save_pretrained(tmp_path)
    buffers = ["model.layers.0.self_attn.rotary_emb.cos_cached", "model.layers.1.mlp.up_proj._extra_state"]
    write_tensors(tmp_path, read_tensors(tmp_path) | {name: torch.ones(8) for name in buffers})
    renamed(tmp_path, lambda name: prefix + name)
    check(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"architectures": ["LLaMAForCausalLM"]}),
        ("qwen3", {"architectures": ["WeightedLossQwen3ForCausalLM"]}),
        ("qwen3-moe", {"architectures": None}),
        ("gemma3-with-tower", {"architectures": None}),
        ("qwen3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 50.0}),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}}),
    ],
)
def test_a_config_that_a_trainer_or_its_user_changed(family, changes, tiny, tmp_path):
    tiny(family)[1].save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    check(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
