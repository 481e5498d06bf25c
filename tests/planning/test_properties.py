"""Random commands over models, profiles and flags. `PLAN_SEEDS=1000` tries a thousand of each kind."""

import json
import os
import random
import shlex
from functools import cache
from importlib.metadata import entry_points
from itertools import pairwise

import pytest

from core import SamplingParams
from core.cli.arguments import read_invocation
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.plugins.registry import GROUP, collect, discover
from core.testing.drafts import PAIRS
from core.testing.models import FAMILIES, QUANTIZED, generate, write_quantized
from tests.planning.support import DEEPSEEK, DENSE, FP8, MOE, NVFP4, PROFILES, SPARSE

SEEDS = int(os.environ.get("PLAN_SEEDS", 0))
REGISTRY = discover()
PLUGINS = [(each.dist.name, each) for each in entry_points(group=GROUP)]

MTP = {"num_nextn_predict_layers": 1}
CONFIGS = [
    DENSE | {"num_hidden_layers": 8},
    DENSE | {"num_hidden_layers": 4, "num_attention_heads": 28, "num_key_value_heads": 4},
    MOE | {"num_hidden_layers": 4},
    DEEPSEEK | MTP,
    DEEPSEEK | MTP | SPARSE,
    {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": {"num_hidden_layers": 12}},
    {"architectures": ["Gemma3nForCausalLM"], "num_hidden_layers": 10, "num_kv_shared_layers": 5},
]
# Each pin, and the sites of the plan that it must govern unless a pin before it does.
PINS = {
    "--speculative-draft-attention-backend": {"role": ["draft"], "kind": ["attention"]},
    "--speculative-moe-runner-backend": {"role": ["draft"], "kind": ["moe"]},
    "--prefill-attention-backend": {"role": ["target"], "phase": ["prefill"]},
    "--decode-attention-backend": {"role": ["target"], "phase": ["decode", "verify"]},
    "--attention-backend": {"role": ["target"], "kind": ["attention"]},
    "--fp8-gemm-backend": {"role": ["target"], "kind": ["quant"], "weight_format": ["fp8_block", "fp8_tensor"]},
    "--fp4-gemm-backend": {"role": ["target"], "kind": ["quant"], "weight_format": ["nvfp4"]},
    "--moe-runner-backend": {"role": ["target"], "kind": ["moe"]},
}
ANYWHERE = {
    "--dtype": ["float16", "bfloat16", "float32"],
    "--kv-cache-dtype": ["fp8_e4m3", "bf16", "float16", "fp8_e5m2"],
    "--quantization": ["fp8", "modelopt_fp4"],
    "--page-size": [1, 3, 16, 64],
    "--tp-size": [2, 2, 3, 4, 8],
    "--ep-size": [2, 4],
    "--attn-dp-size": [2, 4],
    "--max-running-requests": [1, 5],
    "--speculative-algorithm": ["EAGLE", "NGRAM", "NGRAM", "EAGLE3"],
    "--speculative-num-steps": [1, 4, 40],
    "--speculative-eagle-topk": [2, 4],
    "--speculative-num-draft-tokens": [1, 2, 8, 50],
    "--nsa-decode-backend": ["torch", "triton", "trtllm", "flashmla_kv", "fa3"],
    "--swa-full-tokens-ratio": [0.01, 1],
    "--disable-radix-cache": ["true"],
    "--moe-a2a-backend": ["deepep", "none", "torch"],
}
ON_A_GPU = {
    **{pin: ["triton", "flashinfer", "trtllm_mla", "nsa", "torch", "fa3"] for pin in PINS if "attention" in pin},
    **{pin: ["triton", "cutlass", "flashinfer_cutlass", "flashinfer_trtllm"] for pin in PINS if "attention" not in pin},
    "--assume": ["flashinfer-python==0.6.3", "flashinfer-python==0.4.1", "triton==3.1", "sglang-kernel==0.3"],
    "--exclude-backend": ["attention:triton", "moe:triton", "attention:flashinfer"],
    "--context-length": [1, 4096, 32768, 10**6],
    "--mem-fraction-static": [0.05, 0.7, 1],
    "--max-total-tokens": [1, 5000, 10**9],
    "--chunked-prefill-size": [-1, 1, 10**6],
    "--nnodes": [2],
    "--dp-size": [2, 8],
    "--enable-dp-attention": ["true"],
}
ON_A_CPU = {
    "--attention-backend": ["torch", "triton"],
    "--context-length": [2, 24, 100, 10**4],
    "--max-total-tokens": [1, 20, 64, 500],
    "--chunked-prefill-size": [-1, 1, 7],
    "--load-format": ["dummy"],
    "--disable-hybrid-swa-memory": ["true"],
}


def some_flags(rng, choices, most):
    return {name: str(rng.choice(choices[name])) for name in rng.sample(list(choices), rng.randint(0, most))}


def spelt(flags):
    return [f"{name}={value}" for name, value in flags.items()]


def assert_honoured(flags, report):
    for binding in report["bindings"]:
        governing = (pin for pin in PINS if pin in flags and all(binding[k] in v for k, v in PINS[pin].items()))
        assert binding["backend"] == flags.get(next(governing, None), binding["backend"])
    kept = {"--context-length": report["context_length"], "--page-size": report["kv"]["page_size"]}
    assert all(int(flags.get(name, value)) == value for name, value in kept.items())
    assert report["kv"]["tokens"] >= report["context_length"] and report["full_length_requests"]


@pytest.mark.parametrize("seed", range(SEEDS or 30))
def test_any_command_gets_a_plan_that_honours_its_flags_or_a_refusal(core, plan, model, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("core.cli.main.discover", lambda: REGISTRY)
    config, (quantization, exported) = rng.choice(CONFIGS), rng.choice([({}, None), (FP8, None), ({}, NVFP4)])
    bare = model(config | quantization, exported), "--gpu", rng.choice(list(PROFILES))
    flags = some_flags(rng, ANYWHERE | ON_A_GPU, 6)
    flags |= {pin: rng.choice(ON_A_GPU[pin]) for pin in rng.sample(list(PINS), rng.randint(0, 2))}
    report = plan(*bare, *spelt(flags), "--explain")  # It plans each fix again.

    if report.status == 0:
        assert_honoured(flags, report.json)
    else:
        assert report.fixes or plan(*bare).status == 3, f"only flags are at fault: {flags}\n{report.refusal}"
    for arguments in (fix["args"] for fix in report.json["fixes"][:1]):
        assert_honoured(dict(pairwise(arguments)), plan(shlex.join(arguments)).json)
    assert core("plan", *bare, *spelt(flags), "--explain")[0] == report.status

    monkeypatch.setattr("core.cli.main.discover", lambda: collect(rng.sample(PLUGINS, len(PLUGINS))))
    assert json.loads(core("plan", *bare, *spelt(flags), "--explain --json")[1]) == report.json


@pytest.fixture(scope="module")
def checkpoint(tiny, pair, tmp_path_factory):
    """`checkpoint(name)` is the arguments that name a tiny model, and its draft if it has one."""

    @cache
    def arguments(name):
        if name in PAIRS:
            return [str(pair(name).folder), *(f"--{key}={value}" for key, value in pair(name).flags.items())]
        if name in FAMILIES:
            return [str(tiny(name)[0])]
        write_quantized(folder := tmp_path_factory.mktemp("quantized"), name)
        return [str(folder)]

    return arguments


@pytest.mark.parametrize("seed", range(SEEDS or 20))
def test_every_plan_that_a_cpu_accepts_builds_and_generates(checkpoint, seed):
    """If the command is refused, the plan is that of one of its fixes."""
    rng = random.Random(seed)
    names = [*FAMILIES, *QUANTIZED, *PAIRS, *PAIRS] if SEEDS else ["qwen3-moe", "gemma3", "sparse_mtp", "eagle3"]
    words = [*checkpoint(rng.choice(names)), "--device=cpu", *spelt(some_flags(rng, ANYWHERE | ON_A_CPU, 6))]
    asked = read_invocation(words, {}, REGISTRY, to_serve=True)
    result = run_planner(asked.settings, REGISTRY, to_serve=True, extras=asked.extras)
    if not result.plan:
        assert result.fixes, f"{shlex.join(words)}\n{to_text(result)}"
        result = run_planner(rng.choice(result.fixes).settings, REGISTRY, to_serve=True)

    # Up to the last position of a short context.
    length = min(result.plan.context_length, 30)
    count = min(length - 1, 6)
    prompts = [rng.choices(range(12), k=length - count), [1], [2]]
    outputs = generate(result.plan, prompts, SamplingParams(temperature=0, max_tokens=count, ignore_eos=True))
    assert [len(each.token_ids) for each in outputs] == [count] * 3, to_text(result)
