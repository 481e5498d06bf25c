"""Draws a random combination of flags, and plans it."""

from functools import cache

import pytest

from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import flag, make_settings

CONTEXT = 120
_TWO_GROUPS = {"tp_size": 2, "attn_dp_size": 2}
_LAYOUTS = [{}, {}, {}, {}, {"tp_size": 2}, _TWO_GROUPS, _TWO_GROUPS, _TWO_GROUPS | {"tp_size": 4}]
_DISPENSABLE = ["kv_cache_dtype", "speculative_eagle_topk", "moe_a2a_backend", "enable_deterministic_inference"]
_DISPENSABLE += ["lora_paths", "page_size", "pp_size", "enable_hierarchical_cache", "max_mamba_cache_size"]
_DISPENSABLE += ["chunked_prefill_size", "max_total_tokens"]
_registry = cache(discover)


def random_flags(rng, subject):
    """Return flags with little room for anything, so that requests are chunked, evicted and preempted."""
    own = subject.pair.flags
    flags = {"dtype": "float32", "context_length": CONTEXT, "mamba_track_interval": 64, **rng.choice(_LAYOUTS)}
    flags |= {name: value for name, value in own.items() if not name.startswith("speculative")}
    groups = flags.get("attn_dp_size", 1)
    flags |= {"max_running_requests": rng.choice([1, 2, 4, 4]) * groups, "page_size": rng.choice([1, 4, 4, 8, 16])}
    flags |= {"chunked_prefill_size": rng.choice([7, 16, 64, 128]) * groups}
    flags |= {"max_total_tokens": rng.choice([144, 176, 512])}
    if speculates := rng.random() < 0.75:
        flags |= own | {"speculative_num_steps": rng.choice([1, 2, 3, 3, 7])}
    optional = [
        (0.85 * speculates, {"speculative_draft_length": "adaptive"}),
        (0.25 * speculates, {"speculative_eagle_topk": rng.choice([2, 3])}),
        (0.3 * speculates, {"speculative_token_map": str(subject.token_map)}),
        (0.7 * (not speculates), {"pp_size": 2}),
        (0.5 * ("tp_size" in flags), {"moe_a2a_backend": "torch"}),
        (0.4, {"enable_hierarchical_cache": True, "hicache_ratio": rng.choice([1.5, 6])}),
        (0.3, {"hicache_write_policy": "write_back"}),
        (0.4, {"enable_memory_saver": True}),
        (0.3, {"swa_full_tokens_ratio": 0.6}),
        (0.1, {"disable_hybrid_swa_memory": True}),
        (0.3, {"max_mamba_cache_size": 5 * groups}),
        (0.05, {"disable_radix_cache": True}),
        (0.2, {"enable_deterministic_inference": True}),
        (0.1, {"kv_cache_dtype": "fp8_e4m3"}),
        (0.8 * bool(subject.vision), {"enable_multimodal": True}),
    ]
    for probability, more in optional:
        flags |= more if rng.random() < probability else {}
    if rng.random() < 0.3:
        flags |= {"lora_paths": subject.lora_paths, "max_loras_per_batch": rng.choice([1, 2])}
    return flags


def planned(subject, flags):
    """Plan the flags, dropping those that a refusal names. Returns the planning, and the flags that are left."""
    for _ in range(4):
        settings = make_settings({"model_path": str(subject.pair.folder), "device": "cpu"} | flags, {})
        if (planning := run_planner(settings, _registry(), to_serve=True)).plan:
            print(flags)
            return planning, flags
        refusal = " ".join(each.message for each in planning.problems)
        given = [name for name in _DISPENSABLE if name in flags]
        dropped = [name for name in given if flag(name) in refusal] or given[:1]
        if "cannot split" in refusal:
            dropped = ["tp_size", "attn_dp_size", "moe_a2a_backend"]
        flags = {name: value for name, value in flags.items() if name not in dropped}
    pytest.skip(f"refused: {refusal}")
