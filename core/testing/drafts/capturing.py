"""Checks on a CPU that a speculative step could be captured in a CUDA graph."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class AsIfCapturing(TorchDispatchMode):
    """Fails on what a CUDA graph cannot hold: a value read by the host, or a tensor made there."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_indexing = operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        assert not (is_indexing and any(each is not None and each.dtype == torch.bool for each in args[1]))
        assert operator is not aten.lift_fresh.default
        assert is_indexing or not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        return operator(*args, **kwargs or {})
