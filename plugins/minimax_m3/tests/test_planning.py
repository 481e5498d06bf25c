"""`core plan` at MiniMax-M3's published sizes."""

import json

import pytest

from core.cli.main import main

FROM_LAYER_3 = [0] * 3 + [1] * 57
SPARSE = {"sparse_index_dim": 128, "sparse_num_index_heads": 4, "sparse_topk_blocks": 16, "sparse_block_size": 128}
SPARSE |= {"sparse_attention_freq": FROM_LAYER_3, "sparse_disable_index_value": FROM_LAYER_3}
TEXT = {"hidden_size": 6144, "num_hidden_layers": 60, "vocab_size": 200064, "max_position_embeddings": 2**20}
TEXT |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "hidden_act": "swigluoai"}
TEXT |= {"rotary_dim": 64, "partial_rotary_factor": 0.5, "num_local_experts": 128, "num_experts_per_tok": 4}
TEXT |= {"intermediate_size": 3072, "dense_intermediate_size": 12288, "shared_intermediate_size": 3072}
TEXT |= {"moe_layer_freq": FROM_LAYER_3, "num_nextn_predict_layers": 1}
EAGLE3 = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
EAGLE3 |= {"hidden_size": 6144, "intermediate_size": 12288, "num_attention_heads": 64, "num_key_value_heads": 8}
EAGLE3 |= {"head_dim": 128, "vocab_size": 200064, "max_position_embeddings": 2**20}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(flags="", sparse=(), **text):
        text = TEXT | {"sparse_attention_config": SPARSE | dict(sparse)} | text
        config = {"architectures": ["MiniMaxM3SparseForConditionalGeneration"], "torch_dtype": "bfloat16"}
        (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text}))
        (draft := tmp_path / "draft").mkdir()
        (draft / "config.json").write_text(json.dumps(EAGLE3))
        flags = flags.replace("DRAFT", f"--speculative-draft-model-path {draft}")
        main(["plan", str(tmp_path), "--gpu", "h200", "--tp", "8", "--json", *flags.split()])
        return json.loads(capsys.readouterr().out)

    return run


def attention_backends(report):
    """The backends of a dense layer, and those of a sparse one."""
    assert report["ok"], report["problems"]
    bindings = [each for each in report["bindings"] if each["kind"] == "attention"]
    return [{each["backend"] for each in bindings if layer in each["layers"]} for layer in (2, 3)]


@pytest.mark.parametrize(("kv_dtype", "kv_bytes"), [("bfloat16", 2), ("fp8_e4m3", 1)])
def test_only_the_sparse_layers_pay_for_index_keys(plan, kv_dtype, kv_bytes):
    report = plan(f"--kv-cache-dtype {kv_dtype}")
    dense, sparse = attention_backends(report)
    assert sparse == {"msa"} and "msa" not in dense
    assert report["kv"]["bytes_per_token"] == 60 * 2 * 128 * kv_bytes + 57 * 128 * 2
    assert 2 * 425e9 < 8 * report["memory"]["weights"] < 2 * 430e9


@pytest.mark.parametrize(
    ("pinned", "expected", "left"), [("triton", "msa", "block_sparse"), ("msa_torch", "msa_torch", "gqa")]
)
def test_a_pin_applies_to_the_layers_that_its_backend_can_run(plan, pinned, expected, left):
    report = plan(f"--attention-backend {pinned}")
    dense, sparse = attention_backends(report)
    assert sparse == {expected} and {pinned} in (dense, sparse)
    assert any(f"leaves the {left} layers to auto" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"flags": "--speculative-algorithm NEXTN"}, "MTP"),
        ({"flags": "--speculative-algorithm EAGLE3 --speculative-eagle-topk 2 DRAFT"}, "cannot run mask tree"),
        ({"sparse": {"sparse_num_index_heads": 8}}, "sparse_num_index_heads is 8"),
        ({"sparse": {"sparse_local_block": 2}}, "sparse_local_block is 2"),
        ({"sparse": {"sparse_index_dim": 32}}, "sparse_index_dim is 32"),
        ({"sparse": {"sparse_disable_index_value": 0}}, "sparse_disable_index_value"),
        ({"rotary_dim": 128}, "rotary_dim is 128"),
        ({"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(plan, changes, cause):
    report = plan(**changes)
    assert not report["ok"] and cause in report["problems"][0]["message"]
