import pytest

from core import Engine
from core.errors import UsageError
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from tests.planning.support import DEEPSEEK, DENSE, FP8, MOE, NVFP4, SMALL, SPARSE

R1 = DEEPSEEK | FP8 | {"num_hidden_layers": 61}


@pytest.mark.parametrize(
    ("config", "flags", "cause", "fix"),
    [
        (DENSE | {"num_attention_heads": 28, "num_key_value_heads": 4}, "--tp 8", "28 attention heads", "--tp-size 4"),
        (DENSE | {"num_attention_heads": 48, "num_key_value_heads": 6}, "--tp 4", "6 KV heads", "--tp-size 2"),
        (DENSE | {"intermediate_size": 12292}, "--tp 8", "the 12292 output features of", "--tp-size 4"),
        (MOE | FP8, "--tp 4", "192, which cuts fp8_block's scale block of 128", "--ep-size 2"),
        (MOE | {"num_experts": 60}, "--tp 8 --ep 8", "60 experts do not divide into 8 groups", "--ep-size 4"),
        (MOE, "--tp 8 --dp 3 --enable-dp-attention", "does not divide into 3 DP-attention groups", "--dp-size 2"),
        (MOE, "--tp 8 --attn-dp-size 3", "does not divide into 3 DP-attention groups", "--attn-dp-size 2"),
        (MOE, "--tp 8 --nnodes 3", "does not divide into 3 nodes", "--nnodes 2"),
        (MOE, "--tp 4 --dp 2 --nnodes 2", "replicas (--dp-size) cannot span nodes", "add --enable-dp-attention"),
        (MOE, "--tp 8 --dp 2 --enable-dp-attention --attn-dp-size 4", "but the two differ", "drop --dp-size"),
        (DENSE, "--tp 2 --gpu-id-step 0", "which NCCL does not allow", "--dist-backend gloo"),
        (DENSE, "--tp 2000000000", "1024 is the most", "--tp-size"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_one_that_can(plan, model, config, flags, cause, fix):
    report = plan(model(config), "--gpu h200", flags)
    assert cause in report.refusal
    assert any(fix in each for each in report.fixes), report.fixes


def test_a_model_too_large_for_one_gpu_is_offered_the_fewest_that_hold_it(plan, model):
    assert plan(model(R1), "--gpu h200").fixes == ["use --tp-size 8"]
    assert plan(model(R1), "--gpu h100 --tp 8").fixes == ["use --tp-size 16 --nnodes 2"]


def test_a_rank_holds_its_shard_and_the_replicated_weights(plan, model):
    def per_rank(config, flags):
        report = plan(model(config), "--gpu b200", flags).json
        return report["memory"]["weights"], report["kv"]["bytes_per_token"]

    (whole, cache), norms = per_rank(DENSE, ""), 2 * (73 * 4096 + 72 * 128)
    assert per_rank(DENSE, "--tp 8") == ((whole - norms) // 8 + norms, cache // 8)
    assert per_rank(DENSE, "--tp 16")[1] == cache // 8
    assert per_rank(DENSE, "--tp 8 --attn-dp-size 8") == per_rank(DENSE, "--dp 8") == (whole, cache)
    assert per_rank(DEEPSEEK, "--tp 8 --ep 8") == per_rank(DEEPSEEK, "--tp 8")


def test_dp_attention_groups_divide_the_limits_of_a_step(plan, model):
    report = plan(model(MOE), "--gpu h200 --tp 8 --dp 8 --enable-dp-attention --max-running-requests 64").json
    assert (report["max_running_requests"], report["chunked_prefill_size"]) == (8, 1024)
    assert report["layout"].items() >= {"tp": 8, "attention_dp": 8, "replicas": 1, "collectives": "nccl"}.items()


def test_both_spellings_of_dp_attention_may_be_given(plan, model):
    layout = plan(model(MOE), "--gpu h200 --tp 2 --dp 2 --enable-dp-attention --attn-dp-size 2").json["layout"]
    assert (layout["attention_dp"], layout["replicas"]) == (2, 1)


def test_ranks_that_share_a_gpu_cannot_each_take_all_of_it(model):
    flags = {"gpu": "h200", "tp_size": 2, "dist_backend": "gloo", "gpu_id_step": 0}
    plan = run_planner(make_settings({"model_path": str(model(DENSE))} | flags, {}), discover(), to_serve=False).plan
    assert 2 * (plan.memory.weights + plan.kv.max_tokens * plan.kv.bytes_per_token) < 141e9


def test_one_fix_covers_many_pins(plan, model):
    pins = "--moe-runner-backend flashinfer_trtllm --fp4-gemm-backend flashinfer_cutlass --nsa-decode-backend trtllm"
    report = plan(model(DEEPSEEK | SPARSE, NVFP4), "--gpu h200 --tp 8 --page-size 16 --kv-cache-dtype bfloat16", pins)
    assert report.fixes[0] == "drop --nsa-decode-backend, --moe-runner-backend, --fp4-gemm-backend"


def test_a_missing_address_is_a_note_in_a_plan_and_an_error_when_serving(core, plan, model):
    flags = model(SMALL), "--device cpu --load-format dummy --tp 2 --nnodes 2"
    assert "every node needs --dist-init-addr" in plan(*flags).notes
    assert core("serve", *flags)[::2] == (
        2,
        "core: --nnodes 2 needs --dist-init-addr HOST:PORT, an address of node 0\n",
    )
    assert "takes HOST:PORT" in core("plan", *flags, "--dist-init-addr node0")[2]


def test_the_python_engine_has_one_node(model):
    with pytest.raises(UsageError, match="for several, use `core serve`"):
        Engine(model(SMALL), device="cpu", load_format="dummy", tp_size=2, nnodes=2, dist_init_addr="127.0.0.1:1")


def test_a_split_that_cannot_be_made_is_one_cause_and_hides_no_other(plan, model):
    report = plan(model(DEEPSEEK, NVFP4), "--gpu h200 --tp 6 --fp4-gemm-backend flashinfer_cutlass")
    split, pin = report.refusal.splitlines()
    assert "128 attention heads" in split and "experts.0.gate_proj" in split
    assert pin.endswith("cannot run device sm90 (it takes sm100, sm103, sm120)")
