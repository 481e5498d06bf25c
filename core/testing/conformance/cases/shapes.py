"""Decide which needs a real model could have. An offer checks each trait alone, so it also accepts others."""

import math
from functools import cache
from pkgutil import resolve_name

import torch

from core.api import (
    AttentionNeed,
    DispatchNeed,
    LinearNeed,
    LoRANeed,
    MoENeed,
    Need,
    RecurrentNeed,
    SpeculativeNeed,
    WeightFormat,
)
from core.api.needs import GQA_VARIANTS
from core.testing.conformance.cases.machine import Machine

_MOST_WEIGHTS = 2**29
_LARGEST_STATE = 2**22
_MOST_RANKS = 16


def linear_is_possible(need: LinearNeed, machine: Machine) -> bool:
    return _holds(machine.registry.formats[need.weight_format], need.rows, need.columns)


def moe_is_possible(need: MoENeed, machine: Machine) -> bool:
    return _can_route(need) and _holds_experts(machine.registry.formats[need.weight_format], need)


def dispatch_is_possible(need: DispatchNeed, machine: Machine) -> bool:
    has_sizes = need.hidden > 0 and 0 < need.top_k <= need.experts and 0 < need.nodes <= need.ep_size <= _MOST_RANKS
    return has_sizes and need.experts % need.ep_size == need.ep_size % need.nodes == 0


def attention_is_possible(need: AttentionNeed, machine: Machine) -> bool:
    layout = machine.registry.layouts[need.kv_layout]
    return need.variant in layout.variants and _can_attend(need) and not layout.objections(need)


def recurrent_is_possible(need: RecurrentNeed, machine: Machine) -> bool:
    if min(need.key_heads, need.group_size, need.key_dim, need.value_dim, need.conv_width, need.draft_tokens) < 1:
        return False
    fits = need.heads * need.key_dim * need.value_dim <= _LARGEST_STATE
    return fits and need.mask == "chain" and (need.phase != "verify" or need.draft_tokens > 1)


def lora_is_possible(need: LoRANeed, machine: Machine) -> bool:
    weights = need.slots * need.rank * (need.parts * need.columns + need.rows)
    return min(need.columns, need.rank, need.slots, need.parts, *need.part_rows) > 0 and weights <= _MOST_WEIGHTS


def lora_part_rows(rows: int, parts: int) -> tuple[int, ...]:
    """Divide output features unequally, as QKV does: the first part has twice the share of each other one."""
    others = (rows // (parts + 1),) * (parts - 1)
    return rows - sum(others), *others


def speculation_is_possible(need: SpeculativeNeed, machine: Machine) -> bool:
    is_whole = need.top_k > 1 or need.draft_tokens == need.steps + 1
    return is_whole and min(need.steps, need.top_k, need.draft_tokens - 1) > 0


def hides(need: Need, trait: str) -> bool:
    """Whether a kernel that got this trait wrong could still give the right answer for this need."""
    if isinstance(need, SpeculativeNeed):
        return trait in ("steps", "top_k") and getattr(need, trait) >= need.draft_tokens
    if isinstance(need, RecurrentNeed):  # With one key head, every value head finds it, and Mamba-2 has one norm.
        return trait in ("group_size", "variant") and need.key_heads == 1
    if isinstance(need, DispatchNeed):  # One rank sends nothing.
        return trait != "ep_size" and need.ep_size == 1
    if not isinstance(need, MoENeed):
        return False
    keeps_every_group = 1 < need.groups == need.kept_groups
    if trait == "routing":
        return need.routed or keeps_every_group or not 1 < need.top_k < _eligible(need)
    return keeps_every_group and trait in ("groups", "kept_groups")


def _eligible(need: MoENeed) -> int:
    return need.kept_groups * need.experts // need.groups


def _can_route(need: MoENeed) -> bool:
    if not (0 < need.kept_groups <= need.groups and need.ep_size > 0 and 0 < need.top_k <= _eligible(need)):
        return False
    if need.routed and (need.routing, need.groups) != ("softmax_renormalized", 1):
        return False
    can_rank_groups = need.groups == 1 or need.experts >= 2 * need.groups
    return can_rank_groups and need.experts % need.groups == need.experts % need.ep_size == 0


def _holds_experts(stored: WeightFormat, need: MoENeed) -> bool:
    can_fuse = not need.gated or all(need.intermediate % (spec.block[0] or 1) == 0 for spec in stored.tensors)
    fits = 3 * need.local_experts * need.hidden * need.intermediate <= _MOST_WEIGHTS
    sizes = need.intermediate, need.hidden
    can_activate = need.gated or not (need.swiglu_limit or need.activation == "swiglu_oai")
    return can_fuse and can_activate and fits and _holds(stored, *sizes) and _holds(stored, *sizes[::-1])


def _holds(stored: WeightFormat, rows: int, columns: int) -> bool:
    """Whether the weight format can store a matrix with `rows` output features and `columns` input features."""
    if min(rows, columns) < 1:
        return False
    height, width = (math.lcm(*(spec.block[axis] or 1 for spec in stored.tensors)) for axis in (0, 1))
    if rows % height == columns % width == 0:
        return True
    # Only its codec knows whether a format's last block may be partial.
    sample = height + rows % height, width + columns % width
    return stored.quantize is not None and _survives(stored.quantize, stored.dequantize, sample)


@cache
def _survives(quantize: str, dequantize: str, shape: tuple[int, int]) -> bool:
    """Whether a matrix keeps this shape through the format's `quantize` and `dequantize`."""
    try:
        return bool(resolve_name(dequantize)(resolve_name(quantize)(torch.ones(shape))).shape == shape)
    except Exception:
        return False


def _can_attend(need: AttentionNeed) -> bool:
    latent, index = (
        (need.latent_dim, need.rope_dim, need.value_dim),
        (need.index_topk, need.index_heads, need.index_dim),
    )
    if min(need.kv_heads, need.group_size, need.head_dim, need.page_size) < 1 or need.window < 0:
        return False
    if need.mask == "tree" and (need.phase != "verify" or need.window):
        return False
    if need.mask == "block" and (need.phase, need.variant) != ("verify", "gqa"):
        return False
    if (need.sinks and need.variant != "gqa") or (need.kv_scaled and need.variant not in GQA_VARIANTS):
        return False
    if need.variant != "sparse_mla" and (need.shares_picks or need.index_rope != "neox"):
        return False
    if need.bidirectional and (need.variant, need.phase) != ("gqa", "prefill"):
        return False
    if need.variant == "block_sparse" or need.index_block:
        return _can_pick_blocks(need)
    if need.variant == "compressed" or need.compress_ratio:
        return _can_compress(need)
    if need.variant == "gqa":
        return need.head_dim % 2 == 0 and not any(latent + index)
    if need.kv_heads > 1 or min(latent) < 1 or need.rope_dim % 2 or need.rope_dim >= need.head_dim:
        return False
    if need.variant == "mla":
        return not any(index)
    has_indexer = min(index) > 0 and need.index_dim >= need.rope_dim and need.index_dim % 2 == 0
    return has_indexer and not need.window and not need.soft_cap


def _can_pick_blocks(need: AttentionNeed) -> bool:
    foreign = need.latent_dim, need.rope_dim, need.value_dim, need.index_heads, need.compress_ratio, need.window
    if need.variant != "block_sparse" or any(foreign) or need.mask != "chain" or need.head_dim % 2:
        return False
    # With one block there is no choice to make, and narrower index heads would give too many equal scores.
    has_choice = 0 < need.index_block < need.index_topk and need.index_topk % need.index_block == 0
    return has_choice and need.index_dim >= max(need.head_dim, 16)


def _can_compress(need: AttentionNeed) -> bool:
    index = need.index_topk, need.index_heads, need.index_dim
    if need.variant != "compressed" or need.kv_heads > 1 or need.latent_dim or need.value_dim or need.soft_cap:
        return False
    if not (need.window and need.compress_ratio >= 0 and need.rope_dim in range(2, need.head_dim + 1, 2)):
        return False
    return not any(index) or (min(need.compress_ratio, *index) > 0 and need.index_dim >= need.rope_dim)
