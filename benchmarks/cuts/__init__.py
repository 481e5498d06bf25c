"""The models that `cut.py` can check. Each module of this package defines one `CUT`, and is named after its model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from core.testing.libraries.formulas import FP4_VALUES
from core.testing.models.checkpoints import bfloat16_model

Config = dict[str, Any]


def with_a_module_per_expert(model: Any, config: Config) -> Iterator[tuple[str, Tensor]]:
    """Yield a transformers model's tensors under their own names, but with stacked experts taken apart."""
    for name, tensor in model.state_dict().items():
        parent, _, stacked = name.rpartition(".")
        if not parent.endswith(".experts"):
            yield name, tensor
            continue
        parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
        for expert, joined in enumerate(tensor):
            for part, matrix in zip(parts, joined.chunk(len(parts)), strict=True):
                yield f"{parent}.{expert}.{part}.weight", matrix


def draw_mxfp4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite `matrix`, `[out, in]` with any strides, with random MXFP4 values that keep an input's magnitude.

    Returns their packed codes, `[out, in / 2]`, and their E8M0 scales, `[out, in / 32]`, both uint8.
    """
    (rows, columns), device = matrix.shape, matrix.device
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=device)
    typical = 127 - (9 * columns).bit_length() // 2  # A random FP4 value's mean square is about 9.
    scales = torch.randint(typical - 1, typical + 2, (rows, columns // 32), dtype=torch.uint8, device=device)
    values = FP4_VALUES.to(device)[torch.stack([codes & 15, codes >> 4], dim=-1).int()].view(rows, -1, 32)
    matrix.copy_((values * (scales[..., None] - 127.0).exp2()).flatten(1))
    return codes, scales


@dataclass(frozen=True, kw_only=True)
class Cut:
    """A few layers of a model, of every kind that it has, at its real widths."""

    config: Config
    """The checkpoint's `config.json`."""
    tiny: Config
    """The same at widths that a CPU runs in seconds."""
    length: Callable[[Config], int]
    """The length of the compared sequences. It should be well past the model's window or top-k."""
    reference: Callable[[Config, str], Any] = bfloat16_model
    """Builds the model in transformers, from the config without its `quantization_config`, on a device."""
    adjust: Callable[[Any, Config], None] = lambda model, config: None
    """Changes the reference's tensors for which the usual random values will not do."""
    tensors: Callable[[Any, Config], Iterable[tuple[str, Tensor]]] = with_a_module_per_expert
    """Yields the reference's tensors as the model is published. For a quantized one, it also updates the reference."""
    faults: Mapping[str, Callable[[Any], AbstractContextManager[None]]] = field(default_factory=dict)
    """Ways to make the reference wrong for a while. The comparison counts only if it would notice each of them."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of `core.Engine`."""
