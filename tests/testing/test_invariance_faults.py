"""Kernels that are right within any tolerance, but claim a batch invariance that they lack."""

import pytest

from core import Engine
from core.errors import ProbeError
from tests.testing.planted import LINEAR, NARROW, SMALL_HEADS, failed_checks, failures

CLAIM = "        device=ANY,\n", "        device=ANY,\n        batch_invariant=True,\n"
NUDGE = "(1 + 2e-7 * ({}))"
ONE_BY_ONE = "        return torch.cat([linear(each.clone(), matrix, bias) for each in x.split(1)])"
WITH_TORCH = "from torch import Tensor\n", "import torch\nfrom torch import Tensor\n"
RECURRENT = "normed.flatten() * silu(inputs.z[token].float())"


def linear_edits(factor):
    return *CLAIM, *NARROW, *WITH_TORCH, LINEAR, f"{ONE_BY_ONE} * {NUDGE.format(factor)}\n"


@pytest.mark.parametrize(
    ("kind", "edits", "where"),
    [
        ("quant", linear_edits("len(x) > 16"), "in a step of"),
        ("moe", (*CLAIM, "out.to(x.dtype)", f"out.to(x.dtype) * {NUDGE.format('len(x) > 1')}"), "in a step of"),
        (
            "attention",
            (*CLAIM, *SMALL_HEADS, "attended[0]", f"{NUDGE.format('stop - start > 1')} * attended[0]"),
            "chunk",
        ),
        ("recurrent", (*CLAIM, RECURRENT, f"{RECURRENT} * {NUDGE.format('offset > 0')}"), "chunk"),
    ],
)
def test_verify_finds_bits_that_depend_on_the_step(scaffold, kind, edits, where):
    failed, first = failures(scaffold(kind, *edits), case="")
    assert failed_checks(failed) == {"batch invariance"} and where in first.message


def test_verify_compares_decode_with_prefill(scaffold):
    nudged = f"{RECURRENT} * " + NUDGE.format("need.phase == 'decode'")
    _, first = failures(scaffold("recurrent", *CLAIM, RECURRENT, nudged), case="phase=decode")
    assert "in a decode of 1 tokens and in a prefill chunk" in first.message


def test_the_probe_stops_a_kernel_that_is_not_invariant_at_one_size(scaffold, tiny):
    flags = {
        "device": "cpu",
        "enable_deterministic_inference": True,
        "max_total_tokens": 64,
        "chunked_prefill_size": 16,
    }
    Engine(tiny("llama")[0], gemm_backend=scaffold("quant", *linear_edits("False")), **flags)
    with pytest.raises(ProbeError, match=r"steps of 9 to 16 tokens.*not batch-invariant"):
        Engine(tiny("llama")[0], gemm_backend=scaffold("quant", *linear_edits("len(x) == 16")), **flags)


def test_the_probe_stops_attention_that_is_not_invariant(scaffold, tiny):
    name = scaffold("attention", *CLAIM, "attended[0]", f"{NUDGE.format('len(tables) > 1')} * attended[0]")
    with pytest.raises(ProbeError, match="not batch-invariant"):
        Engine(tiny("llama")[0], device="cpu", enable_deterministic_inference=True, attention_backend=name)
