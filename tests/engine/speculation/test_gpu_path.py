"""Tests the speculative step as a GPU runs it: Triton kernels, lengths known only on the device, and overlap."""

import pytest
import torch
from msgspec.structs import replace

from core import embedded
from core.engine.speculation.speculative_step import SpeculativeStep
from core.testing.drafts import CHAIN, PAIRS, TREE, VOCAB, AsIfCapturing, prompt
from core.testing.models import assert_matches, greedy


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ngram", TREE | {"speculative_num_steps": 2, "speculative_num_draft_tokens": 5}),
        ("mtp", CHAIN),
        ("eagle", TREE),
    ],
)
@pytest.mark.usefixtures("quick_probes")
def test_a_speculative_step_could_be_captured_and_matches_transformers(name, shape, pair, monkeypatch):
    build, run = embedded.build, SpeculativeStep.__call__

    def build_as_on_a_gpu(plan):
        factory = "core.backends.triton.attention.factory:make_kernel"
        experts = "core.backends.triton.gemm.layers:make_moe"
        bindings = [
            replace(each, factory=factory) if each.phase in ("decode", "verify") else each for each in plan.bindings
        ]
        bindings = [replace(each, factory=experts) if each.kind == "moe" else each for each in bindings]
        speculation = replace(plan.speculation, host_planned=False)
        return build(replace(plan, bindings=tuple(bindings), speculation=speculation, fused_ops=True, overlap=True))

    def captured(self, rows, width):
        with AsIfCapturing():
            return run(self, rows, width)

    monkeypatch.setattr(embedded, "build", build_as_on_a_gpu)
    monkeypatch.setattr(SpeculativeStep, "__call__", captured)
    engine = pair(name).engine(**shape, device="auto", dtype="float32", max_total_tokens=256, disable_cuda_graph=True)
    (output,) = engine.generate([prompt(3)], greedy(4))
    assert_matches(pair(name).target, prompt(3), output)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("name", PAIRS)
def test_under_graphs_with_padding_speculation_matches_transformers(name, shape, pair):
    flags = {"dtype": "float32", "max_total_tokens": 1024, "max_running_requests": 8}
    engine = pair(name).engine(**shape, device="cuda", **flags)
    assert engine.plan.graph_batch_sizes and engine.plan.overlap
    prompts = [prompt(5 + 7 * n) for n in range(11)]
    outputs = engine.generate(prompts, [greedy(9 + 3 * n) for n in range(11)])
    for each, output in zip(prompts, outputs, strict=True):
        assert_matches(pair(name).target, each, output)
    assert any(output.accepted_draft_tokens for output in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), [("mtp", CHAIN), ("eagle", TREE)], ids=["chain", "tree"])
def test_under_graphs_a_draft_with_a_token_map_matches_transformers(name, shape, pair, tmp_path):
    torch.save(list(range(1, VOCAB)), path := tmp_path / "hot.pt")  # Each draft id is one less than the target's.
    flags = {"dtype": "float32", "max_total_tokens": 1024, "max_running_requests": 8}
    engine = pair(name).engine(**shape, device="cuda", speculative_token_map=str(path), **flags)
    assert engine.plan.graph_batch_sizes and engine.plan.speculation.token_map
    prompts = [prompt(5 + 7 * n) for n in range(5)]
    outputs = engine.generate(prompts, greedy(20))
    for each, output in zip(prompts, outputs, strict=True):
        assert_matches(pair(name).target, each, output)
    assert any(output.accepted_draft_tokens for output in outputs)
