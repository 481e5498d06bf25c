from collections.abc import Mapping

from torch import Tensor


def dequantize(tensors: Mapping[str, Tensor]) -> Tensor:
    return tensors["weight"]
