"""`core plan` on 4-bit configs: the formats that it recognises, and those that it refuses."""

import json

import pytest

from core.cli.main import main

QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
QWEN3 |= {"intermediate_size": 12288, "torch_dtype": "bfloat16"}
# Qwen3-8B and Qwen3-30B-A3B.
DENSE = QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
}
MOE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
}
MOE |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}


def scheme(*targets, **weights):
    usual = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True, "actorder": None}
    return {"targets": targets or ["Linear"], "weights": usual | weights, "input_activations": None}


def compressed(*schemes, **fields):
    groups = {f"group_{number}": each for number, each in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, **fields}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(quantization, *flags, model=DENSE, side_file=None):
        config = model | {"quantization_config": None if side_file else quantization}
        (tmp_path / "config.json").write_text(json.dumps(config))
        if side_file:
            (tmp_path / side_file).write_text(json.dumps(quantization))
        main(["plan", str(tmp_path), "--gpu", "h100", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return run


def formats(report):
    assert report["ok"], report["problems"]
    return {each["weight_format"] for each in report["bindings"] if each["layers"]} - {None}


def refusal(report):
    (problem,) = report["problems"]
    return problem["message"]


@pytest.mark.parametrize(
    ("quantization", "spelling"),
    [
        (AWQ, "awq"),
        (AWQ, "awq_marlin"),
        (GPTQ, "gptq"),
        (GPTQ, "moe_wna16"),
        (compressed(scheme()), "compressed-tensors"),
    ],
)
def test_linears_and_experts_get_the_kernels(plan, quantization, spelling):
    report = plan(quantization, "--quantization", spelling, model=MOE)
    (name,) = formats(report)
    bound = {(each["kind"], each["backend"]) for each in report["bindings"] if each["weight_format"] == name}
    assert bound == {("quant", "triton_int4"), ("moe", "triton_int4")}


def test_weights_are_counted_at_their_packed_size(plan):
    projections, tables = 36 * 4096 * (6144 + 4096 + 3 * 12288), 2 * 151936 * 4096 * 2
    expected = projections * (0.5 + 2.5 / 128) + tables
    assert plan(AWQ)["memory"]["weights"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (GPTQ | {"desc_act": True}, {"gptq_g128_act_order"}),
        (GPTQ | {"desc_act": True, "static_groups": True}, {"gptq_g128"}),
        (GPTQ | {"format": "gptq_v2", "pack_dtype": "int32", "lm_head": False}, {"gptq_v2_g128"}),
        (GPTQ | {"dynamic": {r"+:.*\.1\.mlp": {"group_size": 32}}}, {"gptq_g128", "gptq_g32"}),
        (GPTQ | {"dynamic": {"-:.*down_proj": {}}}, {"gptq_g128", "unquantized"}),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.o_proj"]]}, {"gptq_g128", "unquantized"}),
        (AWQ | {"modules_to_not_convert": ["model.layers.0."]}, {"awq_g128", "unquantized"}),
        (compressed(scheme(), ignore=["re:.*self_attn.*"]), {"compressed_g32", "unquantized"}),
        (compressed(scheme(group_size=128, symmetric=False, actorder="weight")), {"compressed_asym_g128"}),
        (compressed(scheme(strategy="channel", group_size=None)), {"compressed_channel"}),
        (
            compressed(
                scheme() | {"format": "pack-quantized"},
                scheme("re:.*self_attn", type="float", num_bits=8, strategy="channel") | {"format": "float-quantized"},
                format="mixed-precision",
            ),
            {"compressed_g32", "fp8_channel"},
        ),
    ],
)
def test_the_config_settles_each_modules_format(plan, quantization, expected):
    assert formats(plan(quantization)) == expected


def test_an_early_autoawq_export_has_only_a_side_file(plan):
    fields = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    assert formats(plan(fields, side_file="quant_config.json")) == {"awq_g64"}


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (GPTQ | {"bits": 8}, "its bits is 8, and GPTQ is read only with 4"),
        (GPTQ | {"dynamic": {r".*\.7\.mlp": {"bits": 8}}}, "its bits is 8"),
        (GPTQ | {"group_size": 16}, "its group_size is 16, and GPTQ is read only with 128 or 64 or 32 or -1"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'its checkpoint_format is "marlin"'),
        (GPTQ | {"is_marlin_format": True}, "its is_marlin_format is true"),
        (GPTQ | {"pack_dtype": "int16"}, 'its pack_dtype is "int16"'),
        (GPTQ | {"lm_head": True}, "its lm_head is true"),
        (GPTQ | {"adapter": {"name": "lora"}}, "it has an adapter"),
        (GPTQ | {"dynamic": {"(": {}}}, "the quantization config is malformed"),
        (AWQ | {"version": "GEMV"}, 'its version is "gemv", and AWQ is read only with "gemm"'),
        (AWQ | {"zero_point": False}, "its zero_point is false"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (compressed(scheme(actorder="group")), 'its actorder is "group"'),
        (compressed(scheme(group_size=16)), "its group_size is 16"),
        (compressed(scheme(), format="marlin-24"), 'its format is "marlin-24"'),
        (compressed(scheme() | {"input_activations": {"num_bits": 8}}), "read only as W4A16"),
        (compressed(scheme(), scheme("re:.*down_proj", num_bits=8)), "reads model.layers.0.mlp.down_proj (pack-q"),
        (compressed(scheme(), ignore=["re:("]), "the quantization config is malformed"),
    ],
)
def test_what_is_not_read_is_refused_with_the_cause(plan, quantization, cause):
    assert cause in refusal(plan(quantization))


def test_the_other_methods_spelling_is_refused(plan):
    report = plan(AWQ, "--quantization", "gptq")
    assert "--quantization is gptq, but the checkpoint's weights are awq_g128" in refusal(report)


@pytest.mark.parametrize(
    ("quantization", "model", "cause"),
    [
        (GPTQ | {"desc_act": True}, DENSE, "gptq_g128_act_order scatters those that share a scale"),
        (AWQ, MOE, "give each of 4 ranks 192, which cuts awq_g128's scale block of 128"),
    ],
)
def test_a_split_through_groups_is_refused_with_a_fix(plan, quantization, model, cause):
    report = plan(quantization, "--tp-size", "4", model=model)
    assert cause in refusal(report)
    assert report["fixes"]


def test_pinning_the_kernel_leaves_an_unquantized_head_to_auto(plan):
    report = plan(AWQ, "--gemm-backend", "triton_int4")
    linears = {(each["weight_format"], each["backend"]) for each in report["bindings"] if each["kind"] == "quant"}
    assert linears == {("awq_g128", "triton_int4"), ("unquantized", "triton")}
    assert "--gemm-backend triton_int4 leaves the unquantized layers to auto: it does not offer them" in report["notes"]
