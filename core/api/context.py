from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from core.api.tuning import Choose, choose_first

if TYPE_CHECKING:
    import torch

    from core.api.needs import MoENeed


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
    route: Callable[[MoENeed, torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]
    """Core's capturable top-k, from router logits and the routing bias to each token's experts.

    It returns int32 global expert numbers and float32 weights, `routed_scale` included, both `[tokens, top_k]`.
    """
    choose: Choose = choose_first
    """For a linear or MoE kernel that has several ways to run, such as tiles."""
