"""Tests Gemma 3n's AltUp kernels against the torch operations, which `test_models.py` checks against transformers."""

import pytest
import torch

from core.models.gemma.nano import streams_class
from core.testing import assert_close
from core.testing.kernels import DEVICE, HALF, assert_compiles


def through_a_layer(fused, dtype, count, width, stored=None):
    """Run one layer's AltUp operations on random inputs, which are first rounded to the dtype `stored`."""
    torch.manual_seed(0)

    def noise(*shape, scale=1.0):
        return (scale * torch.randn(shape, device=DEVICE)).to(getattr(torch, stored or dtype)).to(getattr(torch, dtype))

    mixing = noise(count, width, scale=width**0.5), noise(count**2, count, scale=0.3), noise(count, count, scale=0.3)
    layer = streams_class(fused)(noise(width), *mixing, *noise(4, width), 0.1)
    predictions, normed = layer.predict(noise(3, count, width))
    x, mlp_input = layer.merge(predictions, normed, noise(3, width), noise(3, width))
    scaled = layer.correct(predictions, x, noise(3, width))
    return normed, x, mlp_input, scaled, predictions


@pytest.mark.parametrize(("count", "width"), [(4, 2048), (3, 40)])
@pytest.mark.parametrize("dtype", ["float32", HALF])
def test_the_kernels_match_the_plain_operations(dtype, count, width):
    plain = through_a_layer(False, "float32", count, width, stored=dtype)
    for actual, expected in zip(through_a_layer(True, dtype, count, width), plain, strict=True):
        assert_close(actual, expected)


def launch(architecture):
    through_a_layer(True, "bfloat16", 4, 2048)


def test_they_compile():
    assert_compiles(launch, "sm90")
