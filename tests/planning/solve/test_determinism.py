"""What a plan with `--enable-deterministic-inference` chooses, and what it refuses."""

import pytest

from tests.planning.support import DEEPSEEK, DENSE, FP8, MOE, SPARSE, attention, attention_offer, plugin

FLAG = "--enable-deterministic-inference"


def test_backends_that_do_not_declare_it_are_passed_over(install, plan, model):
    install(acme=plugin(attention()))
    assert plan(model(MOE | FP8), "--gpu h200").backends("attention") == {"acme"}
    report = plan(model(MOE | FP8), "--gpu h200", FLAG)
    assert report.json["deterministic"] and report.json["graph_batch_sizes"]
    assert {(each["backend"], each["tokens"]) for each in report.json["bindings"]} == {("triton", None)}
    pinned = plan(model(MOE | FP8), "--gpu h200 --attention-backend acme", FLAG)
    assert "pins acme, which cannot run in deterministic mode" in pinned.refusal and f"drop {FLAG}" in pinned.fixes


def test_all_phases_need_the_same_backend(install, plan, model):
    install(acme=plugin(attention(offers=[attention_offer(phase="prefill", batch_invariant=True)])))
    report = plan(model(DENSE), "--gpu h200", FLAG)
    assert "has acme for prefill and triton for decode" in report.refusal
    assert "use --exclude-backend attention:acme" in report.fixes


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (DEEPSEEK | FP8, "", "attention (prefill, decode): no backend fits"),
        (DEEPSEEK | FP8 | SPARSE, "", "this DeepseekV32ForCausalLM is not batch-invariant"),
        (DENSE, "--enable-lora --max-lora-rank 16 --lora-target-modules all", "cannot be kept with LoRA"),
        (DENSE, "--is-embedding", "is not supported for embeddings"),
        (DENSE, "--speculative-algorithm NGRAM --speculative-eagle-topk 2", "attention (verify): no backend fits"),
    ],
)
def test_what_is_not_invariant_is_refused_by_name(plan, model, config, flags, cause):
    report = plan(model(config), "--gpu h200", flags, FLAG)
    assert cause in report.refusal and f"drop {FLAG}" in report.fixes


def test_a_tuning_table_is_set_aside(plan, model, tmp_path):
    (table := tmp_path / "table.json").write_text(
        '{"schema": 1, "architecture": "sm90", "device": "NVIDIA H200", "choices": []}'
    )
    assert "--tuning-table has no effect" in plan(model(DENSE), "--gpu h200 --tuning-table", table, FLAG).notes
