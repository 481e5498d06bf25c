"""The Triton kernels for Gated DeltaNet and Mamba-2, beyond the cases of `core verify`."""

import pytest
import torch
from msgspec.structs import replace

from core.api import RecurrentBatch, RecurrentInputs, RecurrentState, torch_dtype
from core.backends.torch.recurrent import TorchRecurrent
from core.backends.triton.recurrent.decode import Decode
from core.backends.triton.recurrent.factory import make_kernel
from core.kernel_checks.compare import assert_close
from core.kernel_checks.recurrent.layer import RandomLayer, StateSequence
from core.testing import RecurrentCase
from core.testing.kernels import DEVICE, HALF, assert_compiles, context, recurrent_need

PUBLISHED = {
    "gated_delta": {"key_heads": 16, "group_size": 2, "key_dim": 128, "value_dim": 128},  # Qwen3.5-9B
    "mamba2": {"key_heads": 8, "group_size": 8, "key_dim": 128, "value_dim": 64},  # Nemotron 3 Nano
}
VARIANTS, PHASES = list(PUBLISHED), ["prefill", "decode", "verify"]
# The interpreter's sigmoid overflows to infinity, as a GPU's does, on its way to the right result.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


def kernel_for(variant, phase, dtype=HALF, **changes):
    return make_kernel(recurrent_need(variant, phase, dtype, **changes), context(dtype))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Pair:
    """One random layer on the Triton kernels and on the torch reference, each with its own state."""

    def __init__(self, variant, tokens, slots=4, dtype=HALF, **sizes):
        self.need = need = recurrent_need(variant, "prefill", dtype, draft_tokens=4, **sizes)
        layer = RandomLayer(need, context(dtype), [StateSequence(tokens, 0, 1, 1)], 2, 0, False)
        self.weights, self.inputs, self.position = layer.weights, layer.inputs, 0
        tensors = need.state_tensors.items()
        self.states = [
            RecurrentState(
                **{n: torch.empty((slots, *size), dtype=torch_dtype(t), device=DEVICE) for n, (size, t) in tensors}
            )
            for _ in range(2)
        ]

    def step(self, phase, count, slot=1, accepted=None, **fields):
        """Run the next `count` tokens on both sides, and compare their outputs and states."""
        batch = RecurrentBatch(ints(slot), ints(self.position), ints(0, count), **fields)
        given = self.inputs.conv_input, self.inputs.z, self.inputs.dt, self.inputs.beta
        inputs = RecurrentInputs(*(each[self.position :][:count] for each in given if each is not None))
        outs = [torch.full_like(inputs.z, torch.nan) for _ in range(2)]
        for factory, state, out in zip((make_kernel, TorchRecurrent), self.states, outs, strict=True):
            kernel = factory(replace(self.need, phase=phase), context(self.need.dtype))
            weights = kernel.prepare(self.weights)
            kernel.run(weights, inputs, state, batch, out)
            if accepted is not None:
                kernel.commit([(weights, state)], batch, ints(accepted))
        self.position += count if accepted is None else accepted
        assert_close(*outs)
        actual, expected = (each.ssm[slot] / self.states[1].ssm[slot].abs().max() for each in self.states)
        assert_close(actual.to(outs[0].dtype), expected)

    def run_every_phase(self, first, slot=1):
        self.step("prefill", first, slot)
        self.step("prefill", 2, slot)
        self.step("decode", 1, slot)
        self.step("verify", 4, slot, accepted=2)
        self.step("verify", 4, slot, accepted=4)
        self.step("decode", 1, slot)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_phase_continues_from_the_state_that_another_left(variant):
    Pair(variant, 80).run_every_phase(67)


def test_a_chunk_of_one_repeated_token_is_solved_accurately():
    """Equal keys with no decay are the worst case for the triangular inverse: its power series has terms of 1e7."""
    pair = Pair("gated_delta", 64, dtype="float32", key_heads=1)
    pair.inputs.conv_input[:] = pair.inputs.conv_input[0].clone()
    pair.inputs.conv_input[:, 64:] += torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    pair.inputs.beta.fill_(3)
    pair.inputs.dt.fill_(-9)
    pair.step("prefill", 64)


def test_very_small_steps_keep_their_precision():
    pair = Pair("mamba2", 4)
    pair.inputs.dt.fill_(-15)
    pair.step("decode", 1)


def test_two_snapshots_may_have_the_same_length():
    pair = Pair("gated_delta", 70, key_heads=1)
    pair.step("prefill", 70, snapshot_lengths=ints([64, 64]), snapshot_slots=ints([3, 2]))
    for source in (2, 3):
        pair.position = 64
        pair.step("prefill", 5, sources=ints(source))


@pytest.mark.parametrize("phase", ["decode", "verify"])
def test_a_head_may_be_split_among_programs(phase):
    need = recurrent_need("gated_delta", phase, HALF, key_heads=1, key_dim=64, value_dim=40)
    shapes = [(need.draft_tokens, length) for length in (9, need.draft_tokens)]
    RecurrentCase(Decode(need, context(HALF), tile=16 * 64), shapes, snapshots=True).check()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_published_sizes_match_the_torch_backend(variant):
    Pair(variant, 320, **PUBLISHED[variant]).run_every_phase(300)


@pytest.mark.gpu
def test_a_slot_may_lie_past_two_billion_elements():
    Pair("gated_delta", 80, slots=4100, **PUBLISHED["gated_delta"]).run_every_phase(67, slot=4099)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_large_batches_of_published_sizes(variant):
    prefill, decode, verify = (kernel_for(variant, phase, draft_tokens=4, **PUBLISHED[variant]) for phase in PHASES)
    RecurrentCase(prefill, [(8192, 8192)], snapshots=True).check()
    RecurrentCase(prefill, [(1031, 1031), (1, 39), (128, 4224), (65, 66)] * 3, snapshots=True, large_steps=True).check()
    RecurrentCase(decode, [(1, 1 + n) for n in range(64)], padding=5).check(replay=True)
    RecurrentCase(verify, [(4, 4 + n) for n in range(24)], padding=3, snapshots=True, layers=2).check(replay=True)


def launch(variant, phases, dtype, **changes):
    for phase in phases:
        case = RecurrentCase(kernel_for(variant, phase, dtype, **changes), [(1, 5)])
        case.run(case.new_outs())
        if phase == "verify":
            case._commit()


def launch_every_variant(architecture):
    for variant, phases in (("gated_delta", PHASES), ("mamba2", ["prefill"])):
        launch(variant, phases, "bfloat16", device=architecture, **PUBLISHED[variant])


def launch_extreme_sizes(architecture):
    largest = {"key_dim": 256, "value_dim": 256, "group_size": 64, "key_heads": 1, "conv_width": 8}
    for variant in VARIANTS:
        launch(variant, PHASES, "float32", device=architecture, state_dtype="bfloat16", **largest)
        launch(variant, ["prefill"], "bfloat16", device=architecture, **largest)
        launch(variant, PHASES, "float16", device=architecture, key_dim=8, value_dim=8, conv_width=2)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm89", "sm90"])
def test_the_largest_and_smallest_sizes_compile(architecture):
    assert_compiles(launch_extreme_sizes, architecture)
