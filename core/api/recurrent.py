"""The interface of kernels for recurrent layers: Gated DeltaNet and Mamba-2.

A kernel computes everything between a layer's input and output projections. For each token:

1. A causal depthwise convolution and SiLU turn `conv_input` into queries `q`, keys `k` and values `v`. Gated DeltaNet
   orders the channels q, k, v. Mamba-2 orders them x, B, C, which here are v, k, q.
2. Each head takes the step `Δ = softplus(dt + dt_bias)`, and multiplies its state `S` by `exp(-Δ exp(a_log))`.
3. Gated DeltaNet divides q and k by `sqrt(sum of squares + 1e-6)`, and q also by `sqrt(key_dim)`. Then
   `S += sigmoid(beta) (v - S k) kᵀ` and `y = S q`. Mamba-2 has `S += Δ v kᵀ` and `y = S q + skip v`.
4. Gated DeltaNet returns `rms_norm(y) * gate(z)`, normalizing each head. Mamba-2 returns `rms_norm(y * gate(z))`,
   normalizing each group of heads.

A sequence's state is in one *slot*, and is valid at one length only. Slot 0 is scratch: all the padding rows of a CUDA
graph name it, and a kernel may do anything with it as long as their outputs are finite.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from core.api.context import BuildContext
from core.api.linear import Prepared
from core.api.needs import RecurrentNeed

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

SNAPSHOT_INTERVAL = 64
"""A prefill snapshot lies a multiple of this many tokens into a sequence's step, so it falls between two chunks."""
Array = TypeVar("Array")
"""The type of a `RecurrentBatch`'s fields: tensors on the device, or NumPy arrays on the host."""


@dataclass(frozen=True, slots=True)
class RecurrentWeights:
    """This rank's shard of one recurrent layer's weights, all contiguous and float32."""

    conv: Tensor
    """The convolution's weight, `[channels, conv_width]`. The last column multiplies the current token."""
    conv_bias: Tensor | None
    """The convolution's bias, `[channels]`, or None if the need has no `conv_bias`."""
    a_log: Tensor
    """The logarithm of each head's decay rate (`A_log`), `[heads]`."""
    dt_bias: Tensor
    """The bias of each head's step, `[heads]`."""
    skip: Tensor | None
    """The weight of Mamba-2's skip connection (`D`), `[heads]`. None for Gated DeltaNet."""
    norm: Tensor
    """The weight of the output norm: `[value_dim]` for Gated DeltaNet, and `[heads * value_dim]` for Mamba-2."""


@dataclass(frozen=True, slots=True)
class RecurrentInputs:
    """The outputs of a layer's input projections. Each may have any stride between tokens, and must not be written."""

    conv_input: Tensor
    """The input of the convolution, `[tokens, channels]`."""
    z: Tensor
    """The output gate before its activation, `[tokens, heads * value_dim]`."""
    dt: Tensor
    """The step before its bias and softplus, `[tokens, heads]`. Gated DeltaNet's checkpoints call it `a`."""
    beta: Tensor | None = None
    """Gated DeltaNet's update strength before its sigmoid (`b`), `[tokens, heads]`. None for Mamba-2."""


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """One layer's state for all slots, as contiguous tensors. `RecurrentNeed.state_tensors` gives their sizes.

    The kernels of all phases share this layout, so each phase may have a different backend. A tensor may have more than
    2**31 elements.
    """

    conv: Tensor
    """The convolution's latest inputs, a ring buffer of `[slots, ring_size, channels]` in the activations' dtype.

    Position `p` is in row `p % ring_size`. A state of length `n` holds the `conv_width - 1` positions before `n`,
    except negative ones, which count as zeros. The other rows may hold anything. Decode and verify therefore never
    write a row that they read, so they can convolve in the same launch as the recurrence.
    """
    ssm: Tensor
    """The recurrent state `S`, `[slots, heads, value_dim, key_dim]` in the need's `state_dtype`."""
    draft_gates: Tensor
    """Float32 `[slots, draft_tokens, 2, heads]`, where the verify kernel keeps `dt` and `beta` for its `commit`.

    They may be in any form, and are no part of a snapshot.
    """


@dataclass(frozen=True, slots=True)
class RecurrentBatch(Generic[Array]):
    """The sequences in one phase of a step, as contiguous int32 arrays."""

    slots: Array
    """The slot of each sequence's state, which receives the state after its tokens."""
    prefix_lengths: Array
    """How many tokens each sequence's state holds, which is the position of its first token in this step.

    With 0 the sequence starts from zeros, and its slot may hold anything, even NaN.
    """
    query_starts: Array
    """Cumulative token counts (`cu_seqlens`), `[sequences + 1]`.

    A sequence has at least one token in prefill, and exactly one in decode. In verify, all sequences have the same
    number, which is at most the need's `draft_tokens`.
    """
    snapshot_lengths: Array | None = None
    """The lengths at which to take snapshots, `[sequences, snapshots]`, or None for no snapshots.

    When a token brings a sequence's state to one of its lengths, the kernel also stores that state, `conv` and `ssm`,
    in the matching slot of `snapshot_slots`. A length that no token of this call reaches, such as 0, has no effect.
    Only prefill and `commit` get snapshots. In prefill, a length that is reached is the sequence's last, or lies a
    multiple of `SNAPSHOT_INTERVAL` past its prefix length.
    """
    snapshot_slots: Array | None = None
    """The slot for each of `snapshot_lengths`. No sequence of the batch has its own state or its source there."""
    sources: Array | None = None
    """The slot that each sequence's state is read from, or None if that is its own. Only prefill gets sources.

    After a prefix cache hit this is a snapshot, which several sequences may share, and which must not be written.
    """


class RecurrentKernel(ABC, Generic[Prepared]):
    """The kernel that a `RecurrentBackend` implements. One instance serves one phase of all layers with the same need.

    Decode and verify kernels get no lengths on the host, and run in CUDA graphs if their offer has
    `graph="device_lengths"`. Prefill is never captured.
    """

    def __init__(self, need: RecurrentNeed, context: BuildContext) -> None:
        self.need = need
        """The variant, phase and shapes that this kernel was built for."""
        self.context = context
        """The device, dtype and batch limits that this kernel was built for."""

    @abstractmethod
    def prepare(self, weights: RecurrentWeights) -> Prepared:
        """Repack one layer's weights for `run` and `commit`. Core calls this once per layer."""

    def plan(self, batch: RecurrentBatch[NDArray[np.int32]]) -> None:
        """Prepare a prefill step on the host, such as by dividing its sequences into chunks. The default does nothing.

        Core calls this once for all layers, and only in the prefill phase. It must not synchronize with the GPU.
        """

    @abstractmethod
    def run(
        self,
        weights: Prepared,
        inputs: RecurrentInputs,
        state: RecurrentState,
        batch: RecurrentBatch[Tensor],
        out: Tensor,
    ) -> None:
        """Compute one layer, and write the result to `out`, a contiguous `[tokens, heads * value_dim]`.

        Prefill and decode advance each sequence's state past its tokens. Verify leaves `state.ssm` as it is, and only
        stores the tokens' inputs, in `state.conv` and `state.draft_gates`.

        The batch is never written by the GPU kernel launched just before, so it may be read before a PDL wait.
        """

    def commit(
        self, layers: Sequence[tuple[Prepared, RecurrentState]], batch: RecurrentBatch[Tensor], accepted: Tensor
    ) -> None:
        """Advance the states past the accepted tokens of the last `run`, by replaying them. Verify kernels need this.

        `layers` has every layer that this kernel serves, so that one launch can cover them all. `batch` has the slots
        and prefix lengths that `run` got, for any of its sequences in any order; ignore its `query_starts`. `accepted`
        is int32 `[sequences]`. A sequence with 0 stays as it is, and can still be committed by a later call.
        """
        raise NotImplementedError(f"{type(self).__name__} serves the verify phase, so it must implement commit")
