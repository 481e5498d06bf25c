"""The context that core passes to every backend's factory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from core.api.tuning import Choose, choose_first

if TYPE_CHECKING:
    import torch

    from core.api.needs import MoENeed


class ExpertGroup(Protocol):
    """The ranks among which the experts are divided, as one of them sees the group."""

    rank: int
    """This rank's number in the group."""
    size: int
    """The number of ranks."""

    @property
    def process_group(self) -> Any:
        """The `torch.distributed.ProcessGroup` of these ranks, for a library that has its own collectives."""

    def all_to_all(
        self, x: torch.Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Send each rank `r` the next `sent[r]` rows of `x`, and return the `received[r]` rows from each, in order.

        Without the counts, every rank gets an equal part, and a CUDA graph can capture the call.
        """

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Concatenate every rank's `x` along the first axis."""

    def reduce_scatter(self, x: torch.Tensor) -> torch.Tensor:
        """Sum `x` over the ranks, and return this rank's shard of the sum's first axis."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BuildContext:
    """What a backend's factory receives besides its need: the device, the dtype, and limits that no step exceeds."""

    device: torch.device
    """The device that this rank runs on."""
    dtype: torch.dtype
    """The dtype of the activations."""
    max_sequences: int
    """The maximum number of sequences in one step."""
    max_tokens: int
    """The maximum number of tokens in one step, summed over all sequences."""
    context_length: int
    """The maximum length of one sequence, in tokens."""
    fused_ops: bool
    """Whether small operations, such as norms, RoPE and cache writes, should use fused Triton kernels."""
    options: Mapping[str, str]
    """The values of the command-line flags that backends declare, by `Flag.name`."""
    route: Callable[[MoENeed, torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]
    """Core's MoE top-k routing, called as `route(need, router_logits, routing_bias)`. It is safe in a CUDA graph.

    It returns the top-k ids (int32 global expert ids) and the top-k weights (float32, already multiplied by
    `routed_scale`), both `[tokens, top_k]`.
    """
    choose: Choose = choose_first
    """Selects among a linear or MoE kernel's configurations, such as tile sizes, using the tuning table."""
    expert_group: ExpertGroup | None = None
    """For a `Dispatcher`, the ranks that it sends tokens among."""
    max_fixed_tokens: int = 0
    """For a `Dispatcher`, the most tokens that one rank sends in a step with fixed shapes."""
