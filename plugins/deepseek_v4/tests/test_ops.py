"""The Triton kernels against the torch operations, which the model tests compare with transformers."""

from dataclasses import replace

import pytest
import torch

from core.testing.kernels import DEVICE, HALF, ON_GPU, assert_compiles
from core_deepseek_v4.ops import Mixer, fused_streams, load_ops

EAGER, FUSED = load_ops(False), load_ops(True)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def mixer_for(hidden, dtype, only_collapses=False):
    mixes, scales = (4, 1) if only_collapses else (24, 3)
    projection, scale = random(mixes, 4 * hidden) / hidden**0.5, 1 + random(scales) / 4
    return Mixer(projection, random(mixes), scale, random(hidden, dtype=dtype), 1e-2, 1e-3, 20)


def every_use(ops, update, streams, mixer, head):
    """Use the operations in each way that the target and the draft do, and return all that they compute."""
    streams, mixing = streams.clone(), streams.new_zeros((len(streams), 5, 4), dtype=torch.float32)
    results = [ops.connect(update, streams, None, mixing, mixer), mixing.clone()]
    results += [ops.connect(update, streams, mixing, mixing, mixer), mixing.clone()]
    results += [ops.connect(update, streams, mixing, mixing, replace(head, norm_weight=None))]
    ops.merge(update, streams, mixing)
    return [*results, ops.connect(None, streams, None, None, head), streams, mixing]


def arguments(tokens, hidden, dtype):
    mixers = mixer_for(hidden, dtype), mixer_for(hidden, dtype, only_collapses=True)
    return random(tokens, hidden, dtype=dtype), random(tokens, 4, hidden, dtype=dtype), *mixers


def check_streams(tokens, hidden, dtype):
    torch.manual_seed(0)
    given = arguments(tokens, hidden, dtype)
    tolerance = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}[dtype]
    for actual, expected in zip(every_use(FUSED, *given), every_use(EAGER, *given), strict=True):
        errors = (actual - expected).flatten(1).float().norm(dim=1) / expected.flatten(1).float().norm(dim=1)
        assert errors.max() < tolerance


@pytest.mark.parametrize(("few", "hidden", "dtype"), [(512, 160, "float32"), (1, 300, "float32"), (512, 64, HALF)])
def test_hyper_connections_match_with_either_tiling(few, hidden, dtype, monkeypatch):
    monkeypatch.setattr(fused_streams, "_FEW_TOKENS", few)
    check_streams(2, hidden, getattr(torch, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 4096), (37, 4096), (2051, 4096), (5, 7168)])
def test_hyper_connections_match_at_the_published_widths(tokens, hidden):
    check_streams(tokens, hidden, torch.bfloat16)


@pytest.mark.parametrize("hashed", [False, True])
def test_routing_matches_even_for_extreme_logits(hashed):
    torch.manual_seed(0)
    experts = 384 if ON_GPU else 12
    logits = random(4, experts) + torch.tensor([[0.0], [-6.0], [-30.0], [100.0]], device=DEVICE)
    table, tokens = random(9, experts).topk(6).indices, torch.tensor([8, 0, 3, 3], device=DEVICE).int()
    given = (logits, None, table) if hashed else (logits, random(experts), None)
    torch.testing.assert_close(FUSED.route(*given, tokens, 6, 1.5), EAGER.route(*given, tokens, 6, 1.5))


def test_logits_that_are_not_numbers_still_choose_distinct_real_experts():
    logits = torch.full((1, 12), torch.nan, device=DEVICE)
    (experts,) = FUSED.route(logits, random(12), None, logits.new_zeros(1), 6, 1.5)[0].tolist()
    assert len(set(experts) & set(range(12))) == 6


def launch_every_variant(architecture):
    every_use(FUSED, *arguments(1, 4096, torch.bfloat16))
    update, streams, mixer, _ = arguments(600, 4096, torch.bfloat16)
    FUSED.connect(update, streams, mixing := random(600, 5, 4), mixing, mixer)
    logits, tokens = random(1, 256), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    FUSED.route(logits, random(256), None, tokens, 6, 1.5)
    FUSED.route(logits, None, tokens.long().expand(1, 6), tokens, 6, 1.5)


def test_the_kernels_compile_for_hopper():
    assert_compiles(launch_every_variant, "sm90")
