"""Tests the start-up probe: which steps it tries, what it says of a fault, and when it trusts an earlier pass."""

import importlib
import logging
import sys
from pkgutil import resolve_name

import pytest
import torch
from msgspec.structs import replace

from core.api.tuning import choose_first
from core.engine.worker.startup import build, probe_cache
from core.engine.worker.startup.probe import Prober
from core.errors import CoreError, ProbeError
from core.plan import KINDS, Tuned
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.testing.kernels import recurrent_need
from tests.planning.support import DEEPSEEK, FP8, MOE, SPARSE, write_model

CPU = torch.device("cpu")
KERNELS = """
import torch

from core.backends.torch import attention, linear, moe, recurrent

WRONG = range(0)

def linear_kernel(need, context):
    kernel = linear.{linear}(need, context)
    run = kernel.run
    kernel.run = lambda weights, x: run(weights, x) * (2 if len(x) in WRONG else 1)
    return kernel

def moe_kernel(need, context):
    kernel = moe.{moe}(need, context)
    run = kernel.run
    kernel.run = lambda weights, x, logits: run(weights, x, logits) * (2 if len(x) in WRONG else 1)
    return kernel

def attention_kernel(need, context):
    kernel = attention.{attention}(need, context)
    run = kernel.run

    def wrong(queries, cache, batch, out):
        run(queries, cache, batch, out)
        out *= 2 if len(queries) in WRONG else 1

    kernel.run = wrong
    return kernel

class Recurrent(recurrent.TorchRecurrent):
    def run(self, weights, inputs, state, batch, out):
        super().run(weights, inputs, state, batch, out)
        if len(out) in WRONG:
            state.ssm[batch.slots] = 0

def greedy_kernel(need, context):
    raise torch.OutOfMemoryError
"""


def planned(folder, **flags):
    return run_planner(make_settings({"model_path": str(folder), **flags}, {}), discover(), to_serve=False).plan


@pytest.fixture(scope="module")
def plan(tiny):
    return planned(tiny("mixtral")[0], device="cpu", dtype="float32")


@pytest.fixture
def acme(tmp_path, monkeypatch, plan):
    """A module of kernels, which are wrong for the token counts in its `WRONG`."""
    factories = {kind: binding_of(plan, kind).factory.partition(":")[2] for kind in ("quant", "moe", "decode")}
    source = KERNELS.format(linear=factories["quant"], moe=factories["moe"], attention=factories["decode"])
    (tmp_path / "acme_kernels.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    yield importlib.import_module("acme_kernels")
    del sys.modules["acme_kernels"]


def binding_of(plan, kind):
    return next(each for each in plan.bindings if kind in (each.kind, each.phase))


def start(plan, kind="quant", factory=None):
    factory = factory or {"quant": "linear_kernel", "moe": "moe_kernel"}.get(kind, "attention_kernel")
    binding = replace(binding_of(plan, kind), backend="acme", factory=f"acme_kernels:{factory}")
    prober = Prober(plan, CPU, lambda failure: None)
    with torch.inference_mode():
        prober.probed_kernel(binding, build.build_context(plan, CPU))
    return prober


@pytest.mark.parametrize(
    ("kind", "wrong", "bucket"),
    [
        ("quant", range(33, 65), r"steps of 33 to 64 tokens \(tried with 33\)"),
        ("quant", range(64, 65), r"steps of 33 to 64 tokens \(tried with 64\)"),
        ("moe", range(9, 17), "steps of 9 to 16 tokens"),
        ("prefill", range(65, 129), "steps of 65 to 128 tokens"),
        ("decode", range(5, 9), "batches of 5 to 8 sequences"),
    ],
)
def test_a_kernel_that_is_wrong_in_one_bucket_is_refused_at_every_start(acme, plan, kind, wrong, bucket):
    acme.WRONG = wrong
    for _ in range(2):
        with pytest.raises(ProbeError, match=f"acme failed its probe for target .*, in {bucket}") as raised:
            start(plan, kind)
        assert raised.value.backend == f"{binding_of(plan, kind).kind}:acme"


def test_a_later_start_tries_only_one_small_step(acme, plan):
    assert start(plan).steps_checked > 10
    again = start(plan)
    assert (again.steps_checked, again.kernels_cached) == (1, 1)
    acme.WRONG = range(1000)
    with pytest.raises(ProbeError):
        start(plan)


@pytest.mark.parametrize("change", ["source", "library", "hardware", "tuning", "option", "bounds"])
def test_a_pass_is_not_trusted_after_a_change(acme, plan, change, monkeypatch):
    start(plan)
    match change:
        case "source":
            with open(acme.__file__, "a") as file:  # noqa: PTH123
                file.write("# Edited.\n")
        case "library":
            plan = replace(plan, libraries=plan.libraries | {"triton": "99"})
        case "hardware":
            monkeypatch.setattr(probe_cache, "_hardware", lambda device: "another")
        case "tuning":
            plan = replace(plan, tuning=(Tuned("quant:acme", "a shape", 64, {"rows": 32}),))
        case "option":
            plan = replace(plan, options=plan.options | {"acme_kernel": "other"})
        case "bounds":
            plan = replace(plan, chunk_size=2 * plan.chunk_size)
    assert start(plan).kernels_cached == 0


def test_a_cache_folder_that_cannot_be_written_costs_only_time(acme, plan, monkeypatch, caplog):
    monkeypatch.setenv("CORE_CACHE_DIR", f"{acme.__file__}/cache")
    with caplog.at_level(logging.WARNING, "core"):
        assert [start(plan).kernels_cached for _ in range(2)] == [0, 0]
    assert "CORE_CACHE_DIR" in caplog.text


def test_a_full_gpu_is_not_blamed_on_the_backend(acme, plan):
    with pytest.raises(CoreError, match="too little free memory") as raised:
        start(plan, factory="greedy_kernel")
    assert not isinstance(raised.value, ProbeError)


def probes_on_an_h200(folder, kind, **flags):
    plan = planned(write_model(folder, MOE), gpu="h200", **flags)
    probes, shared = [], build.build_context(replace(plan, fused_ops=False), CPU)
    for binding in (each for each in plan.bindings if kind in (each.kind, each.phase, *each.sites)):
        context = build.kernel_context(plan, binding, shared, choose_first)
        probes += resolve_name(KINDS[binding.kind].probe).full(binding, plan, context)
    return plan, probes


def test_a_gpu_tries_every_graph_size_and_the_largest_step(tmp_path):
    plan, probes = probes_on_an_h200(tmp_path, "moe")
    assert {*plan.graph_batch_sizes, *plan.graph_token_counts, 4097, plan.max_step_tokens} <= {p.tokens for p in probes}


def test_experts_are_tried_on_the_tokens_of_all_dp_attention_groups(tmp_path):
    plan, probes = probes_on_an_h200(tmp_path, "moe", tp_size=2, dp_size=2, enable_dp_attention=True)
    assert probes[-1].tokens == 2 * plan.max_step_tokens


def test_the_head_is_tried_only_on_as_many_tokens_as_it_gets(tmp_path):
    assert probes_on_an_h200(tmp_path, "lm_head", max_running_requests=300)[1][-1].tokens == 300


@pytest.mark.parametrize("flags", [{}, {"context_length": 20}, {"max_running_requests": 1}, {"cuda_graph_max_bs": 48}])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_attention_steps_reach_the_plans_bounds_and_keep_within_them(tmp_path, phase, flags):
    plan, probes = probes_on_an_h200(tmp_path, phase, **flags)
    assert all(1 <= queries <= length <= plan.context_length for each in probes for queries, length in each.shapes)
    assert max(len(each.shapes) for each in probes) <= plan.max_sequences
    if phase == "prefill":
        largest = min(plan.chunk_size, plan.max_sequences * plan.context_length)
        assert max(sum(queries for queries, _ in each.shapes) for each in probes) == largest
    else:
        assert len(probes[-1].shapes) == plan.max_sequences
        assert max(len(each.shapes) for each in probes if each.captured) == plan.graph_batch_sizes[-1]


SHALLOW = DEEPSEEK | FP8 | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}
SMALL_STEPS = {"max_running_requests": 40, "chunked_prefill_size": 1024, "max_total_tokens": 16384}
STACKS = {
    "moe": (MOE | {"num_hidden_layers": 1}, {}),
    "sparse with mtp": (SHALLOW | SPARSE | {"num_nextn_predict_layers": 1}, {"speculative_algorithm": "EAGLE"}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("stack", STACKS)
def test_backends_launch_no_triton_variant_that_the_probe_did_not(stack, tmp_path, monkeypatch):
    from triton import knobs

    config, flags = STACKS[stack]
    launches, probed, probe = set(), set(), build._probed_kernels

    def note(metadata):
        launches.add((metadata.get()["name"], metadata.get()["function"]))

    def probe_and_note(*arguments):
        kernels = probe(*arguments)
        probed.update(launches)
        return kernels

    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(knobs.runtime, "launch_enter_hook", note)
    monkeypatch.setattr(build, "_probed_kernels", probe_and_note)
    flags = flags | SMALL_STEPS | {"load_format": "dummy", "context_length": 8192}
    build.build(planned(write_model(tmp_path, config), **flags))  # Its warm-up launches all that serving does.
    names = {name for name, _ in probed if not name.startswith("_transform_and_write")}
    assert "matmul" in names
    assert not {name for name, _ in launches - probed} & names


@pytest.mark.parametrize(
    ("phase", "wrong", "bucket"),
    [("prefill", range(33, 65), "steps of 33 to 64 tokens"), ("decode", range(5, 9), "batches of 5 to 8 sequences")],
)
def test_a_recurrent_kernel_whose_outputs_are_right_but_whose_state_is_lost_in_one_bucket(
    plan, acme, phase, wrong, bucket
):
    need = recurrent_need("gated_delta", phase, "float32", device="cpu")
    hybrid = replace(plan, bindings=(replace(binding_of(plan, phase), need=need),))
    acme.WRONG = wrong
    with pytest.raises(ProbeError, match=f"{bucket} .* the state of sequence 0"):
        start(hybrid, phase, "Recurrent")
    acme.WRONG = range(0)
    assert [start(hybrid, phase, "Recurrent").kernels_cached for _ in range(2)] == [0, 1]
