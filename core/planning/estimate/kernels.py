"""The time of one call of each kind of kernel, from the bytes that it reads and the operations that it does."""

import math
from dataclasses import dataclass

from core.api import E4M3, AttentionNeed, LinearNeed, MoENeed, RecurrentNeed, dtype_bytes
from core.api.needs import GQA_VARIANTS
from core.planning.estimate import efficiencies as known
from core.planning.estimate.duration import Duration
from core.planning.estimate.efficiencies import MICROSECOND, Efficiency
from core.planning.inputs.machine.hardware import Device

KernelNeed = LinearNeed | MoENeed | AttentionNeed | RecurrentNeed


@dataclass(frozen=True, slots=True)
class Call:
    """What one call of a kernel works on. Counts are averages, so they need not be whole."""

    tokens: float
    sequences: float = 1
    start: float = 0
    stop: float = 0
    """The tokens' positions are spread evenly from `start` to `stop`."""
    shared: float = 0
    """The number of positions that the sequences have in common."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """A need, with what its weight format and its backend add to its cost."""

    need: KernelNeed
    weight_bytes: float = 0
    """The bytes of one weight, with its share of the scales."""
    activation_quant: str = "none"

    def time(self, call: Call, device: Device) -> Duration:
        match self.need:
            case LinearNeed():
                return self._linear(self.need, call.tokens, device)
            case MoENeed():
                return self._experts(self.need, call.tokens, device)
            case AttentionNeed():
                return _attention(self.need, call, device)
            case RecurrentNeed():
                return _recurrent(self.need, call, device)

    def head_start(self, call: Call) -> float:
        """Return the seconds of a call's time that overlap with earlier kernels in a model."""
        gemvs = 2 if isinstance(self.need, MoENeed) else isinstance(self.need, LinearNeed)
        return gemvs * known.GEMV_HEAD_START_US * MICROSECOND if call.tokens <= 1 else 0

    def _linear(self, need: LinearNeed, tokens: float, device: Device) -> Duration:
        tiled = known.GEMM if self.activation_quant == "none" else known.QUANTIZED_GEMM
        size = need.rows * need.columns
        return self._product(known.GEMV, tiled, tokens, size, tokens * size, device)

    def _experts(self, need: MoENeed, tokens: float, device: Device) -> Duration:
        """Routing is taken as uniform, which reads the most experts."""
        tiled = known.EXPERTS if self.activation_quant == "none" else known.QUANTIZED_EXPERTS
        read = need.local_experts * (1 - (1 - need.top_k / need.experts) ** tokens)
        read = min(_busiest(read, need.ep_size), need.local_experts)
        rows = _busiest(tokens * need.top_k / need.ep_size, need.ep_size)
        size = need.hidden * (need.gate_up_rows + need.intermediate)
        return self._product(known.EXPERTS_GEMV, tiled, tokens, read * size, rows * size, device)

    def _product(
        self, gemv: Efficiency, tiled: Efficiency, tokens: float, weights: float, products: float, device: Device
    ) -> Duration:
        kind = gemv if tokens <= 1 else tiled
        reading = weights * self.weight_bytes / (kind.memory * device.bandwidth)
        # Tensor cores are twice as fast for each halving of their inputs' width.
        speed_up = 1 if self.activation_quant == "none" else 4 if "fp4" in self.activation_quant else 2
        computing = _computing(2 * products / speed_up, tiled, device)
        if self.weight_bytes < 1 and self.activation_quant == "none":
            reading, computing = reading / known.UNPACKING.memory, computing / known.UNPACKING.arithmetic
        return _overlapped(kind, "weights", reading, computing)


def elementwise(kernels: float, size: float, device: Device) -> Duration:
    """Return the time of norms, activations and the like, which together read and write `size` bytes."""
    kind = known.ELEMENTWISE
    return Duration(arithmetic=size / (kind.memory * device.bandwidth), launches=kernels * kind.start_us * MICROSECOND)


def _attention(need: AttentionNeed, call: Call, device: Device) -> Duration:
    is_prefill, ratio = need.phase == "prefill", need.compress_ratio or 1
    # A compressed layer attends to its window and to its entries. Any other has one limit, or none.
    keys = _mean_position(call, need.window or need.index_topk or math.inf)
    if need.compress_ratio:
        keys += _mean_position(call, need.index_topk * ratio or math.inf) / ratio
    indexed = _mean_position(call, math.inf) / ratio if need.index_topk and call.stop > need.selected_tokens else 0

    if need.variant in GQA_VARIANTS:
        kind, cached, multiplied = known.GQA, 2 * need.kv_heads * need.head_dim, 2 * need.head_dim
    elif need.latent_dim:
        kind, cached = known.LATENT_ATTENTION, need.latent_dim + need.rope_dim
        multiplied = cached + need.latent_dim  # In the absorbed form, queries are multiplied with the latent itself.
    else:
        kind, cached, multiplied = known.LATENT_ATTENTION, need.head_dim, 2 * need.head_dim
    size = call.sequences * (keys * cached * dtype_bytes(need.kv_dtype) + indexed * need.index_dim * dtype_bytes(E4M3))
    if need.allows_cascade and call.sequences >= known.CASCADE_SEQUENCES and call.shared >= known.CASCADE_POSITIONS:
        size -= (call.sequences - 1) * call.shared * cached * dtype_bytes(need.kv_dtype)
    heads = max(need.heads, known.LEAST_GATHERED_HEADS) if indexed and need.latent_dim else need.heads
    computing = _computing(
        2 * call.tokens * (keys + known.ATTENTION_TILE * is_prefill) * heads * multiplied, kind, device
    )
    if need.latent_dim and is_prefill:
        computing = min(computing, _expanded(need, call, device))
    computing += _computing(2 * call.tokens * indexed * need.index_heads * need.index_dim, kind, device)
    attending = _overlapped(kind, "kv", size / (kind.memory * device.bandwidth), computing)
    return attending + Duration(launches=kind.start_us * MICROSECOND) if indexed else attending


def _expanded(need: AttentionNeed, call: Call, device: Device) -> float:
    """Return the seconds of MLA's expanded form, which prefill takes where it is cheaper.

    Its heads are narrower, but it up-projects every cached latent again, and computes the keys that are not selected.
    """
    scores = call.tokens * (_mean_position(call, math.inf) + known.ATTENTION_TILE) * need.heads
    cached = max(call.sequences * (call.start + call.stop) - call.tokens, 0) / 2
    up_projection = need.latent_dim * need.heads * (need.head_dim - need.rope_dim + need.value_dim)
    attending = _computing(2 * scores * (need.head_dim + need.value_dim), known.LATENT_ATTENTION, device)
    return attending + _computing(2 * cached * up_projection, known.GEMM, device)


def _recurrent(need: RecurrentNeed, call: Call, device: Device) -> Duration:
    kind, state = known.RECURRENT, need.heads * need.key_dim * need.value_dim
    passes = 4 if need.phase == "verify" else 2  # The state is read and written, and again to commit accepted tokens.
    reading = call.sequences * passes * state * dtype_bytes(need.state_dtype) / (kind.memory * device.bandwidth)
    return _overlapped(kind, "kv", reading, _computing(6 * call.tokens * state, kind, device))


def _computing(operations: float, kind: Efficiency, device: Device) -> float:
    return operations / (kind.arithmetic * known.SUSTAINED * device.flops)


def _overlapped(kind: Efficiency, what: str, reading: float, computing: float) -> Duration:
    """Combine a kernel's two times. They overlap, though not fully where they are alike."""
    part = what if reading > computing else "arithmetic"
    return Duration(**{part: math.hypot(reading, computing)}, launches=kind.start_us * MICROSECOND)


def _mean_position(call: Call, limit: float) -> float:
    """Return the mean of the call's positions, each capped at `limit`."""
    if limit <= call.start or limit >= call.stop:
        return min((call.start + call.stop) / 2, limit)
    return limit - (limit - call.start) ** 2 / (2 * (call.stop - call.start))


def _busiest(mean: float, ranks: int) -> float:
    """Return about the largest of `ranks` random counts with this mean, since a step waits for its slowest rank."""
    return min(mean + math.sqrt(mean * math.log(ranks)), mean * ranks)
