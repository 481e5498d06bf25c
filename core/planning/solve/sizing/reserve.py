"""Estimates the memory that a step needs besides the weights and the caches."""

from core.api import dtype_bytes, picks_width
from core.api.models import ModelDescription
from core.plan import most_graphed_tokens
from core.planning.inputs.machine.hardware import MIB
from core.planning.solve.sizing.demand import Demand

_CUDA_RUNTIME_BYTES = 1536 * MIB  # For the driver, the CUDA context, library handles, graphs, and slack.
_SAMPLER_BYTES_PER_LOGIT = 24  # Penalty and bias tables, and a step's copies of the logits.


def step_bytes(demand: Demand, chunk: int, sequences: int, *, on_gpu: bool) -> int:
    """Return the bytes of the largest step's activations, logits and workspaces, and of the CUDA runtime."""
    model = demand.model
    # Prefill graphs keep the activations of the largest one allocated.
    graphed = most_graphed_tokens(model, chunk + sequences) if demand.prefill_graphs else 0
    decoded = 0 if model.pooling else demand.decoded_by(sequences)
    activations = (chunk + decoded + graphed) * _activation_bytes(demand) + (chunk + decoded) * demand.handed_on
    sampler = sampler_bytes(model, decoded) if demand.samples else 0
    workspaces = sum(binding.workspace_bytes for binding in demand.bindings)
    return activations + sampler + workspaces + (_CUDA_RUNTIME_BYTES if on_gpu else 0)


def sampler_bytes(model: ModelDescription, rows: int) -> int:
    """Return the memory that sampling takes for this many rows of logits."""
    return rows * model.vocab_size * _SAMPLER_BYTES_PER_LOGIT


def rope_bytes(model: ModelDescription, positions: int) -> int:
    """Return the size of the RoPE tables: one of float32 sines and cosines for each kind of attention layer."""
    widths = {(site.window, site.compress_ratio > 0): site.rope_dim or site.head_dim for site in model.attentions}
    return positions * sum(widths.values()) * dtype_bytes("float32")


def _activation_bytes(demand: Demand) -> int:
    """Return the bytes of one token's activations."""
    model = demand.model
    widths = [site.matrix.rows + site.matrix.columns for site in model.linears if site.layer is not None]
    widths += [demand.dp_groups * it.router.top_k * (it.down.rows + it.down.columns) for it in model.experts]
    topk = max(site.index_topk * site.reuses_picks for site in model.attentions)
    picks = picks_width(topk) * dtype_bytes("int32") if topk else 0
    # The allocator keeps blocks of several shapes, so a step holds about twice its widest layer.
    return (2 * max(widths) + 4 * model.hidden_size) * dtype_bytes(demand.dtype) + picks
