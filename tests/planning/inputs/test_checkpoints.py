"""What configs and safetensors headers say, and how their faults are reported."""

import json
import math
import os

import pytest

from tests.planning.support import DEEPSEEK, DENSE, FP8, MOE, NVFP4, SMALL, YARN, write_tokenizer

UP = "model.layers.1.mlp.up_proj"
FP8_BY_TENSOR = {"quantization_config": {"quant_method": "fp8"}}


def small_tensors(fp8=()):
    """Map each tensor of `SMALL` to its dtype and shape, with the layers in `fp8` quantized per tensor."""
    tensors = {f"{name}.weight": ("BF16", [256, 64]) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = ("BF16", [64])
    norms = {"input_layernorm": 64, "post_attention_layernorm": 64, "self_attn.q_norm": 16, "self_attn.k_norm": 16}
    matrices = {f"self_attn.{name}_proj": [rows, 64] for name, rows in zip("qkvo", (64, 32, 32, 64), strict=True)}
    matrices |= {"mlp.gate_proj": [96, 64], "mlp.up_proj": [96, 64], "mlp.down_proj": [64, 96]}
    for layer in range(2):
        tensors |= {f"model.layers.{layer}.{name}.weight": ("BF16", [width]) for name, width in norms.items()}
        for name, shape in matrices.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = ("F8_E4M3" if layer in fp8 else "BF16", shape)
            tensors |= {f"model.layers.{layer}.{name}.weight_scale": ("F32", [])} if layer in fp8 else {}
    return tensors


def with_weights(folder, tensors, file="model.safetensors"):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"F32": 4, "BF16": 2}.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / file).write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))
    write_tokenizer(folder)
    return folder


def formats(report):
    assert report.status == 0, report.json["problems"]
    return {each["weight_format"]: each["layers"] for each in report.json["bindings"] if each["kind"] == "quant"}


@pytest.fixture
def h100(install, plan):
    install()
    return lambda folder, *flags: plan(folder, "--gpu h100", *flags)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (DENSE | {"hidden_size": None}, "config.json: hidden_size is missing"),
        (DENSE | {"num_hidden_layers": "many"}, 'num_hidden_layers is "many"'),
        (DENSE | {"num_hidden_layers": 10**8}, "num_hidden_layers is 100000000, and 1024 is the most"),
        ({"architectures": ["Gemma3ForCausalLM"], "num_hidden_layers": 10**8}, "1024 is the most"),
        (MOE | {"num_experts": 10**9}, "num_experts is 1000000000, and 16384 is the most"),
        (DENSE | {"vocab_size": 0}, "vocab_size is 0"),
        (DENSE | {"architectures": []}, "architectures is []"),
        (DENSE | {"architectures": ["AcmeForCausalLM"]}, "AcmeForCausalLM is not supported; these are: Bert"),
        (DENSE | {"num_key_value_heads": 5}, "num_key_value_heads is 5, which does not divide 32"),
        (DENSE | {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (DENSE | {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        (DENSE | {"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type is 'longrope'"),
        (DENSE | {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        (DENSE | {"rope_scaling": YARN | {"factor": math.inf}}, "rope_scaling.factor is Infinity"),
        (DENSE | {"rope_scaling": YARN, "rope_theta": 1}, "rope_theta is 1"),
        (MOE | {"num_experts_per_tok": 129}, "num_experts_per_tok is 129"),
        (DEEPSEEK | {"n_group": 7}, "n_group is 7"),
        (DEEPSEEK | {"routed_scaling_factor": None}, "routed_scaling_factor is missing"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        (DENSE | {"quantization_config": {"quant_method": "hqq", "bits": 4}}, '(quant_method "hqq", bits 4)'),
        (DENSE | {"quantization_config": NVFP4 | {"group_size": 32}}, "group_size 32"),
        (SMALL | FP8, "the 64 output features of model.layers.0.self_attn.q_proj end inside a scale block of 128"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_the_field_at_fault(h100, model, config, complaint):
    assert complaint in h100(model(config)).refusal


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("config.json", '{"a": 1,}', "config.json is not valid JSON"),
        pytest.param("config.json", "[" * 10**5, "config.json is not valid JSON", id="nested"),
        ("config.json", "[]", "config.json must hold a JSON object"),
        ("hf_quant_config.json", "", "hf_quant_config.json is not valid JSON"),
        ("hf_quant_config.json", '{"quantization": "NVFP4"}', 'hf_quant_config.json: quantization is "NVFP4"'),
        ("hf_quant_config.json", '{"producer": {}}', "hf_quant_config.json: quantization is missing"),
        ("model.safetensors.index.json", "{}", "has no valid weight_map"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", "", "model.safetensors is truncated"),
        ("model.safetensors", "\2\0\0\0\0\0\0\0{]", "model.safetensors has a damaged header"),
    ],
)
def test_a_damaged_file_is_named(h100, model, file, text, complaint):
    folder = model(SMALL)
    (folder / file).write_text(text)
    assert complaint in h100(folder).refusal


def test_a_path_that_holds_no_model_is_named(h100, model, tmp_path):
    assert "has no config.json" in h100(tmp_path).refusal
    assert "there is no folder" in h100(tmp_path / "absent").refusal
    assert "there is no folder ~no-such-user/model" in h100("~no-such-user/model").refusal
    assert "give the folder" in h100(model(SMALL) / "config.json").refusal


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows_give_the_same_plan(h100, model, encoding):
    folder = model(DENSE, NVFP4)
    before = h100(folder)
    for path in folder.iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert h100(folder) == before and "nvfp4" in formats(before)


@pytest.mark.parametrize(
    ("saved", "flags"),
    [
        ({"rope_scaling": YARN}, ""),
        ({"rope_parameters": YARN | {"rope_theta": 1e6}}, ""),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
            f"--json-model-override-args '{json.dumps({'rope_scaling': YARN})}'",
        ),
    ],
)
def test_yarn_lengthens_the_context_in_either_spelling(h100, model, saved, flags):
    assert h100(model(DENSE | saved), flags).json["context_length"] == 131072


def test_modelopt_is_recognised_wherever_its_config_is_written(h100, model):
    flat = model(DENSE)
    (flat / "hf_quant_config.json").write_text(json.dumps(NVFP4))
    for folder in (model(DENSE, NVFP4), model(DENSE | {"quantization_config": NVFP4}), flat):
        assert formats(h100(folder, "--quantization modelopt_fp4")) == {"nvfp4": [*range(36)], "unquantized": []}


def test_an_export_that_quantized_only_the_cache_has_plain_weights(h100, model):
    report = h100(model(DENSE, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}))
    assert formats(report).keys() == {"unquantized"}


def test_the_quantization_flag_must_agree_with_the_checkpoint(h100, model):
    refusal = h100(model(DENSE, NVFP4), "--quantization fp8").refusal
    assert "--quantization is fp8, but the checkpoint's weights are nvfp4" in refusal


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({f"{UP}.weight": None}, f"lack {UP}.weight"),
        ({f"{UP}.bias": ("BF16", [96])}, f"the config does not describe: {UP}.bias"),
        ({f"{UP}.weight": ("BF16", [64, 96])}, f"shape of {UP}.weight ([64, 96], not [96, 64])"),
        ({f"{UP}.weight": ("I8", [96, 64])}, f"wrong dtype for {UP}.weight (int8, not a plain float)"),
    ],
)
def test_a_tensor_that_disagrees_with_the_config_is_named(h100, model, changes, complaint):
    tensors = {name: each for name, each in (small_tensors() | changes).items() if each}
    (problem,) = h100(with_weights(model(SMALL), tensors)).refusal.splitlines()
    assert complaint in problem


def test_every_expert_is_checked(h100, model):
    tensors = {name: each for name, each in small_tensors().items() if ".mlp." not in name}
    for layer in range(2):
        mlp = f"model.layers.{layer}.mlp"
        tensors[f"{mlp}.gate.weight"] = ("BF16", [3, 64])
        names = [f"{mlp}.experts.{n}.{part}_proj.weight" for n in range(3) for part in ("gate", "up", "down")]
        tensors |= dict.fromkeys(names, ("BF16", [64, 64]))
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    folder = model(SMALL | sizes | {"architectures": MOE["architectures"]})
    assert h100(with_weights(folder, tensors)).status == 0
    del tensors[names[-1]]
    assert h100(with_weights(folder, tensors)).refusal == f"the weight files lack {names[-1]}"


def test_a_missing_scale_is_named(h100, model):
    tensors = small_tensors(fp8=[0, 1])
    del tensors[f"{UP}.weight_scale"]
    refusal = h100(with_weights(model(SMALL | FP8_BY_TENSOR), tensors)).refusal
    assert refusal.endswith(f"lack {UP}.weight_scale or {UP}.weight_scale_inv")


def test_headers_override_the_config_and_a_plan_without_them_says_what_it_assumed(h100, model):
    folder = model(SMALL | FP8_BY_TENSOR)
    assumed = h100(folder)
    assert formats(assumed)["fp8_tensor"] == [0, 1] and "assumed from the config" in assumed.notes
    read = h100(with_weights(folder, small_tensors(fp8=[1])))
    assert formats(read) == {"unquantized": [0], "fp8_tensor": [1]} and "assumed from" not in read.notes


def test_modules_of_one_fused_matrix_must_share_a_format(h100, model):
    refusal = h100(model(DENSE, NVFP4 | {"exclude_modules": ["model.layers.3.self_attn.k_proj"]})).refusal
    assert "q_proj is nvfp4 but model.layers.3.self_attn.k_proj is unquantized" in refusal


def test_an_index_may_come_without_any_shards_but_not_with_some(h100, core, model):
    folder, tensors = model(SMALL), small_tensors()
    shards = {name: "b.safetensors" if "layers.1" in name else "a.safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    def with_shard(file):
        return with_weights(folder, {name: each for name, each in tensors.items() if shards[name] == file}, file)

    assert "assumed from the config" in h100(folder).notes
    status, _, errors = core("serve", folder, "--device cpu --port 0")
    assert status == 3 and "has no safetensors weights" in errors
    assert "b.safetensors is missing" in h100(with_shard("a.safetensors")).refusal
    assert h100(with_shard("b.safetensors")).status == 0
    os.truncate(folder / "b.safetensors", (folder / "b.safetensors").stat().st_size - 1)
    assert "b.safetensors is truncated" in h100(folder).refusal
    assert h100(folder, "--load-format dummy").status == 0
