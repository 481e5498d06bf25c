"""The torch kernel for recurrent layers, against transformers' Gated DeltaNet and Mamba-2 modules."""

from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch
from transformers import NemotronHConfig, Qwen3_5TextConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from core.api import RecurrentBatch, RecurrentInputs, RecurrentState, RecurrentWeights, torch_dtype
from core.backends.torch.recurrent import TorchRecurrent
from core.testing.kernels import context, recurrent_need

TOKENS, DRAFT_TOKENS = 80, 4
pytestmark = pytest.mark.parametrize("variant", ["gated_delta", "mamba2"])


@dataclass(frozen=True)
class Oracle:
    weights: RecurrentWeights
    projected: tuple
    expected: torch.Tensor


@cache
@torch.no_grad()
def oracle(variant):
    """Run transformers' module on one sequence, without its output projection."""
    torch.manual_seed(0)
    if variant == "gated_delta":
        sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        config = Qwen3_5TextConfig(hidden_size=24, linear_key_head_dim=32, linear_value_head_dim=16, **sizes)
        module = Qwen3_5GatedDeltaNet(config, 0)
    else:
        sizes = {"n_groups": 2, "mamba_num_heads": 4, "ssm_state_size": 32, "mamba_head_dim": 16}
        module = NemotronHMamba2Mixer(NemotronHConfig(hidden_size=24, layer_norm_epsilon=1e-6, **sizes), 0)
    for parameter in module.parameters():
        parameter.normal_(std=0.4)
    module.A_log.uniform_(-5, -2)  # Slow decay, so that a lost state shows.
    module.out_proj = torch.nn.Identity()
    x = torch.randn(TOKENS, 24)
    if variant == "gated_delta":
        projected = module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_a(x), module.in_proj_b(x)
    else:
        z, conv_input, dt = module.in_proj(x).split([64, module.conv_dim, 4], dim=1)
        projected = conv_input, z, dt
    conv, skip = module.conv1d, getattr(module, "D", None)
    weights = RecurrentWeights(conv.weight[:, 0], conv.bias, module.A_log, module.dt_bias, skip, module.norm.weight)
    return Oracle(weights, projected, module.eval()(x[None])[0])


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


class Layer:
    """The oracle's layer on the torch kernels, in slots that start as NaN."""

    def __init__(self, variant):
        self.oracle = oracle(variant)
        self.kernels = {
            phase: TorchRecurrent(
                recurrent_need(variant, phase, "float32", draft_tokens=DRAFT_TOKENS), context("float32")
            )
            for phase in ("prefill", "decode", "verify")
        }
        tensors = self.kernels["decode"].need.state_tensors.items()
        self.state = RecurrentState(
            **{name: torch.full((4, *shape), torch.nan, dtype=torch_dtype(dtype)) for name, (shape, dtype) in tensors}
        )

    @torch.no_grad()
    def step(self, phase, slot, start, stop, wrong=0, **fields):
        """Run the tokens from `start` to `stop`, followed by `wrong` others, and compare the outputs of the former."""
        tokens = [*range(start, stop), *range(wrong)]
        batch = RecurrentBatch(ints(slot), ints(start), ints(0, len(tokens)), **fields)
        inputs, out = RecurrentInputs(*(each[tokens] for each in self.oracle.projected)), torch.empty(len(tokens), 64)
        self.kernels[phase].run(self.oracle.weights, inputs, self.state, batch, out)
        torch.testing.assert_close(out[: stop - start], self.oracle.expected[start:stop], rtol=1e-4, atol=2e-5)
        return batch

    @torch.no_grad()
    def commit(self, batch, accepted):
        self.kernels["verify"].commit([(self.oracle.weights, self.state)], batch, ints(accepted))


@pytest.mark.parametrize("first", [1, 2, 3, 4, 65])
def test_uneven_chunks_and_decode_steps_match_one_pass(variant, first):
    layer = Layer(variant)
    layer.step("prefill", 1, 0, first)
    layer.step("prefill", 1, first, first + 1)
    layer.step("prefill", 1, first + 1, 70)
    for position in range(70, TOKENS):
        layer.step("decode", 1, position, position + 1)


def test_sequences_resume_from_a_snapshot_inside_a_chunk_and_leave_it_intact(variant):
    layer = Layer(variant)
    layer.step("prefill", 1, 0, 75, snapshot_lengths=ints([64, 0]), snapshot_slots=ints([2, 3]))
    assert layer.state.ssm[3].isnan().all()
    for slot in (3, 1):
        layer.step("prefill", slot, 64, 65, sources=ints(2))
        layer.step("prefill", slot, 65, TOKENS)


@pytest.mark.parametrize("accepted", range(DRAFT_TOKENS + 1))
def test_commit_keeps_exactly_the_accepted_tokens(variant, accepted):
    layer = Layer(variant)
    layer.step("prefill", 1, 0, 30)
    batch = layer.step("verify", 1, 30, 30 + accepted, wrong=DRAFT_TOKENS - accepted)
    layer.commit(batch, 0)
    layer.commit(replace(batch, snapshot_lengths=ints([32]), snapshot_slots=ints([2])), accepted)
    layer.step("verify", 1, 30 + accepted, 34 + accepted)
    if accepted >= 2:
        layer.step("prefill", 3, 32, 40, sources=ints(2))
    else:
        assert layer.state.ssm[2].isnan().all()
