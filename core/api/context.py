from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, slots=True, kw_only=True)
class BuildContext:
    """What a factory may rely on besides its need: where it runs, and bounds that no step exceeds."""

    device: torch.device
    dtype: torch.dtype
    max_sequences: int
    max_tokens: int
    """In one step, over all sequences."""
    context_length: int
    fused_ops: bool
    """Whether small operations should be Triton kernels."""
    options: Mapping[str, str]
    """The values of the backends' own flags."""
