"""`core verify` finds and explains each fault that is planted in the recurrent plugin from `core new-plugin`."""

import pytest

from core.planning.inputs.plugins.registry import discover
from core.testing import RecurrentCase, assert_verified
from core.testing.kernels import make_kernel, recurrent_need
from tests.testing.planted import failed_checks, failures

LOAD = "return state.ssm[slot] if prefix else torch.zeros_like(state.ssm[slot])"
STORE = 'if need.phase != "verify":\n                state.ssm[slot] = ssm'
ACCEPTED = "range(int(accepted[index]))"
DECODE, VERIFY, SQUARE = "phase=decode", "phase=verify", "phase=decode,value_dim=32"
NEW, CONTINUED = "a new sequence in a used slot", "a sequence that continues"
FAULTS = {
    "lost state": (LOAD, "return torch.zeros_like(state.ssm[slot])", DECODE, CONTINUED, "it loses the state"),
    "state not stored": (STORE, STORE.replace(":", " and not prefix:"), DECODE, CONTINUED, "belongs after 0"),
    "stale slot": (LOAD, "return state.ssm[slot]", DECODE, NEW, "what a slot held before"),
    "stale window": ("min(need.conv_width, position + 1)", "need.conv_width", DECODE, NEW, "what a slot held before"),
    "read transposed": (LOAD, LOAD.replace("] if", "].mT if"), SQUARE, CONTINUED, "reads `ssm` transposed"),
    "stored transposed": (STORE, f"{STORE}.mT", SQUARE, NEW, "has `ssm` transposed"),
    "verify advances": ('need.phase != "verify"', "prefix", VERIFY, CONTINUED, "before its commit"),
    "commits one more": (
        ACCEPTED,
        "range(min(int(accepted[index]) + bool(accepted[index]), 4))",
        VERIFY,
        "mixed lengths in shuffled slots",
        "after 3 of its 4 tokens, has the `ssm` that belongs after 4",
    ),
    "commits at least one": (ACCEPTED, "range(max(int(accepted[index]), 1))", VERIFY, CONTINUED, "its commit is wrong"),
    "commits the first layer": ("in layers:", "in layers[:1]:", VERIFY, "two layers on one kernel", "commit is wrong"),
    "ignores sources": ("batch.sources is not None", "False", "", "snapshots", "only with snapshots and sources"),
    "snapshot a token late": ("[index] == length]", "[index] == length - 1]", "", "snapshots", "belongs after 65"),
    "snapshot without window": (
        "state.conv[slot], state.ssm[slot] = state.conv[batch.slots[index]], ssm",
        "state.ssm[slot] = ssm",
        VERIFY,
        "snapshots",
        "lacks the latest inputs in `conv`",
    ),
    "writes a neighbour": (STORE, f"{STORE}\n                state.ssm[3 - slot] = 0", DECODE, NEW, "no sequence's"),
    "assumes the epsilon": ("need.norm_eps", "1e-6", DECODE, NEW, "differ from the reference"),
    "overflows": ("softplus(dt + weights.dt_bias)", "(dt + weights.dt_bias).exp().log1p()", "", "large steps", "dt"),
}


@pytest.mark.parametrize("case", ["", DECODE, VERIFY, pytest.param(None, marks=pytest.mark.slow)])
def test_the_scaffold_passes(scaffold, case):
    assert_verified(scaffold("recurrent"), case=case)


@pytest.mark.parametrize(("old", "new", "case", "check", "message"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault(scaffold, old, new, case, check, message):
    _, first = failures(scaffold("recurrent", old, new), case=case)
    assert first.check == check and message in first.message


def test_a_claim_of_graphs_by_a_kernel_that_reads_the_batch_on_the_host(scaffold):
    failed, first = failures(scaffold("recurrent", 'graph="none"', 'graph="device_lengths"'), case=DECODE)
    assert failed_checks(failed) == {first.check} and first.check.startswith("graph replay")


def test_an_offer_of_trees_is_refused(scaffold, core):
    name = scaffold("recurrent", "draft_tokens=ANY", "draft_tokens=ANY, mask=ANY")
    assert f"an offer of {name} takes trees" in core("plugins")[1]


def test_a_kernel_that_a_graph_can_capture_passes_unless_it_keeps_the_slots_of_the_capture(one_file_plugin):
    assert_verified(one_file_plugin("fused_mamba.py"), case="")
    kept = "self.__dict__.setdefault('seen', {}).setdefault(batch.slots, batch.slots.long())"
    failed, first = failures(one_file_plugin("fused_mamba.py", "batch.slots.long()", kept), case="")
    assert failed_checks(failed) == {first.check} and first.check.startswith("graph replay")


def test_rounding_that_the_norm_magnifies_is_not_a_fault(scaffold):
    """Where a query and a key are nearly orthogonal, their rounding is large beside the output of a first token."""
    normed = "query, key = pair * (pair.square().sum(2, keepdim=True) + 1e-6).rsqrt()"
    name = scaffold(
        "recurrent", normed, f"{normed}\n        query, key = query.bfloat16().float(), key.bfloat16().float()"
    )
    need = recurrent_need("gated_delta", "decode", "bfloat16", key_heads=1, group_size=1)
    RecurrentCase(make_kernel(discover().find("recurrent", name).backend, need), [(1, 1)] * 200).check()
