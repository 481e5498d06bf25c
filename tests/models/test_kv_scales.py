"""A checkpoint's KV scales on an FP8 cache, against transformers with a cache that rounds in the same way."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from core import Engine
from core.api import E4M3
from core.testing.models import greedy, logprob_gaps, random_prompt, read_tensors, write_checkpoint, write_tensors
from tests.planning.conftest import core, install, plan  # noqa: F401
from tests.planning.support import attention, plugin

# No power of two, so each rounds differently from a scale of 1. Under the first, the larger keys saturate.
SCALES = [(0.003, 0.7), (1.3, 0.011)]


def rounded_attention(module, queries, keys, values, *arguments, **keywords):
    keys, values = (
        (each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        for each, scale in zip((keys, values), module.scales, strict=True)
    )
    return sdpa_attention_forward(module, queries, keys, values, *arguments, **keywords)


AttentionInterface.register("rounded", rounded_attention)
AttentionMaskInterface.register("rounded", sdpa_mask)


def write_scaled(folder, spelling, scales=SCALES, shape=()):
    oracle = write_checkpoint(folder, "qwen3")
    oracle.set_attn_implementation("rounded")
    tensors = read_tensors(folder)
    for number, (layer, own) in enumerate(zip(oracle.model.layers, scales, strict=True)):
        layer.self_attn.scales = [each if each > 0 else 1.0 for each in own]
        for part, scale in zip("kv", own, strict=True):
            tensors[f"model.layers.{number}.self_attn.{spelling.format(part)}"] = torch.full(shape, scale)
    write_tensors(folder, tensors)
    return oracle


def mean_gap(oracle, prompt, output):
    """The mean, because a value that lies between two of FP8's may round either way."""
    return torch.tensor(logprob_gaps(oracle, [prompt], [output])).mean()


@pytest.mark.parametrize(
    ("spelling", "scales", "shape", "flags"),
    [
        ("{0}_proj.output_scale", SCALES, (), {}),
        ("{0}_scale", [(0.003, -1.0), (0.0, 0.011)], (1,), {}),
        pytest.param("kv_scale", [(0.003, 0.003), (0.7, 0.7)], (), {}, marks=pytest.mark.slow),
        pytest.param("{0}_proj.{0}_scale", SCALES, (), {"model_impl": "transformers"}, marks=pytest.mark.slow),
    ],
)
def test_the_cache_rounds_under_each_layers_scales(spelling, scales, shape, flags, tmp_path):
    oracle, prompt = write_scaled(tmp_path, spelling, scales, shape), random_prompt(21)
    engine = Engine(tmp_path, kv_cache_dtype=E4M3, max_running_requests=1, chunked_prefill_size=16, **flags)
    (output,) = engine.generate([prompt], greedy())
    assert mean_gap(oracle, prompt, output) < 1e-3
    for layer in oracle.model.layers:
        layer.self_attn.scales = 1.0, 1.0
    assert mean_gap(oracle, prompt, output) > 1e-2


def test_a_backend_that_cannot_apply_them_is_passed_over_unless_it_is_named(tmp_path, install, plan):  # noqa: F811
    write_scaled(tmp_path, "{0}_proj.{0}_scale")
    install(acme=plugin(attention("acme")))
    fp8 = f"--gpu h200 --kv-cache-dtype {E4M3}"
    reports = [plan(tmp_path, flags) for flags in ("--gpu h200", fp8, f"{fp8} --attention-backend acme")]
    assert [each.backends("attention") for each in reports] == [{"acme"}, {"triton"}, {"acme"}]
    assert ["KV scales" in each.notes for each in reports] == [False, False, True]
