"""A plugin that brings only a weight format: 4-bit weights, with a scale for each 32 input features."""

import torch

from core.api import TensorSpec, WeightFormat, hookimpl

LARGEST = 7


def quantize(matrix):
    groups = matrix.float().unflatten(1, (-1, 32))
    scales = groups.abs().amax(dim=2) / LARGEST
    codes = ((groups / scales[..., None]).round().flatten(1) + 8).to(torch.uint8)
    return {"codes": codes[:, 0::2] + 16 * codes[:, 1::2], "scales": scales}


def dequantize(tensors):
    packed, scales = tensors["codes"], tensors["scales"]
    codes = torch.stack([packed & 15, packed >> 4], dim=2).flatten(1).float() - 8
    return codes * scales.repeat_interleave(32, dim=1)


@hookimpl
def core_quant_methods():
    return [
        WeightFormat(
            name=__name__,
            match=lambda quantization, module: False,
            tensors=[TensorSpec("codes", "uint8", block=(1, 2)), TensorSpec("scales", "float32", block=(1, 32))],
            quantize=f"{__name__}:quantize",
            dequantize=f"{__name__}:dequantize",
        )
    ]
