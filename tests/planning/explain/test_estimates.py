"""`--workload`: estimates against recorded measurements, and how they follow the plan."""

import json
import random
import subprocess
import sys
from collections import deque
from functools import cache
from itertools import accumulate
from statistics import fmean

import pytest

from core.api import GPUProfile
from core.backends.triton.attention import cascade
from core.planning.estimate import efficiencies
from core.planning.estimate.kernels import Call
from core.planning.estimate.serving import Estimator
from core.planning.estimate.steps import NOTHING, Batch
from core.planning.estimate.workload import Targets, Workload, read_numbers
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from tests.planning.support import DEEPSEEK, DENSE, FP8, MOE, plugin

SINGLE, FEW, BATCH = (f"concurrency={n},input=1024,output={out}" for n, out in [(1, 256), (8, 256), (64, 1024)])
PREFILL, LONG = "concurrency=4,input=8192,output=1", "concurrency=2,input=30000,output=256"
FIXED_DRAFTS = "--speculative-algorithm NGRAM --speculative-draft-length fixed"
ONE_RANK = {"num_attention_heads": 16, "intermediate_size": 2304, "moe_intermediate_size": 256}
R1_CUT = DEEPSEEK | FP8 | ONE_RANK | {"num_hidden_layers": 8, "first_k_dense_replace": 1}


@pytest.fixture
def estimate(plan, model):
    def run(config, workload, flags="", gpu="h200"):
        return plan(model(config), f"--gpu {gpu} --workload {workload}", flags).json["estimate"]

    return run


@pytest.mark.parametrize(
    ("config", "gpu", "measured"),
    [
        (DENSE, "h200", {SINGLE: 247, FEW: 1462, BATCH: 6455, LONG: 131, PREFILL: 38_192 / 8192}),
        (DENSE | FP8, "h200", {SINGLE: 380, FEW: 2056, BATCH: 8276, LONG: 166, PREFILL: 55_982 / 8192}),
        (MOE | FP8, "h200", {SINGLE: 583, FEW: 1456, BATCH: 5163, LONG: 183, PREFILL: 72_098 / 8192}),
        (R1_CUT, "h200", {SINGLE: 1016, BATCH: 16_587}),
        (DENSE, "h100", {SINGLE: 185, FEW: 1147, BATCH: 5111, PREFILL: 38_581 / 8192}),
    ],
)
def test_throughput_is_within_15_percent_of_the_recorded_measurements(estimate, config, gpu, measured):
    found = {load: estimate(config, load, gpu=gpu)["output_tokens_per_s"] for load in measured}
    assert found == pytest.approx(measured, rel=0.15)


def test_latencies_are_near_the_recorded_ones_and_add_up_to_the_throughput(estimate):
    assert estimate(DENSE, SINGLE)["per_token_ms"] == pytest.approx(3.95, rel=0.15)
    assert estimate(DENSE, PREFILL)["first_token_ms"] == pytest.approx(861, rel=0.15)
    batch = estimate(DENSE, BATCH)
    assert batch["first_token_ms"] == pytest.approx(770, rel=0.15)
    seconds = (batch["first_token_ms"] + 1023 * batch["per_token_ms"]) / 1000
    assert batch["output_tokens_per_s"] == pytest.approx(64 * 1024 / seconds)


@pytest.mark.parametrize(
    ("workload", "flags", "gpu", "figure", "bound"),
    [
        (SINGLE, "", "h200", "per_token", "weights"),
        (SINGLE, "", "h200", "first_token", "arithmetic"),
        ("concurrency=32,input=16000,output=8000", "", "h200", "per_token", "KV"),
        ("concurrency=64,input=128,output=256,prefix=4096", "", "h200", "per_token", "weights"),
        (SINGLE, "--tp 8", "l40s", "first_token", "collectives"),
        (SINGLE, "--disable-cuda-graph", "b200", "per_token", "launches"),
        ("concurrency=256,input=4,output=4", "", "h200", "first_token", "the HTTP process"),
        ("rate=5000,input=4,output=1", "", "h200", "throughput", "the HTTP process"),
        (BATCH, "--max-total-tokens 8192", "h200", "throughput", "KV capacity"),
        (BATCH, "--max-running-requests 4", "h200", "first_token", "the request limit"),
    ],
)
def test_each_figure_names_its_bound(estimate, workload, flags, gpu, figure, bound):
    assert estimate(DENSE, workload, flags, gpu)[f"{figure}_bound"] == bound


def test_replicas_multiply_throughput_and_stages_do_not_shorten_a_token(estimate):
    two = estimate(DENSE, "concurrency=16,input=1024,output=256", "--dp 2")
    assert two["output_tokens_per_s"] == pytest.approx(2 * estimate(DENSE, FEW)["output_tokens_per_s"])
    staged, plain, sharded = (estimate(DENSE, SINGLE, flags)["per_token_ms"] for flags in ("--pp 2", "", "--tp 2"))
    assert staged > plain > sharded > plain / 2


def test_the_estimate_reads_a_shared_prefix_once_when_the_kernel_does():
    assumed = efficiencies.CASCADE_SEQUENCES, efficiencies.CASCADE_POSITIONS
    assert assumed == (cascade._FEWEST_SEQUENCES, cascade._SHORTEST_PREFIX)


def test_a_prefix_costs_prefill_only_without_the_prefix_cache(estimate):
    load = "concurrency=1,input=128,output=8,prefix=8064"
    whole = estimate(DENSE, "concurrency=1,input=8192,output=8")["first_token_ms"]
    assert estimate(DENSE, load, "--disable-radix-cache")["first_token_ms"] == pytest.approx(whole)
    assert estimate(DENSE, load)["first_token_ms"] < whole / 10


def test_speculation_divides_a_slower_step_by_the_accept_length(estimate):
    once, twice = (estimate(DENSE, f"{SINGLE},accept={n}", FIXED_DRAFTS) for n in (1, 2))
    assert once["per_token_ms"] == pytest.approx(2 * twice["per_token_ms"])
    assert once["per_token_ms"] > estimate(DENSE, SINGLE)["per_token_ms"]


def test_adaptive_drafts_are_skipped_when_they_lose_and_kept_when_they_pay(estimate):
    def per_token(accept, flags):
        return estimate(DENSE, f"concurrency=64,input=128,output=256,accept={accept}", flags)["per_token_ms"]

    adaptive = "--speculative-algorithm NGRAM"
    assert per_token(1, adaptive) == pytest.approx(per_token(1, ""), rel=0.02)
    assert per_token(1, adaptive) < per_token(1, FIXED_DRAFTS)
    assert per_token(4, adaptive) <= per_token(4, FIXED_DRAFTS) < per_token(1, "")


def test_a_lone_request_waits_for_all_its_chunks_which_a_pipeline_overlaps(estimate):
    load = "concurrency=1,input=30000,output=256"
    chunked, whole, staged = (estimate(DENSE, load, each) for each in ("", "--chunked-prefill-size -1", "--pp 4"))
    assert chunked["first_token_ms"] == pytest.approx(whole["first_token_ms"], rel=0.02)
    assert chunked["per_token_ms"] == pytest.approx(whole["per_token_ms"])
    # Four chunks pass four stages in seven turns, of the sixteen that they take one after another.
    assert staged["first_token_ms"] == pytest.approx(whole["first_token_ms"] * 7 / 16, rel=0.1)


def test_mla_pays_for_the_cached_prefix_that_it_attends_to(estimate):
    found = estimate(R1_CUT, "concurrency=32,input=128,output=64,prefix=4096")
    assert found["output_tokens_per_s"] == pytest.approx(8250, rel=0.15)
    # A layer's recorded time for 8 x 128 tokens after 4,096 is 281 to 373 microseconds.
    after, fresh = (estimate(R1_CUT, f"concurrency=1,input=128,output=1,prefix={n}") for n in (8 * 4096, 0))
    assert 281 < (after["first_token_ms"] - fresh["first_token_ms"]) * 1000 / 8 < 373


def test_random_arrivals_slow_down_with_the_rate_until_the_server_falls_behind(estimate):
    light, heavy, flood = (estimate(DENSE, f"rate={rate},input=1024,output=256") for rate in (0.1, 12, 1000))
    assert light["per_token_ms"] == pytest.approx(estimate(DENSE, SINGLE)["per_token_ms"], rel=0.05)
    assert heavy["output_tokens_per_s"] == 12 * 256 and not heavy["notes"]
    assert heavy["running_requests"] == pytest.approx(12 * 0.255 * heavy["per_token_ms"], rel=0.01)  # Little's law.
    assert light["first_token_ms"] < heavy["first_token_ms"] < flood["first_token_ms"]
    assert flood["requests_per_s"] < 40 and "falls behind" in flood["notes"][0]


def simulate(rate, prompt, reply, step_seconds):
    """Return the mean milliseconds to the first token and per token, under chunked prefill in order of arrival."""
    rng, now, steps = random.Random(0), 0.0, 0
    coming = deque(accumulate(rng.expovariate(rate) for _ in range(2000)))
    prefilling, decoding, firsts, later = deque(), deque(), [], []
    while coming or prefilling or decoding:
        now = now if prefilling or decoding else max(now, coming[0])
        while coming and coming[0] <= now:
            prefilling.append([coming.popleft(), prompt])
        budget, done = 8192, []
        while budget and prefilling:
            taken = min(budget, prefilling[0][1])
            budget, prefilling[0][1] = budget - taken, prefilling[0][1] - taken
            done += [] if prefilling[0][1] else [prefilling.popleft()[0]]
        now, steps = now + step_seconds(len(decoding), 8192 - budget), steps + 1
        while decoding and decoding[0][0] == steps:
            later.append((now - decoding.popleft()[1]) / (reply - 1))
        firsts += [now - each for each in done]
        decoding += [(steps + reply - 1, now)] * len(done)
    return 1e3 * fmean(firsts), 1e3 * fmean(later)


@pytest.mark.parametrize(("rate", "prompt", "reply"), [(20, 1024, 256), (0.7, 20_000, 100), (5, 4096, 16)])
def test_the_waits_of_random_arrivals_are_those_of_a_simulated_schedule(model, rate, prompt, reply):
    result = run_planner(
        make_settings({"model_path": str(model(DENSE)), "gpu": "h200"}, {}), discover(), to_serve=False
    )
    estimator = Estimator(result.plan, result.device, Workload(input=prompt, output=reply, rate=rate))

    @cache
    def step_seconds(decoding, tokens):
        decode = Call(decoding, decoding, prompt + reply / 2, prompt + reply / 2)
        prefill = Call(tokens, max(tokens / prompt, 1), 0, prompt) if tokens else NOTHING
        return estimator.timer.time(Batch(decode, prefill)).seconds

    found = estimator.busiest(Targets(), rate)
    simulated = simulate(rate, prompt, reply, step_seconds)
    assert (found.first_token_ms, found.per_token_ms) == pytest.approx(simulated, rel=0.2)


def test_what_was_never_measured_is_marked(estimate, core, model):
    assert estimate(DENSE, SINGLE)["unmeasured"] == []
    assert estimate(DENSE, SINGLE, "--tp 2", "b200")["unmeasured"] == ["the b200", "several GPUs"]
    assert "never been measured with the l40s" in core("plan", model(DENSE), "--gpu l40s --workload", SINGLE)[1]


def test_a_tuning_tables_timing_replaces_the_estimate_of_its_kernel(estimate, tmp_path):
    def with_down_projection_taking(microseconds):
        timing = {"backend": "quant:triton", "site": "quant bfloat16 unquantized", "microseconds": {1: microseconds}}
        timings = [timing | {"sizes": {"rows": 4096, "columns": 12288}}]
        table = {"schema": 1, "architecture": "sm90", "device": "NVIDIA H200", "choices": [], "timings": timings}
        (tmp_path / "table.json").write_text(json.dumps(table))
        return estimate(DENSE, SINGLE, f"--gemm-backend triton --tuning-table {tmp_path}/table.json")["per_token_ms"]

    assert with_down_projection_taking(130) - with_down_projection_taking(30) == pytest.approx(36 * 0.1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workload input=1,output=1", "either concurrency or rate"),
        (f"--workload {SINGLE},rate=1", "either concurrency or rate"),
        (f"--workload {SINGLE},prefx=1", "did you mean prefix?"),
        (f"--workload {SINGLE},input=2", "gives input twice"),
        (f"--workload {SINGLE},prefix=1.5", "prefix must be a whole number"),
        ("--workload rate=1,input=1,024,output=1", "write 1,024 without one"),
        ("--workload rate=1,input:8,output=1", "pairs of NAME=NUMBER, not 'input:8'"),
        ("--workload rate=1,input=8k,output=1", "in digits, not '8k'"),
        ("--workload rate=nan,input=1,output=1", "rate takes a positive number"),
        (f"--workload {SINGLE} --context-length 1024", "1,280 tokens, but the context is 1,024"),
        (f"--workload {SINGLE} --speculative-algorithm NGRAM", "state an accept length"),
        (f"--workload {SINGLE},accept=99 --speculative-algorithm NGRAM", "a step yields at most"),
        (f"--workload {SINGLE} --gpu all", "add --search"),
        ("--prices h200=3", "--prices needs --search"),
    ],
)
def test_a_workload_that_cannot_be_estimated_is_a_usage_error(core, model, flags, cause):
    status, _, errors = core("plan", model(DENSE), "--gpu h200", flags)
    assert status == 2 and cause in errors


def test_pairs_are_read_as_people_type_them():
    for text in ("rate=2/s, ISL=8, OSL=4,", "rate = 2 input = 8 output = 4", "rate=2;input=8;output=4\n"):
        assert Workload.parse(text) == Workload(rate=2, input=8, output=4)
    assert Targets.parse("ttft=500 ms per-token-ms=30ms") == Targets(500, 30)
    assert read_numbers("h200=$3.20,4090d=1", "--prices", ["h200", "4090d"]) == {"h200": 3.2, "4090d": 1}


def test_a_profile_without_a_peak_rate_is_not_guessed(install, core, model):
    install(acme=plugin(GPUProfile("a30", "sm80", 24_576, 933)))
    status, _, errors = core("plan", model(DENSE), "--gpu a30 --workload", SINGLE)
    assert status == 2 and "TFLOP/s of the a30 are not known" in errors


def test_an_estimate_imports_no_torch(model):
    code = "import sys; from core.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "plan", model(DENSE), "--gpu=h200", "--workload", SINGLE]
    assert "Estimate for" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
