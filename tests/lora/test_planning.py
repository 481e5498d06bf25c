"""`core plan` counts the adapters' memory, and refuses by name what it cannot serve."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from core.server.launch.agreement import differences, shared_plan_fields
from core.testing.models.ranks import plan_for
from tests.support.adapters import write_adapter

GPU = "--gpu h100"
LAYER = "base_model.model.model.layers.0"


@pytest.fixture
def edited(tuned, tmp_path):
    """`edited(tensors, **config)` is a copy of an adapter, with these config fields and perhaps other tensors."""

    def copy(tensors=None, **config):
        folder = shutil.copytree(tuned.paths["qv"], tmp_path / "edited")
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        if tensors:
            save_file(
                {name: torch.zeros(shape) for name, shape in tensors.items()}, folder / "adapter_model.safetensors"
            )
        return folder

    return copy


def test_limits_default_to_the_adapters_and_slots_are_counted(plan, tuned):
    base = plan(tuned.folder, GPU).json
    report = plan(tuned.folder, GPU, f"--lora-paths qv={tuned.paths['qv']} --max-device-loras 3 --lora-backend csgmv")
    lora, memory = report.json["lora"], report.json["memory"]
    assert (lora["rank"], lora["adapters"], report.backends("lora")) == (4, ["qv"], {"triton"})
    assert lora["target_modules"] == ["k_proj", "q_proj", "v_proj"]
    linears = [
        each for name, each in tuned.oracles[None].named_modules() if name.endswith(tuple(lora["target_modules"]))
    ]
    values = 3 * 4 * sum(each.in_features + each.out_features for each in linears)
    assert memory["lora"] == 2 * values == memory["weights"] - base["memory"]["weights"]
    assert report.json["graph_batch_sizes"] and report.json["prefill_graphs"]


def test_paths_come_as_words_json_or_yaml(plan, core, tuned, tmp_path):
    spec = {"lora_name": "b", "lora_path": str(tuned.paths["all"]), "pinned": True}
    words = plan(tuned.folder, GPU, f"--lora-paths {tuned.paths['qv']} '{json.dumps(spec)}'")
    assert words.json["lora"]["adapters"] == [str(tuned.paths["qv"]), "b"]
    (config := tmp_path / "flags.yaml").write_text(json.dumps({"lora-paths": [str(tuned.paths["qv"]), spec]}))
    assert plan(tuned.folder, GPU, "--config", config).json["lora"] == words.json["lora"]
    assert "8 slots of rank 8" in core("plan", tuned.folder, GPU, "--config", config)[1]
    assert "takes PATH, NAME=PATH or JSON" in plan(tuned.folder, GPU, "--lora-paths '{\"path\": 1}'").refusal


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "DoRA (use_dora)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "the embedding or the LM head"),
        ({"target_modules": ["embed_tokens"]}, "the embedding or the LM head"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights: pissa"),
    ],
)
def test_what_peft_can_write_and_core_lacks_is_refused(plan, tuned, tmp_path, config, cause):
    write_adapter(tmp_path, tuned.oracles[None], **{"target_modules": ["q_proj"]} | config)
    refusal = plan(tuned.folder, GPU, f"--lora-paths mine={tmp_path}").refusal
    assert "the LoRA adapter mine" in refusal and cause in refusal


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("qwen3-moe", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}, "adapters on experts"),
        ("deepseek-v3", {"target_modules": ["kv_b_proj"]}, "folded into attention"),
        ("deepseek-v3.2", {"target_modules": ["wq_b"]}, "sparse indexer"),
    ],
)
def test_modules_that_cannot_take_adapters_are_refused(plan, tiny, tmp_path, family, config, cause):
    folder, model = tiny(family)
    write_adapter(tmp_path, model, **config)
    assert cause in plan(folder, "--device cpu --lora-paths", tmp_path).refusal


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (
            {f"{LAYER}.mlp.up_proj.lora_A.weight": (2, 7), f"{LAYER}.mlp.up_proj.lora_B.weight": (7, 2)},
            {},
            "another base",
        ),
        ({f"{LAYER}.mlp.up_proj.lora_A.weight": (2, 7)}, {}, "but no base_model"),
        ({f"{LAYER}9.mlp.up_proj.lora_A.weight": (2, 7)}, {}, "the base model does not have"),
        ({f"{LAYER}.mlp.experts.3.up_proj.lora_A.weight": (2, 7)}, {}, "adapters on experts"),
        ({f"{LAYER}.mlp.up_proj.lora_magnitude_vector": (7,)}, {}, "other than LoRA's A and B"),
        (None, {"peft_type": "IA3"}, "only LORA"),
        (None, {"use_next_years_variant": True}, "use_next_years_variant"),
        (None, {"bias": "all"}, "trained biases"),
        (None, {"lora_alpha": None}, "lora_alpha is missing"),
        (None, {"alpha_pattern": {"(": 1}}, "no regular expression"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(plan, tuned, edited, tensors, config, cause):
    assert cause in plan(tuned.folder, GPU, "--lora-paths", edited(tensors, **config)).refusal


@pytest.mark.parametrize(
    ("flags", "cause", "fix"),
    [
        ("--max-lora-rank 4", "its rank is 8", "drop --max-lora-rank"),
        ("--lora-target-modules qkv_proj gate_up_proj", "it adapts down_proj, o_proj", "drop --lora-target-modules"),
        ("--lora-target-modules all lm_head", "lm_head, which is outside the decoder", "drop --lora-target-modules"),
        ("--max-loaded-loras 1", "--max-loaded-loras is 1", "drop --max-loaded-loras"),
        ("--lora-backend nothing", "nothing", "drop --lora-backend"),
    ],
)
def test_a_limit_that_an_adapter_breaks_is_refused_with_a_fix(plan, tuned, flags, cause, fix):
    report = plan(tuned.folder, GPU, f"--lora-paths a={tuned.paths['qv']} b={tuned.paths['all']}", flags)
    assert cause in report.refusal and fix in report.fixes


def test_names_are_unique_and_pins_leave_a_slot(plan, tuned):
    path = tuned.paths["qv"]
    assert "another adapter has this name" in plan(tuned.folder, GPU, f"--lora-paths a={path} a={path}").refusal
    pinned = json.dumps({"lora_name": "a", "lora_path": str(path), "pinned": True})
    report = plan(tuned.folder, GPU, f"--lora-paths '{pinned}' --max-loras-per-batch 1")
    assert report.fixes == ["use --max-loras-per-batch 2"]


@pytest.mark.slow
def test_the_fallback_is_refused(plan, tuned):
    report = plan(tuned.folder, GPU, "--enable-lora --model-impl transformers")
    assert "LoRA is not served through the transformers fallback" in report.refusal
    assert report.fixes == ["drop --enable-lora"]


def test_a_limit_without_lora_gets_a_note(plan, tuned):
    report = plan(tuned.folder, GPU, "--max-lora-rank 8 --lora-backend flashinfer")
    assert report.status == 0 and "--max-lora-rank has no effect without --enable-lora" in report.notes


def test_nodes_must_have_the_same_adapters_but_may_keep_them_anywhere(tuned, edited):
    paths = tuned.paths["qv"], edited(), tuned.paths["all"]
    ours, moved, other = (shared_plan_fields(plan_for(tuned.folder, lora_paths={"a": each})) for each in paths)
    assert differences(ours, moved, 1) is None and differences(ours, other, 1)
